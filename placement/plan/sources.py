"""Finding presets by name or path, and following `extends`."""

from __future__ import annotations

import copy
import functools
import os
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import Any

import attrs

from placement.checkpoints.model_folder import CONFIG, INDEX
from placement.checkpoints.weight_names import is_checkpoint
from placement.errors import quote, unknown
from placement.formats import files
from placement.formats.position import Origins, Position
from placement.formats.shells import dialects
from placement.plan import schema

MAX_EXTENDS = 32


@attrs.frozen
class Document:
    """Clean plan data with `extends` resolved, and where each part came from."""

    data: Mapping[str, Any] = attrs.field(factory=dict)
    origins: Origins = attrs.field(factory=dict)
    notes: tuple[str, ...] = ()
    inputs: tuple[Path, ...] = ()
    """Every file that was read for it."""
    with_model: Callable[[], Document] | None = None
    """Set if it depends on the configs of a model that does not ship, and was made without them.

    The call fetches them, and makes the document again.
    """

    @property
    def named_model(self) -> str | None:
        """The last `model` that was no checkpoint. It tells apart models of the same shapes."""
        model: str | None = self.data.get("model")
        return self.data.get("model_hint") if model and is_checkpoint(model) else model

    def to_dict(self) -> dict[str, Any]:
        data = {**self.data, "version": schema.VERSION}
        return {key: copy.deepcopy(data[key]) for key in schema.DOCUMENT.fields if key in data}


Layer = tuple[Any, Origins]
"""Some keys of a preset, as yet unchecked, and where they come from."""

read_other_format: Callable[[Path, Any, Origins, str | None], Document] | None = None
"""Reads a file that is no preset. `placement/__init__.py` puts the readers of jobs here."""


def shipped_presets() -> dict[str, Path]:
    # An installed package has them inside it, and a clone has them beside it.
    package = Path(__file__).parent.parent
    folder = package / "presets" if (package / "presets").is_dir() else package.parent / "presets"
    return {path.stem: path for path in sorted(folder.glob("*.yaml"))}


def locate(name: str, folder: Path = Path(), at: Position | None = None) -> Path:
    """A shipped preset's file, or else the path that `name` gives from `folder`."""
    shipped, at = shipped_presets(), at or Position()
    if name.lower() in shipped:
        return shipped[name.lower()]
    path = folder / os.path.expanduser(name)
    if os.path.exists(path):
        return path
    endings = (*files.SUFFIXES, *dialects.SUFFIXES, ".txt")
    if path.suffix.lower() in endings or Path(name).name != name:
        raise at.error(f"there is no file {quote(str(path))}.")
    raise at.error(unknown("preset", name, shipped))


def load(path: Path, chain: tuple[Path, ...] = (), model: object = None) -> Document:
    """`model` is what a later layer will set. How a job is read depends on it."""
    given = str(model).strip() if isinstance(model, str | os.PathLike) else None
    return of_file(path, *dialects.read_source(path), given, chain)


def of_file(
    path: Path, data: Any, origins: Origins, model: str | None, chain: tuple[Path, ...] = ()
) -> Document:
    is_preset = isinstance(data, Mapping) and not (files.is_toml(path) or foreign_keys(data))
    if read_other_format and not is_preset:
        return read_other_format(path, data, origins, model)
    document = layer(Document(), data, origins, path.parent, (*chain, path.resolve()), model)
    return attrs.evolve(document, inputs=(*document.inputs, path.resolve()))


def foreign_keys(data: Mapping[str, Any]) -> list[str]:
    known = (*schema.DOCUMENT.fields, "$schema")
    return [key for key in data if key.strip().lower() not in known]


def layered(document: Document, layers: Iterable[Layer]) -> Document:
    for data, origins in layers:
        document = layer(document, data, origins)
    return document


def layer(
    under: Document,
    data: Any,
    origins: Origins,
    folder: Path = Path(),
    chain: tuple[Path, ...] = (),
    model: str | None = None,
) -> Document:
    """Check `data`, and lay it over what it extends and over `under`."""
    at = Position(origins)
    own = schema.parse_document(data, at)
    if (name := own.pop("extends", None)) is not None:
        if under.data:
            raise (at / "extends").error("'extends' cannot be overridden. Write it in the file.")
        parent = locate(name, folder, at / "extends")
        under = _parent(parent, chain, at / "extends", model or own.get("model"))
    if own.get("model"):
        own["model"] = anchor_model(own["model"], folder)
        if is_checkpoint(own["model"]) and under.named_model:
            own.setdefault("model_hint", under.named_model)
    for key, file in (own.get("files") or {}).items():
        own["files"][key] = file and _anchor_file(file, folder)
    phases = [*schema.PHASE_NAMES, *under.data.get("phases", {})]
    for name, phase in (own.get("phases") or {}).items():
        if phase is None and name == "train":
            raise (at / "phases" / name).error("'train' cannot be removed: the rest start from it.")
        if phase is None and name not in phases:
            raise (at / "phases" / name).error(unknown("phase", name, phases))
    # A key that this layer sets no longer comes from where it first stood.
    inherited = {path: o for path, o in under.origins.items() if not _sets(own, path)}
    placed = dict.fromkeys(key_paths(own), origins[()]) if () in origins else {}
    given = {path: origin for path, origin in origins.items() if path}
    given |= {tuple(str(key).lower() for key in path): origin for path, origin in given.items()}
    return attrs.evolve(
        under,
        data=schema.merge(under.data, own),
        origins=inherited | placed | given,
        with_model=under.with_model and functools.partial(_layer_again, under, data, origins),
    )


def _layer_again(under: Document, data: Any, origins: Origins) -> Document:
    return layer(under.with_model() if under.with_model else under, data, origins)


def _parent(path: Path, chain: tuple[Path, ...], at: Position, model: str | None) -> Document:
    if path.resolve() in chain:
        cycle = " -> ".join(link.name for link in (*chain, path))
        raise at.error(f"'extends' goes round in a cycle: {cycle}.")
    if len(chain) >= MAX_EXTENDS:
        raise at.error(f"'extends' is deeper than the limit of {MAX_EXTENDS} files.")
    return attrs.evolve(load(path, chain, model), with_model=None)


def anchor_model(model: str, folder: Path) -> str:
    """A model folder is looked for beside the file that names it."""
    if is_checkpoint(model):
        return _anchor_file(model, folder)
    path = folder / os.path.expanduser(model)
    is_model = os.path.isfile(path / INDEX) or os.path.isfile(path / CONFIG)
    if folder != Path() and is_model:
        return str(path.resolve())
    return model


def _anchor_file(file: str, folder: Path) -> str:
    """A link is kept, since those in the hub's cache lead to files with no ending."""
    return str((folder / os.path.expanduser(file)).absolute())


def key_paths(data: Mapping[str, Any], path: tuple[str, ...] = ()) -> list[Any]:
    paths: list[Any] = []
    for key, value in data.items():
        paths += key_paths(value, (*path, key)) if isinstance(value, Mapping) else [(*path, key)]
    return paths


def _sets(data: Any, path: tuple[str | int, ...]) -> bool:
    for key in path:
        if not isinstance(data, Mapping) or key not in data:
            return False
        data = data[key]
    return not isinstance(data, Mapping)
