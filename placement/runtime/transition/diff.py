"""The difference between an inventory and a target, as a list of moves and switches."""

from __future__ import annotations

import attrs
import torch
from torch import nn

from placement.errors import StateError
from placement.plan.state import Place, State
from placement.runtime.libraries.quantizers.registry import quantizer_of
from placement.runtime.memory import devices, spans
from placement.runtime.memory.devices import CPU, Location
from placement.runtime.memory.host import HostMemory, with_waste
from placement.runtime.memory.spans import Span
from placement.runtime.modules.inventory import ComponentInventory, Inventory, TensorRef
from placement.runtime.offload.on_demand import OnDemand
from placement.runtime.transition.target import Target

_Holders = dict[int, tuple[ComponentInventory, TensorRef]]


@attrs.frozen(eq=False, kw_only=True)
class Move:
    """One span's way from `source` to `place`. From host to host, it gets a new kind of buffer."""

    span: Span
    component: ComponentInventory
    ref: TensorRef
    """Where the span's first tensor is held."""
    source: Location
    place: Location
    frozen: bool
    """Whether it should come back to the host unchanged, so that a copy is worth keeping."""
    loose: bool
    """Whether on the host it must stay out of the arenas."""
    streamed: bool


@attrs.define
class Diff:
    """All that is not as a target says. It is false if nothing is to be done."""

    moves: list[Move] = attrs.field(factory=list)
    unpinned: list[Span] | None = None
    """If streamed weights need their room: the spans to unpin, along with the kept copies."""
    labels: list[tuple[torch.Tensor, torch.device]] = attrs.field(factory=list)
    """Tensors with no bytes of their own: wrappers, and sparse tensors."""
    renewals: list[torch.Tensor] = attrs.field(factory=list)
    """Tensors that someone made or moved under `inference_mode`, which autograd would refuse."""
    learns: list[tuple[torch.Tensor, bool]] = attrs.field(factory=list)
    modes: list[tuple[nn.Module, bool]] = attrs.field(factory=list)

    def __bool__(self) -> bool:
        return bool(self.moves or self.labels or self.renewals or self.learns or self.modes)


def misplaced(
    inventory: Inventory, component: ComponentInventory, target: Target
) -> list[TensorRef]:
    found = []
    for ref in component.refs:
        wanted = target.places.get(id(ref.tensor))
        if wanted is not None and wanted != inventory.place(ref.tensor):
            found.append(ref)
    return found


def wrong_trainability(component: ComponentInventory, target: Target) -> list[TensorRef]:
    found = []
    for ref in component.parameters:
        wanted = target.learns.get(id(ref.tensor))
        if wanted is not None and wanted != ref.tensor.requires_grad:
            found.append(ref)
    return found


def wrong_modes(component: ComponentInventory, target: Target) -> list[nn.Module]:
    modes = target.modes
    return [m for m in component.modules if modes.get(id(m), m.training) != m.training]


def compare(inventory: Inventory, target: Target, host: HostMemory) -> Diff:
    diff = Diff()
    due: set[int] = set()
    for component in inventory.everything():
        for ref in misplaced(inventory, component, target):
            tensor, place = ref.tensor, target.places[id(ref.tensor)]
            if tensor.is_meta:
                raise StateError(
                    f"{component.name}.{component.path(ref)} is on the meta device and has no "
                    "values. Load it first, or use Placer.from_pretrained with `prepare`."
                )
            label = CPU if place == Place.RELEASED else place
            if spans.has_bytes(tensor):
                due.add(id(tensor))
            elif label != tensor.device:
                diff.labels.append((tensor, label))
        for ref in component.refs:
            tensor = ref.tensor
            is_streamed = id(tensor) in target.streamed and spans.has_bytes(tensor)
            if is_streamed and not host.is_ready_to_stream(tensor):
                due.add(id(tensor))
            if tensor.is_inference():
                diff.renewals.append(tensor)
        for ref in wrong_trainability(component, target):
            diff.learns.append((ref.tensor, not ref.tensor.requires_grad))
        diff.modes += [(module, not module.training) for module in wrong_modes(component, target)]
    if due:
        holders = _holders(inventory)
        every = _spans_in_order(inventory, holders)
        if _lacks_pinned_room(every, target, host):
            diff.unpinned = [
                span
                for span in every
                if host.gives_way(span.first, id(span.first) in target.streamed)
            ]
            due |= {id(span.first) for span in diff.unpinned} & target.streamed
        diff.moves = _moves(inventory, target, holders, every, due, host)
    return diff


