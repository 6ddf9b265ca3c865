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
from placement.jobs.forms import env, foreign, script, window
from placement.jobs.forms.form import Form
from placement.jobs.forms.job_file import JobFile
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
    path: Path,
    data: Any,
    origins: Origins,
    model: str | None,
    look_up: LookUp,
    processes_given: bool = False,
) -> JobFile | None:
    """The job in a file's data, if it is one."""
    jobs = []
    for form in _forms(path, data, origins):
        trainer = next((each for each in TRAINERS if each.claims(form.whole)), None)
        if trainer is None and isinstance(data, bytes):
            raise form.whole.at.error("this names neither a model nor a dataset to train on.")
        if trainer is None:
            return None
        form = script.with_launchers_precision(form, is_musubi=trainer is musubi.TRAINER)
        settings = trainer.select(attrs.evolve(form.whole))
        job = JobFile(
            trainer, form.path, settings, look_up, model, form=form, processes_given=processes_given
        ).read()
        job.warnings = (*form.warnings, *_mistakes(form, job.levers))
        jobs.append(job)
    return _one_of(jobs) if jobs else None


def _forms(path: Path, data: Any, origins: Origins) -> Sequence[Form]:
    """A script has one for each training command."""
    if isinstance(data, bytes):
        return [env.read(path, data)] if env.is_env(path, data) else script.read(path, data)
    if not isinstance(data, Mapping):
        return []
    foreign.refuse_file(str(path), data)
    whole = Settings(data, Position(origins), holds_options=files.is_toml(path))
    return [
        window.read(path, whole) if window.claims(path, whole) else Form(path=path, whole=whole)
    ]


def _one_of(jobs: Sequence[JobFile]) -> JobFile:
    """Several commands have one answer if they need the same, as for Wan 2.2's two models."""
    first, *others = jobs
    for other in others:
        if not is_same_run(first, other):
            raise other.settings.at.error(
                f"this trains with other settings than the command at {first.settings.at.origin}. "
                "Keep one of them in a copy of the script, and ask about that."
            )
    if not others:
        return first
    note = f"its {len(jobs)} training commands, which need the same memory, run one after another"
    form = attrs.evolve(first.form, assumed=[*first.form.assumed, note])
    return attrs.evolve(first, form=form).read()


def is_same_run(first: Job, second: Job) -> bool:
    are_sized = not (first.habits.not_sized or second.habits.not_sized)
    return first.data == second.data and (first.habits == second.habits or not are_sized)


def read_as_plan(path: Path, data: Any, origins: Origins, model: str | None) -> Document:
    """What `Plan.load` makes of a file that is no preset. Nothing is fetched or traced for it."""
    job = read_job(path, data, origins, model, models.shipped_facts)
    if job is None:
        _refuse(path, data, origins)
    if job.facts.blocks:
        return job.document_for_placer()
    return attrs.evolve(job.document(), with_model=functools.partial(_with_model, job))


def _with_model(job: Job) -> Document:
    return attrs.evolve(job, look_up=models.any_facts).read().document_for_placer()


def _refuse(path: Path, data: Any, origins: Origins) -> NoReturn:
    names = ", ".join(trainer.name for trainer in TRAINERS)
    message = f"{path}: unknown format. It is not a preset, nor a job for any of {names}."
    is_dataset_list = isinstance(data, list) and any(isinstance(item, Mapping) for item in data)
    if is_dataset_list or (isinstance(data, Mapping) and "datasets" in data):
        message += " If it describes a dataset, give the job file that names it."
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
    others = len(sources.foreign_keys(data))
    return others < 3 or 2 * others <= len(data)


def _mistakes(form: Form, levers: Sequence[Lever]) -> Iterator[str]:
    """Slips in typing advice into a job, which the trainer would ignore or stop at."""
    advised = {key.lower() for lever in levers for step in lever.steps for key in step.data}
    for keys, origin in form.whole.at.origins.items():
        key = str(keys[-1]) if keys else ""
        if "." in key and re.sub(r"\[(\d+)\]", r".\1", key).lower() in advised:
            yield (
                f"{origin}: {quote(key)} does nothing as one name. Each part of it is a section "
                "that holds the next"
            )
    if form.path.suffix.lower() == ".json":  # We read it as YAML, which allows more.
        try:
            files.read_json(form.path)
        except PlanError as error:
            yield f"{error} The trainer will not open it"
