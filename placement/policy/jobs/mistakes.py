"""Mistakes in typing advice into a job, which the trainer would ignore or stop at."""

from __future__ import annotations

import re
from collections.abc import Iterator
from pathlib import Path

from placement.errors import PlanError, quote
from placement.policy.formats import files
from placement.policy.formats.position import Origins


def mistakes(path: Path, origins: Origins) -> tuple[str, ...]:
    return (*_dotted_keys(origins), *_loose_json(path))


def _dotted_keys(origins: Origins) -> Iterator[str]:
    sections = {key for path in origins for key in path[:-1]}
    for path, origin in origins.items():
        section, *rest = re.split(r"[.\[]", str(path[-1]) if path else "")
        if rest and section in sections:
            yield (
                f"{origin}: {quote(str(path[-1]))} does nothing. Write {quote(rest[-1])} by "
                f"itself, inside the section {quote(section)}"
            )


def _loose_json(path: Path) -> Iterator[str]:
    """We read JSON as the YAML that it also is, which allows more."""
    if path.suffix.lower() == ".json":
        try:
            files.read_json(path)
        except PlanError as error:
            yield f"{error} The trainer will not open it"
