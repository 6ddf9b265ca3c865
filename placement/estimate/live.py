"""The dry run for live modules, whose tensors are measured instead of looked up."""

from __future__ import annotations

from collections.abc import Mapping

import attrs
import torch

from placement.estimate.catalog import Model, is_gpu
from placement.estimate.dry_run import Budgets, estimate
from placement.estimate.result import Result
from placement.estimate.tracing.describe import describe_live
from placement.models.families import pipeline_of
from placement.plan import phases, roles
from placement.plan.config import PlanConfig
from placement.plan.state import State
from placement.runtime.libraries import wrappers
from placement.runtime.modules.inventory import Inventory


def live_model(
    inventory: Inventory,
    device: torch.device,
    homes: Mapping[str, torch.device | None],
    plan: PlanConfig,
) -> Model:
    tables = describe_live(inventory, homes)
    pipeline = pipeline_of(plan.model) if plan.model else ""  # Modules do not say which is theirs.
    processes = torch.distributed.get_world_size() if wrappers.process_group_is_active() else None
    model = Model(tables, gpu=is_gpu(device.type), is_live=True, roles=inventory.roles)
    return attrs.evolve(model, pipeline=pipeline, processes=processes)


def estimate_without_plan(
    model: Model, device: torch.device, intent: Mapping[str, State], speeds: Budgets
) -> Result:
    """The states that preset dicts have applied take the place of `train`."""
    plan = PlanConfig.from_dict({"device": device})
    names = [*model.tables, *roles.ATTACHED]
    states = {"train": dict(intent)}
    for phase in plan.phases[1:]:
        standard = phases.standard_states(plan.flags, phase, "lora" in names)
        states[phase] = phases.overlaid_states(roles.Roles(), standard, {}, names, intent)
    result = estimate(plan, model, speeds, states)
    for component in result["phases"]["train"]["components"].values():
        keys = ("device", "training", "trainable")
        component["reasons"] = {key: "as applied" for key in keys if component.get(key) is not None}
    result["notes"].append(
        "This Placer has no plan. Here, train is what has been applied so far, and the other "
        "phases are those that a plan would add."
    )
    return result