def _lacks_pinned_room(every: list[Span], target: Target, host: HostMemory) -> bool:
    """Whether the streamed weights that are yet to be pinned need more than the limit leaves."""
    wanted = 0
    for span in every:
        if id(span.first) in target.streamed:
            copy = host.copy_of(span)
            if not host.is_ready_to_stream(copy.buffer if copy else span.first):
                wanted += span.nbytes
    return wanted > 0 and with_waste(wanted) > host.pinned.room


def _moves(
    inventory: Inventory,
    target: Target,
    holders: _Holders,
    every: list[Span],
    due: set[int],
    host: HostMemory,
) -> list[Move]:
    """A span moves as one, to the most demanding place that any of its tensors is wanted in."""
    releasing, from_disk = set(), set()
    for component in inventory.components.values():
        keys = [id(ref.tensor) for ref in component.refs]
        if not target.on_disk.isdisjoint(keys):
            from_disk.add(component.name)
        elif any(target.places.get(key) == Place.RELEASED for key in keys):
            releasing.add(component.name)
    moves = []
    for span in every:
        keys = [id(tensor) for tensor, _ in span.members if id(tensor) in holders]
        if not keys:  # It is a released weight of a layer that has since been replaced.
            continue
        component, ref = holders[keys[0]]
        source = inventory.place(span.first)
        # The rest of a released component must not keep the arenas of its weights alive.
        loose = component.name in releasing
        leaves_arena = loose and source == CPU and host.locate(span.first) is not None
        if due.isdisjoint(keys) and not leaves_arena:
            continue
        wanted = [target.places.get(key, source) for key in keys]
        place = devices.most_demanding(wanted, component.name)
        streamed = place == CPU and not target.streamed.isdisjoint(keys)
        if streamed or devices.is_accelerator(place):
            _refuse_packed_for_cpu(component, ref)
        # Nor is a refill worth pinning, unless it is to go up again and again.
        goes_up_often = streamed or (component.name, OnDemand) in target.offloads
        if place != source or leaves_arena or streamed:
            move = Move(
                span=span,
                component=component,
                ref=ref,
                source=source,
                place=place,
                frozen=component.name not in from_disk and _is_frozen(component, ref, target),
                loose=loose or (source == Place.RELEASED and not goes_up_often),
                streamed=streamed,
            )
            moves.append(move)
    return moves


def _refuse_packed_for_cpu(component: ComponentInventory, ref: TensorRef) -> None:
    quantizer = quantizer_of(ref.weight)
    if quantizer and quantizer.is_packed_for_cpu(ref.weight):
        raise StateError(
            f"{component.name}.{component.path(ref)} is packed for the CPU's kernel, and a GPU's "
            "would misread it. Quantise it on the device, or use an 8-bit type."
        )


def _holders(inventory: Inventory) -> _Holders:
    """The first holder of each tensor that we may move, in the order of the model's modules.

    That puts each weight beside its payload and state, so that a block's bytes are packed together.
    """
    holders: _Holders = {}
    for component in inventory.everything():
        if component.manager:
            continue
        order = {id(module): index for index, module in enumerate(component.modules)}
        for ref in sorted(component.refs, key=lambda ref: order.get(id(ref.holder), 0)):
            if spans.has_bytes(ref.tensor):
                holders.setdefault(id(ref.tensor), (component, ref))
    return holders


def _spans_in_order(inventory: Inventory, holders: _Holders) -> list[Span]:
    present = [ref.tensor for key, (_, ref) in holders.items() if key not in inventory.released]
    released = {record.span: None for record in inventory.released.values()}
    order = {key: index for index, key in enumerate(holders)}
    return sorted([*spans.group(present), *released], key=lambda s: order.get(id(s.first), -1))


def _is_frozen(component: ComponentInventory, ref: TensorRef, target: Target) -> bool:
    if ref.kind in ("gradient", "optimizer"):
        return False
    # `requires_grad` is on by default, and says nothing until a state has spoken of it.
    is_spoken_of = target.intent.get(component.name, State()).sets_trainability
    return not (is_spoken_of and target.learns.get(id(ref.tensor), ref.tensor.requires_grad))
