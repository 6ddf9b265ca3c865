"""Tensors that hold no values, and that fetch them for each use.

That is a weight that is released or not yet loaded, and the plain form of one that we quantised.
See [Note: marked tensors]. Such a tensor is empty as it is stored, and shows its real shape.
"""

from __future__ import annotations

import abc
import functools
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import nn

from placement.runtime.away import classes
from placement.runtime.away.classes import Function, call_with, name_of, tensors_among
from placement.runtime.libraries import torch_private
from placement.runtime.libraries.torch_private import as_stored

_GEOMETRY = frozenset(
    "shape ndim nbytes size dim ndimension numel nelement __len__ stride is_contiguous".split()
)
_GIVE_AN_ADDRESS = frozenset({"data_ptr", "storage"})


class AbsentValue(abc.ABC):
    """Where the values of one weight are found. The weight and its aliases all refer to it."""

    def __init__(self, like: torch.Tensor) -> None:
        self.like = like
        """A tensor on the meta device, with the weight's shape and strides."""

    @property
    @abc.abstractmethod
    def present(self) -> torch.Tensor | None:
        """The tensor that holds the values now, if one does."""

    @abc.abstractmethod
    def bring(self, holds: bool) -> torch.Tensor:
        """A tensor with the values. With `holds`, its memory stays even if nothing views it."""

    @abc.abstractmethod
    def after_use(self) -> None:
        """An operation is over. What it did not keep may be freed."""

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
    if value is not None and name in classes.ALIASING and not torch_private.is_making_a_parameter():
        return value.alias(first.dtype)
    if value is not None and name == "untyped_storage":
        present = value.present
        return _AbsentStorage(first, value) if present is None else present.untyped_storage()
    operands = {t: value_of(t) for t in tensors_among([*args, *kwargs.values()])}
    absent = {tensor: value for tensor, value in operands.items() if value is not None}
    if not absent or classes.needs_no_values(func) or name in ("grad", "grad="):
        with as_stored():
            return func(*args, **kwargs)
    if value is not None and name == "detach":
        return _as_new_parameter(first, value)
    result = _call_with_values(absent, name in _GIVE_AN_ADDRESS, func, args, kwargs)
    for each in absent.values():
        each.after_use()
    return result


def _call_with_values(
    absent: Mapping[torch.Tensor, AbsentValue],
    gives_an_address: bool,
    func: Function,
    args: Sequence[Any],
    kwargs: Mapping[str, Any],
) -> Any:
    present = {}
    for tensor, value in absent.items():
        # Neither an address nor autograd's hold on a weight shows on its memory.
        holds = gives_an_address or (torch.is_grad_enabled() and tensor.requires_grad)
        brought = value.bring(holds)
        present[tensor] = brought if brought is tensor else brought.detach()
    return call_with(lambda tensor: present.get(tensor, tensor), func, args, kwargs)


def _as_new_parameter(tensor: torch.Tensor, value: AbsentValue) -> torch.Tensor:
    """`nn.Parameter` wants an alias of the same class. An absent class with no value is inert."""
    brought = value.bring(holds=False)
    with as_stored():
        alias = brought.detach()
    alias.__class__ = type(tensor)
    return alias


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
        return getattr(self._value.bring(holds=True).untyped_storage(), name)


def _with_values(method: str, tensor: torch.Tensor, argument: Any) -> Any:
    """Copy or pickle the tensor that has the values."""
    if (value := value_of(tensor)) is None:
        with as_stored():
            return getattr(tensor.detach(), method)(argument)
    brought = value.bring(holds=False)
    result = getattr(brought if brought is tensor else brought.detach(), method)(argument)
    value.after_use()
    return result


_METHODS: dict[str, Any] = {
    "__deepcopy__": lambda tensor, memo: _with_values("__deepcopy__", tensor, memo),
    "__reduce_ex__": lambda tensor, protocol: _with_values("__reduce_ex__", tensor, protocol),
    "__repr__": lambda tensor: f"tensor(..., size={tuple(tensor.shape)}, dtype={tensor.dtype})",
}
