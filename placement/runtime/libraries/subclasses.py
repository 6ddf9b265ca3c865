"""Wrapper subclasses, such as torchao's and optimum-quanto's quantised weights.

A wrapper has a shape and a device but no memory: its payload is the tensors in its attributes.
Those are moved like any others, and the wrapper is then told its new device. Unlike
`swap_tensors`, this works while weak references or an autograd graph exist.
"""

from __future__ import annotations

import functools
from collections.abc import Iterator
from typing import Any

import torch

from placement.runtime.libraries.bitsandbytes import Read


@functools.cache
def _is_wrapper_class(cls: Any) -> bool:
    return cls.__torch_dispatch__ is not torch.Tensor.__torch_dispatch__


def is_wrapper(tensor: torch.Tensor) -> bool:
    return _is_wrapper_class(type(tensor))


def relabel(wrapper: torch.Tensor, device: torch.device) -> None:
    """Make a wrapper report `device`."""
    with torch._C.DisableTorchFunctionSubclass():
        wrapper.data = torch.Tensor._make_wrapper_subclass(
            type(wrapper),
            wrapper.shape,
            strides=wrapper.stride(),
            storage_offset=wrapper.storage_offset(),
            dtype=wrapper.dtype,
            device=device,
        )


def payload(wrapper: torch.Tensor, prefix: str = "") -> Iterator[tuple[str, torch.Tensor]]:
    for name, inner in vars(wrapper).items():
        if isinstance(inner, torch.Tensor) and is_wrapper(inner):
            yield from payload(inner, f"{prefix}{name}.")
        elif isinstance(inner, torch.Tensor):
            yield prefix + name, inner


def reproduce(
    layer: Any, key: str, wrapper: Any, value: torch.Tensor | None, read: Read
) -> list[tuple[torch.Tensor, torch.Tensor | None]]:
    """Pair each inner tensor with its value, from a checkpoint of either kind."""
    if value is None:  # optimum-quanto saves the inner tensors under keys of their own.
        return [(inner, read(f"{key}.{name}")) for name, inner in payload(wrapper)]
    fresh = value if is_wrapper(value) else _quantise(layer, wrapper, value.to(wrapper.dtype))
    values = {} if fresh is None else dict(payload(fresh))
    return [(inner, values.get(name)) for name, inner in payload(wrapper)]


def _quantise(layer: Any, like: Any, value: torch.Tensor) -> Any:
    kind = type(like).__name__
    if kind in ("Int8Tensor", "Float8Tensor"):
        from torchao.quantization import PerGroup, PerRow, PerTensor

        block = list(like.block_size)
        granularity = PerRow() if block[-1] == like.shape[-1] else PerGroup(block[-1])
        options = {"granularity": PerTensor() if block == list(like.shape) else granularity}
        if kind == "Float8Tensor":
            options["float8_dtype"] = like.qdata.dtype
        return type(like).from_hp(value, **options)
    if type(like).__module__.startswith("optimum.quanto"):
        from optimum.quanto import quantize_weight

        options = {"qtype": layer.weight_qtype, "axis": 0}
        if layer.weight_qtype.bits == 8:
            return quantize_weight(value, scale=layer.optimizer(value, **options), **options)
        options["group_size"] = layer.weight_group_size
        scale, shift = layer.optimizer(value, **options)
        return quantize_weight(value, scale=scale, shift=shift, **options)
    return None
