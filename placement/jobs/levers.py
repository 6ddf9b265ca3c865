"""The settings of a trainer that `fit` may advise changing."""

from __future__ import annotations

import enum
import json
from collections.abc import Sequence
from pathlib import Path

import attrs

from placement.formats.files import is_toml
from placement.jobs.settings import Edits


class Price(enum.Enum):
    """What a change costs the user. `fit` pays each only if those before it are not enough."""

    TIME = enum.auto()
    """The run may be slower, and learns the same."""
    RESULTS = enum.auto()
    """What is learnt, or what the samples show, is a little different."""
    SAMPLES = enum.auto()
    """There are no samples during training."""


@attrs.frozen
class Lever:
    """One way in which a trainer can save memory. A reader offers them cheapest first."""

    what: str
    """A sentence for someone who has never programmed, without its full stop."""
    steps: Sequence[Edits]
    """Its positions, each saving more than the last. A switch has one."""
    price: Price = Price.TIME
    quantizes_denoiser: bool = False


def spell(file: Path, key: str, value: object) -> str:
    """A setting as this file's format has it. The dots in a key stand for its sections."""
    if is_toml(file):
        return f"{key} = {json.dumps(value)}"
    if file.suffix.lower() == ".json" and "." not in key:
        key = json.dumps(key)
    return f"{key}: {json.dumps(value)}"
