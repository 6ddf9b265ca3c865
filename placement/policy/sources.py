"""Finding presets by name or path, and following `extends`."""

from __future__ import annotations

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import attrs

from placement.errors import quote, unknown
from placement.policy.formats import files, schema
from placement.policy.formats.position import Origins, Position
from placement.policy.trainers import ai_toolkit

MAX_EXTENDS = 32


@attrs.frozen
class Document:
    """Clean plan data with `extends` resolved, and where each part came from."""

    data: Mapping[str, Any] = attrs.field(factory=dict)
    origins: Origins = attrs.field(factory=dict)
    notes: tuple[str, ...] = ()


def shipped_presets() -> dict[str, Path]:
    # An installed package has them inside it, and a clone has them beside it.
    package = Path(__file__).parent.parent
    folder = package / "presets" if (package / "presets").is_dir() else package.parent / "presets"
    return {path.stem: path for path in sorted(folder.glob("*.yaml"))}


def locate(name: str, folder: Path, at: Position) -> Path:
    """A shipped preset's file, or else the path that `name` gives from `folder`."""
    shipped = shipped_presets()
    if name.lower() in shipped:
        return shipped[name.lower()]
    path = folder / os.path.expanduser(name)
    if os.path.exists(path):
        return path
    if path.suffix.lower() in (".yaml", ".yml", ".json") or Path(name).name != name:
        raise at.error(f"there is no file {quote(str(path))}.")
    raise at.error(unknown("preset", name, shipped))


def load(path: Path, chain: tuple[Path, ...] = ()) -> Document:
    data, origins = files.read_file(path)
    under = Document()
    if ai_toolkit.is_job(data):
        job = ai_toolkit.read_job(data, origins)
        under, data, origins = Document(notes=job.notes), job.data, job.origins
    return layer(
        under, {} if data is None else data, origins, path.parent, (*chain, path.resolve())
    )


def layer(
    under: Document,
    data: Any,
    origins: Origins,
    folder: Path = Path(),
    chain: tuple[Path, ...] = (),
) -> Document:
    """Check `data`, and lay it over what it extends and over `under`."""
    at = Position(origins)
    own = schema.parse_document(data, at)
    if (name := own.pop("extends", None)) is not None:
        if under.data:
            raise (at / "extends").error("'extends' cannot be overridden. Write it in the file.")
        under = _parent(locate(name, folder, at / "extends"), chain, at / "extends")
    if own.get("model"):
        own["model"] = _anchor(own["model"], folder)
    known = [*schema.PHASE_NAMES, *under.data.get("phases", {})]
    for name, phase in (own.get("phases") or {}).items():
        if phase is None and name == "train":
            raise (at / "phases" / name).error("'train' cannot be removed: the rest start from it.")
        if phase is None and name not in known:
            raise (at / "phases" / name).error(unknown("phase", name, known))
    # A key that this layer sets no longer comes from where it first stood.
    inherited = {path: o for path, o in under.origins.items() if not _sets(own, path)}
    placed = dict.fromkeys(_paths(own), origins[()]) if () in origins else {}
    given = {path: origin for path, origin in origins.items() if path}
    given |= {tuple(str(key).lower() for key in path): origin for path, origin in given.items()}
    return Document(schema.merge(under.data, own), inherited | placed | given, under.notes)


def _parent(path: Path, chain: tuple[Path, ...], at: Position) -> Document:
    if path.resolve() in chain:
        cycle = " -> ".join(link.name for link in (*chain, path))
        raise at.error(f"'extends' goes round in a cycle: {cycle}.")
    if len(chain) >= MAX_EXTENDS:
        raise at.error(f"'extends' is deeper than the limit of {MAX_EXTENDS} files.")
    return load(path, chain)


def _anchor(model: str, folder: Path) -> str:
    """A model folder is looked for beside the file that names it."""
    path = folder / os.path.expanduser(model)
    if folder != Path() and os.path.isfile(path / "model_index.json"):
        return str(path.resolve())
    return model


def _paths(data: Mapping[str, Any], path: tuple[str, ...] = ()) -> list[Any]:
    paths: list[Any] = []
    for key, value in data.items():
        paths += _paths(value, (*path, key)) if isinstance(value, Mapping) else [(*path, key)]
    return paths


def _sets(data: Any, path: tuple[str | int, ...]) -> bool:
    for key in path:
        if not isinstance(data, Mapping) or key not in data:
            return False
        data = data[key]
    return not isinstance(data, Mapping)
