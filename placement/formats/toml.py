"""Reading TOML, which some trainers' jobs are written in, with the line of each key."""

from __future__ import annotations

import re
import tomllib
from collections import Counter
from typing import Any

from placement.errors import PlanError, first_line
from placement.formats.position import KeyPath
from placement.formats.slips import syntax_error

_KEY = r"""(?:[\w-]++|"[^"\n]*+"|'[^'\n]*+')"""


def parse(content: bytes, label: str, max_depth: int) -> tuple[Any, dict[KeyPath, str]]:
    too_deep = PlanError(f"{label}: nested deeper than the limit of {max_depth}.")
    try:
        text = content.decode("utf-8-sig")
    except UnicodeDecodeError as error:
        line = content.count(b"\n", 0, error.start) + 1
        raise PlanError(f"{label}:{line}: not UTF-8 text. Save the file as plain UTF-8.") from None
    # The parser's time and memory grow with the square of a dotted key's length.
    if re.search(rf"(?:\.[ \t]*+{_KEY}[ \t]*+){{{max_depth}}}", text):
        raise too_deep
    try:
        return tomllib.loads(text), _origins(text, label)
    except RecursionError:
        raise too_deep from None
    except ValueError as error:
        raise _refusal(first_line(error), text, label) from None


def _refusal(cause: str, text: str, label: str) -> PlanError:
    where = re.search(r" \(at line (\d+), column \d+\)$", cause)
    if not where:
        return PlanError(f"{label}: not valid TOML: {cause}.")
    cause = cause[: where.start()]
    if "\\" in text.split("\n")[int(where[1]) - 1]:
        cause += ". Put a Windows path in single quotes"
    return syntax_error(text, label, int(where[1]), f"not valid TOML: {cause}")


def _origins(text: str, label: str) -> dict[KeyPath, str]:
    """The parser gives no lines. A key that this does not find is put at its table's line."""
    origins: dict[KeyPath, str] = {(): f"{label}:1"}
    lengths: Counter[KeyPath] = Counter()
    table: KeyPath = ()
    for number, line in enumerate(text.split("\n"), 1):
        if heading := re.match(r"\s*(\[\[?) *([\w-][\w.-]*) *\]", line):
            *parents, name = heading[2].split(".")
            table = ()
            for parent in parents:
                table += (parent,)
                table += (lengths[table] - 1,) if lengths[table] else ()
            table += (name,)
            if heading[1] == "[[":
                lengths[table] += 1
                table += (lengths[table] - 1,)
            origins[table] = f"{label}:{number}"
        elif key := re.match(rf"\s*({_KEY})\s*=", line):
            origins[*table, key[1].strip("\"'")] = f"{label}:{number}"
    return origins
