"""Pinned host memory, within a limit. Only copies from or to such memory overlap with compute."""

from __future__ import annotations

import weakref
from collections import Counter
from collections.abc import Iterable

import torch

from placement.runtime.libraries import torch_private
from placement.runtime.memory.devices import CPU, Location, is_accelerator
from placement.runtime.memory.ram import pinnable, total_ram
from placement.units import power_of_two


def can_pin() -> bool:
    """MPS shares the host's memory, and has no allocator of pinned memory to ask."""
    accelerator = torch.accelerator.current_accelerator(check_available=True)
    return accelerator is not None and accelerator.type != "mps"


def make_contexts(places: Iterable[Location | None]) -> None:
    """Call this before pinning for these devices.

    torch pins through any CUDA context that there is. With none, it makes one on the current
    device, which the run may never use.
    """
    for place in places:
        if place is not None and is_accelerator(place) and can_pin():
            with torch.accelerator.device_index(place.index):
                pass


class PinnedMemory:
    """Counts what one Placer has pinned, and keeps it within `limit`.

    A block that dies stays pinned in torch's cache, for the next request of its size. So it counts
    against the limit until `give_back`.
    """

    def __init__(self, limit: int | None = None) -> None:
        """With no `limit`, it is that of `pinned_memory: auto`."""
        self.limit = pinnable(total_ram()) if limit is None else limit
        self._in_use: dict[weakref.ref[torch.UntypedStorage], int] = {}
        self._cached: Counter[int] = Counter()
        """How many blocks of each size have died."""

    @property
    def room(self) -> int:
        return self.limit - sum(list(self._in_use.values()))

    def take(self, size: int) -> torch.Tensor | None:
        """Pinned bytes, or `None` if the limit or the system allows no more."""
        block = power_of_two(size)
        if block > self.room or not can_pin():
            return None
        if self._cached[block]:
            self._cached[block] -= 1
        elif block + sum(self._cached.elements()) > self.room:
            self.give_back()
        try:
            memory = torch.empty(size, dtype=torch.uint8, device=CPU, pin_memory=True)
        except RuntimeError:
            return None
        self._in_use[weakref.ref(memory.untyped_storage(), self._note_death)] = block
        return memory

    def _note_death(self, storage: weakref.ref[torch.UntypedStorage]) -> None:
        self._cached[self._in_use.pop(storage)] += 1

    def give_back(self) -> None:
        """Hand the dead blocks back to the system, which torch's cache never does by itself."""
        if self._cached.total():
            torch_private.empty_host_cache()
            self._cached.clear()
