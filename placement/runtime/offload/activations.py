"""Offloading activations: what backward needs waits on the host."""

from __future__ import annotations

import functools
import weakref
from collections.abc import Iterator
from typing import NamedTuple

import attrs
import torch
from torch import nn
from torch.profiler import record_function

from placement.log import logger
from placement.policy.state import State
from placement.policy.units import KIB, MIB
from placement.runtime.libraries import torch_private
from placement.runtime.memory.host import HostMemory, padded
from placement.runtime.memory.pinning import power_of_two
from placement.runtime.memory.spans import Layout, has_bytes, raw_bytes
from placement.runtime.modules.inventory import ComponentInventory, scan
from placement.runtime.offload.base import OffloadHooks, OffloadSettings, Selection
from placement.runtime.offload.saved_tensors import SavedTensors, Thunk

_SMALLEST_CHUNK, _LARGEST_CHUNK = 64 * KIB, 32 * MIB
# A slice this much smaller than its storage is a sample of a cache that stays on the device.
_SLICE_RATIO = 16


@attrs.define(eq=False)
class _Chunk:
    """A piece of the pool, for as long as anything in it is needed."""

    memory: torch.Tensor
    used: int = 0


class _Piece(NamedTuple):
    host: torch.Tensor
    chunk: _Chunk


class _Pool:
    """Pinned memory that is filled back to back, and used again by the next forward.

    Pinning rounds up to a power of two, so a tensor is split over small chunks of such sizes. All
    copies run in order on one stream, so a chunk can be filled again with no wait.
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


@attrs.define(eq=False)
class _Parked:
    """One storage on the host, shared by all of its views that were saved."""

    pieces: list[_Piece]
    device: torch.device
    version: int
    """The storage's count of writes when it was copied."""
    _returned: torch.Tensor | None = None

    def parts_of(self, whole: torch.Tensor) -> Iterator[tuple[torch.Tensor, torch.Tensor]]:
        """Each piece on the host, and its part of the storage's bytes on the device."""
        hosts = [piece.host for piece in self.pieces]
        return zip(hosts, whole.split([len(host) for host in hosts]), strict=True)

    def fetch(self, layout: Layout) -> torch.Tensor:
        if self._returned is None:
            size = sum(len(piece.host) for piece in self.pieces)
            returned = torch.empty(size, dtype=torch.uint8, device=self.device)
            with record_function("placement.upload activations"):
                for host, part in self.parts_of(returned):
                    part.copy_(host, non_blocking=True)
            self._returned = returned
        return layout.over(self._returned)


class ActivationOffload(OffloadHooks[OffloadSettings]):
    """The hooks that send one component's saved tensors to the host during its forward.

    Between forwards it holds only its pool: autograd owns the parked copies. They are made on the
    compute stream, so they are in order with its kernels and need no wait.
    """

    def __init__(
        self,
        component: ComponentInventory,
        settings: OffloadSettings,
        selection: Selection,
        host: HostMemory,
    ) -> None:
        super().__init__(component, settings, selection, host)
        self._saved = SavedTensors()
        self._pool = _Pool(host)
        self._device: torch.device | None = None
        self._weights: set[int] = set()
        """The ids of the model's own storages, which are on the device anyway."""
        self._parked = weakref.WeakKeyDictionary[torch.UntypedStorage, weakref.ref[_Parked]]()

    @classmethod
    def settings_for(
        cls, component: ComponentInventory, state: State, place: torch.device | None
    ) -> OffloadSettings | None:
        return OffloadSettings() if state.offload_activations else None

    def _put_hooks_on(self, component: ComponentInventory) -> None:
        for root in component.roots:
            self.hook(root, self._pre_forward, lambda *_: self.rest())
        logger.debug("%r offloads its activations", component.name)

    def rest(self) -> None:
        self._saved.close()
        self._parked.clear()
        self._pool.end_forward()

    def close(self) -> None:
        super().close()
        self._pool.clear()
        if self._device is not None:  # Torch gives back only the blocks whose copies are done.
            torch.accelerator.synchronize(self._device)

    def _pre_forward(self, root: nn.Module) -> None:
        self.rest()
        if torch.is_grad_enabled() and not torch_private.in_backward():
            tensors = [ref.tensor for ref in scan("", [root]).refs if has_bytes(ref.tensor)]
            self._weights = {torch_private.storage_id(t.untyped_storage()) for t in tensors}
            self._saved.open(self._park)

    def _park(self, tensor: torch.Tensor) -> Thunk | None:
        if tensor.is_cpu or not has_bytes(tensor) or not tensor.numel():
            return None
        storage, version = tensor.untyped_storage(), torch_private.version(tensor)
        is_weight = torch_private.storage_id(storage) in self._weights
        if is_weight or storage.nbytes() > _SLICE_RATIO * tensor.nbytes:
            return None
        known = self._parked.get(storage)
        parked = known() if known else None
        if parked is None or parked.version != version:
            self._device = tensor.device
            parked = _Parked(list(self._pool.take(storage.nbytes())), tensor.device, version)
            with record_function("placement.download activations"):
                for host, part in parked.parts_of(raw_bytes(storage)):
                    host.copy_(part, non_blocking=True)
            self._parked[storage] = weakref.ref(parked)
        return functools.partial(parked.fetch, Layout.of(tensor))
