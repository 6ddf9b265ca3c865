"""The difference between an inventory and a target, as a list of moves and switches."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from operator import attrgetter
from typing import TypeVar

import attrs
import torch
from torch import nn

from placement.errors import StateError
from placement.policy.state import State
from placement.runtime.memory import spans
from placement.runtime.memory.devices import CPU, RELEASED_DEVICE
from placement.runtime.memory.host import HostMemory
from placement.runtime.memory.spans import Span
from placement.runtime.modules.inventory import (
    GRADIENT,
    OPTIMIZER,
    ComponentInventory,
    Inventory,
    TensorRef,
)
from placement.runtime.transition.target import Target, most_demanding

T = TypeVar("T")


@attrs.define(eq=False)
class Move:
    span: Span
    component: ComponentInventory
    ref: TensorRef
    """The slot of the span's first tensor."""
    source: torch.device
    place: torch.device
    frozen: bool = False
    """Whether it is expected to stay unchanged, so that its host copy is worth keeping."""
    loose: bool = False
    """Whether on the host it must stay out of the arenas."""
    streamed: bool = False


@attrs.define
class Diff:
    moves: list[Move] = attrs.field(factory=list)
    labels: list[tuple[torch.Tensor, torch.device]] = attrs.field(factory=list)
    """Tensors with no bytes of their own: wrappers, and sparse tensors."""
    renewals: list[torch.Tensor] = attrs.field(factory=list)
    """Tensors that someone made or moved under `inference_mode`, which autograd would refuse."""
    learns: list[tuple[torch.Tensor, bool]] = attrs.field(factory=list)
    modes: list[tuple[nn.Module, bool]] = attrs.field(factory=list)

    def __bool__(self) -> bool:
        return bool(self.moves or self.labels or self.renewals or self.learns or self.modes)


def _differing(items: Sequence[T], wanted: Iterable[object], actual: Iterable[object]) -> list[T]:
    """The items for which something is wanted, and something else is so."""
    asked, found = list(wanted), list(actual)
    if asked == found:
        return []
    rows = zip(items, asked, found, strict=True)
    return [item for item, want, value in rows if want is not None and want != value]


def misplaced(
    inventory: Inventory, component: ComponentInventory, target: Target
) -> list[TensorRef]:
    where = inventory.place if inventory.released else attrgetter("device")
    wanted = map(target.places.get, component.ids)
    return _differing(component.refs, wanted, map(where, component.tensors))


def wrong_trainability(component: ComponentInventory, target: Target) -> list[TensorRef]:
    count = len(component.parameters)
    wanted = map(target.learns.get, component.ids[:count])
    actual = map(attrgetter("requires_grad"), component.tensors[:count])
    return _differing(component.parameters, wanted, actual)


def wrong_modes(component: ComponentInventory, target: Target) -> list[nn.Module]:
    wanted = map(target.modes.get, map(id, component.modules))
    return _differing(component.modules, wanted, map(attrgetter("training"), component.modules))


def compare(inventory: Inventory, target: Target, packed: set[int], host: HostMemory) -> Diff:
    """`packed` has the ids of the tensors that must lie in arenas, to be streamed from there."""
    changes = Diff()
    due: set[int] = set()
    for component in inventory.everything():
        for ref in misplaced(inventory, component, target):
            tensor, place = ref.tensor, target.places[id(ref.tensor)]
            if tensor.is_meta:
                raise StateError(
                    f"{component.name}.{component.path(ref)} is on the meta device and has no "
                    "values. Load it first, or use Placer.from_pretrained with `prepare`."
                )
            if spans.has_bytes(tensor):
                due.add(id(tensor))
            elif (label := CPU if place == RELEASED_DEVICE else place) != tensor.device:
                changes.labels.append((tensor, label))
        for ref in component.refs if packed else ():
            tensor = ref.tensor
            if id(tensor) in packed and spans.has_bytes(tensor) and not host.locate(tensor):
                due.add(id(tensor))
        changes.renewals += filter(torch.Tensor.is_inference, component.tensors)
        for ref in wrong_trainability(component, target):
            changes.learns.append((ref.tensor, not ref.tensor.requires_grad))
        changes.modes += [(m, not m.training) for m in wrong_modes(component, target)]
    if due:
        changes.moves = _moves(inventory, target, due, packed, host)
    return changes


def _moves(
    inventory: Inventory, target: Target, due: set[int], packed: set[int], host: HostMemory
) -> list[Move]:
    slots: dict[int, tuple[ComponentInventory, TensorRef]] = {}
    releasing = set()
    for component in inventory.everything():
        for ref in () if component.manager else _in_model_order(component):
            if spans.has_bytes(ref.tensor):
                slots.setdefault(id(ref.tensor), (component, ref))
                if target.places.get(id(ref.tensor)) == RELEASED_DEVICE:
                    releasing.add(component.name)
    released = inventory.released
    present = spans.group(ref.tensor for key, (_, ref) in slots.items() if key not in released)
    by_first = {id(span.first): span for span in present}
    by_first.update({id(record.span.first): record.span for record in released.values()})
    order = {key: index for index, key in enumerate(slots)}
    moves = []
    for span in sorted(by_first.values(), key=lambda span: order.get(id(span.first), -1)):
        keys = [id(tensor) for tensor, _ in span.members if id(tensor) in slots]
        if not keys:
            continue
        component, ref = slots[keys[0]]
        source = inventory.place(span.first)
        # The rest of a released component must not keep the arenas of its weights alive.
        loose = component.name in releasing
        in_arena = loose and source == CPU and host.locate(span.first) is not None
        if due.isdisjoint(keys) and not in_arena:
            continue
        place = most_demanding((target.places.get(key, source) for key in keys), component.name)
        streamed = place == CPU and not packed.isdisjoint(keys)
        if place != source or in_arena or streamed:
            frozen = _is_frozen(ref, target.learns, target.intent.get(component.name, State()))
            moves.append(Move(span, component, ref, source, place, frozen, loose, streamed))
    return moves


def _in_model_order(component: ComponentInventory) -> list[TensorRef]:
    """Each weight beside its payload and state, so that a block's bytes are packed together."""
    order = {id(module): index for index, module in enumerate(component.modules)}
    return sorted(component.refs, key=lambda ref: order.get(id(ref.holder), 0))


def _is_frozen(ref: TensorRef, learns: Mapping[int, bool], intent: State) -> bool:
    if ref.kind in (GRADIENT, OPTIMIZER):
        return False
    # `requires_grad` is on by default, and says nothing until a state has spoken of it.
    learning = learns.get(id(ref.tensor), ref.tensor.requires_grad)
    return not (learning and intent.sets_trainability)
