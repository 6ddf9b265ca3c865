"""Which tensors of a component are streamed, and which stay while it waits on demand."""

from __future__ import annotations

from collections.abc import Mapping

import torch

from placement.errors import StateError
from placement.plan.state import State
from placement.plan.stepping import HIDDEN_FROM_DDP
from placement.plan.streaming import choose_blocks, is_small_part
from placement.runtime.libraries import torch_private, wrappers
from placement.runtime.memory.spans import has_bytes
from placement.runtime.modules.blocks import streamable_by_block
from placement.runtime.modules.inventory import BUFFER, ComponentInventory, Inventory
from placement.runtime.offload.base import Selection

_LARGEST_STATISTIC = 4096
"""In bytes. That is a float for each of 1024 channels."""


def select_streamed(
    inventory: Inventory,
    component: ComponentInventory,
    count: int,
    learns: Mapping[int, bool],
    with_learners: bool,
) -> Selection:
    weights = [ref.tensor for ref in component.parameters]
    learning = {id(weight) for weight in weights if learns.get(id(weight), weight.requires_grad)}
    blocks = streamable_by_block(inventory, component, () if with_learners else learning)
    chosen = choose_blocks(component.name, count, [len(tensors) for _, tensors in blocks])
    selection = [blocks[index] for index in chosen]
    has_learners = any(id(t) in learning for _, tensors in selection for t in tensors)
    if has_learners and wrappers.process_group_is_active():
        raise StateError(f"{component.name!r}: stream_trainable {HIDDEN_FROM_DDP}.")
    return selection


def first_weights(component: ComponentInventory) -> set[int]:
    """The ids of the tensors of each root's first parameter, which tells a pipeline its device."""
    firsts = {id(next(root.parameters(), None)) for root in component.roots}
    return _with_their_parts(component, firsts - {id(None)})


def statistics(inventory: Inventory, component: ComponentInventory) -> set[int]:
    """The ids of its small buffers, which must be readable between its visits.

    A pipeline scales latents by a VAE's mean and deviation, and reads those without calling it.
    """
    buffers = [ref.tensor for ref in component.others if ref.kind == BUFFER]
    return {id(t) for t in buffers if has_bytes(t) and _nbytes(inventory, t) <= _LARGEST_STATISTIC}


def _nbytes(inventory: Inventory, tensor: torch.Tensor) -> int:
    """Its size when it is not released."""
    record = inventory.released.get(id(tensor))
    return int(record.span.nbytes if record else tensor.nbytes)


def staying_on_device(
    inventory: Inventory, component: ComponentInventory, learns: Mapping[int, bool], intent: State
) -> set[int]:
    """The ids of the tensors that never leave: adapters, a few learners, and what is shared."""
    sizes, learning = {}, set()
    for ref in component.parameters:
        key = id(ref.tensor)
        if key not in component.adapters:
            sizes[key] = _nbytes(inventory, ref.tensor)
            if learns.get(key, ref.tensor.requires_grad):
                learning.add(key)
    staying = set(component.adapters)
    # `requires_grad` is on by default, and says nothing until a state has spoken of it.
    may_be_synced = intent.sets_trainability and wrappers.process_group_is_active()
    if may_be_synced or is_small_part(sum(sizes[key] for key in learning), sum(sizes.values())):
        staying |= learning
    others = [other for other in inventory.components.values() if other is not component]
    held = {_memory_of(ref.tensor) for other in others for ref in other.refs}
    shared = {id(ref.tensor) for ref in component.refs if _memory_of(ref.tensor) in held}
    return _with_their_parts(component, staying) | shared


def _with_their_parts(component: ComponentInventory, weights: set[int]) -> set[int]:
    """With their gradients, payloads and quantisation state."""
    return weights | {id(ref.tensor) for ref in component.others if id(ref.owner) in weights}


def _memory_of(tensor: torch.Tensor) -> int:
    if has_bytes(tensor) and tensor.numel():
        return torch_private.storage_id(tensor.untyped_storage())
    return id(tensor)
