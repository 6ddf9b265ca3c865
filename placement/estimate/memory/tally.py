"""Adding up one phase's memory, on the device and on the host."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Collection, Mapping
from typing import NamedTuple, cast

from placement.estimate.memory.activations import PhaseActivations, visitor_sets
from placement.estimate.memory.allowance import allowance
from placement.estimate.memory.calls import CACHING
from placement.estimate.memory.layout import GroupInPhase, PhaseLayout
from placement.estimate.memory.learners import Learners
from placement.estimate.memory.swapped import pinned_beyond_weights, spread_of_choice
from placement.estimate.memory.weights import SharedWeights, WeightSet
from placement.estimate.result import Memory, device_need
from placement.estimate.run import Run
from placement.models.table import TOKENS
from placement.models.trace_settings import NotTraced
from placement.plan.residency import Residency
from placement.plan.state import Place
from placement.plan.streaming import staging_bytes


class PhaseMemory(NamedTuple):
    memory: Memory
    usage: Mapping[Place, Counter[str]]
    """What takes the memory of each side, by a label that a person can read."""
    notes: list[str]


def add_up_phase(run: Run, phase: PhaseLayout, parked: Collection[SharedWeights]) -> PhaseMemory:
    """On-demand components take turns, so each figure is that of the turn in which it is largest.

    `parked` has the weights that some phase puts on the host. Their frozen weights keep a copy
    there while they are on the device.
    """
    if causes := run.habits.not_sized:
        notes = [f"The memory is not known: {cause}." for cause in causes]
        return PhaseMemory(_unknown(), defaultdict(Counter), notes)
    turns = []
    for visitors in visitor_sets(phase, _idle_in(run, phase.name)):
        tally = _Tally(run, phase, parked, visitors)
        memory = tally.add_up(PhaseActivations(run, phase, visitors))
        turns.append(PhaseMemory(memory, tally.usage, tally.notes))
    # A turn whose peak is not known makes the phase's unknown.
    unknown = [turn for turn in turns if turn.memory["peak"] is None]
    highest = max(unknown or turns, key=lambda turn: turn.usage[Place.ACCELERATOR].total())
    on_host = max(turns, key=lambda turn: turn.usage[Place.HOST].total())
    memory = highest.memory.copy()
    if (peak := memory["peak"]) is not None:
        need = max(device_need(turn.memory) or 0 for turn in turns)
        memory["allowance"] = need - peak
    if memory["host"] is not None:
        memory["host"] = on_host.usage[Place.HOST].total()
    usage = {
        Place.ACCELERATOR: highest.usage[Place.ACCELERATOR],
        Place.HOST: on_host.usage[Place.HOST],
    }
    return PhaseMemory(memory, usage, [note for turn in turns for note in turn.notes])


def _idle_in(run: Run, phase: str) -> list[str]:
    """Encoding the samples' prompts beforehand takes no more than `cache_text` does."""
    if phase != "sample" or "cache_text" not in run.plan.phases:
        return []
    idle = []
    for key in run.habits.caches_prompts:
        idle += run.model.roles.addressed(key, run.model.tables)
    return idle


