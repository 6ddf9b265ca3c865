"""A fitted plan as a preset file, whose comments say what changed."""

from __future__ import annotations

import textwrap
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

from placement.estimate.result import JobResult, Result, largest_needs
from placement.plan.plan import to_yaml
from placement.report import advice, words
from placement.units import format_size

Changes = Sequence[tuple[str, str | None]]
"""Each change, with what the trainer must do about it."""


def fitted(data: Mapping[str, Any], result: Result, changes: Changes) -> str:
    return _comments([*_summary(result, changes), *_details(result)]) + to_yaml(data)


def for_job(job: JobResult, advised: Result, preset: str) -> str:
    """The answer to a job comes first. The last line points to it, as it may be off the screen."""
    between = (
        f"The rest is a preset. It is for a script that uses placement, and not for "
        f"{job['trainer']}."
    )
    answer = [*advice.for_job(job, advised), "", *_details(advised), "", between]
    ending = ["", f"The answer for your {job['trainer']} job is at the top."]
    return _comments(answer) + preset + _comments(ending)


def _details(result: Result) -> list[str]:
    return [*words.streaming(result), *result["notes"]]


def _comments(lines: Iterable[str]) -> str:
    return "".join(f"# {part}".rstrip() + "\n" for part in wrapped(lines))


def wrapped(lines: Iterable[str]) -> Iterator[str]:
    for line in map(words.printable, lines):
        if not line or line.startswith(advice.VERBATIM):
            yield line
        else:
            yield from textwrap.wrap(line, 98, subsequent_indent="  ", break_on_hyphens=False)


def _summary(result: Result, changes: Changes) -> list[str]:
    device, host = largest_needs(result)
    return [
        f"Fits {words.budgets(result)}.",
        f"Needs {format_size(device)} on the device and {format_size(host)} on the host, "
        "allowances included.",
        "Changes:" if changes else "No change was needed.",
        *(f"- {what}." + (f" The trainer must {duty}." if duty else "") for what, duty in changes),
    ]
