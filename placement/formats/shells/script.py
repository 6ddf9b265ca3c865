"""What is known while a script is followed: its variables, and the commands that it would run."""

from __future__ import annotations

import bisect
import contextlib
import operator
import os
import re
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

import attrs

from placement.errors import PlanError, quote
from placement.formats.files import read_bytes
from placement.formats.shells import words
from placement.formats.shells.words import Doubt, Kind, Piece, Span, Word

MAX_DEPTH = 32
MAX_STEPS = 300_000
"""A word takes a few steps, and each piece of a variable takes one whenever it is used."""

Truth = bool | None
"""`None` is what only running the script would tell."""

_COMPARISONS = {name: getattr(operator, name) for name in ("eq", "ne", "lt", "le", "gt", "ge")}
_SETS_NO_OPTION = r"activate|conda|bashrc|profile|cargo"


@attrs.frozen
class Command:
    words: Sequence[Word]
    end: int
    """Where its last word ends in the text, and another could be added."""
    variables: dict[str, Word]
    """As they are when it runs."""


@attrs.define
class Script:
    """One script, as far as it has been followed. A shell's reader fills it in."""

    text: str
    label: str
    is_pasted: bool = False
    """Whether it is a command that someone noted down, and no file for a shell to run."""
    variables: dict[str, Word] = attrs.field(factory=dict)
    commands: list[Command] = attrs.field(factory=list)
    taken_as_unset: dict[str, None] = attrs.field(factory=dict)
    """The variables from outside whose absence decided something."""
    included: list[Path] = attrs.field(factory=list)
    """The other scripts that it takes variables from."""
    unread: list[str] = attrs.field(factory=list)
    """The names of those that were not found."""
    warnings: list[str] = attrs.field(factory=list)
    runs: Truth = True
    """Whether the statement being read would be run."""
    _depth: int = 0
    _steps: int = 0
    _line_ends: list[int] = attrs.field(init=False)

    def __attrs_post_init__(self) -> None:
        self._line_ends = [match.start() for match in re.finditer(r"\r\n?|\n", self.text)]

    def line(self, at: int) -> int:
        return bisect.bisect_left(self._line_ends, at) + 1

    def origin(self, at: int) -> str:
        return f"{self.label}:{self.line(at)}"

    def error(self, at: int, message: str) -> PlanError:
        return PlanError(f"{self.origin(at)}: {message}")

    def spend(self, steps: int, at: int) -> None:
        self._steps += steps
        if self._steps > MAX_STEPS:
            raise self.error(at, f"the script expands past the limit of {MAX_STEPS:,} steps.")

    @contextlib.contextmanager
    def nested(self, at: int) -> Iterator[None]:
        if self._depth >= MAX_DEPTH:
            raise self.error(at, f"nested deeper than the limit of {MAX_DEPTH}.")
        self._depth += 1
        yield
        self._depth -= 1

    @contextlib.contextmanager
    def branch(self, runs: Truth, at: int) -> Iterator[None]:
        """Statements that are run, skipped, or either. After either, what they set is in doubt."""
        outside = self.runs
        self.runs = both(outside, runs)
        before = self.snapshot(at) if runs is None and outside is not False else None
        with self.nested(at):
            yield
        self.runs = outside
        if before is not None:
            self.merge(before, at)

    def snapshot(self, at: int) -> dict[str, Word]:
        self.spend(len(self.variables) // 16, at)
        return dict(self.variables)

    def merge(self, other: dict[str, Word], at: int) -> None:
        """The variables are as they are now, or as in `other`, by what the line `at` decides."""
        cause = f"it depends on the condition or loop in line {self.line(at)}"
        for name in self.variables | other:
            now, then = self.variables.get(name, ()), other.get(name, ())
            if now is not then:
                self.spend(len(now) + len(then), at)
                self.variables[name] = _either(now, then, Doubt(Kind.CONDITIONAL, cause), at)

    def set(self, name: str, value: Word) -> None:
        if self.runs is not False:
            self.variables[name] = value

    def get(self, name: str, span: Span) -> Word:
        """The value of the variable that is used at `span`."""
        if name not in self.variables:
            written = self.text[slice(*span)]
            if self.unread:
                cause = f"{written} may be set in {self.unread[0]}, which was not found"
                return (Piece(written, (span,), Doubt(Kind.COMPUTED, cause)),)
            return (Piece(written, (span,), Doubt(Kind.UNSET, f"the script never sets {written}")),)
        value = self.variables[name]
        self.spend(sum(1 + (len(p.text) + len(p.spans)) // 32 for p in value), span[0])
        return tuple(Piece(p.text, (span, *p.spans), p.doubt, p.splits) for p in value)

    def computed(self, span: Span, what: str = "") -> Word:
        """A value that takes a command, a loop or a person to work out."""
        what = what or f"{quote(self.text[slice(*span)])} in line {self.line(span[0])}"
        return (Piece("...", (span,), Doubt(Kind.COMPUTED, f"it comes from {what}")),)

    def tested(self, word: Word) -> str | None:
        """A word's text for a condition, if it is known. What is never set counts as empty."""
        if any(piece.doubt and piece.doubt.kind is not Kind.UNSET for piece in word):
            return None
        if self.runs is not False:
            unset = [re.sub(r":?[-=+].*\}", "}", piece.text) for piece in word if piece.doubt]
            self.taken_as_unset |= dict.fromkeys(unset)
        return words.text_of(piece for piece in word if not piece.doubt)

    def run(self, command: Sequence[Word], end: int) -> None:
        if command and self.runs is not False:
            self.spend(16 + 4 * len(command), end)
            self.commands.append(Command(command, end, self.snapshot(end)))

    def include(self, file: Word, read: Callable[[Script], None], at: int) -> None:
        """Take over the variables that another script sets, if it is in this one's folder."""
        name = words.text_of(words.file_name(file))
        if self.runs is False or re.search(_SETS_NO_OPTION, name, re.IGNORECASE):
            return
        folder = Path(self.label).parent
        paths = [folder / each.replace("\\", "/") for each in (words.known_part(file), name)]
        if not (path := next(filter(os.path.isfile, paths), None)):
            self.unread.append(name)
            return
        before = self.snapshot(at)
        other = Script(decode(path, read_bytes(path)), str(path), variables=dict(before))
        with self.nested(at):
            other._depth, other._steps = self._depth + 3, self._steps + len(other.text) // 8
            read(other)
        self._steps = other._steps
        self.included += [path, *other.included]
        self.unread += other.unread
        self.taken_as_unset |= other.taken_as_unset
        for key, value in other.variables.items():
            if value is not before.get(key):  # Its places mean nothing in this script's text.
                self.variables[key] = tuple(piece._replace(spans=()) for piece in value)

    def check_continuation(self, text: str, at: int) -> None:
        """`text` is the mark that continues a line, up to the line's end."""
        if text[1:2] in (" ", "\t") and not self.warnings:
            self.warnings.append(
                f"{self.origin(at)}: a space follows the {text[0]}, so the shell ends the command "
                "there. It is read here as if it went on"
            )


def decode(path: Path, content: bytes) -> str:
    """Batch files have comments and paths in any code page. Those bytes pass through unread."""
    if b"\0" in content:
        raise PlanError(f"{path}: it has NUL bytes, as UTF-16 does. Save it as plain UTF-8.")
    return content.decode("utf-8", "surrogateescape")


def encode(text: str) -> bytes:
    return text.encode("utf-8", "surrogateescape")


def _either(first: Word, second: Word, doubt: Doubt, at: int) -> Word:
    """What the two begin with is sure, as when a branch only adds an option to a list."""
    same = 0
    while same < min(len(first), len(second)) and first[same].text == second[same].text:
        same += 1
    if same == len(first) == len(second):
        return first if words.doubt_of(first) else second
    if "--" not in words.text_of(first + second):
        return words.doubted(first or second, doubt)
    rest = (*first[same:], Piece(" ", ((at, at),), splits=True), *second[same:])
    while same and first[same:] and second[same:] and not first[same - 1].text.isspace():
        same -= 1  # They part within a word.
        rest = (first[same], *rest)
    return first[:same] + words.doubted(rest, doubt)


def both(first: Truth, second: Truth) -> Truth:
    return False if first is False or second is False else first and second


def either(first: Truth, second: Truth) -> Truth:
    return negated(both(negated(first), negated(second)))


def negated(truth: Truth) -> Truth:
    return None if truth is None else not truth


def compare(left: str, how: str, right: str) -> Truth:
    """`how` is `eq`, `lt` and so on. Numbers compare as numbers, and text has no order."""
    try:
        return bool(_COMPARISONS[how](float(left), float(right)))
    except ValueError:
        return bool(_COMPARISONS[how](left, right)) if how in ("eq", "ne") else None
    except KeyError:
        return None
