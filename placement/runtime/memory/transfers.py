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

[Note: the current device]
When torch destroys an event or leaves a stream's context, it sets the device that was current. If
that is another one, it gets a CUDA context and loses hundreds of MiB. In torch 2.8, recording an
event and waiting for one do the same. So all of these happen with our own device current.
"""

from __future__ import annotations

import contextlib
import itertools
import weakref
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Generic, NamedTuple, TypeVar

import torch
from torch.profiler import record_function

from placement.log import logger
from placement.runtime.libraries import torch_private
from placement.runtime.memory.host import HostMemory, aligned

Key = TypeVar("Key")
Copies = Sequence[tuple[torch.Tensor, torch.Tensor]]
"""Each a target and its source."""


class Events:
    """One device's events, by number. See [Note: the current device].

    An event is recorded again and again, which does not affect a wait that is already queued. None
    is handed out, so that they die together, with their device current.
    """

    def __init__(self, device: torch.device) -> None:
        self._index = device.index
        self._events = defaultdict[int, torch.Event](lambda: torch.Event(device))
        weakref.finalize(self, _destroy, self._events, self._index)

    def record(self, number: int, stream: torch.Stream) -> None:
        with torch.accelerator.device_index(self._index):
            self._events[number].record(stream)

    def wait(self, number: int, stream: torch.Stream) -> None:
        with torch.accelerator.device_index(self._index):
            stream.wait_event(self._events[number])

    def is_done(self, number: int) -> bool:
        """One that was never recorded is."""
        return self._events[number].query()

    def synchronize(self, number: int) -> None:
        with record_function("placement.wait on the host"):
            self._events[number].synchronize()


def _destroy(events: dict[int, torch.Event], index: int) -> None:
    # After a CUDA error the device cannot be set, and that error has been raised already.
    with contextlib.suppress(RuntimeError), torch.accelerator.device_index(index):
        events.clear()


def _profiled(action: str, key: object) -> contextlib.AbstractContextManager[object]:
    """A range in a profile. It costs as much as queuing a copy, even if nobody is profiling."""
    if torch_private.is_profiling():
        return record_function(f"placement.{action} {key}")
    return contextlib.nullcontext()


class DeviceBuffer(NamedTuple):
    """The device's end of a copy, and the number of the event after which the copy is done."""

    tensors: list[torch.Tensor]
    done: int


class SideStream(Generic[Key]):
    """Copies that overlap with compute, each under a key. See [Note: streams and events].

    It holds the device's end of each copy from its start until `free` or `drain`. The caller keeps
    the host's end alive and unchanged until `drain`. A key's `str` labels its ranges in a profile.
    """

    def __init__(self, device: torch.device) -> None:
        self.device = device
        self.stream = torch.Stream(device)
        self._buffers: dict[Key, DeviceBuffer] = {}
        self._events = Events(device)
        self._newest: int | None = None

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
        with _profiled("upload", key):
            with torch.inference_mode(False):
                memory = torch.empty(nbytes, dtype=torch.uint8, device=self.device)
            copies = [(memory[start : start + host.numel()], host) for start, host in pieces]
            self._start(key, [memory], copies)

    def download(self, key: Key, copies: Copies) -> None:
        """Start these copies to the host, which has the values after `drain`."""
        logger.debug("downloading %s", key)
        with _profiled("download", key):
            self._start(key, [source for _, source in copies], copies)

    def _start(self, key: Key, held: list[torch.Tensor], copies: Copies) -> None:
        compute = torch.accelerator.current_stream(self.device)
        taken = {buffer.done for buffer in self._buffers.values()}
        done = next(number for number in itertools.count() if number not in taken)
        with torch.accelerator.device_index(self.device.index):  # [Note: the current device]
            self.stream.wait_stream(compute)  # This makes an event, and destroys it.
            try:
                with self.stream:
                    for target, source in copies:
                        target.copy_(source, non_blocking=True)
                    self._events.record(done, self.stream)
                    self._newest = done
                self._buffers[key] = DeviceBuffer(held, done)
            except BaseException:
                # Some copies are queued, and nothing would make anyone wait for them.
                torch.accelerator.set_stream(compute)
                self.stream.synchronize()
                raise

    def wait(self, key: Key) -> None:
        """Make the compute stream wait for a copy. The host goes on."""
        with _profiled("wait", key):
            compute = torch.accelerator.current_stream(self.device)
            self._events.wait(self._buffers[key].done, compute)

    def free(self, key: Key) -> None:
        self.wait(key)
        del self._buffers[key]

    def free_all(self) -> None:
        for key in self:
            self.free(key)

    def synchronize(self) -> None:
        """Make the host wait for every copy."""
        if self._newest is not None:  # The stream runs in order, so this copy ends last.
            self._events.synchronize(self._newest)
            self._newest = None

    def drain(self) -> None:
        """Make the host wait for every copy, and free every buffer."""
        self.synchronize()
        self.free_all()


def synchronize(device: torch.device) -> None:
    """Make the host wait for all of a device's streams. See [Note: the current device]."""
    with torch.accelerator.device_index(device.index):
        torch.accelerator.synchronize(device)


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
                synchronize(device)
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
        self._events = Events(device)
        self._turn = 0
        """The number of the event that frees the buffer being filled: 0 or 1."""
        self._used = 0

    def upload(self, target: torch.Tensor, values: torch.Tensor) -> None:
        """Both are contiguous and have one shape. `values` is not needed after the call."""
        flat = values.view(-1)
        self.upload_from(target, lambda staged, first: staged.copy_(flat[first:][: len(staged)]))

    def upload_from(
        self, target: torch.Tensor, fill: Callable[[torch.Tensor, int], object]
    ) -> None:
        """`fill` writes a flat host tensor with the target's values, from the given one on."""
        target, done = target.view(-1), 0
        while done < len(target):
            count = min(len(target) - done, (len(self._filling) - self._used) // target.itemsize)
            if count <= 0:
                self._take_turns()
                continue
            end = self._used + count * target.itemsize
            staged = self._filling[self._used : end].view(target.dtype)
            fill(staged, done)
            target[done : done + count].copy_(staged, non_blocking=True)
            done, self._used = done + count, aligned(end)

    def _take_turns(self) -> None:
        self._events.record(self._turn, self._stream)
        other = 1 - self._turn
        if not self._events.is_done(other):
            self._events.synchronize(other)
        self._filling, self._other = self._other, self._filling
        self._turn, self._used = other, 0
