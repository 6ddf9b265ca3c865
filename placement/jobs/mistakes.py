"""Mistakes in typing advice into a job, which the trainer would ignore or stop at."""

from __future__ import annotations

import re
from collections.abc import Iterator, Sequence
from pathlib import Path

from placement.errors import PlanError, quote
from placement.formats import files
from placement.formats.position import Origins
from placement.search.levers import Lever


def mistakes(path: Path, origins: Origins, levers: Sequence[Lever]) -> Iterator[str]:
    advised = {key.lower() for lever in levers for step in lever.steps for key in step.data}
    for keys, origin in origins.items():
        key = str(keys[-1]) if keys else ""
        if "." in key and re.sub(r"\[(\d+)\]", r".\1", key).lower() in advised:
            yield (
                f"{origin}: {quote(key)} does nothing as one name. Each part of it is a section "
                "that holds the next"
            )
    if path.suffix.lower() == ".json":  # We read it as the YAML that it also is, which allows more.
        try:
            files.read_json(path)
        except PlanError as error:
            yield f"{error} The trainer will not open it"
