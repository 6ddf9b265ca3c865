"""Weights that are wrapper subclasses: torchao's, optimum-quanto's, and any other library's."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable
from typing import Any

import torch
from torch import nn

from placement.plan.quantization import FP8
from placement.runtime.libraries.quantizers.base import Pairs, Quantizer, Read, in_pieces
from placement.runtime.libraries.subclasses import is_wrapper, payload


class AnyWrapper(Quantizer):
    """A wrapper of an unknown library. It is refilled only from a quantised checkpoint."""

    def owns(self, weight: torch.Tensor) -> bool:
        # FSDP's sharded parameters are wrappers too, and they do learn.
        return is_wrapper(weight) and not hasattr(weight, "device_mesh")

    def method_of(self, weight: Any) -> str:
        """Whatever a wrapper holds, it is dequantised into a copy, as `fp8` is."""
        return FP8

    def is_packed_for_cpu(self, weight: Any) -> bool:
        """torchao calls such a layout opaque."""
        return type(weight).__name__.endswith("OpaqueTensor")

    def reproduce(
        self, layer: Any, key: str, weight: Any, value: torch.Tensor | None, read: Read
    ) -> Pairs:
        if value is None:  # optimum-quanto saves the inner tensors under keys of their own.
            return [(inner, read(f"{key}.{name}")) for name, inner in payload(weight)]
        if not is_wrapper(value):
            value = self.quantize_like(layer, weight, value.to(weight.dtype))
        values = {} if value is None else dict(payload(value))
        return [(inner, values.get(name)) for name, inner in payload(weight)]

    def quantize_like(self, layer: Any, weight: Any, value: torch.Tensor) -> Any:
        """A wrapper of `value`, made as `weight` was made, or `None` if that is not known."""
        return None


_BY_ROW = ["qdata", "scale"]


def _fp8_config() -> Callable[[], Any]:
    """What makes torchao's settings. PEFT calls it to quantise again after a merge."""
    from torchao.quantization import Float8WeightOnlyConfig

    return functools.partial(Float8WeightOnlyConfig, set_inductor_config=False)


class Torchao(AnyWrapper):
    methods = (FP8,)
    library = "torchao"

    def owns(self, weight: torch.Tensor) -> bool:
        return type(weight).__name__ in ("Int8Tensor", "Float8Tensor") and is_wrapper(weight)

    def quantize(self, layer: nn.Linear, method: str) -> nn.Module:
        from torchao.quantization import quantize_

        layer.weight.requires_grad_(False)
        quantize_(layer, _fp8_config()())
        return layer

    def dequantize(self, layer: Any) -> torch.Tensor:
        values: torch.Tensor = layer.weight.dequantize()
        return values

    def tell_peft(self, model: Any, method: str) -> None:
        model.hf_quantizer.quantization_config.get_apply_tensor_subclass = _fp8_config()

    def convert_lora(self, wrapper: Any, method: str) -> None:
        from peft.tuners.lora.torchao import TorchaoLoraLinear

        wrapper.__class__ = TorchaoLoraLinear
        wrapper.get_apply_tensor_subclass = _fp8_config()

    def reproduce(
        self, layer: Any, key: str, weight: Any, value: torch.Tensor | None, read: Read
    ) -> Pairs:
        is_by_row = list(weight.block_size) == [1, weight.shape[-1]]
        parts = dict(payload(weight))
        if value is None or is_wrapper(value) or not is_by_row or list(parts) != _BY_ROW:
            return super().reproduce(layer, key, weight, value, read)

        def quantize(rows: torch.Tensor) -> list[torch.Tensor]:
            made = self.quantize_like(layer, weight, rows.to(weight.dtype))
            return [getattr(made, name) for name in _BY_ROW]

        return list(zip(parts.values(), in_pieces(value, quantize), strict=True))

    def quantize_like(self, layer: Any, weight: Any, value: torch.Tensor) -> Any:
        from torchao.quantization import PerGroup, PerRow, PerTensor

        block = list(weight.block_size)
        if block == list(weight.shape):
            options = {"granularity": PerTensor()}
        elif block[-1] == weight.shape[-1]:
            options = {"granularity": PerRow()}
        else:
            options = {"granularity": PerGroup(block[-1])}
        if type(weight).__name__ == "Float8Tensor":
            options["float8_dtype"] = weight.qdata.dtype
        return type(weight).from_hp(value, **options)


class Quanto(AnyWrapper):
    saves_by_exact_class = True

    def owns(self, weight: torch.Tensor) -> bool:
        return type(weight).__module__.startswith("optimum.quanto") and is_wrapper(weight)

    def is_packed_for_cpu(self, weight: Any) -> bool:
        """Its bf16 int4 weights are packed in bytes for the CPU, and in words for CUDA."""
        is_int4 = type(weight).__name__.startswith("TinyGemm")
        return is_int4 and any(inner.dtype == torch.uint8 for _, inner in payload(weight))

    def quantize_like(self, layer: Any, weight: Any, value: torch.Tensor) -> Any:
        from optimum.quanto import quantize_weight

        options = {"qtype": layer.weight_qtype, "axis": 0}
        if "optimizer" in inspect.signature(quantize_weight).parameters:  # Up to 0.2.4.
            group_size = layer.weight_group_size
            return quantize_weight(
                value, group_size=group_size, optimizer=layer.optimizer, **options
            )
        if layer.weight_qtype.bits == 8:
            return quantize_weight(value, scale=layer.optimizer(value, **options), **options)
        options["group_size"] = layer.weight_group_size
        scale, shift = layer.optimizer(value, **options)
        return quantize_weight(value, scale=scale, shift=shift, **options)
