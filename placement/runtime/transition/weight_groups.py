"""Live tensors, as `plan/residency.py` sees them."""

from __future__ import annotations

from collections.abc import Collection, Iterator

import torch

from placement.plan import residency
from placement.plan.residency import WeightGroup
from placement.plan.state import Place, State
from placement.runtime.libraries import torch_private
from placement.runtime.memory.spans import has_bytes
from placement.runtime.modules.inventory import ComponentInventory, Inventory, TensorRef


def groups_on_demand(
    inventory: Inventory, component: ComponentInventory, learning: Collection[int]
) -> Iterator[tuple[TensorRef, WeightGroup]]:
    """The facts that decide which tensors of an on-demand component come and go."""
    firsts = component.first_parameters()
    others = [other for other in inventory.components.values() if other is not component]
    held_by_others = {_memory_of(ref.tensor) for other in others for ref in other.refs}
    is_released = inventory.is_released(component)
    for ref in component.refs:
        tensor, weight = ref.tensor, id(ref.weight)
        is_small = has_bytes(tensor) and _nbytes(inventory, tensor) <= residency.LARGEST_STATISTIC
        # What a release has left was found to be beyond the loader, and is not examined again.
        is_in_checkpoint = not is_released or id(tensor) in inventory.released
        # A wrapper has no bytes and goes on showing the device. A gradient must be with its weight.
        if weight in firsts and (not has_bytes(tensor) or tensor.grad is not None):
            is_in_checkpoint = False
        group = WeightGroup(
            Place.ON_DEMAND,
            learns=weight in learning,
            is_adapter=weight in component.adapters,
            is_shared=_memory_of(tensor) in held_by_others,
            is_first=weight in firsts,
            is_statistic=ref.kind == "buffer" and is_small,
            is_in_checkpoint=is_in_checkpoint,
        )
        yield ref, group


def keeps_learners(
    inventory: Inventory, component: ComponentInventory, learning: Collection[int], intent: State
) -> bool:
    sizes = {}
    for ref in component.parameters:
        if id(ref.tensor) not in component.adapters:
            sizes[id(ref.tensor)] = _nbytes(inventory, ref.tensor)
    # `requires_grad` is on by default, and says nothing until a state has spoken of it.
    under_ddp = intent.sets_trainability and component.may_be_under_ddp
    learning_bytes = sum(sizes[key] for key in learning)
    return residency.keeps_learners(learning_bytes, sum(sizes.values()), under_ddp)


def _nbytes(inventory: Inventory, tensor: torch.Tensor) -> int:
    """Its size when it is not released."""
    record = inventory.released.get(id(tensor))
    return int(record.span.nbytes if record else tensor.nbytes)


def _memory_of(tensor: torch.Tensor) -> int:
    if has_bytes(tensor) and tensor.numel():
        return torch_private.storage_id(tensor.untyped_storage())
    return id(tensor)
