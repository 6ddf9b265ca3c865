"""A trainer's job, and the plan data that a reader builds up from it."""

from __future__ import annotations

import os
import re
from collections.abc import Mapping
from typing import Any

import attrs

from placement.errors import quote
from placement.policy.formats.position import KeyPath, Position
from placement.policy.formats.values import Kind, as_mapping


@attrs.define
class Job:
    """One process of a job, and the plan data that is built up from it."""

    process: Mapping[str, Any]
    at: Position
    data: dict[str, Any] = attrs.field(factory=dict)
    origins: dict[KeyPath, str] = attrs.field(factory=dict)
    used: list[str] = attrs.field(factory=list)
    unaccounted: list[str] = attrs.field(factory=list)
    _last: Position | None = None

    @property
    def notes(self) -> tuple[str, ...]:
        used = f"From the job file: {', '.join(dict.fromkeys(self.used))}."
        return used, *(f"Not accounted for: {text}." for text in self.unaccounted)

    def find(self, path: str) -> tuple[Any, Position]:
        value: Any = self.process
        at = self.at
        for key in path.split("."):
            if isinstance(value, list) and key.isdigit():
                value, at = value[int(key)], at / int(key)
            else:
                value, at = None if value is None else as_mapping(value, at).get(key), at / key
        return value, at

    def get(self, path: str, kind: Kind, default: Any = None) -> Any:
        value, at = self.find(path)
        if value is None:
            return default
        self.used.append(re.sub(r"\.\d+", "", path))
        self._last = at
        return kind.parse(_substitute(value, at), at)

    def has(self, path: str) -> bool:
        present = self.find(path)[0] is not None
        self.used += [path] * present
        return present

    def put(self, path: str, value: Any) -> None:
        """Set a key of the plan. An error in it will point at the setting read last."""
        *sections, key = keys = path.split(".")
        target = self.data
        for section in sections:
            target = target.setdefault(section, {})
        target[key] = value
        origin = self.at.origins.get((self._last or self.at).path)
        self.origins[tuple(keys)] = origin or self.at.origins[()]


def _substitute(value: Any, at: Position) -> Any:
    def variable(match: re.Match[str]) -> str:
        if match[1] not in os.environ:
            raise at.error(f"{at.name} needs the environment variable {quote(match[1])}.")
        return os.environ[match[1]]

    return re.sub(r"\$\{([^}]+)\}", variable, value) if isinstance(value, str) else value
