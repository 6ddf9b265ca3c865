"""What a reader has to know of a model, and telling the shipped families from a file's name."""

from __future__ import annotations

import functools
import json
import os
import re
from collections.abc import Mapping, Sequence
from pathlib import Path

import attrs

from placement.plan.roles import Roles

FAMILIES = Path(__file__).with_name("families.json")
"""`scripts/derive_tables.py` writes it from the shipped tables, which this layer cannot read."""

# What people call the weights of the families that one trainer's setting can stand for.
_NAMES = {
    "sd15": r"(^|diffusion[-_]|sd[-_]?)v1[-_. ]?[45]|sd[-_ ]?1[-_. ]?[45]",
    "sdxl": r"(?<!x)xl(?![a-z])|sdxl|pony|illustrious|noobai",
    "sd35-medium": r"medium",
    "sd35-large": r"large",
    "flux1-kontext": r"kontext",
    "flux2-dev": r"dev",
    "flux2-klein-4b": r"(?<!\d)4b",
    "flux2-klein-9b": r"(?<!\d)9b",
    "wan21-t2v-1.3b": r"(?<!\d)1([._]3)?b",
    "wan21-t2v-14b": r"14b",
}


@attrs.frozen(kw_only=True)
class ModelFacts:
    """The defaults are for a model whose configs have not been read."""

    blocks: Mapping[str, int] = attrs.field(factory=dict)
    """How many repeated blocks each component has."""
    extra_roles: Mapping[str, str] = attrs.field(factory=dict)
    side_step: int = 32
    """The sides of its images are multiples of this."""
    frame_step: int | None = 4
    """Its clips have one frame more than a multiple of this. `None` if it makes no clips."""
    takes_control_images: bool = False
    can_tile: bool = False
    hub_ids: Sequence[str] = ()

    def members(self, key: str) -> list[str]:
        """The components that a role, or a component's name, addresses."""
        return Roles(tuple(self.extra_roles.items())).addressed(key, self.blocks)


@functools.cache
def shipped_facts() -> dict[str, ModelFacts]:
    return {name: ModelFacts(**facts) for name, facts in json.loads(FAMILIES.read_bytes()).items()}


def shipped_family(model: str) -> str | None:
    """By its name, or by a hub id that is not also the path of a folder."""
    wanted = model.lower()
    for name, facts in shipped_facts().items():
        is_hub_id = wanted in map(str.lower, facts.hub_ids) and not os.path.isdir(model)
        if wanted == name or is_hub_id:
            return name
    return None


def file_name(path: str) -> str:
    """The last part of a path from any system."""
    return re.split(r"[/\\]", path.rstrip("/\\"))[-1]


def named_in(text: str, families: Sequence[str]) -> list[str]:
    """Those of these families whose weights go by a word in this text."""
    return [f for f in families if f in _NAMES and re.search(_NAMES[f], text.lower())]
