"""Making the meta device allocate as a GPU does: autocast, fused kernels and quantised layers."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any

import torch
from torch import nn
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from placement.models.trace_settings import TraceSettings
from placement.plan.quantization import FP8, NF4
from placement.runtime.libraries import torch_private
from placement.runtime.libraries.torch_private import tree_map_only

HALF = torch.bfloat16

# The part of CUDA's autocast lists that diffusion models reach.
_LOWERED = frozenset(
    """
    conv1d conv2d conv3d conv_transpose2d conv_transpose3d linear matmul __matmul__ mm bmm
    addmm baddbmm einsum scaled_dot_product_attention
    """.split()
)
_RAISED = frozenset(
    """
    layer_norm group_norm rms_norm pow __pow__ __rpow__ rsqrt exp log softplus softmax sum
    cumsum norm interpolate
    """.split()
)


class Kernels(TorchFunctionMode):
    """Autocast raises on the meta device, so its casts and its cache of weights are made here."""

    def __init__(self, settings: TraceSettings) -> None:
        super().__init__()
        self._autocast, self._gpu = settings.autocast, settings.gpu
        self._norms_in_any_layout = settings.channels_last_norm or not settings.gpu
        self._caches = not settings.frees_gradients
        self._casts: dict[int, torch.Tensor] = {}

    def __exit__(self, *details: Any) -> None:
        self._casts.clear()
        super().__exit__(*details)  # type: ignore[no-untyped-call]

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        name, kwargs = getattr(func, "__name__", ""), kwargs or {}
        if self._autocast and (name in _LOWERED or name in _RAISED):
            cast = self._lower if name in _LOWERED else _raise
            args, kwargs = tree_map_only(torch.Tensor, cast, (args, kwargs))
        if name == "scaled_dot_product_attention":
            return _attention(*args, **kwargs)
        if name == "rms_norm" and self._gpu:
            return _rms_norm(*args, **kwargs)
        if name == "group_norm" and is_channels_last(args[0]):
            x = args[0] if self._norms_in_any_layout else args[0].contiguous()
            return _group_norm(x, *args[1:], **kwargs)
        if name == "normalize" and self._autocast:
            return _normalize(*args, **kwargs)
        if name == "dropout" and kwargs.get("training") and kwargs.get("p"):
            return torch.native_dropout(args[0], kwargs["p"], True)[0]
        return func(*args, **kwargs)

    def _lower(self, tensor: torch.Tensor) -> torch.Tensor:
        if tensor.dtype != torch.float32:
            return tensor
        if not (self._caches and isinstance(tensor, nn.Parameter) and tensor.requires_grad):
            return tensor.to(HALF)
        if id(tensor) not in self._casts:
            self._casts[id(tensor)] = tensor.to(HALF)
        return self._casts[id(tensor)]


def _raise(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.float() if tensor.dtype == HALF else tensor


def _normalize(x: torch.Tensor, p: float = 2, dim: int = 1, **_: Any) -> torch.Tensor:
    norm: torch.Tensor = x.norm(p, dim, keepdim=True, dtype=torch.float32)
    return x / norm.clamp_min(1e-12).expand_as(x)


def _attention(
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    attn_mask: torch.Tensor | None = None,
    *_: Any,
    **__: Any,
) -> Any:
    """The meta device would build the whole matrix of scores, which no fused kernel does."""
    if attn_mask is not None:
        attn_mask = attn_mask.detach().to(query.dtype)
    return torch_private.fused_attention(query, key, value, attn_mask)


def _rms_norm(x: torch.Tensor, normalized_shape: Any, weight: Any = None, eps: Any = None) -> Any:
    if weight is not None and weight.dtype != x.dtype:
        return torch.rms_norm(x, normalized_shape, weight, eps)
    # Fused, it keeps what layer norm keeps: its input and a statistic per row.
    return torch.layer_norm(x.contiguous(), normalized_shape, weight)


def is_channels_last(x: torch.Tensor) -> bool:
    return x.is_contiguous(memory_format=torch.channels_last) and not x.is_contiguous()


def _group_norm(x: torch.Tensor, groups: int, weight: Any, bias: Any, eps: float) -> torch.Tensor:
    batch, channels, height, width = x.shape
    return torch.native_group_norm(x, weight, bias, batch, channels, height * width, groups, eps)[0]


def _scaled(weight: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    """Dequantising with plain operators goes through two fp32 copies."""
    widened = weight.to(torch.float32, copy=True)
    return (widened * 1).to(dtype)


def _count_product(result: torch.Tensor, inner: int) -> None:
    """Run a product of matrices that gives `result`, on views, so that nothing is allocated."""
    flat = result.view(-1, result.shape[-1])
    (rows, columns), cell = flat.shape, flat[:1, :1]
    torch.mm(cell.expand(rows, inner), cell.expand(inner, columns), out=flat)


class _Packed(torch.autograd.Function):
    """bitsandbytes' product, which dequantises the weight anew in each direction."""

    @staticmethod
    def forward(ctx: Any, x: torch.Tensor, layer: QuantizedLinear) -> torch.Tensor:
        ctx.layer, ctx.dtype = layer, x.dtype
        if layer.method == NF4:
            return x @ layer.unpacked(x.dtype).t()
        # The int8 layer keeps its input itself, out of the reach of checkpointing.
        ctx.input = x if ctx.needs_input_grad[0] else None
        quantized = x.half().to(torch.int8)
        sums = quantized.new_empty((*x.shape[:-1], layer.out_features), dtype=torch.int32)
        _count_product(sums, layer.in_features)
        return sums.to(x.dtype)

    @staticmethod
    def backward(ctx: Any, gradient: torch.Tensor) -> Any:
        return gradient.to(ctx.dtype) @ ctx.layer.unpacked(ctx.dtype), None


class QuantizedLinear(nn.Linear):
    """Allocates as a quantised layer does. Its weight is never counted, so it keeps its dtype."""

    method: str
    gpu: bool
    unpacking: Callable[[], AbstractContextManager[None]]
    """Leaves that work out of the trace's count, as each library has kernels of its own for it."""

    def unpacked(self, dtype: torch.dtype) -> torch.Tensor:
        with self.unpacking():
            if self.method == FP8 or (self.method == NF4 and not self.gpu):
                return _scaled(self.weight, dtype)
            return self.weight.to(dtype, copy=True)

    def forward(self, x: torch.Tensor) -> Any:
        if self.method == FP8:
            # torchao and optimum-quanto multiply by a scaled copy, which autograd then keeps.
            return functional.linear(x, self.unpacked(self.weight.dtype), self.bias)
        if self.method == NF4:
            # It computes in the weights' dtype, and returns the input's: fp32, after a norm.
            output = _Packed.apply(x.to(self.weight.dtype), self)  # type: ignore[no-untyped-call]
            return output.to(x.dtype)
        return _Packed.apply(x, self)  # type: ignore[no-untyped-call]
