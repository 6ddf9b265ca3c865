"""Snapshots: the state of every slot, to be restored later."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Collection, Mapping
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

import attrs
import torch

from placement.policy.state import EXTERNAL, State
from placement.runtime.libraries.quantizers.registry import is_quantised
from placement.runtime.memory.devices import CPU, RELEASED_DEVICE
from placement.runtime.modules import selectors
from placement.runtime.modules.inventory import (
    ComponentInventory,
    Inventory,
    TensorRef,
)
from placement.runtime.offload.streamer import StreamSettings
from placement.runtime.transition import target as targets
from placement.runtime.transition.target import Target

_Slots = Mapping[Any, Mapping[str, tuple[torch.device, bool | None]]]


class _Summary(NamedTuple):
    """A component as a whole. Tensors and modules that it gains later take after this."""

    place: torch.device | None
    training: bool
    stream: StreamSettings | None
    offloading: bool


@attrs.frozen(repr=False, eq=False)
class Snapshot:
    """An opaque record. It is keyed weakly by module and slot, and keeps nothing alive."""

    intent: Mapping[str, State]
    label: str
    _slots: WeakKeyDictionary[Any, dict[str, tuple[torch.device, bool | None]]]
    _modes: WeakKeyDictionary[Any, bool]
    _summaries: Mapping[str, _Summary]

    @classmethod
    def take(
        cls,
        inventory: Inventory,
        intent: Mapping[str, State],
        label: str,
        unprepared: Collection[str],
    ) -> Snapshot:
        """What learns in an `unprepared` component is not recorded: `prepare` has yet to say."""
        slots: dict[Any, dict[str, tuple[torch.device, bool | None]]] = {}
        modes, summaries = {}, {}
        for component in inventory.everything():
            provisional = component.name in unprepared
            places = [inventory.place(ref.tensor) for ref in component.refs]
            for ref, place in zip(component.refs, places, strict=True):
                slots.setdefault(ref.holder, {})[ref.key] = (
                    place,
                    None if provisional else ref.tensor.requires_grad,
                )
            if component.roots:
                modes.update({module: module.training for module in component.modules})
                summaries[component.name] = _summarise(component, Counter(places))
        return cls(intent, label, WeakKeyDictionary(slots), WeakKeyDictionary(modes), summaries)

    def target(self, inventory: Inventory, is_external: Callable[[str], bool]) -> Target:
        target = Target(self.intent)
        slots, modes = dict(self._slots), dict(self._modes)
        for component in inventory.everything():
            summary = self._summaries.get(component.name)
            for module in component.modules:
                if (mode := modes.get(module, summary and summary.training)) is not None:
                    target.modes[id(module)] = bool(mode)
            target.learns |= self._trainability(component, slots)
            if summary:
                target.streams[component.name] = summary.stream
                target.offloads[component.name] = summary.offloading
            was_external = self.intent.get(component.name, State()).device == EXTERNAL
            if not (component.manager or was_external or is_external(component.name)):
                _restore_places(target, component, slots, summary and summary.place)
        return target

    def _trainability(self, component: ComponentInventory, slots: _Slots) -> dict[int, bool]:
        """As recorded, or for a parameter that came later, as the states then in force say."""
        learns = {}
        for module, key, tensor, *_ in component.parameters:
            was = slots.get(module, {}).get(key, (None, None))[1]
            if was is not None and not (was and not tensor.requires_grad and is_quantised(tensor)):
                learns[id(tensor)] = was
        if len(learns) == len(component.parameters):
            return learns
        name = component.name
        return selectors.trainability({name: component}, self.intent, [name]) | learns


def _summarise(component: ComponentInventory, places: Counter[torch.device]) -> _Summary:
    stream = targets.current_stream(component)
    common = places.most_common(1)[0][0] if places else None
    place = stream.device if stream else RELEASED_DEVICE if RELEASED_DEVICE in places else common
    return _Summary(place, component.roots[0].training, stream, targets.is_offloading(component))


def _restore_places(
    target: Target,
    component: ComponentInventory,
    slots: _Slots,
    usual: torch.device | None,
) -> None:
    by_place: dict[torch.device, list[TensorRef]] = {}
    owners: dict[int, torch.device | None] = {}
    stream = target.streams.get(component.name)
    for ref in component.refs:
        slot = slots.get(ref.holder, {}).get(ref.key)
        place = slot[0] if slot else owners.get(id(ref.owner), usual)
        # Which weights are streamed is worked out again, from those on the stream's device.
        if stream and place == CPU:
            place = stream.device
        owners[id(ref.tensor)] = place
        if place is not None:
            by_place.setdefault(place, []).append(ref)
    for place, entries in by_place.items():
        target.request(component, entries, place)
