"""Snapshots: the state of every slot, to be restored later."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Collection, Mapping
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

import attrs
import torch

from placement.policy.state import EXTERNAL, State
from placement.runtime.memory.devices import CPU, NOWHERE
from placement.runtime.modules import selectors
from placement.runtime.modules.inventory import Held, Holdings, Inventory, is_quantised
from placement.runtime.offload.streamer import Stream
from placement.runtime.transition import target as targets
from placement.runtime.transition.target import Target

_Slots = Mapping[Any, Mapping[str, tuple[torch.device, bool | None]]]


class _Summary(NamedTuple):
    """A component as a whole. Tensors and modules that it gains later take after this."""

    place: torch.device | None
    training: bool
    stream: Stream | None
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
        for holdings in inventory.everything():
            provisional = holdings.name in unprepared
            places = [inventory.place(held.tensor) for held in holdings.held]
            for held, place in zip(holdings.held, places, strict=True):
                slots.setdefault(held.holder, {})[held.key] = (
                    place,
                    None if provisional else held.tensor.requires_grad,
                )
            if holdings.roots:
                modes.update({module: module.training for module in holdings.modules})
                summaries[holdings.name] = _summarise(holdings, Counter(places))
        return cls(intent, label, WeakKeyDictionary(slots), WeakKeyDictionary(modes), summaries)

    def target(self, inventory: Inventory, is_external: Callable[[str], bool]) -> Target:
        target = Target(self.intent)
        slots, modes = dict(self._slots), dict(self._modes)
        for holdings in inventory.everything():
            summary = self._summaries.get(holdings.name)
            for module in holdings.modules:
                if (mode := modes.get(module, summary and summary.training)) is not None:
                    target.modes[id(module)] = bool(mode)
            target.learns |= self._trainability(holdings, slots)
            if summary:
                target.streams[holdings.name] = summary.stream
                target.offloads[holdings.name] = summary.offloading
            was_external = self.intent.get(holdings.name, State()).device == EXTERNAL
            if not (holdings.manager or was_external or is_external(holdings.name)):
                _restore_places(target, holdings, slots, summary and summary.place)
        return target

    def _trainability(self, holdings: Holdings, slots: _Slots) -> dict[int, bool]:
        """As recorded, or for a parameter that came later, as the states then in force say."""
        learns = {}
        for module, key, tensor, *_ in holdings.parameters:
            was = slots.get(module, {}).get(key, (None, None))[1]
            if was is not None and not (was and not tensor.requires_grad and is_quantised(tensor)):
                learns[id(tensor)] = was
        if len(learns) == len(holdings.parameters):
            return learns
        name = holdings.name
        return selectors.trainability({name: holdings}, self.intent, [name]) | learns


def _summarise(holdings: Holdings, places: Counter[torch.device]) -> _Summary:
    stream = targets.current_stream(holdings)
    common = places.most_common(1)[0][0] if places else None
    place = stream.device if stream else NOWHERE if NOWHERE in places else common
    return _Summary(place, holdings.roots[0].training, stream, targets.is_offloading(holdings))


def _restore_places(
    target: Target,
    holdings: Holdings,
    slots: _Slots,
    usual: torch.device | None,
) -> None:
    by_place: dict[torch.device, list[Held]] = {}
    owners: dict[int, torch.device | None] = {}
    stream = target.streams.get(holdings.name)
    for held in holdings.held:
        slot = slots.get(held.holder, {}).get(held.key)
        place = slot[0] if slot else owners.get(id(held.owner), usual)
        # Which weights are streamed is worked out again, from those on the stream's device.
        if stream and place == CPU:
            place = stream.device
        owners[id(held.tensor)] = place
        if place is not None:
            by_place.setdefault(place, []).append(held)
    for place, entries in by_place.items():
        target.vote(holdings, entries, place)
