"""Gradient checkpointing that gives the gradients of a run without it.

A block is run again in backward. By then diffusers has put a LoRA's `scale` back to 1, and the
script may have switched adapters. So the block's adapters are set as they were, for that run.
"""

from __future__ import annotations

import inspect
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

from placement.errors import StateError
from placement.runtime.libraries import peft, torch_private


def turn_on(model: Any) -> None:
    """Not reentrant, as that would cut the gradient wherever the inputs are frozen."""
    if not hasattr(model, "enable_gradient_checkpointing"):
        model.gradient_checkpointing_enable({"use_reentrant": False})
        for module in model.modules():
            if "_gradient_checkpointing_func" in vars(module):
                vars(module)["_gradient_checkpointing_func"] = _checkpoint
    elif inspect.signature(model.enable_gradient_checkpointing).parameters:
        model.enable_gradient_checkpointing(_checkpoint)
    else:  # diffusers 0.32 takes no function.
        model.enable_gradient_checkpointing()
        model.register_forward_pre_hook(_refuse_a_scale, with_kwargs=True)


def _checkpoint(block: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """transformers gives a layer's bound `__call__`, in a partial, and diffusers the layer."""
    call = getattr(block, "func", block)
    module = getattr(call, "__self__", call)
    if torch.compiler.is_compiling() or not isinstance(module, nn.Module):
        return checkpoint(block, *args, use_reentrant=False, **kwargs)
    settings = peft.AdapterSettings(module)

    def run(*args: Any, **kwargs: Any) -> Any:
        if not torch_private.in_backward():
            return block(*args, **kwargs)
        with settings.restored():
            return block(*args, **kwargs)

    return checkpoint(run, *args, use_reentrant=False, **kwargs)


def _refuse_a_scale(model: nn.Module, _: object, kwargs: Mapping[str, Any]) -> None:
    for key, options in kwargs.items():
        is_scaled = key.endswith("attention_kwargs") and (options or {}).get("scale", 1) != 1
        if is_scaled and torch.is_grad_enabled():
            raise StateError(
                "a LoRA's scale would be lost under gradient checkpointing, which the plan turns "
                "on. Upgrade diffusers to 0.33, or set workload.gradient_checkpointing to false."
            )
