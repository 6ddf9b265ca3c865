"""Storages that go to the host in a forward, and come back just before backward needs them.

The host never reads them, so only streams wait. See [Note: streams and events].
"""

from __future__ import annotations

import weakref
from collections.abc import Iterator
from typing import NamedTuple

import attrs
import torch

from placement.plan.streaming import activations_in_flight
from placement.runtime.libraries import torch_private
from placement.runtime.memory.host import HostMemory, padded
from placement.runtime.memory.spans import raw_bytes
from placement.runtime.memory.transfers import SideStream, synchronize
from placement.units import KIB, MIB, power_of_two

_SMALLEST_CHUNK, _LARGEST_CHUNK = 64 * KIB, 32 * MIB


@attrs.define(eq=False)
class _Chunk:
    """A piece of the pool, for as long as anything in it is needed."""

    memory: torch.Tensor
    used: int = 0


class _Piece(NamedTuple):
    """Some of a parked storage's bytes, and the chunk that they keep in use."""

    host: torch.Tensor
    chunk: _Chunk


class _Pool:
    """Pinned memory that is filled back to back, and used again by the next forward.

    Pinning rounds up to a power of two, so a tensor is split over small chunks of such sizes. A
    chunk is free only once the compute stream has waited for its copies, so the host never waits.
    """

    def __init__(self, host: HostMemory) -> None:
        self._host = host
        self._free: list[torch.Tensor] = []
        self._filling: _Chunk | None = None
        self.nbytes = 0

    def take(self, size: int) -> Iterator[_Piece]:
        while size:
            chunk = self._filling
            if chunk is None or chunk.used >= len(chunk.memory):
                chunk = self._filling = self._next_chunk(size)
            host = chunk.memory[chunk.used : chunk.used + size]
            chunk.used = padded(chunk.used + len(host), 0)
            size -= len(host)
            yield _Piece(host, chunk)

    def _next_chunk(self, wanted: int) -> _Chunk:
        if self._free:
            memory = self._free.pop()
        else:
            size = min(max((self.nbytes + wanted) // 32, _SMALLEST_CHUNK), _LARGEST_CHUNK)
            memory = self._host.scratch(power_of_two(size))
            self.nbytes += len(memory)
        chunk = _Chunk(memory)
        weakref.finalize(chunk, self._free.append, memory)
        return chunk

    def end_forward(self) -> None:
        self._filling = None

    def clear(self) -> None:
        self._free.clear()


# Models that take turns, as two experts do, fill the same memory.
_pools = weakref.WeakValueDictionary[tuple[HostMemory, torch.device], _Pool]()


@attrs.define(eq=False)
class Parked:
    """One storage on the host, shared by all of its views that were saved."""

    pieces: list[_Piece]
    nbytes: int
    version: int
    """The storage's count of writes when it was saved."""
    waiting: weakref.WeakValueDictionary[int, Parked]
    """Those of its forward that have not started back. Backward will want the last one first."""
    leaving: torch.Tensor | None = None
    """A view of the storage, for as long as the download is under way."""
    is_spoilt: bool = False
    """Whether the storage was written during its download."""
    returned: torch.Tensor | None = None

    def __str__(self) -> str:
        return "activations"

    def offsets(self) -> Iterator[tuple[int, torch.Tensor]]:
        """Each piece on the host, after its offset in the storage."""
        offset = 0
        for piece in self.pieces:
            yield offset, piece.host
            offset += len(piece.host)


class Parking:
    """Parks the storages of one device, and fetches them, on two side streams.

    The bytes in flight each way are bounded by `activations_in_flight`. The compute stream waits
    for a storage that is larger than that by itself.
    """

    def __init__(self, device: torch.device, host: HostMemory) -> None:
        self._pool = _pools.setdefault((host, device), _Pool(host))
        self._downloads, self._uploads = SideStream[Parked](device), SideStream[Parked](device)
        self._waiting = weakref.WeakValueDictionary[int, Parked]()
        self._this_forward = 0
        """The bytes that it has parked so far."""
        self._last_forward = 0

    @property
    def nbytes(self) -> int:
        """What is on the device only because it is in flight."""
        return self._downloads.nbytes + self._uploads.nbytes

    @property
    def _bound(self) -> int:
        return activations_in_flight(max(self._this_forward, self._last_forward))

    def park(self, tensor: torch.Tensor) -> Parked:
        whole = raw_bytes(tensor.untyped_storage())
        pieces, version = list(self._pool.take(len(whole))), torch_private.version(tensor)
        parked = Parked(pieces, len(whole), version, self._waiting, tensor.detach())
        copies = [(host, whole[start : start + len(host)]) for start, host in parked.offsets()]
        self._downloads.download(parked, copies)
        self._this_forward += parked.nbytes
        self._finish_downloads(leave=self._bound)
        self.note_use(parked)
        return parked

    def note_use(self, parked: Parked) -> None:
        """Backward first needs a storage where forward last saved it."""
        parked.waiting.pop(id(parked), None)
        parked.waiting[id(parked)] = parked

    def _finish_downloads(self, leave: int) -> None:
        excess = self._downloads.nbytes - leave
        for oldest in self._downloads:
            if excess <= 0:
                break
            self._downloads.free(oldest)
            excess -= oldest.nbytes
            if oldest.leaving is not None:
                oldest.is_spoilt = torch_private.version(oldest.leaving) != oldest.version
            oldest.leaving = None

    def fetch(self, parked: Parked) -> torch.Tensor:
        """The storage's bytes on the device. Those that come next start on their way."""
        self._finish_downloads(leave=0)
        if parked.is_spoilt:
            raise RuntimeError("a tensor needed for backward was modified by an inplace operation")
        if parked.returned is None:
            if parked not in self._uploads:
                self._start_upload(parked)
            memory = self._uploads.memory(parked)
            self._uploads.free(parked)
            parked.returned = memory
            if torch_private.in_backward():
                self._prefetch(parked.waiting)
        return parked.returned

    def _prefetch(self, waiting: weakref.WeakValueDictionary[int, Parked]) -> None:
        if not len(self._uploads):
            torch_private.call_after_backward(self._uploads.free_all)
        room = self._bound - self._uploads.nbytes
        while waiting:
            key, upcoming = waiting.popitem()
            if upcoming.nbytes <= room:
                self._start_upload(upcoming)
                room -= upcoming.nbytes
            elif upcoming.nbytes <= self._bound:
                waiting[key] = upcoming
                return

    def _start_upload(self, parked: Parked) -> None:
        parked.waiting.pop(id(parked), None)
        self._uploads.upload(parked, parked.nbytes, parked.offsets())

    def reset(self) -> None:
        """End the forward, and free whatever is in flight."""
        self._finish_downloads(leave=0)
        self._uploads.free_all()
        self._pool.end_forward()
        if self._this_forward:
            self._this_forward, self._last_forward = 0, self._this_forward
            self._waiting = weakref.WeakValueDictionary()

    def close(self) -> None:
        self.reset()
        self._pool.clear()
        # Torch gives back only the pinned blocks whose copies are done.
        synchronize(self._uploads.device)
