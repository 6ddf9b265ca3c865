"""Host memory: pinned arenas, and the copies kept of weights that are on a device."""

from __future__ import annotations

import bisect
import contextlib
import itertools
from collections.abc import Iterator, Sequence
from typing import NamedTuple
from weakref import WeakKeyDictionary

import attrs
import numpy as np
import torch

from placement.policy.units import GIB, KIB, MIB
from placement.runtime.libraries import torch_private
from placement.runtime.memory.devices import CPU
from placement.runtime.memory.fingerprint import Fingerprint
from placement.runtime.memory.spans import Span, raw_bytes

# Kernels are chosen by alignment up to this, and another kernel may round differently.
ALIGNMENT = 256
_LARGEST_ARENA = 2 * GIB
_TOLERATED_WASTE = 64 * MIB


class Slice(NamedTuple):
    """Where in an arena a buffer lies."""

    arena: torch.Tensor
    start: int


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


def pinned(size: int) -> torch.Tensor:
    """Pinned bytes, or pageable ones where the system will not pin any more."""
    if _can_pin():
        with contextlib.suppress(RuntimeError):
            return torch.empty(size, dtype=torch.uint8, device=CPU, pin_memory=True)
    return _pageable(size)


def _can_pin() -> bool:
    """MPS shares the host's memory, and has no allocator of pinned memory to ask."""
    accelerator = torch.accelerator.current_accelerator(check_available=True)
    return accelerator is not None and accelerator.type != "mps"


def _pageable(size: int) -> torch.Tensor:
    if size < 4 * MIB:
        return torch.empty(size, dtype=torch.uint8, device=CPU)
    # From this size NumPy asks for huge pages, which are several times faster to touch first.
    memory = np.empty(size + ALIGNMENT, dtype=np.uint8)
    start = -memory.ctypes.data % ALIGNMENT
    return torch.from_numpy(memory[start : start + size])


class HostMemory:
    """Hands out host buffers, and remembers which they are and which device tensors they copy.

    An arena is one large pinned allocation that many weights share. Both tables are keyed weakly by
    storage, so an entry goes when its tensor does, and an arena when its last slice does.
    """

    def __init__(self) -> None:
        self._slices: WeakKeyDictionary[torch.UntypedStorage, Slice | None] = WeakKeyDictionary()
        self.copies: WeakKeyDictionary[torch.UntypedStorage, Copy] = WeakKeyDictionary()

    def owns(self, tensor: torch.Tensor) -> bool:
        """Whether we put this tensor on the host."""
        return tensor.untyped_storage() in self._slices

    def locate(self, tensor: torch.Tensor) -> Slice | None:
        """Where in an arena the tensor's storage lies."""
        return self._slices.get(tensor.untyped_storage())

    def copy_of(self, span: Span) -> Copy | None:
        copy = self.copies.get(span.first.untyped_storage())
        return copy if copy and not span.start and len(copy.buffer) == span.nbytes else None

    def loose(self, size: int) -> torch.Tensor:
        """A pageable buffer that keeps no arena alive."""
        buffer = _pageable(size)
        self._slices[buffer.untyped_storage()] = None
        return buffer

    def reserve(self, sizes: Sequence[int]) -> Iterator[torch.Tensor]:
        """Yield a buffer per size, back to back in pinned arenas.

        Each has a storage of its own, so that saving or copying one tensor takes only its bytes.
        """
        done = 0
        while done < len(sizes):
            capacity, starts = _next_arena(sizes[done:])
            used = starts[-1] + sizes[done + len(starts) - 1]
            if capacity - used > max(_TOLERATED_WASTE, capacity // 4):
                arena = _pageable(used)
            else:
                arena = pinned(capacity)
            for start in starts:
                storage = arena.untyped_storage()[start : start + sizes[done]]
                self._slices[storage] = Slice(arena, start)
                done += 1
                yield raw_bytes(storage)


def _next_arena(sizes: Sequence[int]) -> tuple[int, list[int]]:
    """The power of two that the next sizes fill best, and where each starts in it.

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
        if count == len(starts) or 1 << power >= _LARGEST_ARENA:
            break
    _, capacity, count = max(options)
    return capacity, starts[:count]


def is_unshared(buffer: torch.Tensor) -> bool:
    """Whether no other tensor views this buffer."""
    return torch_private.storage_users(buffer.untyped_storage()) <= 1


def return_pinned_memory() -> None:
    """Hand freed pinned blocks back to the system, which torch's cache never does by itself."""
    if _can_pin():
        torch_private.empty_host_cache()
