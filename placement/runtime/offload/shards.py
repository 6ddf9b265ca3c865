"""`stream_blocks` for a sharded component, which FSDP2's own offload carries out."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import attrs
import torch
from torch import nn

from placement.plan.state import State
from placement.runtime.libraries import torch_parallel
from placement.runtime.memory import devices
from placement.runtime.memory.devices import Location
from placement.runtime.memory.transfers import synchronize
from placement.runtime.modules.inventory import ComponentInventory, Inventory
from placement.runtime.offload.base import OffloadHooks, OffloadSettings, Selection


@attrs.frozen(kw_only=True)
class ShardSettings(OffloadSettings):
    home: torch.device


class OffloadedShards(OffloadHooks[ShardSettings]):
    """Has transitions keep those blocks' shards in pinned RAM. FSDP2 brings them when they run."""

    @classmethod
    def settings_for(
        cls, component: ComponentInventory, state: State, place: Location | None
    ) -> ShardSettings | None:
        if place is None:
            hooks = cls.among(component.hook_sets)
            return hooks.settings if hooks else None
        if devices.is_accelerator(place) and any(each.is_offloaded for each in component.shards):
            return ShardSettings(home=place)
        return None

    @classmethod
    def select(
        cls,
        inventory: Inventory,
        component: ComponentInventory,
        settings: ShardSettings,
        learns: Mapping[int, bool],
    ) -> Selection:
        selection = []
        for holder, _, weight, padded, is_offloaded in component.shards:
            if is_offloaded:
                selection.append((holder, [weight, torch_parallel.local_rows(weight), padded]))
        return selection

    def _put_hooks_on(self, component: ComponentInventory) -> None:
        for root in component.roots:
            self.hook(root, lambda _: None, self._post_forward)

    def _post_forward(self, root: nn.Module, output: Any) -> None:
        if not torch.is_grad_enabled():
            self.reset()

    def reset(self) -> None:
        """The host may write the shards next, as an EMA's swap does, so no upload may be due."""
        synchronize(self.settings.home)
