"""Parameters that DDP may be syncing. Moving one would silently end its sync."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any
from weakref import WeakKeyDictionary

import torch

from placement.policy.state import State
from placement.runtime.libraries import wrappers
from placement.runtime.modules.inventory import Inventory
from placement.runtime.transition.target import Target


class SyncedParameters:
    def __init__(self) -> None:
        self._slots: WeakKeyDictionary[Any, set[str]] = WeakKeyDictionary()

    def note(self, inventory: Inventory, intent: Mapping[str, State]) -> None:
        """Remember what is now trainable on a device.

        `requires_grad` is on by default, so it counts only where a state set it or DDP saw it.
        """
        if not wrappers.process_group_is_active():
            return
        for name, holdings in inventory.components.items():
            if holdings.under_ddp or intent.get(name, State()).sets_trainability:
                for held in holdings.parameters:
                    if held.tensor.requires_grad and not held.tensor.is_cpu:
                        self._slots.setdefault(held.holder, set()).add(held.key)

    def keep(self, inventory: Inventory, target: Target) -> None:
        """Make the target leave those parameters, their gradients and their state in place."""
        if not self._slots or not wrappers.process_group_is_active():
            return
        kept: dict[int, torch.device] = {}
        for holdings in inventory.components.values():
            for held in holdings.parameters:
                if held.key in self._slots.get(held.holder, ()) and not held.tensor.is_cpu:
                    kept[id(held.tensor)] = held.tensor.device
            for held in holdings.others:
                if id(held.owner) in kept:
                    kept[id(held.tensor)] = kept[id(held.owner)]
        target.places.update(kept)
        for name, holdings in inventory.attached.items():
            if target.intent.get(name, State()).device is None:
                for held in holdings.held:
                    if id(held.owner) in kept:
                        target.places.pop(id(held.tensor), None)
