"""The dry run: every phase's states and memory, in the shape of `placement plan --json`."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator, Mapping
from typing import Any

import attrs

from placement.estimate import workloads
from placement.estimate.cards import Card
from placement.estimate.catalog import Model, missing_roles
from placement.estimate.habits import Habits
from placement.estimate.memory.allowance import allowance
from placement.estimate.memory.layout import ComponentInPhase, PhaseLayout, lay_out
from placement.estimate.memory.loading import loading_phase
from placement.estimate.memory.refusals import packed_among_sharded
from placement.estimate.memory.tally import add_up_phase
from placement.estimate.memory.weights import SharedWeights, Weight
from placement.estimate.ranks import notes_on_ranks
from placement.estimate.result import (
    ComponentResult,
    Excess,
    Memory,
    PhaseResult,
    Result,
    TensorResult,
    device_need,
    host_allowance,
)
from placement.estimate.run import PLACER, Run
from placement.estimate.time.cost import Step
from placement.estimate.workloads import FullWorkload
from placement.models.families import is_edit_pipeline
from placement.models.table import Table
from placement.plan import streaming
from placement.plan.checks import check_names, mistyped_phases
from placement.plan.config import PlanConfig
from placement.plan.parallel import can_shard, check_parallel
from placement.plan.state import RUNNING, Parallel, Place, States
from placement.plan.stepping import check_stepping, learns, steps_in_backward
from placement.runtime.memory.ram import pinnable
from placement.units import GIB, format_size


@attrs.frozen
class Budgets:
    """The card's memory and the machine's RAM, in bytes. `None` is no limit.

    The `card` gives the speeds, without which a step's time is not known.
    """

    device: int | None = None
    host: int | None = None
    card: Card | None = None

    @property
    def are_given(self) -> bool:
        return self.device is not None or self.host is not None


def with_parallel_chosen(plan: PlanConfig, model: Model, budgets: Budgets | None) -> PlanConfig:
    """The plan with `auto` replaced: by `replicate` unless that is known not to fit."""
    if plan.across_ranks is not Parallel.AUTO:
        return plan
    ways = possible_ways(plan, model)
    if len(ways) == 1 or budgets is None or not budgets.are_given:
        return ways[0]
    replicated, sharded = ways
    return sharded if estimate(replicated, model, budgets)["fits"] is False else replicated


def possible_ways(plan: PlanConfig, model: Model) -> list[PlanConfig]:
    """The plan under each way that its `auto` may stand for, with `replicate` first."""
    if plan.across_ranks is not Parallel.AUTO:
        return [plan]
    replicated = plan.amended({"parallel": Parallel.REPLICATE.value})
    if not can_shard(plan, model.tables) or packed_among_sharded(plan, model):
        return [replicated]
    sharded = plan.amended({"parallel": Parallel.SHARD.value})
    if any(steps_in_backward(plan.states(phase, model.tables)) for phase in plan.phases):
        return [sharded]
    return [replicated, sharded]


def estimate(
    plan: PlanConfig,
    model: Model,
    budgets: Budgets | None = None,
    phases: Mapping[str, States] | None = None,
    habits: Habits = PLACER,
) -> Result:
    """`phases` stands in for the plan's own, for a Placer that has none."""
    budgets = budgets or Budgets()
    if habits.phases:
        own = {name: states for name, states in habits.phases.items() if name in plan.phases}
        plan = plan.amended({"phases": own})
    if plan.parallel and model.processes and plan.workload.processes is None:
        plan = plan.amended({"workload": {"processes": model.processes}})
    check_names(plan, model.tables)
    plan = with_parallel_chosen(plan, model, budgets)
    check_parallel(plan, model.tables)
    check_stepping(plan, model.tables)
    workload = workloads.complete(plan, model)
    phases = phases or {name: plan.states(name, model.tables) for name in plan.phases}
    run = Run(plan, model, workload, habits)
    layouts = lay_out(run, phases)
    parked = {share for layout in layouts.values() for share in _parked_in(layout)}
    notes = [*plan.document.notes, *_notes(plan, layouts), *_assumptions(plan, model)]
    notes += _on_tiling(model, workload)
    tallies = {name: add_up_phase(run, layout, parked) for name, layout in layouts.items()}
    if not habits.not_sized and (loading := loading_phase(run, layouts["train"])):
        layouts["load"], tallies["load"] = loading
    notes += notes_on_ranks(run, layouts)
    pythons = run.ranks_in_ram if plan.across_ranks else 1
    kept = budgets.host and host_allowance(budgets.host, pythons)
    least = allowance(0, bool(plan.across_ranks))
    results, gaps, steps = {}, {}, {}
    for name, layout in layouts.items():
        tally = tallies[name]
        memory = tally.memory
        notes += tally.notes
        gaps[name] = memory["allowance"] - least if memory["allowance"] else 0
        over = list(_excesses(memory, budgets, kept or 0, tally.usage))
        step = steps[name] = Step(run, layout, _is_pinned(plan, budgets, memory))
        components = {n: _describe(each, step) for n, each in layout.components.items()}
        results[name] = PhaseResult(
            components=components,
            attached=dict(layout.attached),
            memory=memory,
            fits=False if over else _fits_if_known(memory, budgets),
            over=over,
            step_in_backward=steps_in_backward(phases.get(name, {})),
            step_on_cpu=layout.steps_on_cpu and name in phases and learns(phases[name]),
        )
    results["train"]["cost"], timeline = steps["train"].cost(budgets.card)
    if model.gpu:
        notes += _on_fragmentation(results, gaps)
    notes += _on_loading(results)
    notes += _on_host_allowance(budgets, kept or 0, run)
    for name, reasons in plan.train_reasons(model.tables).items():
        results["train"]["components"][name]["reasons"] = reasons
    verdicts = {phase["fits"] for phase in results.values()}
    result = Result(
        description=plan.description,
        model=plan.model,
        device=plan.device,
        parallel=plan.across_ranks and plan.across_ranks.value,
        workload=_describe_workload(workload),
        phases=results,
        largest_tensors=_largest(layouts["train"]),
        notes=list(dict.fromkeys(notes)),
        budget=budgets.device,
        host_budget=budgets.host,
        host_allowance=kept,
        card=budgets.card.describe() if budgets.card else None,
        fits=next(verdict for verdict in (False, None, True) if verdict in verdicts),
    )
    if timeline:
        result["timeline"] = timeline
    return result


