"""The kinds of value in a preset. Each reads what people type and describes itself to editors."""

from __future__ import annotations

import contextlib
import os
import re
import sys
from collections.abc import Callable, Iterator, Mapping
from typing import Any, Protocol

import attrs

from placement.errors import PlanError, nearest, quote, unknown
from placement.formats.position import Position
from placement.plan.roles import KNOWN_NAMES, usual_role
from placement.units import KIB, parse_size

Json = dict[str, Any]


class Parser(Protocol):
    def parse(self, value: Any, at: Position) -> Any:
        """Return the value in its one clean form, or raise `PlanError`."""


class Kind(Parser, Protocol):
    def json_schema(self) -> Json: ...


def wrong_type(value: Any, at: Position, expected: str) -> PlanError:
    return at.error(f"{at.name} must be {expected}, not {quote(value)}.")


def as_mapping(value: Any, at: Position) -> Mapping[str, Any]:
    if not isinstance(value, Mapping) or not all(isinstance(key, str) for key in value):
        raise wrong_type(value, at, "a mapping of names to values")
    return value


class Boolean:
    def parse(self, value: Any, at: Position) -> bool:
        word = str(value).strip().lower()
        if word not in ("true", "yes", "on", "1", "false", "no", "off", "0"):
            raise wrong_type(value, at, "true or false")
        return word in ("true", "yes", "on", "1")

    def json_schema(self) -> Json:
        return {"type": "boolean"}


@attrs.frozen
class Integer:
    low: int
    high: int

    def parse(self, value: Any, at: Position) -> int:
        match = re.fullmatch(r"\s*([-+]?[0-9]{1,18})(\.0)?\s*", str(value))
        if not match or not self.low <= int(match[1]) <= self.high:
            raise wrong_type(value, at, f"a whole number from {self.low} to {self.high}")
        return int(match[1])

    def json_schema(self) -> Json:
        return {"type": "integer", "minimum": self.low, "maximum": self.high}


class Probability:
    def parse(self, value: Any, at: Position) -> float:
        with contextlib.suppress(ValueError):
            if 0 <= float(str(value)) < 1:
                return float(value)
        raise wrong_type(value, at, "a number from 0 to below 1")

    def json_schema(self) -> Json:
        return {"type": "number", "minimum": 0, "exclusiveMaximum": 1}


class Fraction:
    def parse(self, value: Any, at: Position) -> float:
        with contextlib.suppress(ValueError):
            if 0 <= float(str(value)) <= 1:
                return float(value)
        raise wrong_type(value, at, "a number from 0 to 1")


class PinnedMemory:
    """`auto`, a size, or false. A number is bytes, and too few of those are a forgotten unit."""

    def parse(self, value: Any, at: Position) -> str | int | bool:
        word = str(value).strip().lower()
        if word in ("auto", "true", "yes", "on"):
            return "auto"
        if word in ("false", "no", "off", "none", "0"):
            return False
        if type(value) is int and value >= KIB:
            return value
        try:
            parse_size(str(value), at.name)
        except PlanError as error:
            raise at.error(f"{error} It may also be auto or false.") from None
        return str(value).strip()

    def json_schema(self) -> Json:
        size = {"type": "string", "pattern": "^[0-9.]+ ?[kKmMgGtT]?i?[bB]?$"}
        return {"anyOf": [{"enum": ["auto", False]}, size, {"type": "integer", "minimum": KIB}]}


@attrs.frozen
class Text:
    may_be_empty: bool = False

    def parse(self, value: Any, at: Position) -> str:
        if not isinstance(value, str | os.PathLike) or "\0" in str(value):
            raise wrong_type(value, at, "text")
        if not (text := str(value).strip()) and not self.may_be_empty:
            raise at.error(f"{at.name} is empty. Give a value or remove the key.")
        return text

    def json_schema(self) -> Json:
        return {"type": "string"}


