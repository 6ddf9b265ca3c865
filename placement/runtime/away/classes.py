"""Changing a live tensor's class, so that we are asked about every use of it.

[Note: marked tensors]
A script cannot know that `fit` took a weight off the card, and torch has no hook on reading one.
So a tensor that is away is *marked*: the object stays the same, and its class becomes a subclass
with a `__torch_function__`, as torch's own `UninitializedParameter` does. Marking costs a fraction
of a microsecond, so a weight is unmarked whenever it is on the card.

Our own code must see tensors as they are stored, and runs under `torch_private.as_stored()`.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import torch

Function = Callable[..., Any]
Handler = Callable[[Function, Sequence[type], Sequence[Any], Mapping[str, Any]], Any]
"""A `__torch_function__`: it gets the function, the operands' classes, and the arguments."""

ALIASING = frozenset({"data", "detach"})
"""These give another tensor over the same memory, and read nothing."""
_GIVE_VALUES = frozenset({"data", "grad", "T", "mT", "H", "mH", "real", "imag"})
_ASSIGNMENTS = frozenset(
    """__setitem__ __iadd__ __isub__ __imul__ __idiv__ __itruediv__ __ifloordiv__ __imod__ __ipow__
    __iand__ __ior__ __ixor__ __ilshift__ __irshift__""".split()
)
_NEED_NO_VALUES = frozenset(
    """size dim ndimension numel nelement __len__ stride storage_offset element_size get_device
    is_floating_point is_complex is_contiguous is_pinned is_inference is_conj is_neg is_signed
    requires_grad_ requires_grad= register_hook register_post_accumulate_grad_hook retain_grad
    _backward_hooks= _post_accumulate_grad_hooks= _has_compatible_shallow_copy_type""".split()
)


def marked_class(plain: type, handler: Handler | None, **members: Any) -> type:
    """A subclass that passes for `plain` by name. Without a handler, torch treats it as `plain`."""
    members |= {"__module__": plain.__module__, "plain_class": plain_class_of(plain)}
    if handler is not None:

        def torch_function(
            _: type, func: Function, types: Sequence[type], args: Any = (), kwargs: Any = None
        ) -> Any:
            return handler(func, types, args, kwargs or {})

        members["__torch_function__"] = classmethod(torch_function)
    metaclass: type = type(plain)
    marked: type = _passing_for_plain(metaclass)(plain.__name__, (plain,), members)
    return marked


@functools.cache
def _passing_for_plain(metaclass: type) -> type:
    """`torch.testing.assert_close` compares two tensors only if one is of the other's class."""

    def is_instance(cls: type, instance: object) -> bool:
        return isinstance(instance, plain_class_of(cls))

    return type(metaclass.__name__, (metaclass,), {"__instancecheck__": is_instance})


def plain_class_of(cls: type) -> type:
    return getattr(cls, "plain_class", cls)


def plain_class(tensor: object) -> type:
    """The class that it has when it is not marked."""
    return plain_class_of(type(tensor))


def is_marked_class(cls: type) -> bool:
    return hasattr(cls, "plain_class")


def is_marked(tensor: object) -> bool:
    return is_marked_class(type(tensor))


def unmark(tensor: torch.Tensor) -> None:
    if is_marked(tensor):
        tensor.__class__ = plain_class(tensor)
        vars(tensor).pop("absent_value", None)


def name_of(func: Function) -> str:
    """`mul_` for a method or a function, `data` to read an attribute, and `data=` to set it."""
    name: str = getattr(func, "__name__", "")
    if name not in ("__get__", "__set__"):
        return name
    attribute = getattr(getattr(func, "__self__", None), "__name__", "")
    return attribute if name == "__get__" else f"{attribute}="


def needs_no_values(func: Function) -> bool:
    """Whether it only asks about a tensor, as for its shape, or sets a switch."""
    name = name_of(func)
    is_attribute = getattr(func, "__name__", "") == "__get__"
    return name not in _GIVE_VALUES if is_attribute else name in _NEED_NO_VALUES


def tensors_among(values: Iterable[Any]) -> list[torch.Tensor]:
    """The tensors among a function's arguments or results, also inside lists."""
    found = []
    for value in values:
        if isinstance(value, torch.Tensor):
            found.append(value)
        elif isinstance(value, list | tuple):
            found += tensors_among(value)
    return found


def written_by(name: str, args: Sequence[Any], kwargs: Mapping[str, Any]) -> list[torch.Tensor]:
    """The tensors that a call changes in place."""
    is_in_place = name in _ASSIGNMENTS or (name.endswith("_") and not name.endswith("__"))
    first = args[0] if args else kwargs.get("tensor")  # `nn.init` passes it by name.
    return tensors_among([first if is_in_place else kwargs.get("out")])


def call_with(
    replace: Callable[[torch.Tensor], torch.Tensor],
    func: Function,
    args: Sequence[Any],
    kwargs: Mapping[str, Any],
) -> Any:
    """Call `func`, with what `replace` gives in the place of each tensor."""
    args = replaced(replace, tuple(args))
    return func(*args, **{key: replaced(replace, value) for key, value in kwargs.items()})


def replaced(replace: Callable[[torch.Tensor], torch.Tensor], value: Any) -> Any:
    if isinstance(value, torch.Tensor):
        return replace(value)
    if type(value) in (list, tuple) or type(value).__module__ == "torch.return_types":
        return type(value)([replaced(replace, item) for item in value])
    return value
