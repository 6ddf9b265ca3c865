"""A frozen weight that stays as its checkpoint has it, and is unpacked for each use.

Its layer is the model's own, so adapters and attention code see an ordinary weight. A view of it,
such as the transpose that a linear layer saves for backward, is packed too. So no unpacked copy
outlives the operator that needed it.

It does not let `torch.compile` see through it, which would refuse any block whose outputs are views
of one tensor. So a graph breaks at each packed layer.
"""

from __future__ import annotations

import copy
from collections.abc import Sequence
from typing import Any, NamedTuple, cast

import torch
from torch import nn

from placement.errors import StateError
from placement.plan.quantization import FP8
from placement.runtime.libraries import subclasses, torch_private
from placement.runtime.libraries.quantizers.base import Pairs, Quantizer, Read
from placement.runtime.libraries.quantizers.unpacking import unpack

aten = torch.ops.aten


class _ViewStep(NamedTuple):
    """One operator that gives a view. `index_` picks among its results, if it has several."""

    op: Any
    args: tuple[Any, ...]
    index_: int | None

    def of(self, tensor: torch.Tensor) -> torch.Tensor:
        result = self.op(tensor, *self.args)
        return cast(torch.Tensor, result if self.index_ is None else result[self.index_])


class Form(NamedTuple):
    """How a `PackedWeight` follows from its payload. `packing` and `shape` are as for `unpack`."""

    packing: str
    shape: tuple[int, ...]
    views: tuple[_ViewStep, ...] = ()


