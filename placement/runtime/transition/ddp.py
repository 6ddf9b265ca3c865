"""Parameters that DDP may be syncing. Moving one would silently end its sync."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any
from weakref import WeakKeyDictionary

from placement.log import logger
from placement.plan.state import State
from placement.runtime.libraries import wrappers
from placement.runtime.modules.inventory import Inventory


class SyncedParameters:
    """Every parameter that has been trainable on a device while a process group was active.

    We may never be shown the DDP wrapper, so all of those count. Freezing one does not take it off
    the list, since it may learn again. They are kept by module and key, and weakly.
    """

    def __init__(self) -> None:
        self._keys: WeakKeyDictionary[Any, set[str]] = WeakKeyDictionary()

    def note(self, inventory: Inventory, intent: Mapping[str, State]) -> None:
        """Remember what is now trainable on a device.

        `requires_grad` is on by default, so it counts only where a state set it or DDP saw it.
        """
        for name, component in inventory.components.items():
            is_spoken_of = component.under_ddp or intent.get(name, State()).sets_trainability
            if is_spoken_of and component.may_be_under_ddp:
                for ref in component.parameters:
                    if ref.tensor.requires_grad and not ref.tensor.is_cpu:
                        self._keys.setdefault(ref.holder, set()).add(ref.key)

    def among(self, inventory: Inventory) -> set[int]:
        """The ids of those parameters."""
        synced: set[int] = set()
        if not self._keys or not wrappers.process_group_is_active():
            return synced
        for component in inventory.components.values():
            for ref in component.parameters:
                if ref.key in self._keys.get(ref.holder, ()) and not ref.tensor.is_cpu:
                    synced.add(id(ref.tensor))
        logger.debug("%d parameters stay on their device, since DDP may sync them", len(synced))
        return synced
