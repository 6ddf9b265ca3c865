"""Offloading activations: what backward needs waits on the host."""

from __future__ import annotations

import functools
import weakref

import attrs
import torch
from torch import nn
from torch.profiler import record_function

from placement.log import logger
from placement.policy.state import State
from placement.policy.units import KIB, MIB
from placement.runtime.libraries import torch_private
from placement.runtime.memory.host import HostMemory, padded, pinned
from placement.runtime.memory.spans import Layout, has_bytes, raw_bytes
from placement.runtime.modules.inventory import ComponentInventory, scan
from placement.runtime.offload.base import OffloadHooks, OffloadSettings, Selection
from placement.runtime.offload.saved_tensors import SavedTensors, Thunk

_SMALLEST_CHUNK, _LARGEST_CHUNK = 64 * KIB, 256 * MIB
# A slice this much smaller than its storage is a sample of a cache that stays on the device.
_SLICE_RATIO = 16


@attrs.define(eq=False)
class _Parked:
    """One storage on the host, shared by all of its views that were saved."""

    host: torch.Tensor
    device: torch.device
    version: int
    """The storage's count of writes when it was copied."""
    _returned: torch.Tensor | None = None

    def fetch(self, layout: Layout) -> torch.Tensor:
        if self._returned is None:
            with record_function("placement.upload activations"):
                self._returned = self.host.to(self.device, non_blocking=True)
        return layout.over(self._returned)


class _Chunks:
    """Pinned memory for one forward, handed out back to back.

    Pinning rounds up to a power of two, so the chunks start small and grow with use. Each lives
    for as long as a view of it does.
    """

    def __init__(self) -> None:
        self._chunk: torch.Tensor | None = None
        self._used = 0
        self._total = 0

    def take(self, size: int) -> torch.Tensor:
        start = padded(self._used, size)
        if self._chunk is None or start + size > len(self._chunk):
            capacity = max(size, min(self._total // 4, _LARGEST_CHUNK), _SMALLEST_CHUNK)
            self._chunk = pinned(1 << (capacity - 1).bit_length())
            start = 0
        self._used = start + size
        self._total += size
        return self._chunk[start : start + size]


class ActivationOffload(OffloadHooks[OffloadSettings]):
    """The hooks that send one component's saved tensors to the host during its forward.

    Between forwards it holds nothing: autograd owns the parked copies. They are made on the compute
    stream, so they are in order with its kernels and need no wait.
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
        self._chunks = _Chunks()
        self._weights: set[int] = set()
        """The ids of the model's own storages, which are on the device anyway."""
        self._parked = weakref.WeakKeyDictionary[torch.UntypedStorage, weakref.ref[_Parked]]()

    @classmethod
    def settings_for(
        cls, component: ComponentInventory, state: State, place: torch.device | None
    ) -> OffloadSettings | None:
        return OffloadSettings() if state.offload_activations else None

    def open(self, component: ComponentInventory) -> None:
        component.hook_sets.add(self)
        for root in component.roots:
            self.hook(root, functools.partial(self._pre_forward, root), lambda _: self.rest())
        logger.debug("%r offloads its activations", component.name)

    def rest(self) -> None:
        self._saved.close()
        self._parked.clear()
        self._chunks = _Chunks()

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
            host = self._chunks.take(storage.nbytes())
            with record_function("placement.download activations"):
                host.copy_(raw_bytes(storage), non_blocking=True)
            parked = _Parked(host, tensor.device, version)
            self._parked[storage] = weakref.ref(parked)
        return functools.partial(parked.fetch, Layout.of(tensor))
