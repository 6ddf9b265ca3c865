"""Naming what pasting leaves in a file, where a parser would only say that it is lost."""

from __future__ import annotations

import re

from placement.errors import PlanError

_SLIPS = {
    r"\s*```": "a line of ``` is not part of the settings",
    r"\s*(//|/\*)": "this format has no such comments",
    r"""[^#'"\xa0]*("[^"]*"[^#'"\xa0]*)?\xa0""": "it has a no-break space, as web pages do",
}


def syntax_error(content: bytes | str, label: str, line: int, cause: str) -> PlanError:
    """A parser stops at a slip, or a little after it."""
    text = content if isinstance(content, str) else content.decode("utf-8-sig", "replace")
    message = f"{label}:{line}: {cause}."
    for number, written in list(enumerate(text.split("\n")[:line], 1))[-3:]:
        for pattern, slip in _SLIPS.items():
            if re.match(pattern, written):
                return PlanError(f"{message} Line {number} may be the cause: {slip}.")
    return PlanError(message)
