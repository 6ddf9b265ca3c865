"""A fitted plan as a preset file, whose comments say what changed."""

from __future__ import annotations

import textwrap
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

from placement.estimate.result import JobResult, Result, largest_needs
from placement.policy.plan import to_yaml
from placement.policy.units import format_size
from placement.report import advice, words

Changes = Sequence[tuple[str, str | None]]
"""Each change, with what the trainer must do about it."""


def fitted(data: Mapping[str, Any], result: Result, changes: Changes, job: JobResult | None) -> str:
    details = [*words.streaming(result), *result["notes"]]
    if job is None:
        return _comments([*_summary(result, changes), *details]) + to_yaml(data)
    # The answer to a job comes last, where it is still on the screen.
    before = [
        f"The answer for your {job['trainer']} job is at the end. First comes a preset, which is "
        "only for a training script that uses placement."
    ]
    after = ["", *advice.for_job(job, result)]
    if job["is_the_preset"]:
        after = ["", *details, *after]
    else:
        before += [*_summary(result, changes), *details]
    return _comments(before) + to_yaml(data) + _comments(after)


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
        f"Needs {format_size(device)} on the device, allowance included, and "
        f"{format_size(host)} on the host.",
        "Changes:" if changes else "No change was needed.",
        *(f"- {what}." + (f" The trainer must {duty}." if duty else "") for what, duty in changes),
    ]
