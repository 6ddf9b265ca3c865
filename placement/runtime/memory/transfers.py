"""Copies between the host and a device that the host does not wait for.

[Note: streams and events]
Work on one stream runs in order, but nothing orders two streams, or a stream and the host, unless
one of them waits. torch's allocator knows only the stream that a tensor was allocated on, and
gives the memory to that stream's next kernel as soon as the tensor dies. Five rules follow.

1. Device memory is allocated on the compute stream, also when a side stream fills it.
2. Before a copy, the side stream waits for the compute stream. A kernel that is still queued may
   be using the memory's last owner, or may be about to write what is to be downloaded.
3. After a copy, the side stream records an event. The compute stream waits for that event before
   it reads the memory.
4. The compute stream also waits for the event before the memory is freed, even if nothing read it.
   Otherwise the copy could land in the memory's next owner. So no `record_stream` is needed.
   With rule 2, this also puts an upload after the download of the same bytes, once that is freed.
5. The host waits for the event before anyone may read, write or free the host's end of the copy.

`SideStream` keeps all five. The other classes copy on the compute stream, so only the last concerns
them.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from typing import Generic, NamedTuple, TypeVar

import torch
from torch.profiler import record_function

from placement.log import logger
from placement.runtime.memory.host import HostMemory, aligned

Key = TypeVar("Key")
Copies = Sequence[tuple[torch.Tensor, torch.Tensor]]
"""Each a target and its source."""


class DeviceBuffer(NamedTuple):
    """The device's end of a copy, and the event after which the copy is done."""

    tensors: list[torch.Tensor]
    done: torch.Event


class SideStream(Generic[Key]):
    """Copies that overlap with compute, each under a key. See [Note: streams and events].

    It holds the device's end of each copy from its start until `free` or `drain`. The caller keeps
    the host's end alive and unchanged until `drain`. A key's `str` labels its ranges in a profile.
    """

    def __init__(self, device: torch.device) -> None:
        self.device = device
        self._stream = torch.Stream(device)
        self._buffers: dict[Key, DeviceBuffer] = {}
        self._newest: torch.Event | None = None

    def __contains__(self, key: Key) -> bool:
        return key in self._buffers

    def __iter__(self) -> Iterator[Key]:
        """The keys of the buffers, the oldest first."""
        return iter(list(self._buffers))

    def __len__(self) -> int:
        return len(self._buffers)

    @property
    def nbytes(self) -> int:
        return sum(tensor.nbytes for buffer in self._buffers.values() for tensor in buffer.tensors)

    def memory(self, key: Key) -> torch.Tensor:
        """An upload's memory. No kernel may read it before `wait`."""
        return self._buffers[key].tensors[0]

    def upload(self, key: Key, nbytes: int, pieces: Iterable[tuple[int, torch.Tensor]]) -> None:
        """Start to fill a new buffer. Each piece is an offset, and the host bytes that go there."""
        logger.debug("uploading %s", key)
        with record_function(f"placement.upload {key}"):
            with torch.inference_mode(False):
                memory = torch.empty(nbytes, dtype=torch.uint8, device=self.device)
            copies = [(memory[start : start + len(host)], host) for start, host in pieces]
            self._start(key, [memory], copies)

    def download(self, key: Key, copies: Copies) -> None:
        """Start these copies to the host, which has the values after `drain`."""
        logger.debug("downloading %s", key)
        with record_function(f"placement.download {key}"):
            self._start(key, [source for _, source in copies], copies)

    def _start(self, key: Key, held: list[torch.Tensor], copies: Copies) -> None:
        compute = torch.accelerator.current_stream(self.device)
        self._stream.wait_stream(compute)
        # Leaving a stream's context sets the device that was current. If that were another one,
        # it would get a CUDA context, and lose hundreds of MiB.
        with torch.accelerator.device_index(self.device.index):
            try:
                with self._stream:
                    for target, source in copies:
                        target.copy_(source, non_blocking=True)
                    self._newest = self._stream.record_event()
                self._buffers[key] = DeviceBuffer(held, self._newest)
            except BaseException:
                # Some copies are queued, and nothing would make anyone wait for them.
                torch.accelerator.set_stream(compute)
                self._stream.synchronize()
                raise

    def wait(self, key: Key) -> None:
        """Make the compute stream wait for a copy. The host goes on."""
        with record_function(f"placement.wait {key}"):
            torch.accelerator.current_stream(self.device).wait_event(self._buffers[key].done)

    def free(self, key: Key) -> None:
        self.wait(key)
        del self._buffers[key]

    def free_all(self) -> None:
        for key in self:
            self.free(key)

    def drain(self) -> None:
        """Make the host wait for every copy, and free every buffer."""
        if self._newest is not None:  # The stream runs in order, so this copy ends last.
            with record_function("placement.wait on the host"):
                self._newest.synchronize()
            self._newest = None
        self.free_all()


class CopyBatch:
    """A transition's copies, which are queued on the compute stream and waited for together.

    torch does not track the slices of a pinned arena, so the host's end of each copy is held here
    until `wait`. See [Note: streams and events].
    """

    def __init__(self) -> None:
        self._busy: set[torch.device] = set()
        self._in_flight: list[torch.Tensor] = []

    def copy(self, target: torch.Tensor, source: torch.Tensor) -> None:
        host, other = (target, source) if target.is_cpu else (source, target)
        can_queue = host.is_cpu and not other.is_cpu and host.is_pinned()
        if can_queue:
            self._busy.add(other.device)
            self._in_flight.append(host)
        target.copy_(source, non_blocking=can_queue)

    def wait(self) -> None:
        for device in self._busy:
            with record_function("placement.wait on the host"):
                torch.accelerator.synchronize(device)
        self._busy.clear()
        self._in_flight.clear()


class StagedUploads:
    """Uploads of pageable values to one device, through two pinned buffers that take turns.

    The host fills one, which is when a cast is made, while the other goes up.
    It waits only if it comes back to a buffer whose copies are not done.
    """

    def __init__(self, device: torch.device, size: int, host: HostMemory) -> None:
        self._stream = torch.accelerator.current_stream(device)
        self._filling, self._other = host.scratch(size), host.scratch(size)
        self._other_is_free: torch.Event | None = None
        self._used = 0

    def upload(self, target: torch.Tensor, values: torch.Tensor) -> None:
        """Both are contiguous and have one shape. `values` is not needed after the call."""
        target, values = target.view(-1), values.view(-1)
        while len(target):
            count = min(len(target), (len(self._filling) - self._used) // target.itemsize)
            if count <= 0:
                self._take_turns()
                continue
            end = self._used + count * target.itemsize
            staged = self._filling[self._used : end].view(target.dtype)
            staged.copy_(values[:count])
            target[:count].copy_(staged, non_blocking=True)
            target, values, self._used = target[count:], values[count:], aligned(end)

    def _take_turns(self) -> None:
        sent = self._stream.record_event()
        if self._other_is_free is not None and not self._other_is_free.query():
            with record_function("placement.wait on the host"):
                self._other_is_free.synchronize()
        self._filling, self._other = self._other, self._filling
        self._other_is_free, self._used = sent, 0
