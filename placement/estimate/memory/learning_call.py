"""A call's peak when its gradients leave the device, or are there before it begins.

An ordinary trace keeps every gradient from when it is made. A second one frees them block by block,
and so has the peak of the call alone. Every other way of stepping lies between the two.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence

from placement.estimate.memory.layout import ComponentInPhase, PhaseLayout
from placement.estimate.memory.learners import Learners
from placement.estimate.run import Run
from placement.models.trace_settings import NO_BLOCK, Usage
from placement.plan.state import Parallel, Place


class LearningCall:
    """The learners of the components that are traced in one call. The first is the one called."""

    def __init__(
        self, components: Sequence[ComponentInPhase], run: Run, phase: PhaseLayout
    ) -> None:
        self._workload = workload = run.workload
        self._empties_cache = run.habits.empties_autocast_cache
        firsts = [c.learners.weights[0] for c in components if c.learners and c.learners.weights]
        self.has_casts = bool(workload.autocast) and any(each.itemsize > 2 for each in firsts)
        """Whether autocast makes 16-bit copies of them."""
        is_replicated = run.plan.across_ranks is Parallel.REPLICATE
        self._has_buckets = is_replicated and components[0].place is Place.ACCELERATOR
        """Whether DDP's buckets, which hold the gradients that stay, are there all the time."""
        self._all = [
            Learners(c.learners, c.blocks_on_host, workload.optimizer, phase)
            for c in components
            if c.learners and c.learners.weights
        ]
        self.staying = sum(each.size(each.with_gradients) for each in self._all)
        """The gradients that are on the device when backward ends."""
        self.leaving = sum(each.leaving for each in self._all)

    def training(self, keeping: Usage, trace_freeing: Callable[[], Usage]) -> Usage:
        """The call's usage, gradients included, given that of the ordinary trace."""
        accumulates = self._workload.gradient_accumulation > 1
        are_there = accumulates or (self._has_buckets and self.staying > 0)
        has_blocks = any({*each.resident, *each.streamed} - {NO_BLOCK} for each in self._all)
        if not has_blocks or not (are_there or self.leaving):
            # A LoRA's gradients are too few to be worth a trace of their own.
            return keeping._replace(peak=keeping.peak + self.staying * are_there)
        alone = self._with_casts(trace_freeing())
        streamed = [size for each in self._all for size in each.sizes(each.streamed)]
        if accumulates:
            # A streamed block's earlier gradients come up ahead of it.
            peak = alone.peak + self.staying + max(streamed, default=0)
        elif are_there:
            peak = alone.peak + self.staying
        else:
            # Backward ends in the first blocks, with every gradient that stays.
            in_flight = sum(streamed[:2])
            peaks_at_the_end = self._workload.gradient_checkpointing and self.leaving > alone.held
            if peaks_at_the_end and not self._all[0].stepped_early:
                in_flight = max(in_flight, self._all[0].above_end_of_backward(alone.held))
            peak = max(alone.peak, keeping.peak - self.leaving + in_flight)
        if early_step := max(each.in_early_step() for each in self._all):
            # A third buffer, with the last block's new weights, takes the place of its gradients.
            largest, smallest = max(streamed, default=0), min(streamed, default=0)
            peak = max(peak - smallest, alone.held + early_step) + largest
            peak += sum(each.in_flight() for each in self._all)
        return alone._replace(peak=peak)

    @property
    def casts_streamed_learners(self) -> bool:
        return self.has_casts and any(each.streamed for each in self._all)

    @property
    def lasting_casts(self) -> int:
        """Autocast's copies, if those of streamed learners stay for the whole forward too."""
        return (
            self._cached_casts() if self.casts_streamed_learners and not self._empties_cache else 0
        )

    def inference(self, freeing: Usage) -> Usage:
        return Usage(freeing.peak + self._cached_casts())

    def _cached_casts(self) -> int:
        """Each streamed block empties autocast's cache, which the blocks between them fill.

        A UNet does not call its blocks in their order, so two of those stretches may be one.
        """
        stretches = sorted(size for each in self._all for size in each.resident_stretches())
        if self._empties_cache:
            return sum(stretches[-2:]) // 2
        return (sum(stretches) + sum(each.size(each.streamed) for each in self._all)) // 2

    def _with_casts(self, usage: Usage) -> Usage:
        """That trace caches none of autocast's copies of fp32 learners, and saves all of them."""
        if not self.has_casts:
            return usage
        streamed = sum(each.size(each.streamed) for each in self._all) // 2
        is_checkpointed = self._workload.gradient_checkpointing
        if not is_checkpointed and not usage.host:  # A streamed block makes its copies again.
            return Usage(usage.peak - streamed, usage.held - streamed)
        host = usage.host if is_checkpointed else usage.host - streamed
        if is_checkpointed and (casts := self.lasting_casts):
            # They are all there when the forward ends, and gone before backward begins.
            return Usage(max(usage.peak, usage.held + casts), usage.held, host)
        return Usage(usage.peak + self._cached_casts(), usage.held, host)
