"""The arithmetic of one operator, by the formulas of torch's own `FlopCounterMode`."""

from __future__ import annotations

from typing import Any

import torch
from torch.utils import flop_counter

from placement.runtime.libraries import torch_private


def flops_of(func: Any, args: Any, kwargs: Any, result: Any) -> int:
    """Products of matrices, convolutions and attention count. Everything else is 0."""
    operator = func.overloadpacket
    # Torch has no formula for the attention that a trace runs, so it counts as a GPU's does.
    if operator is torch_private.FUSED_ATTENTION:
        return int(flop_counter.sdpa_flop_count(*_attention_shapes(*args[:3])))
    if operator is torch_private.FUSED_ATTENTION_BACKWARD:
        shapes = _attention_shapes(*args[1:4])
        return int(flop_counter.sdpa_backward_flop_count(args[0].shape, *shapes))
    formula = flop_counter.flop_registry.get(operator)
    return int(formula(*args, **kwargs, out_val=result)) if formula else 0


def _attention_shapes(*tensors: torch.Tensor) -> list[tuple[int, ...]]:
    """A key that several heads share is multiplied once for each of them."""
    batch, heads = tensors[0].shape[:2]
    return [(batch, heads, *tensor.shape[2:]) for tensor in tensors]
