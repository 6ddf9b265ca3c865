"""The forwards whose backward is still to come, which say when a gradient is complete."""

from __future__ import annotations

import weakref
from collections import Counter
from collections.abc import Hashable
from typing import Any

from placement.runtime.modules.hooks import output_nodes


class Forward:
    """One forward with gradients, and how often it called each block.

    Its graph keeps it alive, so one that the trainer drops no longer counts.
    """

    def __init__(self) -> None:
        self.calls: Counter[Hashable] = Counter()

    def tie_to(self, output: Any) -> None:
        for node in output_nodes(output):
            node.register_prehook(self._stay_alive)

    def _stay_alive(self, _gradients: object) -> None:
        pass


class Forwards:
    """The forwards of one model since its last backward. It holds only the one that is running."""

    def __init__(self) -> None:
        self.running: Forward | None = None
        self._alive = weakref.WeakSet[Forward]()

    def __len__(self) -> int:
        return len(self._alive)

    def begin(self) -> Forward:
        self.running = Forward()
        self._alive.add(self.running)
        return self.running

    def end(self, output: Any) -> None:
        if self.running is not None:
            self.running.tie_to(output)
        self.running = None

    def calls_of(self, block: Hashable) -> int:
        return sum(forward.calls[block] for forward in self._alive)

    def clear(self) -> None:
        self._alive.clear()