def _is_pinned(plan: PlanConfig, budgets: Budgets, memory: Memory) -> bool:
    """Whether most of what a phase has in RAM can be pinned. What is streamed has first claim."""
    limit = plan.pinned_memory
    if limit is None:
        limit = budgets.host and pinnable(budgets.host)
    return limit is None or 2 * limit >= (memory["host"] or 0)


def _parked_in(layout: PhaseLayout) -> Iterator[SharedWeights]:
    """What a phase puts on the host. Its frozen weights keep that copy in every other phase."""
    for group in layout.groups:
        place = group.conditions.waits if group.residency().visits else group.facts.place
        if place is Place.HOST:
            yield group.shared


def _on_tiling(model: Model, workload: FullWorkload) -> Iterator[str]:
    for name in model.roles.addressed("vae", model.tables) if workload.vae_tiling else ():
        table = model.tables[name]
        if table and table.geometry.tile and not workloads.would_tile(workload, table.geometry):
            yield f"Tiling saves nothing here: {name!r} takes up to {table.geometry.tile} px whole."


def _excesses(
    memory: Memory, budgets: Budgets, kept: int, usage: Mapping[Place, Counter[str]]
) -> Iterator[Excess]:
    """A phase whose known part is already over a budget does not fit, whatever the rest is."""
    host_room = None if budgets.host is None else budgets.host - kept
    for side, budget, need, holders in (
        ("device", budgets.device, device_need(memory), usage[Place.ACCELERATOR]),
        ("host", host_room, memory["host"], usage[Place.HOST]),
    ):
        need = holders.total() if need is None else need
        if budget is not None and need > budget and holders:
            ((largest, size),) = holders.most_common(1)
            yield Excess(budget=side, by=need - budget, largest=largest, largest_bytes=size)


def _on_loading(results: Mapping[str, PhaseResult]) -> Iterator[str]:
    in_ram = {name: phase["memory"]["host"] or 0 for name, phase in results.items()}
    if in_ram.get("load", 0) > in_ram["train"] + GIB:
        yield (
            f"While the trainer loads the model, it holds {format_size(in_ram['load'])} of RAM. "
            f"Training then holds {format_size(in_ram['train'])}."
        )


def _on_host_allowance(budgets: Budgets, kept: int, run: Run) -> Iterator[str]:
    if budgets.host is None:
        return
    ram = format_size(budgets.host)
    yield f"Of the host's {ram}, the allowance for Python and the system is {format_size(kept)}."
    if run.under_ddp and not run.habits.ranks_share_ram:
        yield "The host's figures are for one process. Give its share of the RAM as the budget."


def _on_fragmentation(results: Mapping[str, PhaseResult], gaps: Mapping[str, int]) -> list[str]:
    """A note on the phases that lose most to it, or that would fit without it."""
    names = []
    for name, phase in results.items():
        over = [excess["by"] for excess in phase["over"] if excess["budget"] == "device"]
        if gaps[name] >= GIB or (over and over[0] <= gaps[name]):
            names.append(name)
    if not names:
        return []
    most = format_size(max(gaps[name] for name in names))
    return [
        f"In {', '.join(names)}, up to {most} of the allowance is for fragmentation that "
        "PYTORCH_CUDA_ALLOC_CONF=expandable_segments:True mostly avoids, on Linux."
    ]


def _fits_if_known(memory: Memory, budgets: Budgets) -> bool | None:
    """For a phase that is not known to be over a budget."""
    if not budgets.are_given or memory["peak"] is None:
        return None
    if budgets.host is not None and memory["host"] is None:
        return None
    return True


