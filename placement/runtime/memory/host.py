"""Host memory: pinned arenas, and the copies kept of weights that are on a device."""

from __future__ import annotations

import bisect
import contextlib
import itertools
import mmap
import sys
from collections.abc import Iterator, Sequence
from typing import NamedTuple
from weakref import WeakKeyDictionary

import attrs
import torch

from placement.runtime.libraries import torch_private
from placement.runtime.memory.devices import CPU
from placement.runtime.memory.pinning import PinnedMemory
from placement.runtime.memory.spans import Span, raw_bytes
from placement.units import GIB, KIB, MIB, power_of_two

Fingerprint = tuple[int, ...]
"""See `fingerprint.py`."""

# Kernels are chosen by alignment up to this, and another kernel may round differently.
ALIGNMENT = 256
_LARGEST_ARENA = 2 * GIB
_TOLERATED_WASTE = 64 * MIB
_OWN_MAPPING_FROM = 512 * KIB


class Slice(NamedTuple):
    """Where in an arena a buffer lies."""

    arena: torch.Tensor
    start: int
    is_pinned: bool
    for_streaming: bool
    """Whether the arena was made for streamed weights, which have the first claim to be pinned."""


@attrs.define
class Copy:
    """A weight's host buffer, and the fingerprint that it had when it was last uploaded."""

    buffer: torch.Tensor
    fingerprint: Fingerprint | None = None


