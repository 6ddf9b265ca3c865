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
    fields = vars(target)
    ours = {name: found for name, found in fields.items() if isinstance(found, Override)}
    others = [name for name in ours if name != _STATE and ours[name].owner is not owner]
    for name, found in ours.items():
        if name not in others and not (name == _STATE and others):
            del fields[name]
            if found.hidden is not None:
                fields[name] = found.hidden


def owner_of(target: Any, name: str) -> object:
    found = vars(target).get(name)
    return found.owner if isinstance(found, Override) else None


def _without_overrides(target: Any, get_state: Callable[[], Any]) -> Any:
    state = dict(get_state())
    for name, found in list(state.items()):
        if isinstance(found, Override):
            del state[name]
            if found.hidden is not None:
                state[name] = found.hidden
    return state
