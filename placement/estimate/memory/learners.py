"""Where the gradients and the optimizer's state of some learners are, in each way of stepping."""

from __future__ import annotations

import itertools
from collections.abc import Collection, Iterable

from placement.estimate.memory import allowance, optimizers
from placement.estimate.memory.layout import PhaseLayout
from placement.estimate.memory.weights import WeightSet
from placement.models.trace_settings import NO_BLOCK
from placement.plan.state import Place


class Learners:
    """The bytes that go with some learners of a component that is on the device.

    They are worked out block by block. `streamed` has the blocks whose learners wait on the host.
    """

    def __init__(
        self, weights: WeightSet, streamed: Collection[int], optimizer: str, phase: PhaseLayout
    ) -> None:
        self._blocks, self._phase = weights.blocks, phase
        self._weights, self._optimizer = weights, optimizer
        self._costs = optimizers.cost_by_block(optimizer, weights, phase.rounds)
        self.streamed = [block for block in self._blocks if block in streamed]
        self.resident = [block for block in self._blocks if block not in streamed]
        self.with_gradients = self.resident
        """The blocks whose gradients stay on the device until the step."""
        self.stepped_early: list[int] = []
        if phase.steps_in_backward:
            self.with_gradients = [block for block in self.resident if block == NO_BLOCK]
            self.stepped_early = [block for block in self._blocks if block != NO_BLOCK]

    def size(self, blocks: Iterable[int]) -> int:
        """That of their gradients."""
        return sum(self._blocks[block].gradient_bytes for block in blocks)

    def nbytes(self, blocks: Iterable[int]) -> int:
        return sum(self._blocks[block].nbytes for block in blocks)

    def sizes(self, blocks: Iterable[int]) -> list[int]:
        return [self._blocks[block].gradient_bytes for block in blocks]

    def state(self, blocks: Iterable[int]) -> int:
        return sum(self._costs[block].state for block in blocks)

    def resident_stretches(self) -> list[int]:
        """The size of what lies between one streamed block and the next, for each of them."""
        stretches = [0]
        for block in sorted(self._blocks.keys() - {NO_BLOCK}):
            if block in self.streamed:
                stretches.append(0)
            else:
                stretches[-1] += self.size([block])
        outside = self.size(self._blocks.keys() & {NO_BLOCK})
        return [size + outside // len(stretches) for size in stretches]

    def above_end_of_backward(self, saved: int) -> int:
        """The most that backward holds at a streamed block, beyond what it holds as it ends.

        That is this block's gradients, the last one's on their way down, and the earlier blocks'
        share of the `saved` inputs, less the gradients that those blocks are yet to leave.
        """
        blocks = sorted(self._blocks.keys() - {NO_BLOCK})
        following = dict(itertools.pairwise(self.streamed))
        most = to_come = 0
        for index, block in enumerate(blocks):
            size = self._blocks[block].gradient_bytes
            if block in following:
                leaving = self._blocks[following[block]].gradient_bytes
                most = max(most, size + leaving + saved * index // len(blocks) - to_come)
            else:
                to_come += size
        return most

    @property
    def leaving(self) -> int:
        """The gradients that do not stay on the device."""
        return self.size(self._blocks) - self.size(self.with_gradients)

    @property
    def streamed_gradients(self) -> int:
        return 0 if self._phase.steps_in_backward else self.size(self.streamed)

    def allocator_losses(self, trains: bool) -> tuple[int, int]:
        """The rounding and the gaps beside the lasting tensors on the device."""
        slack = gaps = 0
        is_parked = self._phase.attached.get("optimizer") == Place.HOST
        for block in self.resident:
            tensors = 0 if is_parked else self._costs[block].tensors
            has_gradients = block in self.with_gradients
            slack += self._blocks[block].slack * (has_gradients + tensors)
            # Beside their state: gradients, autocast's copies and the step's temporaries.
            passing = has_gradients + (not self.streamed) + (not is_parked)
            gaps += self._blocks[block].gaps * (passing * has_gradients + tensors)
        new_gradients = self.size(self.with_gradients) if trains else 0
        if self.streamed:
            gaps += allowance.gaps_beside_streamed_gradients(new_gradients)
        if self._phase.state_visits:
            gaps += allowance.gaps_beside_visiting_state(self._in_resident_step())
        return slack, max(gaps, allowance.least_gaps_among_gradients(new_gradients))

    def in_step(self) -> int:
        """What the trainer's `step()` needs on the device."""
        return max(self._in_resident_step(), self._in_visit())

    def _in_visit(self) -> int:
        """Streamed blocks come to the card after the resident ones have been stepped."""
        if not (self.streamed and self._phase.learners_visit):
            return 0
        blocks = tuple(self.streamed)
        return optimizers.in_visit(self._optimizer, self._weights, self._phase.rounds, blocks)

    def _in_resident_step(self) -> int:
        costs = [self._costs[block] for block in self.with_gradients]
        if not self._phase.state_visits:
            return optimizers.step_of_all(costs)
        if self._weights.gathered_bytes:
            by_block = optimizers.pieces_by_block(
                self._optimizer, self._weights, self._phase.rounds
            )
            pieces = [piece for block in self.with_gradients for piece in by_block[block]]
            return max((piece.cost.state + piece.cost.step for piece in pieces), default=0)
        return optimizers.most_in_turns([c.state for c in costs], [c.step for c in costs])

    def in_early_step(self) -> int:
        """What one block's step in backward needs: its gradients, and the temporaries."""
        needs = [self.size([block]) + self._costs[block].step for block in self.stepped_early]
        return max(needs, default=0)

    def in_flight(self) -> int:
        """What travels all through a backward that steps, beyond the buffers for streaming."""
        if not self.stepped_early:
            return 0
        travelling = self.stepped_early if self._phase.state_visits else self.streamed
        largest = max((self._costs[block].state for block in travelling), default=0)
        # One block's state comes up as the last one's goes down. A streamed block's state also
        # waits there while the resident blocks after it run.
        is_mixed = len(travelling) > len(self.streamed) > 0
        return (3 if is_mixed else 2) * largest
