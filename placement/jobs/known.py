"""The trainers whose job files are read, and telling which of them a file is for."""

from __future__ import annotations

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from placement.formats.position import Origins, Position
from placement.jobs.ai_toolkit import reader as ai_toolkit
from placement.jobs.job import Job
from placement.jobs.kohya import musubi, sd_scripts
from placement.jobs.mistakes import mistakes
from placement.jobs.onetrainer import reader as onetrainer
from placement.jobs.settings import Settings
from placement.jobs.simpletuner import reader as simpletuner

# Several share some keys, so those with the most telling ones come first.
TRAINERS = (
    ai_toolkit.TRAINER,
    onetrainer.TRAINER,
    simpletuner.TRAINER,
    musubi.TRAINER,
    sd_scripts.TRAINER,
)


def read_job(path: Path, data: Any, origins: Origins, model: str | None) -> Job | None:
    """The job in a file's data, if it is one."""
    whole = Settings(data, Position(origins))
    for trainer in TRAINERS if isinstance(data, Mapping) else ():
        if trainer.claims(whole):
            job = Job(trainer, path, trainer.select(Settings(data, whole.at)), model).read()
            job.warnings = tuple(mistakes(path, origins, job.levers))
            return job
    return None
