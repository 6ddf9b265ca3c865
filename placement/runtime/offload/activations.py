"""Offloading activations: what backward needs waits on the host."""

from __future__ import annotations

import weakref
from typing import Any

import torch
from torch import nn

from placement.policy.units import MIB
from placement.runtime.libraries import torch_private
from placement.runtime.libraries.torch_private import in_backward
from placement.runtime.memory.host import padded, pinned
from placement.runtime.memory.spans import Layout, has_bytes, raw_bytes
from placement.runtime.modules.hooks import HookSet
from placement.runtime.modules.inventory import ComponentInventory, scan
from placement.runtime.offload.saved_tensors import SavedTensors, Thunk

_LARGEST_CHUNK = 256 * MIB
# A slice this much smaller than its storage is a sample of a cache that stays on the device.
_SLICE_RATIO = 16


class _Parked:
    """One storage on the host, shared by all of its views that were saved."""

    def __init__(self, host: torch.Tensor, device: torch.device, version: int) -> None:
        self.host, self.device, self.version = host, device, version
        self._back: torch.Tensor | None = None

    def fetch(self) -> torch.Tensor:
        if self._back is None:
            self._back = self.host.to(self.device, non_blocking=True)
        return self._back


class ActivationOffload(HookSet):
    """Copies run on the compute stream, so they are ordered with its kernels and need no wait."""

    def __init__(self) -> None:
        super().__init__()
        self._saved = SavedTensors()
        self._weights: set[int] = set()
        self._parked: weakref.WeakKeyDictionary[Any, weakref.ref[_Parked]]
        self._parked = weakref.WeakKeyDictionary()
        self._chunk: torch.Tensor | None = None
        self._used = self._total = 0

    def open(self, component: ComponentInventory) -> None:
        component.hook_sets.add(self)
        for root in component.roots:
            self.hook(root, lambda root=root: self._begin(root), self._end)  # type: ignore[misc]

    def close(self) -> None:
        self._end(None)
        super().close()

    def _begin(self, root: nn.Module) -> None:
        self._end(None)
        if torch.is_grad_enabled() and not in_backward():
            tensors = (ref.tensor for ref in scan("", [root]).refs)
            self._weights = {
                torch_private.storage_id(t.untyped_storage()) for t in tensors if has_bytes(t)
            }
            self._saved.open(self._claim)

    def _end(self, output: Any) -> None:
        self._saved.close()
        self._parked.clear()
        self._chunk, self._total = None, 0

    def _claim(self, tensor: torch.Tensor) -> Thunk | None:
        if tensor.is_cpu or not has_bytes(tensor) or not tensor.numel():
            return None
        storage = tensor.untyped_storage()
        if (
            torch_private.storage_id(storage) in self._weights
            or storage.nbytes() > _SLICE_RATIO * tensor.nbytes
        ):
            return None
        known = self._parked.get(storage)
        parked = known() if known else None
        if parked is None or parked.version != torch_private.version(tensor):
            host = self._reserve(storage.nbytes()).copy_(raw_bytes(storage), non_blocking=True)
            parked = _Parked(host, tensor.device, torch_private.version(tensor))
            self._parked[storage] = weakref.ref(parked)
        layout, source = Layout.of(tensor), parked
        return lambda: layout.over(source.fetch())

    def _reserve(self, size: int) -> torch.Tensor:
        """Views of chunks that grow with use, since pinning rounds up to a power of two."""
        start = padded(self._used, size)
        if self._chunk is None or start + size > len(self._chunk):
            capacity = max(size, min(self._total // 4, _LARGEST_CHUNK), MIB // 16)
            self._chunk, start = pinned(1 << (capacity - 1).bit_length()), 0
        self._used, self._total = start + size, self._total + size
        return self._chunk[start : start + size]