@attrs.frozen
class Choice:
    noun: str
    names: tuple[str, ...]
    aliases: Mapping[str, str | None] = attrs.field(factory=dict)

    def parse(self, value: Any, at: Position) -> str | None:
        word = str(value).strip().lower().removeprefix("torch.")
        if word in self.names:
            return word
        if word in self.aliases:
            return self.aliases[word]
        raise at.error(unknown(self.noun, value, self.names))

    def json_schema(self) -> Json:
        return {"enum": [*self.names, *self.aliases]}


_DEVICE_TYPES = ("cpu", "cuda", "mps", "xpu", "hpu", "npu", "mlu", "musa", "mtia", "xla")


@attrs.frozen
class Device:
    """A torch device, or one of `words`."""

    words: tuple[str, ...]
    refusals: Mapping[str, str] = attrs.field(factory=dict)
    """Words that are devices elsewhere, each with what to write here instead."""

    def parse(self, value: Any, at: Position) -> str:
        text = str(value).strip().lower()
        word = re.sub("[ -]", "_", text)
        if word in self.words:
            return word
        if word in self.refusals:
            raise at.error(f"{at.name} cannot be {word}. {self.refusals[word]}")
        types = list(_DEVICE_TYPES)
        # A custom backend exists only in a process that has already imported torch.
        torch = sys.modules.get("torch")
        if torch and (accelerator := torch.accelerator.current_accelerator()):
            types.append(accelerator.type)
        match = re.fullmatch(r"([a-z]+)(:(0|[1-9][0-9]?))?", text)
        if re.fullmatch(r"(gpu|nvidia|amd|rocm|hip)?[ :]?[0-9]*", text) and text:
            raise at.error(
                f"unknown device {quote(value)}. Use {self.words[0]!r} for whichever GPU there is, "
                "or torch's name for one, such as 'cuda' or 'cuda:1'."
            )
        if not match or match[1] not in types:
            raise at.error(unknown("device", value, (*self.words, *_DEVICE_TYPES)))
        return "cpu" if match[1] == "cpu" else text

    def json_schema(self) -> Json:
        pattern = f"^({'|'.join(_DEVICE_TYPES)})(:[0-9]+)?$"
        return {"anyOf": [{"enum": list(self.words)}, {"type": "string", "pattern": pattern}]}


class Resolution:
    side = Integer(8, 16384)

    def parse(self, value: Any, at: Position) -> int | list[int]:
        if isinstance(value, str) and re.search("[xX\u00d7]", value):
            # Screens and images are named width first.
            value = re.split("[xX\u00d7]", value)[::-1]
        if not isinstance(value, list | tuple):
            return self.side.parse(value, at)
        if len(value) != 2:
            raise wrong_type(value, at, "one number or [height, width]")
        return [self.side.parse(side, at) for side in value]

    def json_schema(self) -> Json:
        side = self.side.json_schema()
        pair = {"type": "array", "items": side, "minItems": 2, "maxItems": 2}
        return {"anyOf": [side, pair, {"type": "string", "pattern": "^[0-9]+ ?x ?[0-9]+$"}]}


@attrs.frozen
class Names:
    """One of `words`, or a list of these and of free names."""

    noun: str
    words: tuple[str, ...]

    def parse(self, value: Any, at: Position) -> str | list[str]:
        if isinstance(value, str):
            if value.strip().lower() in self.words:
                return value.strip().lower()
            if not re.search(r"[*?.,\[]", value):
                hint = f" Other {self.noun}s go in a list."
                raise at.error(unknown(self.noun, value, self.words) + hint)
            value = value.split(",")
        if not isinstance(value, list | tuple) or not value:
            raise wrong_type(value, at, f"{', '.join(self.words)} or a list of {self.noun}s")
        items = [Text().parse(item, at) for item in value]
        return [item.lower() if item.lower() in self.words else item for item in items]

    def json_schema(self) -> Json:
        names = {"type": "array", "items": {"type": "string"}, "minItems": 1}
        return {"anyOf": [{"enum": list(self.words)}, names]}


def _nullable(kind: Kind) -> Json:
    return {"anyOf": [kind.json_schema(), {"type": "null"}]}


