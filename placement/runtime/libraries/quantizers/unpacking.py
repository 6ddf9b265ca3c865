"""The values of a weight that a checkpoint has in fp8, or in one of GGUF's quantised types.

A *packing* is the name of that type. `qdata` has the stored values, or for GGUF the blocks' bytes.
A `scale` is flat, with one value for the whole weight or one for each row.
"""

from __future__ import annotations

import math
from collections.abc import Callable

import torch

from placement.checkpoints.packings import is_gguf
from placement.plan.quantization import UNPACKED_AT_ONCE


def block_of(packing: str) -> tuple[int, int]:
    """How many values are packed together, and how many elements of `qdata` they take."""
    if not is_gguf(packing):
        return 1, 1
    import gguf

    values, nbytes = gguf.GGML_QUANT_SIZES[gguf.GGMLQuantizationType[packing]]
    return values, nbytes


def byte_shape(packing: str, shape: tuple[int, ...]) -> tuple[int, ...]:
    """The shape of `qdata`. It keeps the weight's rows, if those are whole blocks."""
    values, units = block_of(packing)
    if not shape:
        return shape
    if shape[-1] % values:
        return (math.prod(shape) // values, units)
    return (*shape[:-1], shape[-1] // values * units)


def gguf_kernel(packing: str) -> Callable[..., torch.Tensor] | None:
    """diffusers' way to unpack this type on any device, if it has one."""
    import gguf
    from diffusers.quantizers.gguf.utils import dequantize_functions

    kernel: Callable[..., torch.Tensor] | None
    kernel = dequantize_functions.get(gguf.GGMLQuantizationType[packing])
    return kernel


def unpack(
    packing: str,
    qdata: torch.Tensor,
    scale: torch.Tensor | None,
    shape: tuple[int, ...],
    dtype: torch.dtype,
) -> torch.Tensor:
    """Each value is worked out in fp32 and rounded once, a piece at a time."""
    if scale is None and not is_gguf(packing):
        return qdata.to(dtype, copy=True).view(shape)
    weight = torch.empty(shape, dtype=dtype, device=qdata.device)
    if not weight.numel():
        return weight
    if scale is not None:
        _unpack_scaled(qdata, scale, weight)
    else:
        _unpack_blocks(packing, qdata, weight)
    return weight


def _unpack_scaled(qdata: torch.Tensor, scale: torch.Tensor, weight: torch.Tensor) -> None:
    count = len(weight) if weight.ndim else 1
    rows, stored = weight.view(count, -1), qdata.reshape(count, -1)
    scales = scale.float().expand(count).unsqueeze(1)
    step = max(1, UNPACKED_AT_ONCE // rows.shape[1])
    for first in range(0, count, step):
        part = slice(first, first + step)
        rows[part].copy_(stored[part].to(torch.float32, copy=True).mul_(scales[part]))


def _unpack_blocks(packing: str, qdata: torch.Tensor, weight: torch.Tensor) -> None:
    kernel, (values, nbytes) = gguf_kernel(packing), block_of(packing)
    if kernel is None:
        raise ValueError(f"diffusers cannot unpack {packing}")
    rows, blocks = weight.view(-1, values), qdata.reshape(-1, nbytes)
    step = UNPACKED_AT_ONCE // values
    for first in range(0, len(blocks), step):
        part = slice(first, first + step)
        rows[part].copy_(kernel(blocks[part], values, nbytes, torch.float32))
