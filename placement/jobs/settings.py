"""Looking up the settings in another trainer's file, however their keys are spelt."""

from __future__ import annotations

import os
import re
from collections.abc import Mapping
from typing import Any

import attrs

from placement.errors import quote
from placement.formats.position import KeyPath, Origins, Position
from placement.plan.values import Boolean, Integer, Parser, as_mapping, wrong_type

Edits = Mapping[str, Any]
"""New values for some settings, by their dotted paths."""

COUNT = Integer(0, 10**6)
_OFF = ("", "false", "no", "off", "0", "0.0", "none", "null", "[]", "{}")


def plain_key(key: object) -> str:
    """`--Network-Dim` is `network_dim`."""
    return str(key).strip().lstrip("-").replace("-", "_").lower()


@attrs.frozen
class Unresolved:
    """A value that only running a script would tell. It is an error for a reader to ask for it."""

    message: str


@attrs.define
class Settings:
    """One file's settings. A path is plain keys and list indices, joined by dots.

    It remembers which settings were read, for the report, and which was read last, for errors.
    """

    data: Any
    at: Position
    edits: Edits = attrs.field(factory=dict)
    """These stand in for what the file says."""
    expands_variables: bool = False
    """Whether `${NAME}` in a value stands for that environment variable."""
    holds_options: bool = False
    """Whether its keys are the options of a command line, as those of kohya's trainers are."""
    script: str = ""
    """The script that takes those options, without its `.py`, if the file tells."""
    prompts: str = ""
    """The text of the file of `sample_prompts`, in a job that holds it itself."""
    used: list[str] = attrs.field(factory=list, init=False)
    last: Position | None = attrs.field(default=None, init=False)

    def find(self, path: str) -> tuple[Any, Position]:
        """The value as written, and where. What is left out or empty is `None`."""
        value, at = self.data, self.at
        keys = path.split(".") if path else []
        for depth, key in enumerate(keys, 1):
            if isinstance(value, list) and key.isdigit():
                value, at = value[int(key)], at / int(key)
            elif value is None:
                at /= key
            elif not (at.path or isinstance(value, Mapping)):
                raise at.error("this file must hold named settings, and not a list or a value.")
            else:
                value, at = _child(as_mapping(value, at), key, at)
            value = self.edits.get(".".join(keys[:depth]), value)
        if isinstance(value, Unresolved):
            raise at.error(value.message)
        is_blank = isinstance(value, str) and not value.strip()
        return None if is_blank else value, at

    def get(self, path: str, kind: Parser, default: Any = None) -> Any:
        value, at = self.find(path)
        if value is None:
            return default
        self._use(path, at)
        return kind.parse(_expanded(value, at) if self.expands_variables else value, at)

    def flag(self, path: str, default: bool = False) -> bool:
        return bool(self.get(path, Boolean(), default))

    def count(self, path: str, default: int = 0) -> int:
        return int(self.get(path, COUNT, default))

    def text(self, path: str, default: str = "") -> str:
        return str(self.get(path, _Word(), default))

    def peek(self, path: str) -> str:
        """The same as `text`, but this does not count as using it."""
        value, at = self.find(path)
        value = _expanded(value, at) if self.expands_variables else value
        return "" if value is None else _Word().parse(value, at)

    def has(self, path: str) -> bool:
        """Whether it is there at all. An empty section is."""
        value, at = self.find(path)
        if value is not None:
            self._use(path, at)
        return value is not None

    def is_on(self, path: str) -> bool:
        """Whether a setting of any kind asks for something. This does not count as using it."""
        return str(self.find(path)[0]).strip().lower() not in _OFF

    def says(self, path: str, value: object) -> bool:
        """Whether the file has this value there already."""
        return str(self.find(path)[0]).strip().lower() == str(value).lower()

    def as_written(self, path: str) -> str:
        """A path in the file's own spelling, as in `datasets[0].resolution` or `--lora_rank`."""
        keys = self.path_as_written(path)[len(self.at.path) :]
        return "".join(f"[{key}]" if isinstance(key, int) else f".{key}" for key in keys)[1:]

    def path_as_written(self, path: str) -> KeyPath:
        """The same as keys, from the top of the file."""
        first, *rest = self.find(path)[1].path[len(self.at.path) :]
        if first not in self.data and any(key.startswith("--") for key in self.data):
            first = f"--{first}"
        return (*self.at.path, first, *rest)

    def items(self, path: str) -> list[str]:
        """The path of each item of a list. The path "" is the whole file."""
        value, at = self.find(path)
        if not isinstance(value, list | None):
            if not at.path:
                raise at.error("this file must hold a list, between [ and ].")
            raise wrong_type(value, at, "a list")
        return [f"{path}.{index}".lstrip(".") for index in range(len(value or ()))]

    def one_or_more(self, path: str) -> list[str]:
        """The same, for a setting that may also be a single value."""
        value = self.find(path)[0]
        if isinstance(value, list):
            return self.items(path)
        return [] if value is None else [path]

    def flattened(self) -> Settings:
        """With the keys of each top-level table beside the others. The last of a name wins."""
        flat: dict[str, tuple[str, Any, Position]] = {}
        for name, section in self.data.items():
            is_table = isinstance(section, Mapping)
            at = self.at / name if is_table else self.at
            for key, value in section.items() if is_table else [(name, section)]:
                flat[plain_key(key)] = (key, value, at / key)
        origins: Origins
        origins = {(): self.at.origin} | {(key,): at.origin for key, _, at in flat.values()}
        data = {key: value for key, value, _ in flat.values()}
        return attrs.evolve(self, data=data, at=Position(origins))

    def _use(self, path: str, at: Position) -> None:
        self.used.append(re.sub(r"^\d+\.|\.\d+\b", "", path))
        self.last = at


def _child(mapping: Mapping[str, Any], key: str, at: Position) -> tuple[Any, Position]:
    spellings = [name for name in mapping if plain_key(name) == key]
    if not spellings:
        return None, at / key
    first, last = spellings[0], spellings[-1]
    if any(mapping[name] != mapping[last] for name in spellings):
        raise (at / last).error(f"{quote(first)} and {quote(last)} are one setting. Keep one.")
    return mapping[last], at / last


class _Word:
    """Text, or a number that stands for it."""

    def parse(self, value: Any, at: Position) -> str:
        if isinstance(value, Mapping | list) or "\0" in str(value):
            raise wrong_type(value, at, "text")
        return str(value).strip()


def _expanded(value: Any, at: Position) -> Any:
    def variable(match: re.Match[str]) -> str:
        if match[1] not in os.environ:
            raise at.error(f"{at.name} needs the environment variable {quote(match[1])}.")
        return os.environ[match[1]]

    return re.sub(r"\$\{([^${}]+)\}", variable, value) if isinstance(value, str) else value
