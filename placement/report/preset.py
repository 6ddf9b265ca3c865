"""A fitted plan as a preset file, whose comments say what changed."""

from __future__ import annotations

import textwrap
from collections.abc import Mapping, Sequence
from typing import Any

from placement.estimate.result import Result, largest_needs
from placement.policy.plan import to_yaml
from placement.policy.units import format_size
from placement.report import words


def fitted(
    data: Mapping[str, Any], result: Result, changes: Sequence[tuple[str, str | None]]
) -> str:
    """`changes` pairs each change with what the trainer must do about it."""
    device, host = largest_needs(result)
    lines = [
        f"Fits {words.budgets(result)}.",
        f"Needs {format_size(device)} on the device, allowance included, and "
        f"{format_size(host)} on the host.",
        "Changes:" if changes else "No change was needed.",
        *(f"- {what}." + (f" The trainer must {duty}." if duty else "") for what, duty in changes),
        *words.streaming(result),
        *result["notes"],
    ]
    comments = [
        f"# {part}\n"
        for line in lines
        for part in textwrap.wrap(words.printable(line), 98, subsequent_indent="  ")
    ]
    return "".join(comments) + to_yaml(data)