class PackedWeight(torch.Tensor):
    """A wrapper that shows the dtype which it computes in, and holds `qdata` and any `scale`."""

    qdata: torch.Tensor
    scale: torch.Tensor | None
    form: Form

    __torch_function__ = nn.Parameter.__torch_function__

    @staticmethod
    def __new__(
        cls: type[PackedWeight],
        qdata: torch.Tensor,
        scale: torch.Tensor | None,
        form: Form,
        dtype: torch.dtype,
    ) -> PackedWeight:
        like = torch.empty(form.shape, dtype=dtype, device="meta")
        for step in form.views:
            like = step.of(like)
        self = cast(PackedWeight, torch_private.new_wrapper(cls, like, qdata.device))
        self.qdata, self.scale, self.form = qdata, scale, form
        return self

    def __init__(self, *_: Any) -> None:
        """`__new__` has done it all."""

    def unpacked(self, device: torch.device | None = None) -> torch.Tensor:
        """The plain values. A weight that waits on the host goes to `device` while still packed."""
        qdata = self.qdata.to(device)
        scale = None if self.scale is None else self.scale.to(device)
        values = unpack(self.form.packing, qdata, scale, self.form.shape, self.dtype)
        for step in self.form.views:
            values = step.of(values)
        return values

    @classmethod
    def __torch_dispatch__(  # type: ignore[override]
        cls, op: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        kwargs, first = kwargs or {}, args[0]
        # Under inference mode, torch has not yet broken `linear` or `to` into their parts.
        if (result := op.decompose(*args, **kwargs)) is not NotImplemented:
            return result
        if op is aten.copy_.default and isinstance(first, PackedWeight) and first.equals(args[1]):
            return first  # As when a state dict is loaded again, or an average is copied back.
        if any(isinstance(t, PackedWeight) for t in torch_private.written_by(op, args, kwargs)):
            raise _cannot_be_written()
        if op.is_view and op is not aten.view.dtype and not kwargs:
            return first.viewed(op, tuple(args[1:]))
        tensors = filter(torch.is_tensor, torch_private.tree_leaves((args, kwargs)))
        card = next((tensor.device for tensor in tensors if not tensor.is_cpu), None)
        if op is aten.embedding.default and isinstance(first, PackedWeight) and first.has_rows:
            return first.rows(args[1].to(first.device)).to(card)
        unpacked = torch_private.tree_map_only(
            PackedWeight, lambda w: w.unpacked(card), (args, kwargs)
        )
        return op(*unpacked[0], **unpacked[1])

    def equals(self, other: Any) -> bool:
        if other is self:
            return True
        return torch.is_tensor(other) and torch.equal(
            self.unpacked(), other.to(self.device, self.dtype)
        )

    @property
    def data(self) -> torch.Tensor:
        descriptor: Any = torch.Tensor.data
        return cast(torch.Tensor, descriptor.__get__(self))

    @data.setter
    def data(self, value: torch.Tensor) -> None:
        """torch would take the value's shape, and none of its numbers. `module.to()` comes here."""
        if not torch.equal(self.unpacked(value.device).to(value.dtype), value):
            raise _cannot_be_written()
        self.convert(value.device, value.dtype)

    def convert(self, device: torch.device, dtype: torch.dtype) -> None:
        """Move its payload, and have it unpacked to `dtype` from now on."""
        for _, tensor in subclasses.payload(self):
            tensor.data = tensor.to(device)
        torch_private.set_wrapper_device(self, device, dtype)

    def viewed(self, op: Any, args: tuple[Any, ...]) -> Any:
        def after(*steps: _ViewStep) -> PackedWeight:
            form = self.form._replace(views=(*self.form.views, *steps))
            with torch.inference_mode(self.is_inference()):  # A view shares its base's version.
                return PackedWeight(self.qdata, self.scale, form, self.dtype)

        if op in (aten.detach.default, aten.alias.default):
            return after()
        if not torch_private.gives_a_list(op):
            return after(_ViewStep(op, args, None))
        count = len(op(torch.empty(self.shape, device="meta"), *args))
        return [after(_ViewStep(op, args, index)) for index in range(count)]

    @property
    def has_rows(self) -> bool:
        return not self.form.views and len(self.qdata) == len(self)

    def rows(self, ids: torch.Tensor) -> torch.Tensor:
        """A table of tokens can be gigabytes, so only the rows that are asked for are unpacked."""
        flat, scale = ids.reshape(-1), self.scale
        qdata = self.qdata.view(torch.uint8).index_select(0, flat).view(self.qdata.dtype)
        if scale is not None and len(scale) > 1:
            scale = scale.index_select(0, flat)
        rows = unpack(self.form.packing, qdata, scale, (len(flat), self.shape[1]), self.dtype)
        return rows.view(*ids.shape, self.shape[1])

    # What a script gets by these holds plain values.

    def cpu(self, *_: Any, **__: Any) -> torch.Tensor:
        return self.unpacked().cpu()

    def numpy(self, *, force: bool = False) -> Any:
        return self.cpu().numpy()

    def tolist(self) -> Any:
        return self.cpu().tolist()

    def __reduce_ex__(self, protocol: Any) -> Any:
        plain = self.unpacked()
        if isinstance(self, nn.Parameter):
            plain = nn.Parameter(plain, requires_grad=False)
        return plain.__reduce_ex__(protocol)

    def __deepcopy__(self, memo: dict[int, Any]) -> torch.Tensor:
        qdata, scale = copy.deepcopy((self.qdata, self.scale), memo)
        twin = PackedWeight(qdata, scale, self.form, self.dtype)
        return nn.Parameter(twin, requires_grad=False) if isinstance(self, nn.Parameter) else twin

    def __repr__(self) -> str:  # type: ignore[override]
        return f"PackedWeight({self.form.packing}, size={tuple(self.shape)}, dtype={self.dtype})"


def _cannot_be_written() -> StateError:
    return StateError(
        "this weight is frozen and stays packed as its checkpoint has it, so it cannot be written. "
        "An adapter runs the same unmerged. To change the weight, give a 16-bit checkpoint, or "
        "name it in `trainable`, which unpacks it."
    )


class AsStored(Quantizer):
    """The weights that a first load leaves packed. `Recipe` reads their payload."""

    def owns(self, weight: torch.Tensor) -> bool:
        return isinstance(weight, PackedWeight)

    def method_of(self, weight: Any) -> str:
        """The nearest. An estimate goes by the weight's own packing instead."""
        return FP8

    def dequantize(self, layer: Any) -> torch.Tensor:
        values: torch.Tensor = layer.weight.unpacked()
        return values

    def reproduce(
        self, layer: Any, key: str, weight: Any, value: torch.Tensor | None, read: Read
    ) -> Pairs:
        raise _cannot_be_written()
