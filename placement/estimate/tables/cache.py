"""Tables derived from configs, kept on disk so that each model is traced once."""

from __future__ import annotations

import contextlib
import functools
import hashlib
import json
import os
import tempfile
from pathlib import Path

from placement.estimate.tables.table import Table
from placement.policy.model_folder import ModelSpec


@functools.cache
def _versions() -> list[str]:
    from importlib import metadata

    libraries = ("torch", "diffusers", "transformers", "peft")
    tracer = sorted((Path(__file__).parent.parent / "tracing").glob("*.py"))
    own = hashlib.sha256(b"".join(file.read_bytes() for file in tracer)).hexdigest()
    return [own, *map(metadata.version, libraries)]


def _path(spec: ModelSpec) -> Path:
    folder = os.environ.get("PLACEMENT_CACHE") or os.path.expanduser("~/.cache/placement")
    identity = json.dumps([spec, _versions()], sort_keys=True, default=str)
    return Path(folder, f"{hashlib.sha256(identity.encode()).hexdigest()[:32]}.json")


def load(spec: ModelSpec) -> Table | None:
    try:
        return Table.from_json(spec, json.loads(_path(spec).read_bytes()))
    except (OSError, ValueError, KeyError, TypeError):
        return None


def store(spec: ModelSpec, table: Table) -> None:
    path = _path(spec)
    with contextlib.suppress(OSError):  # A read-only home only costs the next call its time.
        path.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.NamedTemporaryFile("w", dir=path.parent, delete=False) as file:
            json.dump(table.to_json(), file)
        os.replace(file.name, path)
