"""The order in which blocks run, which says what to upload ahead of time."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from typing import Generic, TypeVar

from placement.plan.streaming import BUFFERS

Block = TypeVar("Block")


class BlockOrder(Generic[Block]):
    """Learns the order by watching, since blocks need not run in the order of their definition.

    It knows nothing until one forward has ended. A wrong guess costs an upload, and nothing else.
    """

    def __init__(self) -> None:
        self.first: list[Block] = []
        """Those that the last forward began with, as many as there are buffers."""
        self._this_forward: list[Block] = []
        self._next: dict[Block, Block] = {}
        self._previous: dict[Block, Block] = {}

    def begin_forward(self) -> None:
        self._this_forward = []

    def record(self, block: Block) -> None:
        self._this_forward.append(block)

    def end_forward(self) -> None:
        self.first = self._this_forward[:BUFFERS]
        self._next.update(itertools.pairwise(self._this_forward))
        self._previous = dict(itertools.pairwise(reversed(self._this_forward)))

    def next_in_forward(self, block: Block) -> Block | None:
        return self._next.get(block)

    def expected_in_forward(self, block: Block, defined: Sequence[Block]) -> Block | None:
        """Until a forward has ended, that is the next in the order of their definition."""
        if self._next:
            return self._next.get(block)
        return next(iter(defined[defined.index(block) + 1 :]), None)

    def next_in_backward(self, block: Block) -> Block | None:
        return self._previous.get(block)
