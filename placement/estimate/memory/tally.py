"""Adding up one phase's memory, on the device and on the host."""

from __future__ import annotations

from collections import Counter
from collections.abc import Collection, Mapping
from typing import NamedTuple

from placement.estimate.memory.activations import PhaseActivations, visitor_sets
from placement.estimate.memory.allowance import allowance
from placement.estimate.memory.layout import PhaseLayout, ShareInPhase, place_of
from placement.estimate.memory.learners import Learners
from placement.estimate.memory.weights import SharedWeights
from placement.estimate.result import Memory, device_need
from placement.estimate.run import Run
from placement.models.table import TOKENS
from placement.models.trace_settings import NotTraced
from placement.plan.state import Place


class PhaseMemory(NamedTuple):
    memory: Memory
    usage: Mapping[Place, Counter[str]]
    """What takes the memory of each side, by a label that a person can read."""
    gaps: int
    """The part of the allowance that grows with the run. All of it is for fragmentation."""
    notes: list[str]


def add_up_phase(run: Run, phase: PhaseLayout, parked: Collection[SharedWeights]) -> PhaseMemory:
    """On-demand components take turns, so each figure is that of the turn in which it is largest.

    `parked` has the shares that some phase puts on the host. Their frozen weights keep a copy
    there while they are on the device.
    """
    turns = []
    for visitors in visitor_sets(phase, _idle_in(run, phase.name)):
        tally = _Tally(run, phase, parked, visitors)
        memory = tally.add_up(PhaseActivations(run, phase, visitors))
        turns.append(PhaseMemory(memory, tally.usage, tally.gaps, tally.notes))
    # A turn whose peak is not known makes the phase's unknown.
    highest = max(
        turns, key=lambda t: (t.memory["peak"] is None, t.usage[Place.ACCELERATOR].total())
    )
    on_host = max(turns, key=lambda turn: turn.usage[Place.HOST].total())
    memory, gaps = highest.memory.copy(), highest.gaps
    if (peak := memory["peak"]) is not None:
        need = max(device_need(turn.memory) or 0 for turn in turns)
        memory["allowance"] = need - peak
        gaps = need - peak - allowance(0)
    if memory["host"] is not None:
        memory["host"] = on_host.usage[Place.HOST].total()
    usage = {
        Place.ACCELERATOR: highest.usage[Place.ACCELERATOR],
        Place.HOST: on_host.usage[Place.HOST],
    }
    return PhaseMemory(memory, usage, gaps, [note for turn in turns for note in turn.notes])


def _idle_in(run: Run, phase: str) -> list[str]:
    """Encoding the samples' prompts beforehand takes no more than `cache_text` does."""
    if phase != "sample" or "cache_text" not in run.plan.phases:
        return []
    idle = []
    for key in run.habits.caches_prompts:
        idle += run.model.roles.addressed(key, run.model.tables)
    return idle


