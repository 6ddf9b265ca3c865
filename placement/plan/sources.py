"""Finding presets by name or path, and following `extends`."""

from __future__ import annotations

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import attrs

from placement.errors import PlanError, quote, unknown
from placement.formats import files
from placement.formats.position import Origins, Position
from placement.jobs import known
from placement.jobs.job import Job
from placement.plan import schema

MAX_EXTENDS = 32


@attrs.frozen
class Document:
    """Clean plan data with `extends` resolved, and where each part came from."""

    data: Mapping[str, Any] = attrs.field(factory=dict)
    origins: Origins = attrs.field(factory=dict)
    notes: tuple[str, ...] = ()
    job: Job | None = None
    """The trainer's job that it was read from, if it was."""
    overrides: tuple[tuple[Any, Origins], ...] = ()
    """What has been laid over that job since."""
    inputs: tuple[Path, ...] = ()
    """Every file that was read for it."""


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
    if path.suffix.lower() in files.SUFFIXES or Path(name).name != name:
        raise at.error(f"there is no file {quote(str(path))}.")
    raise at.error(unknown("preset", name, shipped))


def load(path: Path, chain: tuple[Path, ...] = (), model: object = None) -> Document:
    """`model` is what a later layer will set. How a job is read depends on it."""
    data, origins = files.read_file(path)
    given = str(model).strip() if isinstance(model, str | os.PathLike) else None
    if job := known.read_job(path, data, origins, given):
        return of_job(job)
    if files.is_toml(path):
        raise _unknown_format(path, data)
    try:
        document = layer(Document(), data, origins, path.parent, (*chain, path.resolve()), given)
    except PlanError as error:
        if _resembles_preset(data):
            raise
        cause = str(error).removeprefix(f"{path}:")
        raise PlanError(f"{_unknown_format(path, data)} As a preset, line {cause}") from None
    return attrs.evolve(document, inputs=(*document.inputs, path.resolve()))


def of_job(job: Job, overrides: tuple[tuple[Any, Origins], ...] = ()) -> Document:
    document = layer(Document(notes=job.notes), job.data, job.origins, job.path.parent)
    document = attrs.evolve(document, job=job, inputs=tuple(job.inputs))
    for data, origins in overrides:
        document = layer(document, data, origins)
    return document


def _resembles_preset(data: Any) -> bool:
    """A key or two out of place are a mistake in a preset. Mostly other keys are another format."""
    if not isinstance(data, Mapping):
        return False
    strangers = [key for key in data if key.strip().lower() not in schema.DOCUMENT.fields]
    return len(strangers) < 3 or 2 * len(strangers) <= len(data)


def _unknown_format(path: Path, data: Any) -> PlanError:
    names = ", ".join(trainer.name for trainer in known.TRAINERS)
    message = f"{path}: unknown format. It is not a preset, nor a job for any of {names}."
    is_dataset_list = isinstance(data, list) and any(isinstance(item, Mapping) for item in data)
    if is_dataset_list or (isinstance(data, Mapping) and "datasets" in data):
        message += " If it describes a dataset, give the job file that names it."
    elif isinstance(data, Mapping) and "pretrained_model_name_or_path" in data:
        message += " If the kohya_ss window saved it, give the .toml that it writes for a run."
    return PlanError(message)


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
        own["model"] = _anchor(own["model"], folder)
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
    overrides = (*under.overrides, (data, origins)) if under.job else ()
    merged = schema.merge(under.data, own)
    return attrs.evolve(under, data=merged, origins=inherited | placed | given, overrides=overrides)


def _parent(path: Path, chain: tuple[Path, ...], at: Position, model: str | None) -> Document:
    if path.resolve() in chain:
        cycle = " -> ".join(link.name for link in (*chain, path))
        raise at.error(f"'extends' goes round in a cycle: {cycle}.")
    if len(chain) >= MAX_EXTENDS:
        raise at.error(f"'extends' is deeper than the limit of {MAX_EXTENDS} files.")
    # What extends a job is a preset, and no longer something that its trainer can run.
    return attrs.evolve(load(path, chain, model), job=None)


def _anchor(model: str, folder: Path) -> str:
    """A model folder is looked for beside the file that names it."""
    path = folder / os.path.expanduser(model)
    is_model = os.path.isfile(path / "model_index.json") or os.path.isfile(path / "config.json")
    if folder != Path() and is_model:
        return str(path.resolve())
    return model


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
