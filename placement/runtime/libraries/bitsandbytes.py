"""bitsandbytes: state that lives beside the weight, and how to compute it again."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch

Read = Callable[[str], torch.Tensor | None]


def _derives(value: object, *names: str) -> bool:
    return any(
        base.__name__ in names and base.__module__.startswith("bitsandbytes")
        for base in type(value).__mro__
    )


def is_weight(tensor: object) -> bool:
    return _derives(tensor, "Int8Params", "Params4bit")


def is_state(value: object) -> bool:
    """Whether this is one of the plain objects in which a layer keeps tensors."""
    return type(value).__name__ in ("MatmulLtState", "QuantState")


def is_paged(tensor: torch.Tensor) -> bool:
    """Paged optimizer state is managed memory, which the driver moves."""
    return bool(getattr(tensor, "is_paged", False))


def quantise_if_pending(weight: Any) -> None:
    """Do what the weight's first `.to()` would, since the mover never calls that."""
    if _derives(weight, "Params4bit"):
        pending = not weight.bnb_quantized
    else:
        pending = is_weight(weight) and weight.is_floating_point() and not weight.has_fp16_weights
    if pending and not weight.is_meta:
        weight.requires_grad_(False)
        weight._quantize(weight.device)


def reproduce(
    layer: Any, weight: Any, value: torch.Tensor, read: Read
) -> list[tuple[torch.Tensor, torch.Tensor | None]]:
    """Pair each tensor of a quantised weight with its value, from a checkpoint of either kind."""
    from bitsandbytes import functional

    if _derives(weight, "Int8Params"):
        scale = weight.SCB if weight.SCB is not None else layer.state.SCB
        if value.dtype == torch.int8:
            return [(weight, value), (scale, read("SCB"))]
        data, scales, _ = functional.int8_vectorwise_quant(value.contiguous().half())
        return [(weight, data), (scale, scales)]
    state = weight.quant_state
    if (packed := read(f"weight.quant_state.bitsandbytes__{state.quant_type}")) is not None:
        parts = ("absmax", "quant_map", "nested_absmax", "nested_quant_map")
        saved = {part: found for part in parts if (found := read(f"weight.{part}")) is not None}
        saved[f"quant_state.bitsandbytes__{state.quant_type}"] = packed
        data, fresh = value, functional.QuantState.from_dict(saved, value.device)
    else:
        data, fresh = functional.quantize_4bit(
            value.to(state.dtype).contiguous(),
            blocksize=state.blocksize,
            compress_statistics=state.nested,
            quant_type=state.quant_type,
            quant_storage=weight.dtype,
        )
    pairs = [(weight, data), (state.absmax, fresh.absmax), (state.code, fresh.code)]
    if state.nested and fresh.nested:
        pairs += [
            (state.offset, fresh.offset),
            (state.state2.absmax, fresh.state2.absmax),
            (state.state2.code, fresh.state2.code),
        ]
    return pairs


def logical_shape(weight: Any) -> tuple[int, ...] | None:
    """The shape that a packed 4-bit weight stands for."""
    state = getattr(weight, "quant_state", None)
    return None if state is None else tuple(state.shape)


def backward_node(layer: Any, output: torch.Tensor) -> Any:
    """The autograd node of a layer's product, made to read the weight when it runs.

    These nodes bypass saved-tensor hooks, and the 4-bit one would keep a view of the weight.
    """
    node: Any = output.grad_fn
    for _ in range(3):  # At most a reshape and a cast lie between.
        if node is None or hasattr(node, "state"):
            break
        node = node.next_functions[0][0] if node.next_functions else None
    if node is None or not hasattr(node, "state"):
        return None
    if _derives(layer.weight, "Params4bit") and node.tensors[1] is not None:
        node.tensors = (None, layer.weight)
    return node
