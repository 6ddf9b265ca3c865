"""Finding the quantiser that a weight or a method belongs to. A new one is listed here."""

from __future__ import annotations

from collections.abc import Iterable

import torch
from torch import nn

from placement.runtime.libraries import torch_parallel, torch_private
from placement.runtime.libraries.quantizers.base import Quantizer
from placement.runtime.libraries.quantizers.bitsandbytes import Bitsandbytes
from placement.runtime.libraries.quantizers.packed import AsStored
from placement.runtime.libraries.quantizers.wrapped import AnyWrapper, Quanto, Torchao

# The first that owns a weight has it, so the most general comes last.
QUANTIZERS: tuple[Quantizer, ...] = (AsStored(), Bitsandbytes(), Torchao(), Quanto(), AnyWrapper())
_SMALLEST_PAYLOAD = 256


def quantizer_of(weight: torch.Tensor | None) -> Quantizer | None:
    if weight is None or type(weight) in (nn.Parameter, torch.Tensor):
        return None
    if torch_parallel.is_dtensor(weight):
        return None
    return next((quantizer for quantizer in QUANTIZERS if quantizer.owns(weight)), None)


def is_quantized(tensor: torch.Tensor) -> bool:
    """Whether a weight is stored in a form that can neither learn nor be cast."""
    if quantizer := quantizer_of(tensor):
        return quantizer.is_packed(tensor)
    return tensor.itemsize == 1 or not (tensor.is_floating_point() or tensor.is_complex())


def is_payload(layer: nn.Module, buffer: torch.Tensor | None) -> bool:
    """Whether a buffer is packed data in the place of a `weight`, as in ai-toolkit's layers.

    A forward may write a buffer and leave no trace, so statistics and counters must never pass for
    that. They are floating-point, int64, bool or small.
    """
    if buffer is None or torch_private.own_weight(layer) is not None:
        return False
    is_packed = is_quantized(buffer) and buffer.dtype not in (torch.int64, torch.bool)
    return is_packed and buffer.nbytes >= _SMALLEST_PAYLOAD


def has_payload_in_buffers(layer: nn.Module) -> bool:
    return any(is_payload(layer, buffer) for buffer in torch_private.own_buffers(layer).values())


def shape_of(weight: torch.Tensor) -> tuple[int, ...]:
    """The shape that a weight stands for, however it is packed."""
    quantizer = quantizer_of(weight)
    return quantizer.shape_of(weight) if quantizer else tuple(weight.shape)


def is_quantization_state(value: object) -> bool:
    return any(quantizer.is_state(value) for quantizer in QUANTIZERS)


def has_quantized_weights(modules: Iterable[nn.Module]) -> bool:
    for module in modules:
        parameters = torch_private.own_parameters(module).values()
        is_packed = any(is_quantized(weight) for weight in parameters if weight is not None)
        if is_packed or has_payload_in_buffers(module):
            return True
    return False


def quantizer_for(method: str) -> Quantizer:
    """The one that carries out a value of `workload.quantize`."""
    return next(quantizer for quantizer in QUANTIZERS if method in quantizer.methods)
