"""The trainers whose job files are read, and telling which of them a file is for."""

from __future__ import annotations

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from placement.policy.formats.position import Origins, Position
from placement.policy.jobs.job import Job
from placement.policy.jobs.mistakes import mistakes
from placement.policy.jobs.settings import Settings
from placement.policy.trainers import ai_toolkit, musubi, onetrainer, sd_scripts, simpletuner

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