class _Tally:
    """The running totals of a phase while these `visitors` are on the device. It is used once."""

    def __init__(
        self,
        run: Run,
        phase: PhaseLayout,
        parked: Collection[SharedWeights],
        visitors: frozenset[str],
    ) -> None:
        self._plan, self._workload, self._phase, self._parked = (
            run.plan,
            run.workload,
            phase,
            parked,
        )
        self._visitors = visitors
        self.usage: dict[Place, Counter[str]] = {
            Place.ACCELERATOR: Counter(),
            Place.HOST: Counter(),
        }
        self.notes: list[str] = []
        self._on_device: Counter[str] = Counter()
        self._slack = 0
        self.gaps = 0
        self._optimizer_step = 0

    def add_up(self, activations: PhaseActivations) -> Memory:
        memory = _unknown()
        # Even if the total is not known, this part of it may be over a budget.
        for share in self._phase.shares:
            self._add_share(share)
        unsized = [c for c in self._phase.components.values() if c.weights is None]
        if any(component.place != Place.HOST for component in unsized):
            return memory
        memory["weights"] = self._on_device["weights"]
        memory["gradients"] = self._on_device["gradients"]
        memory["optimizer"] = self._on_device["optimizer"]
        try:
            self._add_activations(activations, memory)
        except NotTraced as cause:
            self.notes.append(f"Some peaks are not known: {cause}.")
        self.notes += activations.notes
        if not unsized:
            memory["host"] = self.usage[Place.HOST].total()
        elif not self.usage[Place.ACCELERATOR].total():
            return _unknown()
        return memory

    def _add_activations(self, activations: PhaseActivations, memory: Memory) -> None:
        usage = activations.usage()
        extra = usage.peak
        if activations.is_training:
            # The trace counts gradients as they appear, and the optimizer's step needs them all.
            extra = max(usage.peak - self._on_device["fresh gradients"], self._optimizer_step)
        self._count(Place.ACCELERATOR, "activations", extra + self._slack)
        self._count(Place.HOST, "offloaded activations", usage.host)
        peak = self.usage[Place.ACCELERATOR].total()
        memory["activations"] = extra + self._slack
        memory["peak"] = peak
        self.gaps += activations.gaps
        memory["allowance"] = allowance(self.gaps)

    def _add_share(self, found: ShareInPhase) -> None:
        weights, learners, place = found.weights, found.optimised, found.place
        holder = self._phase.components[found.share.holders[0]]
        if place == Place.ON_DEMAND:
            place = (
                Place.ACCELERATOR
                if holder.name in self._visitors
                else holder.state.waits or Place.HOST
            )
        label = f"{holder.name} weights"
        under_ddp = self._workload.processes > 1
        # Where the learners are. They are never released, and under DDP they never leave.
        home = place
        if place in (Place.HOST, Place.RELEASED):
            home = Place.ACCELERATOR if under_ddp else Place.HOST
        if place in (Place.ACCELERATOR, Place.ELSEWHERE):
            self._count(place, label, weights.nbytes - found.streamed, "weights")
            # What learns keeps no copy there.
            learning = [w for n, w in learners.blocks.items() if n not in holder.blocks_on_host]
            with_copies = weights.nbytes - sum(each.nbytes for each in learning)
            self._count(
                Place.HOST, label, with_copies if found.share in self._parked else found.streamed
            )
        elif place == Place.HOST:
            self._count(Place.HOST, label, weights.nbytes - learners.nbytes)
        elif place == Place.RELEASED:  # No checkpoint has the adapters, so they are parked.
            self._count(Place.HOST, label, weights.adapter_bytes - learners.adapter_bytes)
        if place == Place.ACCELERATOR:
            self._slack += weights.slack
            resident = 1 - found.streamed / max(weights.nbytes, 1)
            self.gaps += int(weights.gaps * resident / 2)  # Smaller tensors fill about half.
        if learners.weights and place != Place.EXTERNAL:
            if place in (Place.HOST, Place.RELEASED):
                self._count(home, label, learners.nbytes, "weights")
            self._add_learners(found, home, under_ddp)

    def _add_learners(self, found: ShareInPhase, home: Place, under_ddp: bool) -> None:
        holder = self._phase.components[found.share.holders[0]]
        optimizer = self._workload.optimizer
        learners = Learners(found.optimised, holder.blocks_on_host, optimizer, self._phase)
        size = learners.size(learners.with_gradients)
        buckets = size if under_ddp else 0
        self._count(home, "gradients", size + buckets, "gradients")
        self._count(Place.HOST, "gradients", learners.host_gradients)
        # A visitor brings its optimizer state only to be trained.
        beside = Place.HOST if found.place == Place.ON_DEMAND and not holder.trains else home
        state = learners.state(learners.resident)
        self._count(self._place_of("optimizer", beside), "optimizer", state, "optimizer")
        self._count(Place.HOST, "optimizer", learners.state(learners.streamed))
        if self._workload.ema:
            for blocks, place in ((learners.resident, beside), (learners.streamed, Place.HOST)):
                self._count(self._place_of("ema", place), "ema", learners.size(blocks), "optimizer")
        if home != Place.ACCELERATOR:
            return
        slack, gaps = learners.allocator_losses(holder.trains)
        self._slack += slack
        self.gaps += gaps
        if holder.place != Place.ON_DEMAND or holder.name in self._visitors:
            self._on_device["fresh gradients"] += size
        self._optimizer_step += learners.in_step()
        states = [self._phase.components[name].state for name in found.share.holders]
        if any("embedding" in state.selectors for state in states):
            # Other tokens' rows are copied aside for the length of the step.
            tables = [w for w in found.optimised.weights if w.row.kind == TOKENS]
            self._optimizer_step += sum(table.nbytes for table in tables)

    def _place_of(self, attached: str, home: str) -> Place:
        """Attached state follows its parameters, unless the phase names a device for it."""
        return place_of(self._plan, self._phase.attached.get(attached, home))

    def _count(self, place: Place, label: str, size: int, figure: str | None = None) -> None:
        if place in self.usage:
            self.usage[place][label] += size
        if place == Place.ACCELERATOR and figure:
            self._on_device[figure] += size


def _unknown() -> Memory:
    return Memory(
        weights=None,
        gradients=None,
        optimizer=None,
        activations=None,
        peak=None,
        allowance=None,
        host=None,
    )
