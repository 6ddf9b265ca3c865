"""Methods that we put on single objects, where torch has no hook. No class is ever changed."""

from __future__ import annotations

import weakref
from collections.abc import Callable
from typing import Any

_STATE = "__getstate__"


class Override:
    """Stands in one object's `__dict__` for a method, and calls `function` with that object.

    It refers to the object weakly, and is left out of the object's pickles and copies.
    """

    def __init__(self, target: Any, name: str, function: Callable[..., Any], owner: object) -> None:
        self.owner = owner
        self.hidden = vars(target).get(name)
        """What someone else had put there."""
        self._target, self._name, self._function = weakref.ref(target), name, function

    @property
    def __wrapped__(self) -> Callable[..., Any]:
        """The method that it stands for. `inspect.signature` reads this."""
        target = self._target()
        method: Callable[..., Any] = self.hidden or getattr(type(target), self._name).__get__(
            target
        )
        return method

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self._function(self._target(), self.__wrapped__, *args, **kwargs)


def add(target: Any, name: str, function: Callable[..., Any], owner: object) -> None:
    """`function` gets the object, the method that it overrides, and the call's arguments."""
    fields = vars(target)
    if _STATE not in fields:
        fields[_STATE] = Override(target, _STATE, _without_overrides, None)
    fields[name] = Override(target, name, function, owner)


def remove(target: Any, owner: object) -> None:
    """One that another override has since been put on top of stays."""
    fields = vars(target)
    if not isinstance(fields.get(_STATE), Override):
        return
    for name, found in list(fields.items()):
        if name != _STATE and isinstance(found, Override) and found.owner is owner:
            _uncover(fields, name)
    if sum(isinstance(found, Override) for found in fields.values()) == 1:
        del fields[_STATE]


def _uncover(fields: dict[str, Any], name: str) -> None:
    hidden = fields[name].hidden
    if hidden is None:
        del fields[name]
    else:
        fields[name] = hidden


def owner_of(target: Any, name: str) -> object:
    found = vars(target).get(name)
    return found.owner if isinstance(found, Override) else None


def _without_overrides(target: Any, get_state: Callable[[], Any]) -> Any:
    state = dict(get_state())
    for name in list(state):
        while isinstance(state.get(name), Override):
            _uncover(state, name)
    return state
