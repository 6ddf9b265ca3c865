"""The dry run: every phase's states and memory, in the shape of `placement plan --json`."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import attrs

from placement.errors import nearest
from placement.estimate import components as parts
from placement.estimate import optimizers, workloads
from placement.estimate.activations import PhaseActivations, Untraced
from placement.estimate.catalog import Model
from placement.estimate.components import ELSEWHERE, ComponentInPhase
from placement.estimate.tables import table as tables
from placement.policy import roles
from placement.policy import streaming as blocks
from placement.policy.formats.schema import PHASE_NAMES
from placement.policy.plan import Plan, check_names, notes_of, train_reasons
from placement.policy.rules import ACCELERATOR, HOST
from placement.policy.state import EXTERNAL, RELEASED, Workload
from placement.policy.units import GIB, MIB

Result = dict[str, Any]

_COUNTERS = ("weights", "gradients", "optimizer", "activations", "peak", "allowance", "host")


@attrs.frozen
class Budgets:
    device: int | None = None
    host: int | None = None


def allowance(peak: int, activations: int) -> int:
    """A rule of thumb for the context, fragmentation and kernel workspaces, in that order."""
    return 768 * MIB + peak // 20 + min(activations // 4, 2 * GIB)


def estimate(plan: Plan, model: Model, budgets: Budgets | None = None) -> Result:
    budgets = budgets or Budgets()
    check_names(plan, model.tables)
    workload = workloads.complete(plan, model)
    states = parts.phase_states(plan, model)
    layout = parts.lay_out(plan, model, workload, states)
    parked = {part.name for found in layout.values() for part in found if part.place == HOST}
    notes = [*notes_of(plan), *_notes(plan, layout)]
    phases = {}
    for phase, found in layout.items():
        attached = {
            name: parts.place_of(plan, state.device)
            for name in ("optimizer", "ema")
            if (state := states[phase][name]).device
        }
        tally = _Tally(workload, attached, parked)
        memory = tally.memory(PhaseActivations(model, workload, phase, found), notes)
        phases[phase] = {
            "components": {part.name: _describe(part) for part in found},
            "attached": {name: states[phase][name].device for name in attached},
            "memory": memory,
            **_verdict(memory, budgets, tally.shares),
        }
    for name, reasons in train_reasons(plan, model.tables).items():
        phases["train"]["components"][name]["reasons"] = reasons
    verdicts = {phase["fits"] for phase in phases.values()}
    return {
        "description": plan.description,
        "model": plan.model,
        "device": plan.device,
        "workload": _plain(workload),
        "phases": phases,
        "largest_tensors": _largest(layout["train"]),
        "notes": list(dict.fromkeys(notes)),
        "budget": budgets.device,
        "host_budget": budgets.host,
        "fits": False if False in verdicts else None if None in verdicts else True,
    }


@attrs.define
class _Tally:
    """Adds up one phase."""

    workload: Workload
    attached: Mapping[str, str]
    parked: set[str]
    device: dict[str, int] = attrs.field(factory=lambda: dict.fromkeys(_COUNTERS[:3], 0))
    shares: dict[str, dict[str, int]] = attrs.field(factory=lambda: {ACCELERATOR: {}, HOST: {}})
    slack: int = 0
    step: int = 0
    fresh_gradients: int = 0

    def memory(self, activity: PhaseActivations, notes: list[str]) -> dict[str, int | None]:
        for part in activity.parts:
            if part.weights is None and part.place != HOST:
                return dict.fromkeys(_COUNTERS)
            self._add(part)
        memory: dict[str, int | None] = {**dict.fromkeys(_COUNTERS), **self.device}
        try:
            if any(part.place == EXTERNAL for part in activity.parts):
                raise Untraced("what an external component holds is not known")
            usage = activity.usage()
        except Untraced as cause:
            notes.append(f"Some peaks are not known: {cause}.")
        else:
            extra = usage.peak
            if activity.is_training:
                # The trace counts gradients as they appear, and the step needs them all.
                extra = max(usage.peak - self.fresh_gradients, self.step)
            activations = extra + self.slack
            peak = sum(self.device.values()) + activations
            self._count(ACCELERATOR, "activations", activations)
            self._count(HOST, "offloaded activations", usage.host)
            memory.update(activations=activations, peak=peak, allowance=allowance(peak, extra))
        if all(part.weights for part in activity.parts):
            memory["host"] = sum(self.shares[HOST].values())
        elif self.shares[ACCELERATOR] == {"activations": 0} or not self.shares[ACCELERATOR]:
            return dict.fromkeys(_COUNTERS)
        return memory

    def _add(self, part: ComponentInPhase) -> None:
        weights, learners, place = part.weights, part.optimised, part.place
        if weights is None or learners is None:
            return
        label, streamed = f"{part.name} weights", sum(part.streamed)
        # Under DDP, what learns never leaves the device.
        ddp = (self.workload.processes or 1) > 1 and bool(learners.weights)
        home = ACCELERATOR if ddp and place in (HOST, RELEASED) else place
        home = HOST if home == RELEASED else home
        if place in (ACCELERATOR, ELSEWHERE):
            self._count(place, label, weights.nbytes - streamed, "weights")
            kept = weights.nbytes - learners.nbytes if part.name in self.parked else streamed
            self._count(HOST, label, kept)
            self.slack += weights.slack if place == ACCELERATOR else 0
        elif place != EXTERNAL:
            left = weights.nbytes if place == HOST else max(weights.adapter_bytes, learners.nbytes)
            self._count(HOST, label, left - learners.nbytes)
            self._count(home, label, learners.nbytes, "weights")
        cost = optimizers.cost(self.workload.optimizer or "adamw", learners)
        self._count(home, "gradients", learners.nbytes * (1 + ddp), "gradients")
        self._count(self.attached.get("optimizer", home), "optimizer", cost.state, "optimizer")
        if self.workload.ema:
            self._count(self.attached.get("ema", home), "ema", learners.nbytes, "optimizer")
        if home == ACCELERATOR:
            self.slack += learners.slack * (1 + cost.tensors)
            self.fresh_gradients += learners.nbytes
            # Other tokens' rows are copied aside for the length of the step.
            tokens = (w.nbytes for w in learners.weights if w.row.kind == tables.TOKENS)
            self.step += cost.step + (sum(tokens) if "embedding" in part.selectors else 0)

    def _count(self, place: str, label: str, size: int, counter: str | None = None) -> None:
        if place in self.shares:
            self.shares[place][label] = self.shares[place].get(label, 0) + size
        if place == ACCELERATOR and counter:
            self.device[counter] += size


def _verdict(
    memory: Mapping[str, Any], budgets: Budgets, shares: Mapping[str, Mapping[str, int]]
) -> Result:
    """A phase whose known part is already over a budget does not fit, whatever the rest is."""
    over, known = [], True
    peak = memory["peak"] and memory["peak"] + memory["allowance"]
    sides = (
        ("device", budgets.device, peak, ACCELERATOR),
        ("host", budgets.host, memory["host"], HOST),
    )
    for side, budget, need, place in sides:
        if budget is None:
            continue
        known &= need is not None and memory["peak"] is not None
        if (excess := (need or sum(shares[place].values())) - budget) > 0:
            largest, size = max(shares[place].items(), key=lambda item: item[1])
            over.append({"budget": side, "by": excess, "largest": largest, "largest_bytes": size})
    fits = False if over else True if known and budgets != Budgets() else None
    return {"fits": fits, "over": over}


def _describe(part: ComponentInPhase) -> Result:
    state, weights, learners = part.state, part.weights, part.learners
    selectors = list(part.selectors or ("none",) * state.sets_trainability)
    streaming = part.place == ACCELERATOR and bool(state.stream_blocks)
    passes = 2 if state.training else 1
    return {
        "device": state.device,
        "training": state.training,
        "trainable": selectors if len(selectors) > 1 else next(iter(selectors), None),
        "parameters": weights and weights.parameters,
        "trainable_parameters": learners and learners.count,
        "weight_bytes": weights and weights.nbytes,
        "stream_blocks": state.stream_blocks if streaming else 0,
        "blocks": weights and weights.table.blocks,
        "stream_saved_bytes": weights and sum(part.streamed) - blocks.slot_bytes(part.streamed),
        "stream_bytes_per_step": weights and passes * sum(part.streamed),
        "offload_activations": bool(state.offload_activations),
    }


def _notes(plan: Plan, layout: Mapping[str, list[ComponentInPhase]]) -> list[str]:
    notes = []
    if plan.model is None and not any(part.weights for part in layout["train"]):
        notes.append("The plan names no model, so sizes are not known. Give one with --model.")
    names = [part.name for part in layout["train"]]
    for key in plan.workload.quantize:
        if not roles.addressed(key, names):
            notes.append(f"workload.quantize names {key!r}, which this model does not have.")
    if plan.flags.train_refiner and "refiner_unet" in names and "transformer" in names:
        notes.append("The refiner is sized as SDXL's, which does not go with this model.")
    for part in layout["train"]:
        needed = part.learns or (part.role == "text_encoder" and not plan.flags.unload_text_encoder)
        if needed and part.place in (HOST, RELEASED):
            notes.append(f"{part.name!r} is needed at every step, but is {part.place} in train.")
    for phase, found in layout.items():
        if phase not in PHASE_NAMES and (match := nearest(phase, PHASE_NAMES, 0.8)):
            notes.append(f"{phase!r} is a new phase. Did you mean {match!r}?")
        for part in found:
            notes += filter(None, [blocks.saves_nothing(part.name, part.streamed)])
            if part.place == ELSEWHERE:
                notes.append(f"What is on {part.state.device} is not counted.")
            if part.weights is None and plan.model:
                notes.append(f"The size of {part.name!r} is not known.")
    return notes


def _largest(found: list[ComponentInPhase]) -> list[Result]:
    pairs = [(p.name, weight) for p in found if p.weights for weight in p.weights.largest]
    pairs.sort(key=lambda pair: (-pair[1].nbytes, pair[0], pair[1].row.name))
    return [
        {"name": f"{name}.{w.row.name}", "shape": list(w.row.shape), "bytes": w.nbytes}
        for name, w in pairs[:10]
    ]


def _plain(workload: Workload) -> Result:
    data = attrs.asdict(workload, recurse=False) | {"quantize": dict(workload.quantize)}
    return {key: list(value) if isinstance(value, tuple) else value for key, value in data.items()}