def _describe(component: ComponentInPhase, step: Step) -> ComponentResult:
    state, weights, learners = component.state, component.weights, component.learners
    trainable: str | list[str] | None = None
    if len(state.selectors) > 1:
        trainable = list(state.selectors)
    elif state.sets_trainability:
        trainable = state.selectors[0] if state.selectors else "none"
    return ComponentResult(
        device=state.device,
        training=state.training,
        trainable=trainable,
        parameters=weights.base_count if weights else None,
        trainable_parameters=learners.count if learners else None,
        weight_bytes=weights.whole_bytes if weights else None,
        stream_blocks=(state.stream_blocks or 0) if component.place in RUNNING else 0,
        disk_blocks=(state.disk_blocks or 0) if component.place in RUNNING else 0,
        blocks=weights.table.blocks if weights else None,
        stream_saved_bytes=sum(component.streamed.values()) - component.buffers
        if weights
        else None,
        stream_bytes_per_step=step.streamed_uploads.get(component.name, 0) if weights else None,
        offload_activations=bool(state.offload_activations),
        stream_trainable=bool(state.stream_trainable),
    )


def _describe_workload(workload: FullWorkload) -> dict[str, Any]:
    data = attrs.asdict(workload, recurse=False) | {"quantize": dict(workload.quantize)}
    return {key: list(value) if isinstance(value, tuple) else value for key, value in data.items()}


def _notes(plan: PlanConfig, layouts: Mapping[str, PhaseLayout]) -> Iterator[str]:
    train = layouts["train"].components
    if plan.model is None and not any(component.weights for component in train.values()):
        yield "The plan names no model, so sizes are not known. Give one with --model."
    for key in plan.workload.quantize:
        if not plan.roles.addressed(key, train):
            yield f"workload.quantize names {key!r}, which this model does not have."
    if plan.flags.train_refiner and "refiner_unet" in train and "transformer" in train:
        yield "The refiner is sized as SDXL's, which does not go with this model."
    for name, component in train.items():
        encodes = component.role == "text_encoder" and not plan.flags.unload_text_encoder
        if (component.learns or encodes) and component.place in (Place.HOST, Place.RELEASED):
            yield f"{name!r} is needed at every step, but is {component.place} in train."
    for group in layouts["train"].groups:
        if group.facts.is_shared:
            names = " and ".join(map(repr, group.shared.holders))
            yield f"{names} share weights. Each lists them, and a phase's memory counts them once."
    yield from mistyped_phases(plan)
    for layout in layouts.values():
        for name, component in layout.components.items():
            warning = streaming.saves_nothing(name, list(component.streamed.values()))
            if warning and component.buffers >= sum(component.streamed.values()):
                yield warning
            if component.place == Place.ELSEWHERE:
                yield f"What is on {component.state.device or 'another device'} is not counted."
            if component.weights is None and plan.model:
                yield f"The size of {name!r} is not known."


def _assumptions(plan: PlanConfig, model: Model) -> Iterator[str]:
    """What is taken for granted about weights that cannot be measured."""
    yield from model.notes
    for name, table in model.tables.items():
        if table and table.packings and not model.is_live:
            again = ", and are not quantised again" if plan.quantization(name) else ""
            kinds = ", ".join(table.packings)
            yield f"The frozen weights of {name!r} stay in their checkpoint's {kinds}{again}."
    for name in model.guessed:
        yield f"The model has no {name!r}, so that is sized as its own denoiser."
    yield from on_missing_roles(plan, model)
    if scale := workloads.assumed_compression(model):
        size = f"1/{scale} of an image's sides" if scale > 1 else "the images themselves"
        yield f"There is no VAE, so the denoiser's inputs are taken to be {size}."
    denoiser = workloads.denoiser_of(model)
    if denoiser and denoiser.control_tokens is None and is_edit_pipeline(model.pipeline):
        yield "This model edits an image, which is counted only if it takes that as channels."
    predicted = [name for name, table in model.tables.items() if table and not table.is_prepared]
    if model.is_live:
        for name in predicted:
            yield (
                f"The `prepare` of {name!r} has yet to run, so its LoRA and its quantisation are "
                "predicted from the plan."
            )
    elif not plan.dtypes and any(_is_fp32(model.tables[name]) for name in predicted):
        yield (
            "The plan has no dtypes, so weights count as fp32. For half of that, add "
            "--set dtypes.frozen=bf16."
        )


def _is_fp32(table: Table | None) -> bool:
    return table is not None and all(row.itemsize >= 4 for row in table.rows if not row.kept)


def on_missing_roles(plan: PlanConfig, model: Model) -> Iterator[str]:
    for name, role in missing_roles(plan, model).items():
        yield (
            f"{name!r} has no role, so no phase moves or runs it. To have it placed, add "
            f"roles: {{{name}: {role}}}."
        )


def _largest(train: PhaseLayout) -> list[TensorResult]:
    found: dict[object, tuple[str, Weight]] = {}
    for name, component in train.components.items():
        for weight in component.weights.largest if component.weights else ():
            found.setdefault(weight.key, (name, weight))
    ranked = sorted(found.values(), key=lambda pair: (-pair[1].nbytes, pair[0], pair[1].row.name))
    return [
        TensorResult(name=f"{name}.{w.row.name}", shape=list(w.row.shape), bytes=w.nbytes)
        for name, w in ranked[:10]
    ]
