"""A call's peak under FSDP2, which gathers each block to run it and scatters its gradients."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import NamedTuple

from placement.estimate.memory.layout import ComponentInPhase
from placement.models.trace_settings import NO_BLOCK, Usage


class _Block(NamedTuple):
    gathered: int
    """Its sharded weights, when they are whole."""
    gradients: int
    """Those of its learners, as backward makes them."""
    staying: int
    """What this rank's card keeps of those."""


class ShardedCall:
    """The blocks of the components that are traced in one call, in the order of their forward.

    A trace knows only its highest moment. So every block is taken to save an equal share of the
    inputs and to need the same activations, and the rest follows from the sizes of its weights.
    """

    def __init__(self, components: Sequence[ComponentInPhase], accumulates: bool) -> None:
        self._accumulates = accumulates
        self._blocks: list[_Block] = []
        self._outside = 0
        """The gradients of what is in no block."""
        for component in reversed(components):  # A ControlNet runs before its UNet.
            self._add(component)
        self.largest = max((block.gathered for block in self._blocks), default=0)
        """The most that one all-gather brings."""

    def _add(self, component: ComponentInPhase) -> None:
        learners = component.learners.blocks if component.learners else {}
        for index, weights in component.weights.blocks.items() if component.weights else ():
            own = learners.get(index)
            if index == NO_BLOCK:
                self._outside += own.gradient_bytes if own else 0
            elif own is None:
                self._blocks.append(_Block(weights.gathered_bytes, 0, 0))
            else:
                staying = 0 if index in component.blocks_on_host else own.gradient_bytes
                self._blocks.append(_Block(weights.gathered_bytes, own.whole_bytes, staying))

    def inference(self, usage: Usage) -> Usage:
        """The all-gather's output is kept beside the weights that were copied out of it.

        It goes only once the next block's have been, when little else is alive.
        """
        between_blocks = self.largest + usage.peak // 8
        return usage._replace(peak=max(usage.peak, between_blocks) + 2 * self.largest)

    def training(self, keeping: Usage, trace_freeing: Callable[[], Usage]) -> Usage:
        """The call's usage, this rank's gradients included, given that of the ordinary trace.

        While backward runs a block, the next one is being gathered, and the last one's gradients
        are still in the reduce-scatter's input. The freeing trace has those gradients too.
        """
        has_gradients = any(block.gradients for block in self._blocks)
        alone = trace_freeing() if has_gradients else keeping
        staying = sum(block.staying for block in self._blocks)
        traced = sharded = in_forward = yet_to_come = 0
        none = _Block(0, 0, 0)
        padded = [none, *self._blocks, none]
        for index, block in enumerate(self._blocks):
            following, last = padded[index], padded[index + 2]
            saved = alone.held * (index + 1) // len(self._blocks)
            in_trace = saved + block.gradients // 2 + last.gradients
            yet_to_come += block.staying
            kept = staying if self._accumulates else staying - yet_to_come
            traced = max(traced, in_trace)
            sharded = max(sharded, in_trace + block.gathered + following.gathered + kept)
            in_forward = max(in_forward, saved + 2 * block.gathered + following.gathered)
        peak = max(alone.peak - traced + sharded, in_forward + staying * self._accumulates)
        if has_gradients:  # A UNet's blocks are unlike, and its backward is highest near the end.
            scattered = sum(block.gradients for block in self._blocks) - staying
            peak = max(peak, keeping.peak - scattered + 3 * self.largest)
        return alone._replace(peak=peak + self._outside * self._accumulates)
