"""Finding the quantiser that a weight or a method belongs to. A new one is listed here."""

from __future__ import annotations

import torch
from torch import nn

from placement.runtime.libraries import torch_private
from placement.runtime.libraries.quantizers.base import Quantizer
from placement.runtime.libraries.quantizers.bitsandbytes import Bitsandbytes
from placement.runtime.libraries.quantizers.wrapped import AnyWrapper, Quanto, Torchao

# The first that owns a weight has it, so the most general comes last.
QUANTIZERS: tuple[Quantizer, ...] = (Bitsandbytes(), Torchao(), Quanto(), AnyWrapper())


def quantizer_of(weight: torch.Tensor | None) -> Quantizer | None:
    if weight is None or type(weight) in (nn.Parameter, torch.Tensor):
        return None
    return next((quantizer for quantizer in QUANTIZERS if quantizer.owns(weight)), None)


def is_quantised(tensor: torch.Tensor) -> bool:
    """Whether a weight is stored in a form that can neither learn nor be cast."""
    if quantizer := quantizer_of(tensor):
        return quantizer.is_packed(tensor)
    return tensor.itemsize == 1 or not (tensor.is_floating_point() or tensor.is_complex())


def has_payload_in_buffers(layer: nn.Module) -> bool:
    """Whether a layer's buffers are its quantised weight, as in ai-toolkit's and GPTQ's layers.

    Such a layer has packed data where its `weight` would be. Counters, indices and masks are not
    that: they are scalars, int64 or bool.
    """
    buffers = torch_private.own_buffers(layer)
    if not buffers or torch_private.own_parameters(layer).get("weight") is not None:
        return False
    found = (buffer for buffer in buffers.values() if buffer is not None and buffer.ndim)
    return any(b.dtype not in (torch.int64, torch.bool) and is_quantised(b) for b in found)


def shape_of(weight: torch.Tensor) -> tuple[int, ...]:
    """The shape that a weight stands for, however it is packed."""
    quantizer = quantizer_of(weight)
    return quantizer.shape_of(weight) if quantizer else tuple(weight.shape)


def is_quantisation_state(value: object) -> bool:
    return any(quantizer.is_state(value) for quantizer in QUANTIZERS)


def quantize(layer: nn.Linear, method: str) -> nn.Module:
    """Quantise a layer as a value of `workload.quantize` says. Return the layer to use."""
    quantizer = next(quantizer for quantizer in QUANTIZERS if method in quantizer.methods)
    return quantizer.quantize(layer, method)
