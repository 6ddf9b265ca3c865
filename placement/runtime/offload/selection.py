"""Which tensors of a component are streamed."""

from __future__ import annotations

from collections.abc import Mapping

from placement.errors import StateError
from placement.plan.stepping import HIDDEN_FROM_DDP
from placement.plan.streaming import choose_blocks, choose_disk_blocks
from placement.runtime.libraries.quantizers.packed import PackedWeight
from placement.runtime.libraries.quantizers.registry import quantizer_of
from placement.runtime.modules.blocks import streamable_by_block
from placement.runtime.modules.inventory import ComponentInventory, Inventory
from placement.runtime.offload.base import Selection


def select_streamed(
    inventory: Inventory,
    component: ComponentInventory,
    count: int,
    learns: Mapping[int, bool],
    with_learners: bool,
) -> Selection:
    learning = component.learning(learns)
    blocks = streamable_by_block(inventory, component, () if with_learners else learning)
    chosen = choose_blocks(component.name, count, [len(tensors) for _, tensors in blocks])
    selection = [blocks[index] for index in chosen]
    has_learners = any(id(t) in learning for _, tensors in selection for t in tensors)
    if has_learners and component.may_be_under_ddp:
        raise StateError(f"{component.name!r}: stream_trainable {HIDDEN_FROM_DDP}.")
    return selection


def select_on_disk(
    component: ComponentInventory, selection: Selection, count: int, learns: Mapping[int, bool]
) -> frozenset[int]:
    """The ids of the frozen tensors of `count` of the streamed blocks."""
    if not count:
        return frozenset()
    learning = component.learning(learns)
    frozen = [[t for t in tensors if id(t) not in learning] for _, tensors in selection]
    chosen = choose_disk_blocks(component.name, count, [len(tensors) for tensors in frozen])
    on_disk = [tensor for index in chosen for tensor in frozen[index]]
    if any(quantizer_of(tensor) and not isinstance(tensor, PackedWeight) for tensor in on_disk):
        raise StateError(
            f"{component.name!r} was quantised in memory, so its weights are not those of its "
            "checkpoint and cannot stay there. Remove disk_blocks, or load a checkpoint in fp8 or "
            "GGUF with Placer.from_pretrained."
        )
    return frozenset(map(id, on_disk))
