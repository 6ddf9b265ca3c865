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
        for name, component in inventory.components.items():
            if component.under_ddp or intent.get(name, State()).sets_trainability:
                for ref in component.parameters:
                    if ref.tensor.requires_grad and not ref.tensor.is_cpu:
                        self._slots.setdefault(ref.holder, set()).add(ref.key)

    def keep(self, inventory: Inventory, target: Target) -> None:
        """Make the target leave those parameters, their gradients and their state in place."""
        if not self._slots or not wrappers.process_group_is_active():
            return
        kept: dict[int, torch.device] = {}
        for component in inventory.components.values():
            for ref in component.parameters:
                if ref.key in self._slots.get(ref.holder, ()) and not ref.tensor.is_cpu:
                    kept[id(ref.tensor)] = ref.tensor.device
            for ref in component.others:
                if id(ref.owner) in kept:
                    kept[id(ref.tensor)] = kept[id(ref.owner)]
        target.places.update(kept)
        for name, component in inventory.attached.items():
            if target.intent.get(name, State()).device is None:
                for ref in component.refs:
                    if id(ref.owner) in kept:
                        target.places.pop(id(ref.tensor), None)
