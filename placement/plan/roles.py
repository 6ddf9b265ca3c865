"""Roles, and the component names that belong to each."""

from __future__ import annotations

import functools
import re
from collections.abc import Collection, Iterable, Mapping
from typing import TypeVar

import attrs

from placement.errors import PlanError

T = TypeVar("T")

MEMBERS = {
    "vae": ("vae",),
    "unet": ("unet", "transformer", "transformer_2"),
    "text_encoder": ("text_encoder", "text_encoder_2", "text_encoder_3"),
    "adapter": ("adapter", "controlnet"),
    "refiner_unet": ("refiner_unet", "refiner"),
    "lora": ("lora",),
    "optimizer": ("optimizer",),
    "ema": ("ema",),
}
DENOISERS = ("unet", "refiner_unet")
ATTACHED = ("optimizer", "ema")
MODULE_ROLES = tuple(role for role in MEMBERS if role not in ATTACHED)

_ROLES = {member: role for role, members in MEMBERS.items() for member in members}
KNOWN_NAMES = tuple(_ROLES)


@functools.lru_cache(maxsize=256)
def usual_role(name: str) -> str | None:
    """The role that a name has in a plan that declares none for it."""
    return "text_encoder" if re.fullmatch(r"text_encoder_\d+", name) else _ROLES.get(name)


@attrs.frozen
class Roles:
    """The role of every component under one plan."""

    declared: tuple[tuple[str, str], ...] = ()
    """The plan's `roles`, as pairs of a name and a role."""

    def of(self, name: str) -> str | None:
        return dict(self.declared).get(name) or usual_role(name)

    def keys_for(self, name: str) -> tuple[str, ...]:
        """The keys that address a component, the most specific last."""
        role = self.of(name)
        return (name,) if role in (None, name) else (str(role), name)

    def addressed(self, key: str, names: Iterable[str]) -> list[str]:
        return [name for name in names if key in self.keys_for(name)]

    def is_stranger(self, key: str, names: Collection[str]) -> bool:
        """Whether a key is neither a role, a member of one, nor a component that is present."""
        return self.of(key) is None and key not in names

    def one_each(self, keys: Collection[str], names: Collection[str], what: str) -> dict[str, str]:
        """For each component that has a checkpoint among `what`, the key that gives it.

        That of a role goes to its one member that has none under its own name. A key that is both a
        name and a role, as `text_encoder` is, means the component. One that addresses no component
        stands for itself.
        """
        found = {}
        for key in keys:
            members = self.addressed(key, names)
            if key in names or not members:
                found[key] = key
                continue
            members = [name for name in members if name not in keys]
            if len(members) > 1:
                raise PlanError(
                    f"{what}[{key!r}] is one checkpoint, and {' and '.join(map(repr, members))} "
                    "have that role. Give each its own by its name."
                )
            found |= dict.fromkeys(members, key)
        return found

    def lookup(self, settings: Mapping[str, T], name: str) -> T | None:
        """The setting given for a component by its name, or else by its role."""
        keys = reversed(self.keys_for(name))
        return next((settings[key] for key in keys if key in settings), None)
