"""Which tensors of a component are streamed."""

from __future__ import annotations

from collections.abc import Mapping

from placement.policy.streaming import choose_blocks
from placement.runtime.modules.blocks import frozen_by_block
from placement.runtime.modules.inventory import ComponentInventory, Inventory
from placement.runtime.offload.base import Selection


def select_streamed(
    inventory: Inventory, component: ComponentInventory, count: int, learns: Mapping[int, bool]
) -> Selection:
    blocks = frozen_by_block(inventory, component, learns)
    chosen = choose_blocks(component.name, count, [len(tensors) for _, tensors in blocks])
    return [blocks[index] for index in chosen]
