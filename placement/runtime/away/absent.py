"""Tensors that hold no values, and that fetch them for each use.

That is a weight that is released or not yet loaded, and the plain form of one that we quantised.
See [Note: marked tensors]. Such a tensor is empty as it is stored, and shows its real shape.
"""

from __future__ import annotations

import abc
import copy
import functools
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import nn

from placement.runtime.away import classes, on_host
from placement.runtime.away.classes import Function, call_with, name_of, tensors_among
from placement.runtime.libraries import torch_private
from placement.runtime.libraries.torch_private import as_stored

_GEOMETRY = frozenset(
    "shape ndim nbytes size dim ndimension numel nelement __len__ stride is_contiguous".split()
)
_NEED_ITS_OWN_MEMORY = frozenset(
    "data= set_ resize_ data_ptr numpy __array__ __dlpack__ storage share_memory_".split()
)


class AbsentValue(abc.ABC):
    """Where the values of one weight are found. The weight and its aliases all refer to it."""

    def __init__(self, like: torch.Tensor, home: torch.device) -> None:
        self.like = like
        """A tensor on the meta device, with the weight's shape and strides."""
        self.home = home

    @property
    @abc.abstractmethod
    def kept(self) -> torch.Tensor | None:
        """The tensor that holds the values now, if one does."""

    @abc.abstractmethod
    def read(self) -> torch.Tensor:
        """The values, on the host. They are freed with the result, unless they are kept."""

    @abc.abstractmethod
    def keep(self, value: torch.Tensor, is_written: bool) -> torch.Tensor:
        """Make what `read` gave the weight's memory, since it is viewed or was changed."""

    def alias(self, dtype: torch.dtype) -> torch.Tensor:
        """What `detach()` gives, and so what a state dict holds. It reads nothing."""
        return self.mark(torch.empty(0, dtype=dtype, device="cpu"))

    def mark(self, tensor: torch.Tensor) -> torch.Tensor:
        vars(tensor)["absent_value"] = self
        tensor.__class__ = _absent_class(classes.plain_class(tensor))
        return tensor


def value_of(tensor: object) -> AbsentValue | None:
    return getattr(tensor, "absent_value", None)


@functools.cache
def _absent_class(plain: type) -> type:
    return classes.marked_class(plain, _call, is_absent=True, **_METHODS)


def _call(
    func: Function, types: Sequence[type], args: Sequence[Any], kwargs: Mapping[str, Any]
) -> Any:
    name = name_of(func)
    first: Any = args[0] if args else None
    value = value_of(first)
    if value is not None and name in _GEOMETRY:
        return func(value.like, *args[1:], **kwargs)
    if value is not None and name in classes.ALIASING:
        return value.alias(first.dtype)
    if value is not None and name == "untyped_storage":
        return _AbsentStorage(first, value) if value.kept is None else value.kept.untyped_storage()
    if name == "requires_grad_" and not isinstance(first, nn.Parameter):
        _fill(first)  # An alias is being made a Parameter, which needs memory of its own.
    if classes.needs_no_values(func) or name in ("grad", "grad="):
        with as_stored():
            return func(*args, **kwargs)
    needs_graph = torch.is_grad_enabled()
    read: dict[int, torch.Tensor] = {}
    borrowed: list[tuple[AbsentValue, torch.Tensor, int]] = []
    for tensor in tensors_among([*args, *kwargs.values()]):
        if id(tensor) in read or (value := value_of(tensor)) is None:
            continue
        if (tensor is first and name in _NEED_ITS_OWN_MEMORY) or (
            needs_graph and tensor.requires_grad
        ):
            kept = value.keep(value.read(), is_written=False)
            with as_stored():
                read[id(tensor)] = kept if value_of(tensor) is None else kept.detach()
        else:
            read[id(tensor)] = values = _read(value)
            borrowed.append((value, values, torch_private.version(values)))
    if not read:
        with as_stored():
            return func(*args, **kwargs)
    result = call_with(lambda tensor: read.get(id(tensor), tensor), func, args, kwargs)
    is_stale = False
    for value, values, version in borrowed:
        with as_stored():
            is_written = torch_private.version(values) != version
            is_viewed = any(torch_private.is_view_of(t, values) for t in tensors_among([result]))
        if is_written or is_viewed:
            kept = value.keep(values, is_written)
            is_stale |= not is_written and kept.device != values.device
    # A view must be of the weight's own memory, which may be on the card.
    return func(*args, **kwargs) if is_stale else result


def _read(value: AbsentValue) -> torch.Tensor:
    return on_host.results_for(value.home).mark(value.read())


def _fill(alias: torch.Tensor) -> None:
    if (value := value_of(alias)) is not None:
        with as_stored():
            alias.data = value.keep(value.read(), is_written=False)
        del vars(alias)["absent_value"]


class _AbsentStorage:
    """Answers the two questions by which savers find tied weights and cut shards, with no read.

    Memory that was read just to answer them would be freed, and its address used again for the
    next weight, which a saver would then drop as a twin.
    """

    def __init__(self, tensor: torch.Tensor, value: AbsentValue) -> None:
        self._value, self._is_alias = value, not isinstance(tensor, nn.Parameter)

    def data_ptr(self) -> int:
        return id(self._value)

    def nbytes(self) -> int:
        """The weight itself holds none. Its alias in a state dict stands for what will be saved."""
        return self._value.like.nbytes if self._is_alias else 0

    size = __len__ = nbytes

    def __getattr__(self, name: str) -> Any:
        kept = self._value.keep(self._value.read(), is_written=False)
        return getattr(kept.untyped_storage(), name)


def _present(tensor: torch.Tensor) -> torch.Tensor:
    """An ordinary tensor with its values."""
    value = value_of(tensor)
    with as_stored():
        values = tensor.detach() if value is None else value.read()
        if classes.plain_class(tensor) is nn.Parameter:
            return nn.Parameter(values, tensor.requires_grad)
        return values


def _deep_copy(tensor: torch.Tensor, memo: dict[int, Any]) -> torch.Tensor:
    copied, value = copy.deepcopy(_present(tensor)), value_of(tensor)
    return copied if value is None else on_host.results_for(value.home).mark(copied)


_METHODS: dict[str, Any] = {
    "__deepcopy__": _deep_copy,
    "__reduce_ex__": lambda tensor, protocol: _present(tensor).__reduce_ex__(protocol),
    "__repr__": lambda tensor: f"tensor(..., size={tuple(tensor.shape)}, dtype={tensor.dtype})",
}
