"""Roles, and the component names that belong to each."""

from __future__ import annotations

import functools
import re
from collections.abc import Collection, Iterable, Mapping
from typing import TypeVar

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

_ROLES = {member: role for role, members in MEMBERS.items() for member in members}
KNOWN_NAMES = tuple(_ROLES)


@functools.lru_cache(maxsize=256)
def role_of(name: str) -> str | None:
    return "text_encoder" if re.fullmatch(r"text_encoder_\d+", name) else _ROLES.get(name)


def keys_for(name: str) -> tuple[str, ...]:
    """The keys that address a component, the most specific last."""
    role = role_of(name)
    return (name,) if role in (None, name) else (str(role), name)


def addressed(key: str, names: Iterable[str]) -> list[str]:
    return [name for name in names if key in keys_for(name)]


def is_stranger(key: str, names: Collection[str]) -> bool:
    """Whether a key is neither a role, a member of one, nor a component that is present."""
    return role_of(key) is None and key not in names


def lookup(settings: Mapping[str, T], name: str) -> T | None:
    """The setting given for a component by its name, or else by its role."""
    return next((settings[key] for key in reversed(keys_for(name)) if key in settings), None)
