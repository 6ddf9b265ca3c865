"""Tables and traces kept on disk, so that each is derived once.

A file's name is a digest of all that its content depends on, so no entry is ever out of date. Only
results are kept: a failure may come from something that is mended by the next call.
"""

from __future__ import annotations

import contextlib
import functools
import hashlib
import json
import os
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar

from placement import version
from placement.checkpoints.model_folder import ModelSpec
from placement.formats.output import write_file
from placement.models.table import Table
from placement.models.trace_settings import Trace

T = TypeVar("T")


def load_table(spec: ModelSpec) -> Table | None:
    return _load(_path(spec, "table"), functools.partial(Table.from_json, spec))


def store_table(spec: ModelSpec, table: Table) -> None:
    _store(_path(spec, "table"), table.to_json())


def load_trace(spec: ModelSpec, key: str) -> Trace | None:
    return _load(_path(spec, key), Trace.from_json)


def store_trace(spec: ModelSpec, key: str, trace: Trace) -> None:
    _store(_path(spec, key), trace)


@functools.cache
def _code() -> list[str]:
    """The libraries' versions, and a digest of our source: a checkout changes between releases."""
    from importlib import metadata

    package = Path(version.__file__).parent
    sources = [*sorted(package.rglob("*.py")), package / "estimate" / "denoisers.json"]
    digest = hashlib.sha256(b"".join(file.read_bytes() for file in sources)).hexdigest()
    return [digest, *map(metadata.version, ("torch", "diffusers", "transformers", "peft"))]


def _path(spec: ModelSpec, subject: str) -> Path:
    folder = os.environ.get("PLACEMENT_CACHE") or os.path.expanduser("~/.cache/placement")
    identity = json.dumps([spec, subject, version.VERSION, _code()], sort_keys=True, default=str)
    return Path(folder, f"{hashlib.sha256(identity.encode()).hexdigest()[:32]}.json")


def _load(path: Path, parse: Callable[[Any], T]) -> T | None:
    try:
        return parse(json.loads(path.read_bytes()))
    except (OSError, ValueError, KeyError, TypeError):
        return None


def _store(path: Path, data: object) -> None:
    with contextlib.suppress(OSError):  # A read-only home only costs the next call its time.
        path.parent.mkdir(parents=True, exist_ok=True)
        write_file(path, json.dumps(data))
