"""The trainers whose job files are read, and telling which of them a file is for."""

from __future__ import annotations

import functools
import re
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NoReturn

import attrs

from placement.errors import PlanError, quote
from placement.formats import files
from placement.formats.position import Origins, Position
from placement.jobs import models
from placement.jobs.ai_toolkit import reader as ai_toolkit
from placement.jobs.job import Job
from placement.jobs.kohya import musubi, sd_scripts
from placement.jobs.models import LookUp
from placement.jobs.onetrainer import reader as onetrainer
from placement.jobs.settings import Settings
from placement.jobs.simpletuner import reader as simpletuner
from placement.plan import schema, sources
from placement.plan.sources import Document
from placement.search.levers import Lever

# Several share some keys, so those with the most telling ones come first.
TRAINERS = (
    ai_toolkit.TRAINER,
    onetrainer.TRAINER,
    simpletuner.TRAINER,
    musubi.TRAINER,
    sd_scripts.TRAINER,
)


def read_job(
    path: Path, data: Any, origins: Origins, model: str | None, look_up: LookUp
) -> Job | None:
    """The job in a file's data, if it is one."""
    whole = Settings(data, Position(origins), holds_options=files.is_toml(path))
    for trainer in TRAINERS if isinstance(data, Mapping) else ():
        if trainer.claims(whole):
            settings = trainer.select(attrs.evolve(whole))
            job = Job(trainer, path, settings, look_up, model).read()
            job.warnings = tuple(_mistakes(path, origins, job.levers))
            return job
    return None


def read_as_plan(path: Path, data: Any, origins: Origins, model: str | None) -> Document:
    """What `Plan.load` makes of a file that is no preset. Nothing is fetched or traced for it."""
    job = read_job(path, data, origins, model, models.shipped_facts)
    if job is None:
        _refuse(path, data, origins)
    if job.facts.blocks:
        return job.document()
    return attrs.evolve(job.document(), with_model=functools.partial(_with_model, job))


def _with_model(job: Job) -> Document:
    return attrs.evolve(job, look_up=models.any_facts).read().document()


def _refuse(path: Path, data: Any, origins: Origins) -> NoReturn:
    names = ", ".join(trainer.name for trainer in TRAINERS)
    message = f"{path}: unknown format. It is not a preset, nor a job for any of {names}."
    is_dataset_list = isinstance(data, list) and any(isinstance(item, Mapping) for item in data)
    if is_dataset_list or (isinstance(data, Mapping) and "datasets" in data):
        message += " If it describes a dataset, give the job file that names it."
    elif isinstance(data, Mapping) and "pretrained_model_name_or_path" in data:
        message += " If the kohya_ss window saved it, give the .toml that it writes for a run."
    if not files.is_toml(path):
        try:
            schema.parse_document(data, Position(origins))
        except PlanError as error:
            if _resembles_preset(data):
                raise
            message += f" As a preset, line {str(error).removeprefix(f'{path}:')}"
    raise PlanError(message)


def _resembles_preset(data: Any) -> bool:
    """A key or two out of place are a mistake in a preset. Mostly other keys are another format."""
    if not isinstance(data, Mapping):
        return False
    foreign = len(sources.foreign_keys(data))
    return foreign < 3 or 2 * foreign <= len(data)


def _mistakes(path: Path, origins: Origins, levers: Sequence[Lever]) -> Iterator[str]:
    """Slips in typing advice into a job, which the trainer would ignore or stop at."""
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
