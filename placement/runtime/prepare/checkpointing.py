"""Gradient checkpointing that gives the gradients of a run without it.

A block is run again in backward. By then diffusers has put a LoRA's `scale` back to 1, and the
script may have switched adapters. So the block's adapters are set as they were, for that run.
"""

from __future__ import annotations

import contextlib
import copy
import inspect
import weakref
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

from placement.errors import StateError
from placement.runtime.libraries import peft, torch_private, wrappers

_LIBRARIES = ("placement.", "torch.", "diffusers.", "transformers.", "peft.", "accelerate.")


def turn_on(model: Any) -> None:
    """Not reentrant, as that would cut the gradient wherever the inputs are frozen."""
    if not hasattr(model, "enable_gradient_checkpointing"):
        model.gradient_checkpointing_enable({"use_reentrant": False})
        for module in model.modules():
            if "_gradient_checkpointing_func" in vars(module):
                vars(module)["_gradient_checkpointing_func"] = _checkpoint
    elif any(cls.__name__ == "ChromaTransformer2DModel" for cls in type(model).__mro__):
        model.enable_gradient_checkpointing(_ChromaCheckpoint())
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
    layers = list(module.modules())
    if any(map(_has_a_hook_of_the_script, layers)):  # It must not see a second forward.
        return block(*args, **kwargs)
    settings = _Settings(layers)

    def run(*args: Any, **kwargs: Any) -> Any:
        if not torch_private.in_backward():
            return block(*args, **kwargs)
        with settings.restored():
            return block(*args, **kwargs)

    return checkpoint(run, *args, use_reentrant=False, **kwargs)


class _ChromaCheckpoint:
    """Under checkpointing, diffusers gives Chroma's mask to its double blocks and no others.

    So the single blocks, which come after those, get the last mask that was seen.
    """

    def __init__(self) -> None:
        self._mask: torch.Tensor | None = None

    def __call__(self, block: nn.Module, *args: Any, **kwargs: Any) -> Any:
        if "Single" not in type(wrappers.unwrapped(block)).__name__:
            self._mask = args[4] if len(args) > 4 else kwargs.get("attention_mask")
        elif len(args) == 3:
            kwargs.setdefault("attention_mask", self._mask)
        return _checkpoint(block, *args, **kwargs)


def _has_a_hook_of_the_script(layer: nn.Module) -> bool:
    authors = [str(getattr(hook, "__module__", "")) for hook in torch_private.forward_hooks(layer)]
    return any(not author.startswith(_LIBRARIES) for author in authors)


class _Settings:
    """The switches and scales of a block's adapters, at the moment that it is built.

    An adapter is a layer of PEFT's, or the object whose method has replaced a layer's `forward`,
    as in sd-scripts. That may keep its settings in a network that it refers to weakly.
    """

    def __init__(self, layers: Iterable[nn.Module]) -> None:
        adapters: list[object] = []
        for layer in layers:
            if peft.is_adapter_layer(layer):
                adapters.append(layer)
            owner = getattr(vars(layer).get("forward"), "__self__", None)
            if isinstance(owner, nn.Module):
                networks = [v() for v in vars(owner).values() if isinstance(v, weakref.ref)]
                adapters += [owner, *(each for each in networks if isinstance(each, nn.Module))]
        self._values = []
        for fields in map(vars, adapters):
            for key, value in fields.items():
                if key in ("scaling", "_active_adapter"):
                    self._values.append((fields, key, copy.copy(value)))
                elif isinstance(value, int | float | torch.Tensor):
                    self._values.append((fields, key, value))

    @contextlib.contextmanager
    def restored(self) -> Iterator[None]:
        present = [fields[key] for fields, key, _ in self._values]
        try:
            for fields, key, value in self._values:
                fields[key] = value
            yield
        finally:
            for (fields, key, _), value in zip(self._values, present, strict=True):
                fields[key] = value


def _refuse_a_scale(model: nn.Module, _: object, kwargs: Mapping[str, Any]) -> None:
    for key, options in kwargs.items():
        is_scaled = key.endswith("attention_kwargs") and (options or {}).get("scale", 1) != 1
        if is_scaled and torch.is_grad_enabled():
            raise StateError(
                "a LoRA's scale would be lost under gradient checkpointing, which the plan turns "
                "on. Upgrade diffusers to 0.33, or set workload.gradient_checkpointing to false."
            )
