"""Which weights of a checkpoint in fp8 or GGUF stay packed: those that are frozen and large."""

from __future__ import annotations

from collections.abc import Collection, Iterable

import torch
from torch import nn

from placement.checkpoints.packings import is_packed
from placement.runtime.libraries import torch_private
from placement.runtime.libraries.quantizers.packed import Form, PackedWeight
from placement.runtime.loading.entries import Entry
from placement.runtime.loading.read_back import released_weight
from placement.runtime.modules.inventory import ComponentInventory, TensorRef
from placement.runtime.modules.selectors import LiveParameters
from placement.runtime.prepare.plain_state import PlainState

_LAYERS = (nn.Linear, nn.Conv1d, nn.Conv2d, nn.Conv3d)


def keep_packed(
    component: ComponentInventory,
    stored: Iterable[tuple[TensorRef, Entry]],
    learning: Collection[int],
) -> None:
    """Give each such weight its packed form, on the meta device. The inventory is then stale."""
    tables = LiveParameters(component).token_tables
    made: dict[int, torch.Tensor] = {}
    for ref, entry in stored:
        key = id(ref.tensor)
        is_large = key in tables or (ref.key == "weight" and isinstance(ref.holder, _LAYERS))
        if entry.packed and is_packed(entry.stored_as) and is_large and key not in learning:
            packing, qdata, scale = entry.packed
            weight = PackedWeight(
                _outline(qdata),
                scale and _outline(scale),
                Form(packing, entry.shape),
                ref.tensor.dtype,
            )
            made.setdefault(key, nn.Parameter(weight, requires_grad=False))
    for ref in component.parameters:
        if id(ref.tensor) in made:
            ref.slots[ref.key] = made[id(ref.tensor)]
            PlainState(tuple(ref.tensor.shape), ref.tensor.dtype).hook(ref.holder)


def _outline(entry: Entry) -> torch.Tensor:
    return torch.empty(entry.shape, dtype=entry.dtype, device="meta")


def has_packed_weights(modules: Iterable[nn.Module]) -> bool:
    weights = (torch_private.own_weight(module) for module in modules)
    return any(isinstance(weight, PackedWeight) for weight in weights)


def unpack_learners(component: ComponentInventory, learning: Collection[int]) -> None:
    """For what turns out to learn only after a `prepare`. The inventory is then stale."""
    made: dict[int, torch.Tensor] = {}
    for ref in component.parameters:
        weight = ref.tensor
        if not (isinstance(weight, PackedWeight) and id(weight) in learning):
            continue
        if id(weight) not in made:
            if released := released_weight(weight):
                released.bring()
            made[id(weight)] = nn.Parameter(weight.unpacked())
        ref.slots[ref.key] = made[id(weight)]
