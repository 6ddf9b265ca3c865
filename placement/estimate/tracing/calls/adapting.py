"""What some denoisers need before they run on the meta device. Only a traced copy is changed."""

from __future__ import annotations

import functools
import inspect
import types
from collections.abc import Callable
from typing import Any

import torch
from torch import nn
from torch.overrides import TorchFunctionMode

from placement.runtime.libraries.torch_private import tree_leaves


def adapt_to_meta(model: Any) -> None:
    """Give a model the values that its shapes depend on, which meta tensors do not have."""
    for layer in model.modules():
        _let_it_set_autocast(layer)
        name = type(layer).__name__
        if name == "MoEGate":
            layer.register_forward_hook(_choose_experts_in_turn)
        elif name == "SwiGLUExperts":
            layer.register_forward_pre_hook(_share_tokens_evenly)
        elif name == "HiDreamImageTransformer2DModel":
            layer.patchify = functools.partial(_patchify_with_sizes, layer)
        elif name == "AlphaBlender":
            layer.to("meta")  # It makes its weight on the host, whatever the default device.


def _choose_experts_in_turn(gate: Any, _: Any, output: Any) -> Any:
    chosen, *others = output
    in_turn = torch.arange(chosen.numel(), device="cpu") % gate.n_routed_experts
    return in_turn.view(chosen.shape), *others


def _share_tokens_evenly(_: Any, arguments: Any) -> Any:
    tokens, counts = arguments
    return tokens, torch.full(counts.shape, len(tokens) // len(counts), device="cpu")


def _patchify_with_sizes(model: Any, latents: torch.Tensor) -> Any:
    tokens, masks, _, positions = type(model).patchify(model, latents)
    grid = [side // model.config.patch_size for side in latents.shape[2:]]
    return tokens, masks, torch.tensor([grid] * len(latents), device="cpu"), positions


class _FullPrecision(TorchFunctionMode):
    """Gives an fp32 result back its dtype, which a trace's own autocast may have lowered."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        if getattr(func, "__name__", "") not in ("einsum", "matmul", "__matmul__"):
            return result
        dtypes = {leaf.dtype for leaf in tree_leaves(args) if isinstance(leaf, torch.Tensor)}
        return result.float() if dtypes == {torch.float32} else result


class _TorchWithMetaAutocast:
    """Stands for `torch` in a function that turns autocast off, which torch refuses for `meta`."""

    def __getattr__(self, name: str) -> Any:
        return getattr(torch, name)

    def autocast(self, *_: Any, **__: Any) -> _FullPrecision:
        return _FullPrecision()

    @property
    def amp(self) -> Any:
        return types.SimpleNamespace(**vars(torch.amp) | {"autocast": _amp_autocast})


def _amp_autocast(device_type: str, *args: Any, **kwargs: Any) -> Any:
    is_meta = device_type == "meta"
    return _FullPrecision() if is_meta else torch.amp.autocast(device_type, *args, **kwargs)


def _let_it_set_autocast(layer: nn.Module) -> None:
    """Give the layer its own copy of each method that does so, itself or through a helper."""
    for name, method in vars(type(layer)).items():
        if inspect.isfunction(method) and _sets_autocast(inspect.unwrap(method)):
            setattr(layer, name, types.MethodType(_copy_of(inspect.unwrap(method)), layer))
        elif isinstance(method, staticmethod) and _names_autocast(method.__func__, or_amp=True):
            setattr(layer, name, _copy_of(method.__func__))
    processor = getattr(layer, "processor", None)
    kind = type(processor)
    if processor is not None and _names_autocast(kind.__call__, or_amp=True):
        # Python looks for `__call__` on the class, so an attention processor gets its own class.
        processor.__class__ = type(kind.__name__, (kind,), {"__call__": _copy_of(kind.__call__)})


def _names_in(code: types.CodeType) -> set[str]:
    inner = (each for each in code.co_consts if isinstance(each, types.CodeType))
    return set(code.co_names).union(*map(_names_in, inner))


def _names_autocast(value: object, or_amp: bool = False) -> bool:
    names = _names_in(value.__code__) if inspect.isfunction(value) else set()
    return "autocast" in names and (or_amp or "amp" not in names)


def _helpers(function: Any) -> dict[str, Any]:
    used = {name: function.__globals__.get(name) for name in _names_in(function.__code__)}
    return {name: value for name, value in used.items() if _names_autocast(value)}


def _sets_autocast(function: Any) -> bool:
    return _names_autocast(function) or bool(_helpers(function))


def _copy_of(function: Any) -> Callable[..., Any]:
    helpers = {name: _copy_of(helper) for name, helper in _helpers(function).items()}
    names = function.__globals__ | helpers | {"torch": _TorchWithMetaAutocast()}
    code, defaults, closure = function.__code__, function.__defaults__, function.__closure__
    return types.FunctionType(code, names, argdefs=defaults, closure=closure)
