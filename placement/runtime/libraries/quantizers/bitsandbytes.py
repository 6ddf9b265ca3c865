"""bitsandbytes' int8 and 4-bit weights, whose scales live beside them in plain objects."""

from __future__ import annotations

import copy
import math
from collections.abc import Iterator
from typing import Any

import attrs
import torch
from torch import nn

from placement.plan.quantization import INT8, NF4
from placement.runtime.libraries.quantizers.base import Pairs, Quantizer, Read, in_pieces

# Inputs this large are multiplied in 16 bits. It is the default in diffusers and transformers.
_OUTLIERS_FROM = 6.0


def _is_a(weight: object, class_name: str) -> bool:
    return any(
        base.__name__ == class_name and base.__module__.startswith("bitsandbytes")
        for base in type(weight).__mro__
    )


def unpack_4bit(packed: torch.Tensor, state: Any) -> torch.Tensor:
    """With AVX-512, bitsandbytes 0.49 takes the wrong scales unless each row begins a block."""
    from bitsandbytes import functional

    count, in_blocks = math.prod(state.shape), copy.copy(state)
    width = count if count % state.blocksize else state.blocksize
    in_blocks.shape = torch.Size((count // width, width))
    values: torch.Tensor = functional.dequantize_4bit(packed, in_blocks)
    return values.reshape(state.shape)


def _is_4bit(weight: object) -> bool:
    return _is_a(weight, "Params4bit")


class Bitsandbytes(Quantizer):
    methods = (INT8, NF4)
    library = "bitsandbytes"
    bypasses_saved_tensor_hooks = True

    def owns(self, weight: torch.Tensor) -> bool:
        return _is_4bit(weight) or _is_a(weight, "Int8Params")

    def method_of(self, weight: Any) -> str:
        return NF4 if _is_4bit(weight) else INT8

    def is_packed(self, weight: Any) -> bool:
        return not getattr(weight, "has_fp16_weights", False)

    def is_packed_for_cpu(self, weight: Any) -> bool:
        """A 4-bit layer repacks its weight when it first runs on a CPU that has AVX-512 BF16."""
        return bool(getattr(getattr(weight, "quant_state", None), "packing_format_for_cpu", False))

    def shape_of(self, weight: Any) -> tuple[int, ...]:
        state = getattr(weight, "quant_state", None)
        return tuple(weight.shape if state is None else state.shape)

    def is_state(self, value: object) -> bool:
        return type(value).__name__ in ("MatmulLtState", "QuantState")

    def finish(self, weight: Any) -> None:
        if _is_4bit(weight):
            pending = not weight.bnb_quantized
        else:
            pending = weight.is_floating_point() and not weight.has_fp16_weights
        if pending and not weight.is_meta:
            weight.requires_grad_(False)
            weight._quantize(weight.device)

    def quantize(self, layer: nn.Linear, method: str) -> nn.Module:
        import bitsandbytes as bnb

        from placement.runtime.libraries.quantizers.int8_layer import Linear8bitLt

        sizes = (layer.in_features, layer.out_features, layer.bias is not None)
        values = layer.weight.detach()
        if method == NF4:
            options = {"quant_type": "nf4", "compress_statistics": False}
            new = bnb.nn.Linear4bit(*sizes, values.dtype, device="meta", **options)
            new.weight = bnb.nn.Params4bit(values, requires_grad=False, module=new, **options)
        else:
            new = Linear8bitLt(
                *sizes, has_fp16_weights=False, threshold=_OUTLIERS_FROM, device="meta"
            )
            new.weight = bnb.nn.Int8Params(values, requires_grad=False, has_fp16_weights=False)
        new.bias = layer.bias
        new.weight._quantize(values.device)
        quantized: nn.Module = new.train(layer.training)
        return quantized

    def dequantize(self, layer: Any) -> torch.Tensor:
        from bitsandbytes import functional

        weight = layer.weight
        values: torch.Tensor
        if _is_4bit(weight):
            values = unpack_4bit(weight.data, weight.quant_state)
        else:
            values = functional.int8_vectorwise_dequant(weight.data, _int8_scales(layer, weight))
        return values

    def tell_peft(self, model: Any, method: str) -> None:
        setattr(model, "is_loaded_in_4bit" if method == NF4 else "is_loaded_in_8bit", True)

    def convert_lora(self, wrapper: Any, method: str) -> None:
        from peft.tuners.lora import bnb

        wrapper.__class__ = bnb.Linear4bit if method == NF4 else bnb.Linear8bitLt

    def reproduce(
        self, layer: Any, key: str, weight: Any, value: torch.Tensor | None, read: Read
    ) -> Pairs:
        if value is None:
            return []
        if _is_4bit(weight):
            return _reproduce_4bit(weight, value, read)
        return _reproduce_int8(layer, weight, value, read)

    def backward_node(self, layer: Any, output: torch.Tensor) -> Any:
        node: Any = output.grad_fn
        for _ in range(3):  # At most a reshape and a cast lie between.
            if node is None or hasattr(node, "state"):
                break
            node = node.next_functions[0][0] if node.next_functions else None
        if node is None or not hasattr(node, "state"):
            return None
        if _is_4bit(layer.weight) and node.tensors[1] is not None:
            node.tensors = _LateTensors(layer.weight, node.tensors[1].shape)
        return node


@attrs.frozen(eq=False)
class _LateTensors:
    """Stands in for the pair that a 4-bit node keeps, which ends in a view of its weight's memory.

    This makes the view when backward unpacks the pair, from wherever the weight is by then. Its
    shape matters: releases up to 0.49 pass `weight.t()`, and take that to mean a transposed matrix.
    """

    weight: torch.Tensor
    shape: torch.Size

    def __iter__(self) -> Iterator[torch.Tensor | None]:
        return iter((None, self.weight.data.view(self.shape)))


def _int8_scales(layer: Any, weight: Any) -> Any:
    """The first forward moves them from the weight to the layer's state."""
    return weight.SCB if weight.SCB is not None else layer.state.SCB


def _reproduce_int8(layer: Any, weight: Any, value: torch.Tensor, read: Read) -> Pairs:
    from bitsandbytes import functional

    scales = _int8_scales(layer, weight)
    if value.dtype == torch.int8:
        return [(weight, value), (scales, read("SCB"))]
    data, fresh_scales = in_pieces(
        value, lambda rows: functional.int8_vectorwise_quant(rows.contiguous().half())[:2]
    )
    return [(weight, data), (scales, fresh_scales)]


def _reproduce_4bit(weight: Any, value: torch.Tensor, read: Read) -> Pairs:
    from bitsandbytes import functional

    state = weight.quant_state
    packed_key = f"quant_state.bitsandbytes__{state.quant_type}"
    if read(f"weight.{packed_key}") is not None:
        parts = (packed_key, "absmax", "quant_map", "nested_absmax", "nested_quant_map")
        saved = {part: found for part in parts if (found := read(f"weight.{part}")) is not None}
        data, fresh = value, functional.QuantState.from_dict(saved, value.device)
    else:
        data, fresh = _quantize_4bit(value, state, weight.dtype)
    pairs = [(weight, data), (state.absmax, fresh.absmax), (state.code, fresh.code)]
    if state.nested and fresh.nested:
        pairs += [
            (state.offset, fresh.offset),
            (state.state2.absmax, fresh.state2.absmax),
            (state.state2.code, fresh.state2.code),
        ]
    return pairs


def _quantize_4bit(value: torch.Tensor, like: Any, storage: torch.dtype) -> tuple[Any, Any]:
    """The packed data, and a state that has its tensors."""
    from bitsandbytes import functional

    states = []

    def quantize(part: torch.Tensor) -> list[torch.Tensor]:
        data, state = functional.quantize_4bit(
            part.to(like.dtype).contiguous(),
            blocksize=like.blocksize,
            compress_statistics=like.nested,
            quant_type=like.quant_type,
            quant_storage=storage,
        )
        states.append(state)
        return [data, state.absmax]

    # Nested scales depend on the mean of them all.
    if like.nested or value.numel() % like.blocksize:
        return quantize(value)[0], states[0]
    data, states[0].absmax = in_pieces(value.reshape(-1, like.blocksize), quantize)
    return data, states[0]
