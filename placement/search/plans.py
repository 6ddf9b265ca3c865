"""Fitting a plan that a Placer will carry out."""

from __future__ import annotations

import functools
from typing import Any

import attrs

from placement.errors import PlanError
from placement.estimate.catalog import Model
from placement.estimate.dry_run import Budgets, estimate, possible_ways
from placement.plan import schema
from placement.plan.config import PlanConfig
from placement.plan.stepping import why_not_stream_trainable
from placement.search import plan_levers, sizes
from placement.search.fit import Fit
from placement.search.levers import Choice
from placement.search.search import Search
from placement.search.ways import EitherWay
from placement.units import format_size

_SLOWER_FOR_DESKTOP = 1.02


def search_for(
    plan: PlanConfig, model: Model, budgets: Budgets, may_ask_trainer: bool = True
) -> Search | EitherWay:
    """The search over a plan's levers. Those with a duty need `may_ask_trainer`.

    For several processes, what it finds has `replicate` or `shard` in place of `parallel: auto`.
    """
    # A plan that says `quantize` without `apply` is of a trainer that quantises in its own way.
    if plan.workload.apply is None and not plan.workload.quantize:
        plan = plan.amended({"workload": {"apply": True}})
    searches = [
        _search(each, model, budgets, may_ask_trainer) for each in possible_ways(plan, model)
    ]
    return EitherWay(*searches) if len(searches) > 1 else searches[0]


def _search(plan: PlanConfig, model: Model, budgets: Budgets, may_ask_trainer: bool) -> Search:
    start = Fit(plan, estimate(plan, model, budgets))
    if not start.is_known:
        notes = start.result["notes"]
        raise PlanError(" ".join(["cannot fit a plan whose memory is not known.", *notes]))
    levers = plan_levers.levers_for(plan, model, start.result, may_ask_trainer)
    evaluate = functools.partial(_evaluate, plan, model, budgets)
    return Search(levers, evaluate, _distance, _SLOWER_FOR_DESKTOP)


def largest_sizes(
    plan: PlanConfig, model: Model, budgets: Budgets, may_ask_trainer: bool = True
) -> list[sizes.Workload]:
    """For a plan that nothing makes fit."""
    model = attrs.evolve(model, reuses_tiled_traces=True)

    def fits(workload: sizes.Workload) -> bool:
        smaller = plan.amended({"workload": workload})
        return search_for(smaller, model, budgets, may_ask_trainer).can_fit()

    return sizes.largest_that_fit(plan, model, fits)


def _evaluate(plan: PlanConfig, model: Model, budgets: Budgets, choice: Choice) -> Fit:
    changes = []
    for lever, step in choice.items():
        if lever.undoes_preset:
            plan = plan.amended(lever.steps[step].data)
        else:
            changes.append(lever.steps[step])
    data: dict[str, Any] = {}
    for change in changes:
        data = schema.merge(data, change.beneath)
    for change in reversed(changes):  # Where two speak of one key, the cheaper wins.
        data = schema.merge(data, change.data)
    changed = _with_disk_within_streaming(plan.amended(data), model)
    return Fit(changed, estimate(changed, model, budgets), choice)


def _with_disk_within_streaming(plan: PlanConfig, model: Model) -> PlanConfig:
    """The two counts are levers of their own, and only a block that is streamed can be on disk."""
    lowered = {}
    for name, state in plan.train_states(model.tables).items():
        if (state.disk_blocks or 0) > (state.stream_blocks or 0):
            lowered[name] = {"disk_blocks": state.stream_blocks or 0}
    return plan.amended({"phases": {"train": lowered}}) if lowered else plan


def _distance(found: Fit) -> tuple[int, ...]:
    """Keep to one budget if any plan does, and to the host's before the device's."""
    device, host = found.needs
    over_device = max(0, device - (found.result["budget"] or device))
    over_host = max(0, host - (found.result["host_budget"] or host))
    exceeded = bool(over_device) + bool(over_host)
    return exceeded, bool(over_host), over_device, over_host, found.is_lossy, host


def smallest_budgets(nearest: Fit) -> str:
    """What to say when no plan fits."""
    device, host = map(format_size, nearest.needs)
    ending = ", after changes that alter the results." if nearest.is_lossy else "."
    if plan_levers.is_fine_tune(nearest.result) and (why := why_not_stream_trainable(nearest.plan)):
        ending += f" stream_trainable would need less, but it {why}."
    if way := nearest.result["parallel"]:
        sizes = f"{device} on each card, with {host} on each machine, under `parallel: {way}`"
    else:
        sizes = f"{device} on the device, with {host} on the host"
    return f"The smallest budgets that would: {sizes}{ending}"
