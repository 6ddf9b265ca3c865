"""Which tensors of a component are streamed."""

from __future__ import annotations

from collections.abc import Mapping

import torch
from torch import nn

from placement.policy.blocks import choose_blocks
from placement.runtime import spans
from placement.runtime.blocks import find_blocks
from placement.runtime.inventory import ATTRIBUTE, QUANTISATION, WEIGHT, Holdings, Inventory
from placement.runtime.streaming import Selection


def select_streamed(
    inventory: Inventory, holdings: Holdings, count: int, learns: Mapping[int, bool]
) -> Selection:
    blocks = frozen_by_block(inventory, holdings, learns)
    chosen = choose_blocks(holdings.name, count, [len(tensors) for _, tensors in blocks])
    return [blocks[index] for index in chosen]


def frozen_by_block(
    inventory: Inventory, holdings: Holdings, learns: Mapping[int, bool]
) -> list[tuple[nn.Module, list[torch.Tensor]]]:
    """Each block, with the frozen weights and quantisation state that it alone uses.

    Adapters and buffers stay on the device: the first may start to learn, and forward may write
    to the second.
    """
    blocks = find_blocks(holdings.roots)
    home = {id(module): index for index, block in enumerate(blocks) for module in block.modules()}
    users: dict[int, set[int | None]] = {}
    for other in inventory.components.values():
        for held in other.held:
            if held.kind != ATTRIBUTE:
                index = home.get(id(held.holder)) if other is holdings else None
                users.setdefault(id(held.tensor), set()).add(index)
    # A pipeline takes a model's first parameter for its device.
    resident = {id(next(root.parameters(), None)) for root in holdings.roots}
    resident |= holdings.adapters.keys()
    found: list[dict[int, torch.Tensor]] = [{} for _ in blocks]
    for held in holdings.held:
        weight = held.tensor if held.owner is None else held.owner
        index = home.get(id(held.holder))
        if index is None or held.kind not in (WEIGHT, QUANTISATION) or held.key == "state.idx":
            continue
        shared = len(users[id(held.tensor)]) > 1 or len(users.get(id(weight), ())) > 1
        if not (shared or id(weight) in resident or learns.get(id(weight), weight.requires_grad)):
            found[index][id(held.tensor)] = held.tensor
    _keep_aliases_together(inventory, holdings, found)
    return [(block, list(tensors.values())) for block, tensors in zip(blocks, found, strict=True)]


def _keep_aliases_together(
    inventory: Inventory, holdings: Holdings, found: list[dict[int, torch.Tensor]]
) -> None:
    home = {key: index for index, tensors in enumerate(found) for key in tensors}
    tensors = (held.tensor for held in holdings.held if id(held.tensor) not in inventory.absent)
    for span in spans.group(filter(spans.has_bytes, tensors)):
        if len({home.get(id(tensor)) for tensor, _ in span.members}) > 1:
            for tensor, _ in span.members:
                if id(tensor) in home:
                    del found[home[id(tensor)]][id(tensor)]
