"""Applying FSDP2 to a component's blocks, without any rank having to read them whole.

FSDP2 is shown weights on the meta device. Each shard is then given this rank's rows, if the weight
was in memory, or else a record by which a transition reads just those rows from the checkpoint.
"""

from __future__ import annotations

import contextlib
import functools
import math
import weakref
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import attrs
import torch
from torch import nn

from placement.errors import StateError
from placement.plan.quantization import NF4
from placement.plan.streaming import choose_blocks
from placement.runtime.libraries import subclasses, torch_parallel, torch_private, wrappers
from placement.runtime.libraries.quantizers.registry import quantizer_of
from placement.runtime.libraries.torch_parallel import Shard
from placement.runtime.loading.entries import Entry, extents_within
from placement.runtime.loading.recipes import Recipe
from placement.runtime.loading.released import ReleasedSpan, ReleaseGuard, add_guards
from placement.runtime.loading.weight_files import StoredWeights
from placement.runtime.memory import spans
from placement.runtime.memory.devices import CPU
from placement.runtime.modules.blocks import streamable_by_block
from placement.runtime.modules.hooks import has_hooks_of_the_script
from placement.runtime.modules.inventory import ComponentInventory, Inventory, scan
from placement.runtime.parallel.ranks import Ranks

Blocks = list[tuple[nn.Module, list[torch.Tensor]]]
"""Each block, with its weights that are to be sharded."""


def weights_to_shard(inventory: Inventory, component: ComponentInventory) -> Blocks:
    """What streaming could stream, in the dtype that has most of a block's bytes.

    FSDP2 takes one dtype of learners in a block. The rest is small, and stays whole on each rank.
    """
    parameters = {id(ref.tensor) for ref in component.parameters}
    found = []
    for block, tensors in streamable_by_block(inventory, component):
        weights = [tensor for tensor in tensors if id(tensor) in parameters]
        for weight in weights:
            _refuse_unshardable(component.name, weight)
        weights = [weight for weight in weights if _shape(inventory, weight)]
        sizes: Counter[torch.dtype] = Counter()
        for weight in weights:
            sizes[weight.dtype] += math.prod(_shape(inventory, weight)) * weight.itemsize
        usual = max(sizes, key=sizes.__getitem__, default=None)
        found.append((block, [weight for weight in weights if weight.dtype == usual]))
    return found


def _refuse_unshardable(name: str, weight: torch.Tensor) -> None:
    quantizer = quantizer_of(weight)
    if subclasses.is_wrapper(weight) or (quantizer and quantizer.method_of(weight) != NF4):
        raise StateError(
            f"{name!r} has packed weights ({type(weight).__name__}), and FSDP2 can shard only "
            "plain ones and bitsandbytes' 4 bits. Use `parallel: replicate`, or a checkpoint in 16 "
            "or 32 bits."
        )
    if has_hooks_of_the_script(weight):
        raise StateError(
            f"a weight of {name!r} has a hook on its gradient, and a shard is to take its place. "
            "Register the hook after placer.apply('train'), or use `parallel: replicate`."
        )


def _shape(inventory: Inventory, weight: torch.Tensor) -> tuple[int, ...]:
    if record := inventory.released.get(id(weight)):
        return tuple(dict(record.span.members)[weight].shape)
    return tuple(weight.shape)


def shard(
    inventory: Inventory,
    component: ComponentInventory,
    blocks: Blocks,
    offloaded: int,
    ranks: Ranks,
    device: torch.device,
) -> None:
    """`offloaded` of the blocks get FSDP2's offload. This needs `plain_mode`, and no marks."""
    from torch.distributed.device_mesh import DeviceMesh
    from torch.distributed.fsdp import CPUOffloadPolicy, OffloadPolicy

    from placement.runtime.parallel.shard_tensor import adopt

    mesh = DeviceMesh.from_group(ranks.group, device.type)
    in_ram: Sequence[int] = ()
    if offloaded and device != CPU:
        in_ram = choose_blocks(component.name, offloaded, [len(weights) for _, weights in blocks])
    records = dict.fromkeys(
        filter(None, (inventory.released.get(id(r.tensor)) for r in component.refs))
    )
    for index, (block, weights) in enumerate(blocks):
        # A transition pins the shards, in arenas that waste less than torch's own rounding.
        policy = CPUOffloadPolicy(pin_memory=False) if index in in_ram else OffloadPolicy()
        wholes = _put_on_meta(inventory, block, weights)
        _fully_shard(block, mesh, policy, [holder.get_parameter(key) for holder, key in wholes])
        for each in torch_parallel.shards_of(block):
            whole = wholes[each.holder, each.key]
            rows = torch_parallel.own_rows(each.weight)
            if record := inventory.released.get(id(whole)):
                del records[record]
                records[_leave_unread(each, whole, rows, record, list(records))] = None
            else:
                _fill(each, whole.data[rows])
                whole.grad = None
            adopt(each.weight, functools.partial(_replace_rows, weakref.ref(block)))
            if (state := getattr(whole, "quant_state", None)) is not None:
                each.holder.quant_state = vars(each.weight)["quant_state"] = state
        weights.clear()  # Each whole block is freed before the next is cut.
    for root in component.roots:
        _fully_shard(root, mesh, OffloadPolicy(), [])
    for guard in ReleaseGuard.all_among(component.hook_sets):
        if guard.is_of(component):
            guard.close()
    add_guards([scan(component.name, component.given)], list(records))