class _Tally:
    """The running totals of a phase while these `visitors` are on the device. It is used once.

    The device's are those of one rank. The host's are those of the run's `ranks_in_ram`, which have
    one copy between them of what is in the system's cache.
    """

    def __init__(
        self,
        run: Run,
        phase: PhaseLayout,
        parked: Collection[SharedWeights],
        visitors: frozenset[str],
    ) -> None:
        self._run, self._phase, self._parked, self._visitors = run, phase, parked, visitors
        self.usage: defaultdict[Place, Counter[str]] = defaultdict(Counter)
        self.notes: list[str] = []
        self._on_device: Counter[str] = Counter()
        self._slack = 0
        self._gaps = 0
        self._optimizer_step = 0
        self._averaging = 0
        """The bucket in which gradients are averaged after backward."""
        self._ranks = run.ranks_in_ram

    def add_up(self, activations: PhaseActivations) -> Memory:
        memory = _unknown()
        # Even if the total is not known, this part of it may be over a budget.
        for group in self._phase.groups:
            self._add_group(group)
        pinned = pinned_beyond_weights(self._run, self._phase.name, self._phase.components)
        for label, size in pinned.items():
            self._count(Place.HOST, label, size)
        for name, component in self._phase.components.items():
            read = component.streamed if component.is_cached else component.on_disk
            if read and (component.place != Place.ON_DEMAND or name in self._visitors):
                staging = staging_bytes(list(read.values()))
                self._count(Place.HOST, "buffers for the disk", staging)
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
            kept = sum(c.buffers for c in self._phase.components.values() if c.keeps_blocks)
            in_step = max(self._optimizer_step, self._averaging) + kept
            extra = max(usage.peak - self._on_device["fresh gradients"], in_step)
        self._count(Place.ACCELERATOR, "activations", extra + self._slack)
        self._count(Place.HOST, "offloaded activations", usage.host)
        peak = self.usage[Place.ACCELERATOR].total()
        memory["activations"] = extra + self._slack
        memory["peak"] = peak
        running = [each for each in self._phase.components.values() if each.streamed]
        self._gaps += activations.gaps + sum(spread_of_choice(self._run, c) for c in running)
        memory["allowance"] = allowance(self._gaps, bool(self._run.plan.across_ranks))

    def _add_group(self, group: GroupInPhase) -> None:
        weights, label = group.weights, f"{group.holder.name} weights"
        is_called = group.holder.name in self._visitors
        resident = group.residency(is_called)
        streamed = group.residency(is_called, is_streamed=True)
        own = weights.nbytes - group.streamed
        if group.holder.is_cached and resident.weights is Place.HOST:
            cached = weights.base_bytes - group.optimized.base_bytes - group.streamed
            self.usage[Place.HOST][label] += cached
            own -= cached
        self._count(resident.weights, label, own, "weights")
        on_disk = group.residency(is_called, is_streamed=True, is_on_disk=True)
        if group.holder.is_cached and streamed.weights is Place.HOST:
            self.usage[Place.HOST][label] += group.streamed - group.on_disk
        else:
            self._count(streamed.weights, label, group.streamed - group.on_disk, "weights")
        self._count(on_disk.weights, label, group.on_disk, "weights")
        copies = weights.nbytes - group.streamed
        has_optimizer = not (self._run.habits.caches_first and self._phase.name in CACHING)
        for optimized, blocks in group.optimized_parts() if has_optimizer else ():
            learners = Learners(optimized, blocks, self._run.workload.optimizer, self._phase)
            copies -= learners.nbytes(learners.resident)  # What learns keeps no copy on the host.
            if optimized.weights and resident.weights is not Place.EXTERNAL:
                self._add_state(learners, resident, streamed)
            if optimized.weights and resident.weights is Place.ACCELERATOR:
                self._add_step(group, optimized, learners)
        is_on_a_card = resident.weights in (Place.ACCELERATOR, Place.ELSEWHERE)
        keeps_copies = self._run.habits.keeps_host_copies and not group.holder.is_cached
        if is_on_a_card and group.shared in self._parked and keeps_copies:
            self._count(Place.HOST, label, copies)
        if resident.weights is Place.ACCELERATOR:
            self._slack += weights.slack
            share = 1 - group.streamed / max(weights.nbytes, 1)
            self._gaps += int(weights.gaps * share / 2)  # Smaller tensors fill about half.

    def _add_state(self, learners: Learners, resident: Residency, streamed: Residency) -> None:
        """Gradients, the optimizer's state and the EMA."""
        size = learners.size(learners.with_gradients)
        if self._run.under_ddp:  # Its buckets.
            self._count(resident.gradients, "gradients", size, "gradients")
        trains = any(component.trains for component in self._phase.components.values())
        if trains or self._run.habits.keeps_gradients:
            self._count(resident.gradients, "gradients", size, "gradients")
            self._count(streamed.gradients, "gradients", learners.streamed_gradients, "gradients")
        for blocks, residency in ((learners.resident, resident), (learners.streamed, streamed)):
            self._count(residency.optimizer, "optimizer", learners.state(blocks), "optimizer")
            if self._run.workload.ema:
                self._count(residency.ema, "ema", learners.size(blocks), "optimizer")

    def _add_step(self, group: GroupInPhase, optimized: WeightSet, learners: Learners) -> None:
        """What learners that are on the device need beyond their own bytes."""
        holder = group.holder
        slack, gaps = learners.allocator_losses(holder.trains)
        self._slack += slack
        self._gaps += gaps
        if holder.place != Place.ON_DEMAND or holder.name in self._visitors:
            self._on_device["fresh gradients"] += learners.size(learners.with_gradients)
        self._optimizer_step += learners.in_step()
        if self._run.plan.across_ranks:
            self._averaging = max(self._averaging, optimized.largest_bucket)
        states = [self._phase.components[name].state for name in group.shared.holders]
        if any("embedding" in state.selectors for state in states):
            # Other tokens' rows are copied aside for the length of the step.
            tables = [weight for weight in optimized.weights if weight.row.kind == TOKENS]
            self._optimizer_step += sum(table.nbytes for table in tables)

    def _count(self, place: Place, label: str, size: int, figure: str | None = None) -> None:
        """`size` is one rank's."""
        self.usage[place][label] += size * self._ranks if place is Place.HOST else size
        if place == Place.ACCELERATOR and figure:
            self._on_device[figure] += size


def _unknown() -> Memory:
    return cast(Memory, dict.fromkeys(Memory.__annotations__))
