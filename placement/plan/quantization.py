"""The kinds of quantisation that a plan can name, and the bytes that each takes.

A new kind has two more homes, which need torch: `estimate/tracing/kernels.py` for its temporaries,
and `runtime/libraries/quantizers/` for its live weights.
"""

from __future__ import annotations

import math
from collections.abc import Sequence

INT8, FP8, NF4 = "int8", "fp8", "nf4"
NONE = "none"

LIBRARIES = {INT8: "bitsandbytes", FP8: "torchao or optimum-quanto", NF4: "bitsandbytes"}
"""Each method, and where a trainer gets it."""

UNPACKED_AT_ONCE = 1 << 24
"""A packed weight is unpacked so many values at a time, which bounds the temporaries."""

_SCALE_BYTES = 4
_NF4_BLOCK = 64
_GGUF_SCRATCH = 12
"""Bytes for each value, as the K-quants take in diffusers' kernels."""


def unpacking_bytes(is_gguf: bool, count: int, itemsize: int) -> int:
    """What one use of a packed weight takes: its values, and the temporaries of one piece."""
    return count * itemsize + min(count, UNPACKED_AT_ONCE) * (_GGUF_SCRATCH if is_gguf else 4)


def quantized_bytes(method: str, shape: Sequence[int]) -> int:
    """A linear layer's weight with its scales: one per block for nf4, and else one per row."""
    count = math.prod(shape)
    if method == NF4:
        return count // 2 + _SCALE_BYTES * count // _NF4_BLOCK
    return count + _SCALE_BYTES * shape[0]
