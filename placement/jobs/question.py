"""What the command is asked about: a preset or a job, with its options laid over it."""

from __future__ import annotations

import functools
from collections.abc import Mapping, Sequence
from typing import Any

import attrs

from placement.checkpoints.weight_names import is_checkpoint
from placement.errors import PlanError
from placement.estimate import catalog
from placement.estimate.catalog import Model, Progress
from placement.estimate.dry_run import Budgets, estimate
from placement.estimate.result import Result
from placement.estimate.run import PLACER
from placement.formats.shells import dialects
from placement.jobs import known, models
from placement.jobs.forms.job_file import JobFile
from placement.jobs.job import Job
from placement.plan import sources
from placement.plan.config import PlanConfig
from placement.plan.sources import Document, Layer

PROCESSES = ("workload", "processes")
_ONLY_FOR_A_PLACER = "`parallel` is for a Placer, so this job is sized as its own trainer runs it."


@attrs.frozen
class Question:
    """A plan and its model, with the job that it was read from if it was."""

    plan: PlanConfig
    model: Model
    job: JobFile | None
    overrides: Sequence[Layer]

    @classmethod
    def read(cls, name: str | None, overrides: Sequence[Layer], progress: Progress) -> Question:
        """`name` is that of a shipped preset or of a file. A later override wins."""
        named = [str(data["model"]).strip() for data, _ in overrides if data.get("model")]
        document, job = Document(), None
        if name is not None:
            path, given = sources.locate(name), named[-1] if named else None
            data, origins = dialects.read_source(path)
            look_up = functools.partial(models.any_facts, progress=progress)
            keys = [key for layer, _ in overrides for key in sources.key_paths(layer)]
            job = known.read_job(path, data, origins, given, look_up, PROCESSES in keys)
            document = job.document() if job else sources.of_file(path, data, origins, given)
            if job and given and is_checkpoint(given):  # The job has it, as its trainer loads it.
                overrides = [(_without_model(data), origins) for data, origins in overrides]
        plan = PlanConfig.of(sources.layered(document, overrides))
        model = _find_model(plan, job, progress)
        # Another model brings the roles of its extra components, which the preset lacks.
        if named and (roles := catalog.missing_roles(plan, model)):
            plan = plan.amended({"roles": roles})
            model = attrs.evolve(model, roles=plan.roles)
        return cls(plan, model, job, overrides)

    def dry_run(self, budgets: Budgets) -> Result:
        """That of a job counts its trainer's habits, and any flags that its caching needs."""
        habits = self.job.habits if self.job else PLACER
        plan = self.plan
        if self.job and plan.parallel:
            notes = (*plan.document.notes, _ONLY_FOR_A_PLACER)
            document = plan.amended({"parallel": None}).document
            plan = PlanConfig.of(attrs.evolve(document, notes=notes))
        result = estimate(plan, self.model, budgets, habits=habits)
        flags = (
            [flag for flag in self.job.caching_flags if flag.is_needed(result)] if self.job else []
        )
        if not flags:
            return result
        for flag in flags:
            habits = flag.effect(habits)
        result = estimate(plan, self.model, budgets, habits=habits)
        result["notes"][:0] = [flag.advice for flag in flags]
        return result

    def edited(self, job: JobFile) -> Question:
        """The same about another reading of its job."""
        plan = PlanConfig.of(sources.layered(job.document(), self.overrides))
        return attrs.evolve(self, plan=plan, job=job)

    def for_placer(self, job: JobFile) -> Question:
        """The same about a Placer that does this reading of its job, from the same checkpoints."""
        plan = PlanConfig.of(sources.layered(job.document_for_placer(), self.overrides))
        if plan.files == self.plan.files:
            return attrs.evolve(self, plan=plan, job=None)
        model = _find_model(plan, job, self.model.progress)
        return attrs.evolve(self, plan=plan, model=model, job=None)


def _without_model(data: Mapping[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in data.items() if key != "model"}


def _find_model(plan: PlanConfig, job: Job | None, progress: Progress) -> Model:
    try:
        return catalog.find_model(plan, progress, job.facts.model if job else None)
    except PlanError as error:
        if job is None or job.given_model:
            raise
        way_out = "Add --model with one that `placement models` lists, or with a diffusers folder."
        raise PlanError(f"{error} {way_out}") from None
