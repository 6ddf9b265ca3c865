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
    if job is None:
        lines = [*_summary(result, changes), *words.streaming(result), *result["notes"]]
    else:
        lines = [*advice.for_job(job, result), "", *_beside_job(job, result, changes)]
    comments = [f"# {part}".rstrip() + "\n" for part in wrapped(lines)]
    return "".join(comments) + to_yaml(data)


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


def _beside_job(job: JobResult, result: Result, changes: Changes) -> list[str]:
    details = [*words.streaming(result), *result["notes"]]
    audience = f"for a training script that uses placement. {job['trainer']} cannot read it."
    if job["fits"]:
        return [*details, "", f"The rest is the same run as a preset, {audience}"]
    return [f"The rest is a preset that does fit, {audience}", *_summary(result, changes), *details]
