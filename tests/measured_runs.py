"""The runs of real trainers in jobs/measured/runs.yaml, beside what the command predicts."""

from pathlib import Path
from typing import NamedTuple

import yaml
from job_files import ask, gib, kohya_job, toolkit_job

FOLDER = Path(__file__).parent / "jobs" / "measured"
TABLE = yaml.safe_load((FOLDER / "runs.yaml").read_text())


class Comparison(NamedTuple):
    run: dict
    measured: float
    predicted: float

    @property
    def error(self):
        return self.predicted / self.measured - 1

    @property
    def is_too_low(self):
        return self.measured - self.predicted > max(0.3, 0.03 * self.measured)

    @property
    def is_near(self):
        return abs(self.measured - self.predicted) <= max(0.5, 0.1 * self.measured)


def compare(run, folder):
    """The job is written into `folder`."""
    settings = {key: value for key, value in run.items() if key not in ("peak", "tokens")}
    is_musubi = False
    if "file" in settings:
        job = FOLDER / settings["file"]
    elif isinstance(settings["model"], dict):
        job = toolkit_job(folder, **settings)
    else:
        model = TABLE["models"][settings.pop("model")]
        job = kohya_job(folder, TABLE["usual"] | model | settings.pop("options", {}), **settings)
        is_musubi = "dit" in model
    captions = ["--set", f"workload.text_tokens={run['tokens']}"] if "tokens" in run else []
    answer = ask("plan", job, *captions)
    # musubi-tuner's caching scripts were not run.
    phases = [name for name in answer["phases"] if not (is_musubi and name.startswith("cache_"))]
    return Comparison(run, run["peak"], max(gib(answer, name) for name in phases))