def padded(start: int, size: int) -> int:
    """The first offset from `start` at which `size` bytes may lie."""
    step = ALIGNMENT if size >= KIB else 64
    return -(-start // step) * step


def aligned(offset: int) -> int:
    return -(-offset // ALIGNMENT) * ALIGNMENT


def _pageable(size: int) -> torch.Tensor:
    if size < _OWN_MAPPING_FROM or sys.platform != "linux":
        return torch.empty(size, dtype=torch.uint8, device=CPU)
    # glibc would keep freed pieces of up to 32 MiB, and so much of a model that has left RAM.
    memory = mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE)
    with contextlib.suppress(OSError):  # Huge pages are several times faster to touch first.
        memory.madvise(mmap.MADV_HUGEPAGE)
    return torch.frombuffer(memory, dtype=torch.uint8)


class HostMemory:
    """Hands out host buffers, and remembers which they are and which device tensors they copy.

    An arena is one large pinned allocation that many weights share. Both tables are keyed weakly by
    storage, so an entry goes when its tensor does, and an arena when its last slice does.
    """

    def __init__(self, pinned_limit: int | None = None) -> None:
        self.pinned = PinnedMemory(pinned_limit)
        self._promised = 0
        self._slices: WeakKeyDictionary[torch.UntypedStorage, Slice | None] = WeakKeyDictionary()
        self.copies: WeakKeyDictionary[torch.UntypedStorage, Copy] = WeakKeyDictionary()

    def owns(self, tensor: torch.Tensor) -> bool:
        """Whether we put this tensor on the host."""
        return tensor.untyped_storage() in self._slices

    def locate(self, tensor: torch.Tensor) -> Slice | None:
        """Where in an arena the tensor's storage lies."""
        return self._slices.get(tensor.untyped_storage())

    def is_ready_to_stream(self, tensor: torch.Tensor) -> bool:
        """Whether it is in an arena that is pinned, or that would have been if there were room."""
        found = self.locate(tensor)
        return found is not None and (found.is_pinned or found.for_streaming)

    def gives_way(self, tensor: torch.Tensor, is_streamed: bool = False) -> bool:
        """Whether it is in a pinned arena that streamed weights may take the place of."""
        found = self.locate(tensor)
        return found is not None and found.is_pinned and not (is_streamed and found.for_streaming)

    def unpin_copies(self) -> None:
        for copy in list(self.copies.values()):
            if self.gives_way(copy.buffer):
                copy.buffer = self.loose(len(copy.buffer)).copy_(copy.buffer)

    def copy_of(self, span: Span) -> Copy | None:
        copy = self.copies.get(span.first.untyped_storage())
        return copy if copy and not span.start and len(copy.buffer) == span.nbytes else None

    def loose(self, size: int) -> torch.Tensor:
        """A pageable buffer that keeps no arena alive."""
        buffer = _pageable(size)
        self._slices[buffer.untyped_storage()] = None
        return buffer

    def scratch(self, size: int) -> torch.Tensor:
        """A short-lived buffer, which is pinned if there is room."""
        memory = self.pinned.take(size) if power_of_two(size) <= self._spare_room else None
        return _pageable(size) if memory is None else memory

    @property
    def _spare_room(self) -> int:
        return self.pinned.room - with_waste(self._promised)

    @contextlib.contextmanager
    def keeping_room_for_streaming(self, nbytes: int) -> Iterator[None]:
        """Until this many bytes have been reserved for streaming, nothing else takes their room."""
        self._promised = nbytes
        try:
            yield
        finally:
            self._promised = 0

    def reserve(self, sizes: Sequence[int], for_streaming: bool) -> Iterator[torch.Tensor]:
        """Yield a buffer per size, back to back in arenas that are pinned while there is room.

        Each has a storage of its own, so that saving or copying one tensor takes only its bytes.
        """
        done = 0
        while done < len(sizes):
            room = self.pinned.room if for_streaming else self._spare_room
            can_be_pinned = power_of_two(sizes[done]) <= room
            capacity, starts = _next_arena(sizes[done:], room if can_be_pinned else _LARGEST_ARENA)
            used = starts[-1] + sizes[done + len(starts) - 1]
            is_wasteful = capacity - used > max(_TOLERATED_WASTE, capacity // 4)
            pinned = self.pinned.take(capacity) if can_be_pinned and not is_wasteful else None
            arena = _pageable(used) if pinned is None else pinned
            for start in starts:
                buffer = self.cut(
                    Slice(arena, start, pinned is not None, for_streaming), sizes[done]
                )
                if for_streaming:
                    self._promised = max(0, self._promised - sizes[done])
                done += 1
                yield buffer

    def cut(self, place: Slice, size: int) -> torch.Tensor:
        storage = place.arena.untyped_storage()[place.start : place.start + size]
        self._slices[storage] = place
        return raw_bytes(storage)


class GrowingArenas:
    """Lasting buffers whose sizes are learnt one by one, as those of an optimizer's state are.

    Each goes into the first arena that has room. The arenas grow with their total, so that the
    unused end of the last is a small share of it.
    """

    def __init__(self, host: HostMemory) -> None:
        self._host = host
        self._arenas: list[torch.Tensor] = []
        self._used: list[int] = []

    def take(self, size: int) -> torch.Tensor:
        """It is pinned if there is room."""
        for index, arena in enumerate(self._arenas):
            start = padded(self._used[index], size)
            if start + size <= len(arena):
                self._used[index] = start + size
                return self._host.cut(Slice(arena, start, True, True), size)
        wanted = min(max(8 * size, sum(self._used) // 32), _LARGEST_ARENA // 2)
        pinned = self._host.pinned.take(power_of_two(max(size, wanted)))
        if pinned is None:
            return self._host.loose(size)
        self._arenas.append(pinned)
        self._used.append(0)
        return self.take(size)


def with_waste(nbytes: int) -> int:
    """The pinned memory that is enough for buffers of this many bytes in all."""
    return nbytes + nbytes // 4


def _next_arena(sizes: Sequence[int], room: int) -> tuple[int, list[int]]:
    """The power of two within `room` that the next sizes fill best, and where each starts in it.

    Pinned allocations are rounded up to a power of two, so any other size is paid for unused.
    """
    starts, ends = [], [0]
    for size in sizes:
        starts.append(padded(ends[-1], size))
        ends.append(starts[-1] + size)
        if ends[-1] >= _LARGEST_ARENA:
            break
    options = []
    for power in itertools.count((max(sizes[0], 1) - 1).bit_length()):
        count = bisect.bisect_right(ends, 1 << power) - 1
        options.append((min(ends[count] / (1 << power), 0.95), 1 << power, count))
        if count == len(starts) or 2 << power > min(room, _LARGEST_ARENA):
            break
    _, capacity, count = max(options)
    return capacity, starts[:count]


def is_unshared(buffer: torch.Tensor, beside: int = 0) -> bool:
    """Whether no other tensor views this buffer, `beside` so many that are known."""
    return torch_private.storage_users(buffer.untyped_storage()) <= 1 + beside