def _put_on_meta(
    inventory: Inventory, block: nn.Module, weights: Sequence[torch.Tensor]
) -> dict[tuple[nn.Module, str], torch.Tensor]:
    """Return the weight that each slot had. Those that are tied stay so."""
    stand_ins = {}
    for weight in weights:
        empty = torch.empty(_shape(inventory, weight), dtype=weight.dtype, device="meta")
        stand_ins[id(weight)] = nn.Parameter(empty, weight.requires_grad)
    wholes = {}
    for module in block.modules():
        slots = torch_private.own_parameters(module)
        for key, weight in list(slots.items()):
            if id(weight) in stand_ins:
                wholes[module, key], slots[key] = weight, stand_ins[id(weight)]
    return wholes


def _fully_shard(module: nn.Module, mesh: Any, policy: Any, weights: list[torch.Tensor]) -> None:
    from torch.distributed.fsdp import fully_shard

    plain: type = type(module)
    others = set(module.parameters()).difference(weights)
    with _without_buffers(module):
        fully_shard(
            module,
            mesh=mesh,
            reshard_after_forward=True,
            offload_policy=policy,
            ignored_params=others,
        )
    sharded: type = type(module)
    module.__class__ = _passing_for(plain, sharded)


@contextlib.contextmanager
def _without_buffers(root: nn.Module) -> Iterator[None]:
    """FSDP2 would move them to the card, and they may be released."""
    hidden = [(slots, dict(slots)) for slots in map(torch_private.own_buffers, root.modules())]
    try:
        for slots, kept in hidden:
            slots.update(dict.fromkeys(kept))
        yield
    finally:
        for slots, kept in hidden:
            slots.update(kept)


@functools.cache
def _passing_for(plain: type, sharded: type) -> type:
    """A saved config and a pipeline's index name the model's class, which FSDP2 has replaced."""
    members = {**vars(sharded), "__module__": plain.__module__, wrappers.SHARDED_BY_US: True}
    # No subclass, since FSDP2 finds the class to build by its place among the bases.
    return type(plain.__name__, sharded.__bases__, members)


def _give(shard: Shard, padded: torch.Tensor, local: torch.Tensor) -> None:
    """Take a shard off the meta device, and keep the objects that FSDP2 refers to."""
    learns = shard.weight.requires_grad
    torch_private.swap_contents(shard.padded, padded)
    torch_private.swap_contents(torch_parallel.local_rows(shard.weight), local)
    torch_private.set_wrapper_device(shard.weight, shard.padded.device)
    shard.weight.requires_grad = learns


def _fill(shard: Shard, values: torch.Tensor) -> None:
    padded = torch.zeros_like(shard.padded, device=values.device)
    local = spans.Layout.of(torch_parallel.local_rows(shard.weight)).over(padded)
    _give(shard, padded, local.copy_(values))


def _replace_rows(block: Callable[[], Any], weight: torch.Tensor, values: torch.Tensor) -> None:
    with spans.plain_mode():
        for shard in torch_parallel.shards_of(block()):
            if shard.weight is weight:
                _fill(shard, values.to(weight.device))


def _leave_unread(
    shard: Shard,
    whole: torch.Tensor,
    rows: slice,
    record: ReleasedSpan,
    others: Sequence[ReleasedSpan],
) -> ReleasedSpan:
    """The record that takes the place of the whole weight's."""
    local = torch_parallel.local_rows(shard.weight)
    layout = spans.Layout.of(local)
    span = spans.Span(
        [(shard.padded, spans.Layout.of(shard.padded)), (local, layout)], shard.padded.nbytes
    )
    _give(shard, *(torch.empty(0, dtype=whole.dtype, device=CPU) for _ in range(2)))
    recipe = _RowsRecipe(**attrs.asdict(record.recipe, recurse=False), local=local, rows=rows)
    for other in others if quantizer_of(whole) else ():  # Its scales come from the same quantising.
        if other.recipe is record.recipe:
            other.recipe = recipe
    return ReleasedSpan(span, recipe, local, layout, None, gone=True)


@attrs.frozen(eq=False, kw_only=True)
class _RowsRecipe(Recipe):
    """How `local` is read, which has these `rows` of the weight."""

    local: torch.Tensor
    rows: slice

    def copied_from(self, checkpoint: StoredWeights) -> dict[int, Entry]:
        entry = super().copied_from(checkpoint).get(id(self.ref.tensor))
        if entry is None or entry.extents is None:
            return {}
        count = self.rows.stop - self.rows.start
        row = math.prod(entry.shape[1:]) * entry.dtype.itemsize
        extents = tuple(extents_within(entry.extents, self.rows.start * row, count * row))
        shape = (count, *entry.shape[1:])
        return {id(self.local): Entry.in_file(entry.source, shape, entry.dtype, extents)}

    def values(self, checkpoint: StoredWeights) -> dict[int, torch.Tensor]:
        found = super().values(checkpoint)
        if (whole := found.pop(id(self.ref.tensor), None)) is not None:
            found[id(self.local)] = whole[self.rows]
        return found
