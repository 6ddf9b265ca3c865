"""What `Placer.explain()` returns."""

from __future__ import annotations

import copy
import html
from typing import Any

import attrs

from placement.estimate.result import Result, public
from placement.report import page, terminal
from placement.report.words import printable


@attrs.frozen(repr=False)
class Explanation:
    """The dry run of live modules, as text, as data, or drawn in a notebook."""

    _result: Result
    _held_now: str

    def to_dict(self) -> dict[str, Any]:
        """The data, in the shape of `placement plan --json`."""
        return copy.deepcopy(public(self._result))

    def __str__(self) -> str:
        return f"{terminal.as_text(terminal.plan(self._result))}\n{self._held()}"

    def __repr__(self) -> str:
        return str(self)

    def _repr_html_(self) -> str:
        return f"{page.fragment(self._result)}<pre>{html.escape(self._held())}</pre>"

    def _held(self) -> str:
        return "\n".join(map(printable, self._held_now.splitlines()))
