"""A fitted plan as a preset file, whose comments say what changed."""

from __future__ import annotations

import json
import textwrap
from collections.abc import Collection, Iterable, Iterator
from pathlib import Path
from typing import Any

from placement.estimate.result import largest_needs, public
from placement.formats.output import to_yaml
from placement.report import advice, speed, words
from placement.search.fit import Fit
from placement.units import format_size


def as_json(found: Fit) -> dict[str, Any]:
    changes = [{"change": change.what, "trainer_must": change.duty} for change in found.changes]
    return {**public(found.result), "preset": found.plan.document.to_dict(), "changes": changes}


def as_yaml(found: Fit, said: Collection[str] = ()) -> str:
    """The notes that have been `said` already are left out."""
    notes = [note for note in found.result["notes"] if note not in said]
    comments = _comments([*_summary(found), *words.streaming(found.result), *notes])
    return comments + to_yaml(found.plan.document.to_dict())


def as_file(found: Fit, path: Path) -> str:
    if path.suffix.lower() == ".json":
        return json.dumps(found.plan.document.to_dict(), indent=2) + "\n"
    return as_yaml(found)


def for_job(answer: Iterable[str], trainer: str, preset: Fit) -> str:
    """The answer to a job comes first. The last line points to it, as it may be off the screen."""
    between = (
        f"The rest is a preset. It is for a script that uses placement, and not for {trainer}."
    )
    ending = ["", f"The answer for your {trainer} job is at the top."]
    fitted = as_yaml(preset, preset.plan.document.notes)
    return _comments([*answer, "", between]) + fitted + _comments(ending)


def _comments(lines: Iterable[str]) -> str:
    return "".join(f"# {part}".rstrip() + "\n" for part in wrapped(lines))


def wrapped(lines: Iterable[str]) -> Iterator[str]:
    for line in map(words.printable, lines):
        if not line or line.startswith(advice.VERBATIM):
            yield line
        else:
            yield from textwrap.wrap(line, 98, subsequent_indent="  ", break_on_hyphens=False)


def _summary(found: Fit) -> Iterator[str]:
    device, host = map(format_size, largest_needs(found.result))
    yield f"Fits {words.budgets(found.result)}."
    card, machine = words.sides(found.result)
    yield f"Needs {device} on {card} and {host} on {machine}, allowances included."
    yield from speed.time(found.result)
    yield "Changes:" if found.changes else "No change was needed."
    for change in found.changes:
        yield f"- {change.what}." + (f" The trainer must {change.duty}." if change.duty else "")