def _parse_items(
    value: Any, at: Position, resolve: Callable[[str, Position], tuple[str, Kind]]
) -> dict[str, Any]:
    """Parse a mapping, given the clean name and the kind of each key. Nulls are kept."""
    result = {}
    for key, item in as_mapping(value, at).items():
        name, kind = resolve(key, at / key)
        if name in result:
            raise (at / key).error(f"duplicate key {quote(key)}. Keep one.")
        result[name] = None if item is None else kind.parse(item, at / key)
    return result


@attrs.frozen
class Section:
    """A mapping with fixed keys, each with its kind and a line of documentation."""

    noun: str
    fields: Mapping[str, tuple[Kind, str]]

    def parse(self, value: Any, at: Position) -> dict[str, Any]:
        return _parse_items(value, at, self._resolve)

    def _resolve(self, key: str, at: Position) -> tuple[str, Kind]:
        name = key.strip().lower()
        if name in self.fields:
            return name, self.fields[name][0]
        parent = Position(path=at.path[:-1])
        context = f" in {parent.name}" if parent.path else ""
        if deeper := next(_paths_to(name, self), None):
            raise at.error(f"unknown {self.noun} {quote(key)}{context}. Did you mean {deeper!r}?")
        raise at.error(unknown(self.noun, key, self.fields, context))

    def json_schema(self) -> Json:
        properties = {
            name: {"description": doc, **_nullable(kind)}
            for name, (kind, doc) in self.fields.items()
        }
        return {"type": "object", "properties": properties, "additionalProperties": False}


@attrs.frozen
class Named:
    """A mapping whose keys the user chooses. `known` ones are read in any letter case."""

    kind: Kind
    known: tuple[str, ...]

    def parse(self, value: Any, at: Position) -> dict[str, Any]:
        return _parse_items(value, at, self._resolve)

    def _resolve(self, key: str, at: Position) -> tuple[str, Kind]:
        return (key.lower() if key.lower() in self.known else key), self.kind

    def json_schema(self) -> Json:
        return {"type": "object", "additionalProperties": _nullable(self.kind)}


@attrs.frozen
class PerComponent:
    """A mapping keyed by component or role. `special` keys have kinds of their own.

    Only a model can say which other names exist, so just the near misses are refused here.
    """

    kind: Kind
    special: Mapping[str, Kind] = attrs.field(factory=dict)

    def parse(self, value: Any, at: Position) -> dict[str, Any]:
        return _parse_items(value, at, self._resolve)

    def _resolve(self, key: str, at: Position) -> tuple[str, Kind]:
        name = key.lower()
        if name in self.special or usual_role(name):
            return name, self.special.get(name, self.kind)
        valid = (*self.special, *KNOWN_NAMES)
        match = nearest(key, valid, cutoff=0.85)
        if match and not key.startswith(f"{match}_") and not key.endswith(f"_{match}"):
            raise at.error(unknown("component", key, valid, component_context(at)))
        return key, self.kind

    def json_schema(self) -> Json:
        return {
            "type": "object",
            "properties": {name: _nullable(kind) for name, kind in self.special.items()},
            "additionalProperties": _nullable(self.kind),
        }


def _paths_to(name: str, kind: Kind) -> Iterator[str]:
    """Where a key of this name may stand inside a value of this kind, as dotted paths."""
    if isinstance(kind, Section):
        for key, (inner, _) in kind.fields.items():
            if key == name:
                yield key
            yield from (f"{key}.{path}" for path in _paths_to(name, inner))
    elif isinstance(kind, Named | PerComponent):
        chosen = "<phase>" if isinstance(kind, Named) else "<component>"
        yield from (f"{chosen}.{path}" for path in _paths_to(name, kind.kind))


def component_context(at: Position) -> str:
    """Say where a component's name stands, for a message."""
    if at.path[0] == "phases":
        return f" in phase {quote(at.path[1])}"
    return f" in {Position(path=at.path[:-1]).name}" if len(at.path) > 1 else ""
