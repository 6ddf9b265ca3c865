"""A job in a file of settings, which is the form that the others build on."""

from __future__ import annotations

import json
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

import attrs

from placement.formats import editing, files
from placement.formats.position import KeyPath
from placement.jobs.settings import Edits, Settings, plain_key


class Line(NamedTuple):
    """One thing to change, in the file's own terms. `JobLine` documents the fields."""

    key: str
    value: object
    text: str
    at: str | None


@attrs.frozen
class Launch:
    """How the trainer is started, as far as the job tells."""

    program: str = ""
    """`accelerate`, `torchrun`, `deepspeed` or `python`. Empty if it does not tell."""
    options: Settings | None = None
    """That program's own, with `cuda_visible_devices` among them."""


@attrs.frozen(kw_only=True)
class Form:
    """A YAML, JSON or TOML file that its trainer reads as it is."""

    path: Path
    whole: Settings
    launch: Launch = Launch()
    inputs: Sequence[Path] = ()
    """The other files that the settings came from."""
    assumed: Sequence[str] = ()
    warnings: Sequence[str] = ()

    @property
    def what_to_set(self) -> str:
        """What follows "set" in the advice."""
        return "these lines in its file"

    def own_name(self, key: str) -> str:
        """What the file calls one of the trainer's settings."""
        return key

    def lines(self, settings: Settings, key: str, edits: Edits) -> list[Line]:
        """What to change for one of these edits. `settings` are those that the reader was given."""
        at = settings.find(key)[1]
        text = spell(self.path, settings.as_written(key), edits[key])
        return [Line(key, edits[key], text, at.origins.get(at.path))]

    def copies(self, settings: Settings, edits: Edits, target: Path) -> dict[Path, bytes]:
        """The file with these edits as `target`, and any other that must change with it."""
        if self.whole.holds_options:
            return {target: with_options(self.path, self.whole, edits)}
        values = {settings.path_as_written(key): value for key, value in edits.items()}
        return {target: editing.with_values(self.path, files.read_bytes(self.path), values)}


def spell(file: Path, key: str, value: object) -> str:
    """A setting as this file's format has it. The dots in a key stand for its sections."""
    if files.is_toml(file):
        return f"{key} = {json.dumps(value)}"
    if file.suffix.lower() == ".json" and "." not in key:
        key = json.dumps(key)
    return f"{key}: {json.dumps(value)}"


def with_options(path: Path, whole: Settings, edits: Edits) -> bytes:
    """An option of a TOML file is changed in the last table that has it."""
    places: dict[str, KeyPath] = {}
    for name, section in whole.data.items():
        if isinstance(section, Mapping):
            places |= {plain_key(key): (name, key) for key in section}
        else:
            places[plain_key(name)] = (name,)
    values = {places.get(key) or whole.path_as_written(key): edits[key] for key in edits}
    return editing.with_values(path, files.read_bytes(path), values)
