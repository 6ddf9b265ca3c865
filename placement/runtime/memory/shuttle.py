"""Tensors that live on the host and change on the device: gradients and optimizer state.

The waits are explained in [Note: streams and events], in `transfers.py`.
"""

from __future__ import annotations

from collections.abc import Hashable, Iterable, Mapping
from typing import NamedTuple

import torch

from placement.plan.streaming import BUFFERS
from placement.runtime.memory import spans
from placement.runtime.memory.devices import CPU
from placement.runtime.memory.host import GrowingArenas, HostMemory, aligned, is_unshared
from placement.runtime.memory.spans import Span
from placement.runtime.memory.transfers import Copies, SideStream

Cargo = Mapping[Hashable, torch.Tensor]
"""Tensors by their slot, such as "the gradient of this weight". A slot outlasts its tensor."""


class _Upload(NamedTuple):
    """One span of a cargo, on its way to the device."""

    slot: Hashable
    span: Span
    on_host: torch.Tensor
    offset: int
    """Where it lies in the device's buffer."""


class Shuttle:
    """Takes each block's cargo to the device and back, on two side streams.

    A tensor keeps its object and gets new contents, as in a transition. Each slot has a home in
    pinned memory, to which it returns. One block's cargo is on its way down at a time, and the
    host may read it only after `drain`. A key names the block, and its `str` labels the copies.
    """

    def __init__(self, device: torch.device, host: HostMemory) -> None:
        self._host, self._arenas = host, GrowingArenas(host)
        self._uploads, self._downloads = SideStream[Hashable](device), SideStream[Hashable](device)
        self._coming: dict[Hashable, list[_Upload]] = {}
        self._going: set[int] = set()
        """The ids of the tensors in the last download."""
        self._homes: dict[Hashable, torch.Tensor] = {}
        self._visiting: set[Hashable] = set()
        """The slots that came from their home, and may overwrite it whoever else views it."""

    @property
    def nbytes(self) -> int:
        """What is on the device only because it is in flight."""
        return self._uploads.nbytes + self._downloads.nbytes

    def prefetch(self, key: Hashable, cargo: Cargo) -> None:
        """Start to upload what is on the host, unless that has begun."""
        wanted = _ids(cargo, on_host=True)
        coming = {id(t) for upload in self._coming.get(key, ()) for t, _ in upload.span.members}
        if wanted <= coming:
            return
        self._drop(key)
        for unused in list(self._coming)[: 1 - BUFFERS]:
            self._drop(unused)
        if not wanted.isdisjoint(self._going):
            self._downloads.free_all()
        uploads, end = [], 0
        for slot, span in _spans(cargo, on_host=True):
            uploads.append(_Upload(slot, span, span.bytes(), end))
            end = aligned(end + span.nbytes)
        self._uploads.upload(key, end, [(upload.offset, upload.on_host) for upload in uploads])
        self._coming[key] = uploads

    def _drop(self, key: Hashable) -> None:
        self._coming.pop(key, None)
        if key in self._uploads:
            self._uploads.free(key)

    def bring(self, key: Hashable, cargo: Cargo) -> None:
        """Put the cargo on the device, for the compute stream's next kernel."""
        self.prefetch(key, cargo)
        if key in self._coming:
            uploads, memory = self._coming[key], self._uploads.memory(key)
            wanted = _ids(cargo, on_host=True)
            self._drop(key)
            for upload in uploads:
                if any(id(tensor) in wanted for tensor, _ in upload.span.members):
                    self._arrive(upload, memory)
        _move_the_rest(cargo, self._uploads.device)

    def _arrive(self, upload: _Upload, memory: torch.Tensor) -> None:
        if self._host.owns(upload.on_host):  # What a checkpoint gave is not pinned, nor ours.
            self._homes[upload.slot] = upload.on_host
            self._visiting.add(upload.slot)
        for tensor, data in upload.span.views(memory[upload.offset :]):
            spans.rebind(tensor, data)

    def send_back(self, key: Hashable, cargo: Cargo, other_copies: Copies = ()) -> None:
        """Give the cargo its host memory again, and start to fill that."""
        leaving = [(span, self._home(slot, span)) for slot, span in _spans(cargo, on_host=False)]
        copies = [(home, span.bytes()) for span, home in leaving]
        if copies or other_copies:
            self._downloads.free_all()
            self._going = _ids(cargo, on_host=False)
            self._downloads.download(key, [*copies, *other_copies])
        for span, home in leaving:
            for tensor, data in span.views(home):
                spans.rebind(tensor, data)
        self._visiting.difference_update(cargo)
        _move_the_rest(cargo, CPU)

    def _home(self, slot: Hashable, span: Span) -> torch.Tensor:
        """The slot's last home, unless someone has kept the tensor that was in it."""
        home = self._homes.get(slot)
        is_free = home is not None and (slot in self._visiting or is_unshared(home))
        if home is None or not is_free or len(home) != span.nbytes:
            home = self._homes[slot] = self._arenas.take(span.nbytes)
        return home

    def disown(self, slots: Iterable[Hashable]) -> None:
        """Forget where these came from. They were brought, and their owner takes them back."""
        for slot in slots:
            self._homes.pop(slot, None)
            self._visiting.discard(slot)

    def finish_download(self, key: Hashable) -> None:
        """Call this before an upload of what `other_copies` brought down under this key."""
        if key in self._downloads:
            self._downloads.free(key)

    def drain(self) -> None:
        """Make the host wait for every copy, and free the device's end of them."""
        self._downloads.drain()
        self._uploads.drain()
        self._coming, self._going = {}, set()


def _ids(cargo: Cargo, on_host: bool) -> set[int]:
    return {id(t) for t in cargo.values() if spans.has_bytes(t) and t.is_cpu == on_host}


def _spans(cargo: Cargo, on_host: bool) -> list[tuple[Hashable, Span]]:
    """The cargo's runs of bytes on one side, each with the slot of its first tensor."""
    wanted, slots = _ids(cargo, on_host), {id(tensor): slot for slot, tensor in cargo.items()}
    found = spans.group(tensor for tensor in cargo.values() if id(tensor) in wanted)
    return [(slots[id(span.first)], span) for span in found]


def _move_the_rest(cargo: Cargo, place: torch.device) -> None:
    for tensor in cargo.values():
        if not spans.has_bytes(tensor) and tensor.device != place:
            spans.relabel(tensor, place)
