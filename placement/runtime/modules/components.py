"""The mutable mapping of a Placer's components."""

from __future__ import annotations

import enum
from collections.abc import Callable, Iterator, Mapping, MutableMapping
from typing import Any

from torch import nn

from placement.errors import PlanError, quote
from placement.plan.roles import ATTACHED, Roles


class LifeStage(enum.Enum):
    """How far a component has come since its Placer was built."""

    GIVEN = enum.auto()
    """The script gave it, with its weights."""
    UNPREPARED = enum.auto()
    """It was built empty, and its `prepare` has yet to add adapters and say what learns."""
    LAZY = enum.auto()
    """It was built empty, and has no `prepare` to come. It is loaded once a phase needs it."""


def modules_in(value: Any) -> list[nn.Module]:
    """A component's modules. Tokenizers, schedulers and `None` have none."""
    items = value if isinstance(value, list | tuple) else [value]
    return [item for item in items if isinstance(item, nn.Module)]


class Components(MutableMapping[str, Any]):
    """Names to modules, or to lists of them.

    `take_in` checks and casts what is set later. If it refuses, the mapping is as it was.
    """

    def __init__(self, given: Any, roles: Roles, take_in: Callable[[], None]) -> None:
        given = given if isinstance(given, Mapping) else getattr(given, "components", given)
        if not isinstance(given, Mapping):
            raise PlanError(
                "components must be a diffusers pipeline or a mapping such as {'unet': unet}, "
                f"not {type(given).__name__}."
            )
        self._items = {_checked(name): item for name, item in given.items() if modules_in(item)}
        self.roles = roles
        self.stages: dict[str, LifeStage] = {}
        """Those of the components that were built empty."""
        self._take_in = take_in

    def __getitem__(self, name: str) -> Any:
        return self._items[name]

    def __setitem__(self, name: str, value: Any) -> None:
        if not modules_in(value):
            self._items.pop(name, None)
            return
        before = dict(self._items)
        self._items[_checked(name)] = value
        try:
            self._take_in()
        except BaseException:
            self._items = before
            raise

    def __delitem__(self, name: str) -> None:
        del self._items[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self._items)

    def __len__(self) -> int:
        return len(self._items)

    def __repr__(self) -> str:
        return repr({name: type(item).__name__ for name, item in self._items.items()})


def _checked(name: object) -> str:
    if not isinstance(name, str) or name in ATTACHED:
        raise PlanError(
            f"{quote(name)} cannot name a component. Use text other than 'optimizer' and 'ema', "
            "which stand for what is attached."
        )
    return name
