"""A plan's tables, as the checkpoints that it names store their weights."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Iterator, Mapping
from pathlib import Path

from placement.checkpoints.model_folder import ModelFolder
from placement.checkpoints.weight_names import find_weights, is_checkpoint
from placement.errors import PlacementError, PlanError
from placement.formats.position import Position
from placement.models import model_files
from placement.models.model_files import ModelFile
from placement.models.table import Table
from placement.plan.config import PlanConfig


def with_files(
    plan: PlanConfig, tables: Mapping[str, Table | None], model_file: ModelFile | None
) -> tuple[dict[str, Table | None], list[str]]:
    """The tables once the plan's `files`, and a checkpoint as its `model`, are read, with notes."""
    paths: dict[str, tuple[str, Position]] = {}
    if model_file and plan.model:
        paths = dict.fromkeys(model_file.components, (plan.model, plan.position("model")))
    for name, key in plan.keys_of_files(tables).items():
        paths[name] = plan.files[key], plan.position("files", key)
    found, notes = dict(tables), list(_on_model_file(plan, model_file))
    contents_of = functools.cache(model_files.contents_of)
    for name, (file, at) in paths.items():
        table, path = tables[name], Path(file)
        if table is None:
            continue
        try:
            held = contents_of(_weights_in(path, table))
        except PlacementError as error:
            raise at.error(str(error)) from None
        if held is None:
            notes.append(f"{path.name} is a pickle with no header, so its dtypes are not known.")
            continue
        found[name] = model_files.as_stored(table, held, keeps_dtypes=True)
        if found[name] is None:
            raise at.error(f"{path}: its shapes are not those of the {name!r} of {plan.model}.")
    return found, notes


def in_folder(folder: ModelFolder, name: str, table: Table) -> Table:
    """The same for a component's own weights. They need not be there, as for a hub id."""
    with contextlib.suppress(OSError, PlacementError):
        held = model_files.contents_of(_weights_in(folder.path / folder.prefix(name), table))
        return (held and model_files.as_stored(table, held, keeps_dtypes=False)) or table
    return table


def _weights_in(path: Path, table: Table) -> Path:
    if not path.is_dir():
        return path
    return find_weights(path, None, table.spec.library if table.spec else "diffusers")


def _on_model_file(plan: PlanConfig, model_file: ModelFile | None) -> Iterator[str]:
    if model_file is None or plan.model is None:
        return
    family, components, alike = model_file
    yield f"{Path(plan.model).name} is taken for {family.name}, and holds {', '.join(components)}."
    if alike:
        yield (
            f"Its shapes are also those of {', '.join(alike)}. For another than {family.name}, "
            "name that as the model, and give the checkpoint under `files`."
        )


def identified(plan: PlanConfig) -> ModelFile | None:
    """What the plan's `model` is, if that is a checkpoint."""
    if not (plan.model and is_checkpoint(plan.model)):
        return None
    try:
        return model_files.identify(plan.model, plan.document.named_model)
    except PlanError as error:
        raise plan.position("model").error(str(error)) from None
