"""The kinds of value in a preset or a job, each read as people type it."""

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


class Parser(Protocol):
    def parse(self, value: Any, at: Position) -> Any:
        """Return the value in its one clean form, or raise `PlanError`."""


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


@attrs.frozen
class Integer:
    low: int
    high: int

    def parse(self, value: Any, at: Position) -> int:
        match = re.fullmatch(r"\s*([-+]?[0-9]{1,18})(\.0)?\s*", str(value))
        if not match or not self.low <= int(match[1]) <= self.high:
            raise wrong_type(value, at, f"a whole number from {self.low} to {self.high}")
        return int(match[1])


@attrs.frozen
class Probability:
    may_be_one: bool = False

    def parse(self, value: Any, at: Position) -> float:
        with contextlib.suppress(ValueError):
            number = float(str(value))
            if 0 <= number < 1 or (number == 1 and self.may_be_one):
                return number
        raise wrong_type(value, at, f"a number from 0 to {'1' if self.may_be_one else 'below 1'}")


FRACTION = Probability(may_be_one=True)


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


@attrs.frozen
class Text:
    may_be_empty: bool = False

    def parse(self, value: Any, at: Position) -> str:
        if not isinstance(value, str | os.PathLike) or "\0" in str(value):
            raise wrong_type(value, at, "text")
        if not (text := str(value).strip()) and not self.may_be_empty:
            raise at.error(f"{at.name} is empty. Give a value or remove the key.")
        return text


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


DEVICE_TYPES = ("cpu", "cuda", "mps", "xpu", "hpu", "npu", "mlu", "musa", "mtia", "xla")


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
        types = list(DEVICE_TYPES)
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
            raise at.error(unknown("device", value, (*self.words, *DEVICE_TYPES)))
        return "cpu" if match[1] == "cpu" else text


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


def _parse_items(
    value: Any, at: Position, resolve: Callable[[str, Position], tuple[str, Parser]]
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
    fields: Mapping[str, tuple[Parser, str]]

    def parse(self, value: Any, at: Position) -> dict[str, Any]:
        return _parse_items(value, at, self._resolve)

    def _resolve(self, key: str, at: Position) -> tuple[str, Parser]:
        name = key.strip().lower()
        if name in self.fields:
            return name, self.fields[name][0]
        parent = Position(path=at.path[:-1])
        context = f" in {parent.name}" if parent.path else ""
        if deeper := next(_paths_to(name, self), None):
            raise at.error(f"unknown {self.noun} {quote(key)}{context}. Did you mean {deeper!r}?")
        raise at.error(unknown(self.noun, key, self.fields, context))


@attrs.frozen
class Named:
    """A mapping whose keys the user chooses. `known` ones are read in any letter case."""

    kind: Parser
    known: tuple[str, ...]

    def parse(self, value: Any, at: Position) -> dict[str, Any]:
        return _parse_items(value, at, self._resolve)

    def _resolve(self, key: str, at: Position) -> tuple[str, Parser]:
        return (key.lower() if key.lower() in self.known else key), self.kind


@attrs.frozen
class PerComponent:
    """A mapping keyed by component or role. `special` keys have kinds of their own.

    Only a model can say which other names exist, so just the near misses are refused here.
    """

    kind: Parser
    special: Mapping[str, Parser] = attrs.field(factory=dict)

    def parse(self, value: Any, at: Position) -> dict[str, Any]:
        return _parse_items(value, at, self._resolve)

    def _resolve(self, key: str, at: Position) -> tuple[str, Parser]:
        name = key.lower()
        if name in self.special or usual_role(name):
            return name, self.special.get(name, self.kind)
        valid = (*self.special, *KNOWN_NAMES)
        match = nearest(key, valid, cutoff=0.85)
        if match and not key.startswith(f"{match}_") and not key.endswith(f"_{match}"):
            raise at.error(unknown("component", key, valid, component_context(at)))
        return key, self.kind


def _paths_to(name: str, kind: Parser) -> Iterator[str]:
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
