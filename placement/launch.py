"""A plan under a launcher: how many ranks it has, and the one plan that all of them run."""

from __future__ import annotations

import contextlib
import json
import zlib

from placement.errors import PlacementError, StateError
from placement.log import logger
from placement.plan.config import PlanConfig
from placement.plan.parallel import with_shared_weights
from placement.plan.state import Parallel
from placement.runtime.loading.verify import ReleaseVerifier
from placement.runtime.memory import devices
from placement.runtime.memory.ram import pinnable, total_ram
from placement.runtime.modules.components import Components, modules_in
from placement.runtime.modules.inventory import scan
from placement.runtime.parallel.ranks import Ranks, join, launched

_OF_ONE_MACHINE = ("model", "files", "device", "pinned_memory", "description")


def with_processes(plan: PlanConfig, size: int, per_machine: int | None) -> PlanConfig:
    return plan.amended({"workload": {"processes": size, "processes_per_machine": per_machine}})


def for_this_launch(plan: PlanConfig) -> tuple[PlanConfig, Ranks | None]:
    """The plan that a Placer runs, and its ranks if `parallel` applies. Every rank must call it."""
    if plan.parallel is None:
        return plan, None
    if launched()[0] == 1:
        return with_processes(plan, 1, None), None
    ranks = join(plan.device)
    plan = with_processes(plan, ranks.size, ranks.per_machine)
    _refuse_other_plans(plan, ranks)
    if plan.parallel is Parallel.AUTO:
        choices = ranks.meet("choose how to share the work", _choice(plan))
        plan = plan.amended({"parallel": "shard" if "shard" in choices else "replicate"})
    logger.info("rank %d of %d, with parallel: %s", ranks.rank, ranks.size, plan.parallel)
    if plan.pinned_memory is None:
        share = pinnable(total_ram()) // (ranks.per_machine or 1)
        plan = plan.amended({"pinned_memory": share or False})
    return plan, ranks


def _refuse_other_plans(plan: PlanConfig, ranks: Ranks) -> None:
    data = {k: v for k, v in plan.document.to_dict().items() if k not in _OF_ONE_MACHINE}
    digest = zlib.crc32(json.dumps(data, sort_keys=True).encode())
    first, *others = ranks.meet("build a Placer", digest)
    for rank, other in enumerate(others, start=1):
        if other != first:
            raise StateError(
                f"rank {rank} has another plan than rank 0. Load the same on every rank. If their "
                "cards differ, placement.fit gives them all the plan for the smallest."
            )


def _choice(plan: PlanConfig) -> str | None:
    """What `auto` is on this rank's card. A model that cannot be sized is taken to fit."""
    from placement.estimate import catalog, dry_run  # A plan from `fit` never needs these.

    device = devices.by_name(plan.device)
    budget = None if device == devices.CPU else devices.total(device)
    with contextlib.suppress(PlacementError):
        model = catalog.find_model(plan)
        return dry_run.with_parallel_chosen(plan, model, dry_run.Budgets(budget)).parallel
    return None


def sharing_ram(plan: PlanConfig, components: Components, verifier: ReleaseVerifier) -> PlanConfig:
    """The plan, with what a machine's ranks can share left in the checkpoints that are at hand."""
    in_files = []
    for name, item in components.items():
        source = verifier.sources.get(name) or verifier.source_of(scan(name, modules_in(item)))
        if source is not None and source.is_read_in_place:
            in_files.append(name)
    return with_shared_weights(plan, components, in_files)
