"""The words of a command, in pieces that know where they were written and whether they are sure."""

from __future__ import annotations

import enum
import re
from collections.abc import Iterable
from typing import NamedTuple

Span = tuple[int, int]
"""A start and an end in the script's text."""


class Kind(enum.Enum):
    UNSET = enum.auto()
    """The script never sets this variable. The text is the variable as written."""
    COMPUTED = enum.auto()
    """Only running the script would tell. The text stands in for the value."""
    CONDITIONAL = enum.auto()
    """The text is right, if the line that has it is run."""


class Doubt(NamedTuple):
    kind: Kind
    cause: str


class Piece(NamedTuple):
    """A run of text. A quotation mark is a piece with no text, so that it goes with its word."""

    text: str
    spans: tuple[Span, ...] = ()
    """Each use of a variable that it came through, the outermost first, and then its own place."""
    doubt: Doubt | None = None
    splits: bool = False
    """Whether it stands between two words."""


Word = tuple[Piece, ...]
"""Also the value of a variable, in which a `BREAK` stands before each item of an array."""

BREAK = Piece(" ", splits=True)

# An option's value and a file's name must begin a piece, so that they can be replaced alone.
_PIECE = re.compile(r"""\s+|["'=/\\]|[^\s"'=/\\]+""")


def literal(text: str, start: int) -> Word:
    """The pieces of text that stands as it is at `start`."""
    matches = _PIECE.finditer(text)
    return tuple(Piece(m[0], ((start + m.start(), start + m.end()),)) for m in matches)


def quotation_mark(at: int) -> Piece:
    return Piece("", ((at, at + 1),))


def text_of(word: Iterable[Piece]) -> str:
    return "".join(piece.text for piece in word)


def doubt_of(word: Iterable[Piece]) -> Doubt | None:
    return next((piece.doubt for piece in word if piece.doubt), None)


def doubted(word: Iterable[Piece], doubt: Doubt) -> Word:
    return tuple(piece._replace(doubt=piece.doubt or doubt) for piece in word)


def file_name(word: Word) -> Word:
    """What follows the last slash of either kind."""
    slashes = [index for index, piece in enumerate(word) if piece.text.endswith(("/", "\\"))]
    return word[slashes[-1] + 1 :] if slashes else word


def known_part(path: Word) -> str:
    """A path from the last of its folders that is not known, as in `$HERE/data/set.toml`."""
    unknown = [n for n, p in enumerate(path) if p.doubt and p.doubt.kind is not Kind.CONDITIONAL]
    if not unknown:
        return text_of(path)
    return re.sub(r"^[^/\\]*[/\\]", "", text_of(path[unknown[-1] + 1 :]))


def split(pieces: Iterable[Piece]) -> list[Word]:
    words: list[list[Piece]] = [[]]
    for piece in pieces:
        if piece.splits:
            words.append([])
        else:
            words[-1].append(piece)
    return [tuple(word) for word in words if word]


def split_at_spaces(pieces: Iterable[Piece], marks: str = "\"'") -> list[Word]:
    """The words of a command that was put together as text, with these quotation marks."""
    marked, opened = [], ""
    for piece in pieces:
        if not piece.text:
            continue
        if piece.text == opened or (not opened and piece.text in marks):
            opened = "" if opened else piece.text
            marked.append(piece._replace(text=""))
        else:
            marked.append(piece._replace(splits=piece.text.isspace() and not opened))
    return split(marked)
