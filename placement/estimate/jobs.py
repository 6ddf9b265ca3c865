"""The dry run of another trainer's job, and what the tables tell its reader about a model."""

from __future__ import annotations

import json

import attrs

from placement.errors import PlanError
from placement.estimate import catalog, workloads
from placement.estimate.catalog import Model, Progress
from placement.estimate.dry_run import Budgets, estimate
from placement.estimate.habits import PLACER
from placement.estimate.result import Result
from placement.jobs.models import ModelFacts
from placement.models.families import EXTRA_ROLES, shipped_families
from placement.plan.plan import Plan, job_of, roles_of, with_job
from placement.plan.roles import Roles


def with_model(plan: Plan, progress: Progress) -> tuple[Plan, Model]:
    """A plan's model. A job for one that does not ship is read again, now that it is known."""
    job = job_of(plan)
    try:
        model = catalog.find_model(plan, progress)
    except PlanError as error:
        if job is None or job.given_model:
            raise
        way_out = "Add --model with one that `placement models` lists, or with a diffusers folder."
        raise PlanError(f"{error} {way_out}") from None
    if job is None or job.facts.blocks:
        return plan, model
    plan = with_job(plan, job.again({}, facts_of(model)))
    return plan, attrs.evolve(model, roles=roles_of(plan))


def as_its_trainer(plan: Plan, model: Model, budgets: Budgets) -> Result:
    """The dry run of a plan. One that was read from a job has that trainer's habits counted."""
    job = job_of(plan)
    return estimate(plan, model, budgets, habits=job.habits if job else PLACER)


def facts_of(model: Model) -> ModelFacts:
    tables = {name: table for name, table in model.tables.items() if table}
    extra_roles = {name: EXTRA_ROLES[name] for name in tables if name in EXTRA_ROLES}
    model = attrs.evolve(model, roles=Roles(tuple(extra_roles.items())))
    denoiser = workloads.denoiser_of(model)
    facts = ModelFacts(
        blocks={name: table.blocks for name, table in tables.items()},
        extra_roles=extra_roles,
        takes_control_images=denoiser is not None and denoiser.control_tokens is not None,
        can_tile=any(table.geometry.tile for table in tables.values()),
    )
    if steps := workloads.size_steps(model):
        return attrs.evolve(facts, side_step=steps[0], frame_step=steps[1])
    return facts


def describe_families() -> str:
    """The text of the file in which the readers look up the shipped families, one to a line."""
    lines = []
    for name, family in shipped_families().items():
        facts = facts_of(catalog.find_model(Plan.from_dict({"model": name})))
        lines.append(f'"{name}": {json.dumps(attrs.asdict(facts) | {"hub_ids": family.hub})}')
    return "{\n" + ",\n".join(lines) + "\n}\n"
