"""Reading a weight into its place in pieces, so that it is never whole in RAM on its way."""

from __future__ import annotations

import collections
import functools
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor

import torch

from placement.runtime.loading.entries import Entry, new_tensor
from placement.units import MIB

READERS = 4
"""The threads that read at once. A fast disk needs several requests to reach its speed."""
_PIECE = 4 * MIB


class PieceReader:
    """Reads on `threads` threads, ahead of the caller's, which casts. With none, that does both.

    It keeps its scratch memory from one weight to the next. Close it before a target of a failed
    read is used again.
    """

    def __init__(self, threads: int = 0) -> None:
        self._pool = ThreadPoolExecutor(threads, "placement reader") if threads else None
        self._depth = threads + 1
        self._scratch: dict[int, torch.Tensor] = {}

    def read(self, entry: Entry, via: torch.dtype | None, target: torch.Tensor, first: int) -> None:
        """Fill a flat host tensor with an entry's values, from number `first` on.

        Floating-point values are rounded to `via` on their way.
        """
        via = via if via and entry.dtype.is_floating_point else entry.dtype
        is_cast = not entry.dtype == via == target.dtype
        step = _PIECE // entry.dtype.itemsize
        pending: collections.deque[tuple[Callable[[], None], torch.Tensor, torch.Tensor]]
        pending = collections.deque()

        def finish_oldest() -> None:
            wait, stored, part = pending.popleft()
            wait()
            if is_cast:
                part.copy_(stored.to(via))

        for index, done in enumerate(range(0, len(target), step)):
            if len(pending) == self._depth:
                finish_oldest()
            part = target[done : done + step]
            stored = self._spare(index, entry.dtype)[: len(part)] if is_cast else part
            read = functools.partial(entry.read_into, stored, first + done)
            # The first piece is needed at once, and is read here.
            wait = self._pool.submit(read).result if self._pool and index else read
            pending.append((wait, stored, part))
        while pending:
            finish_oldest()

    def _spare(self, index: int, dtype: torch.dtype) -> torch.Tensor:
        if index % self._depth not in self._scratch:
            self._scratch[index % self._depth] = new_tensor(_PIECE, torch.uint8)
        return self._scratch[index % self._depth].view(dtype)

    def close(self) -> None:
        if self._pool is not None:
            self._pool.shutdown(cancel_futures=True)
        self._scratch.clear()
