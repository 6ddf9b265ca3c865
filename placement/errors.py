"""The exceptions, and the wording that they share."""

from __future__ import annotations

import difflib
from collections.abc import Iterable


class PlacementError(Exception):
    """The base of every error that this library raises itself."""


class PlanError(PlacementError, ValueError):
    """A bad plan, file, name or selector."""


class StateError(PlacementError, RuntimeError):
    """A module cannot take the state that was asked of it."""


def quote(value: object) -> str:
    """Show a user's value on one short line, with control characters escaped."""
    text = repr(value)
    return text if len(text) <= 80 else f"{text[:77]}..."


def nearest(name: object, valid: Iterable[str], cutoff: float = 0.6) -> str | None:
    typed, valid = str(name)[:80].lower(), list(valid)
    # A transformer has the role "unet", which no likeness of spelling would find.
    if (as_unet := typed.replace("transformer", "unet")) in valid and typed not in valid:
        return as_unet
    matches = difflib.get_close_matches(typed, valid, 1, cutoff)
    return matches[0] if matches else None


def unknown(kind: str, name: object, valid: Iterable[str], context: str = "") -> str:
    """Word the refusal of a name: the nearest valid one, or else all of them."""
    valid = list(dict.fromkeys(valid))
    match = nearest(name, valid)
    way_out = f"Did you mean {match!r}?" if match else f"Use one of: {', '.join(valid)}."
    return f"unknown {kind} {quote(name)}{context}. {way_out}"


def first_line(error: BaseException) -> str:
    """Another library's error, cut down to fit in one of ours."""
    return (str(error).strip().splitlines() or [type(error).__name__])[0]
