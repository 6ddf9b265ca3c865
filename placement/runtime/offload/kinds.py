"""The kinds of offload, and which of them a component has on now."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

import attrs
import torch

from placement.runtime.loading.released import released_tensors
from placement.runtime.modules.hooks import Resettable
from placement.runtime.modules.inventory import ComponentInventory, Inventory
from placement.runtime.modules.step_guard import StepGuard
from placement.runtime.offload.activations import ActivationOffload
from placement.runtime.offload.base import OffloadHooks
from placement.runtime.offload.on_demand import OnDemand
from placement.runtime.offload.shards import OffloadedShards
from placement.runtime.offload.streamer import Streamer
from placement.runtime.stepping.pieces import StreamedIn

Kind = type[OffloadHooks[Any]]

KINDS: tuple[Kind, ...] = (Streamer, OffloadedShards, ActivationOffload, OnDemand)
"""In the order in which they are opened. The last one's pre-hooks run first."""


def running(component: ComponentInventory) -> dict[Kind, OffloadHooks[Any]]:
    found = {kind: kind.among(component.hook_sets) for kind in KINDS}
    return {kind: hooks for kind, hooks in found.items() if hooks is not None}


def reset(component: ComponentInventory) -> None:
    """End a component's passes, and empty its caches of device memory, so that it can be moved."""
    found: list[Resettable] = list(running(component).values())
    found += StepGuard.all_among(component.hook_sets)  # Their optimizers may be gone.
    for hooks in found:
        hooks.reset()
    # Memoised tables hold device memory, and may have been made under inference mode.
    for clear in component.memos:
        clear()


def with_residence(inventory: Inventory) -> Inventory:
    """The inventory with what is released and what is streamed now.

    Ask again after `reset`: a block from the disk that an error left on the device is then gone.
    """
    components = inventory.components.values()
    released = released_tensors(components)
    return attrs.evolve(
        inventory, released=released, streamed=streamed(components) if released else ()
    )


def streamed(components: Iterable[ComponentInventory]) -> set[int]:
    """The ids of the tensors that are being streamed."""
    streamers = filter(None, (Streamer.among(component.hook_sets) for component in components))
    return {id(t) for streamer in streamers for block in streamer.blocks for t in block.tensors}


def streamed_with_learners(components: Iterable[ComponentInventory]) -> dict[int, StreamedIn]:
    """Where each tensor is streamed, by its id, among components that have `stream_trainable`."""
    found = {}
    for component in components:
        streamer = Streamer.among(component.hook_sets)
        if streamer is None or not streamer.settings.with_learners:
            continue
        for block in streamer.blocks:
            place = StreamedIn(block.name, streamer.settings.home)
            found.update(dict.fromkeys(map(id, block.tensors), place))
    return found


def home_of(component: ComponentInventory) -> torch.device | None:
    """The device that a component counts as on, if some of its weights only visit it."""
    homes = [hooks.settings.home for hooks in running(component).values()]
    return next((home for home in homes if home is not None), None)
