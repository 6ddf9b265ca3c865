"""Snapshots: the state of every tensor and module, to be restored later."""

from __future__ import annotations

from collections import Counter
from collections.abc import Mapping
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

import attrs
import torch

from placement.plan.config import PlanConfig
from placement.plan.state import Place, State
from placement.runtime.libraries.quantizers.registry import is_quantized
from placement.runtime.memory.devices import CPU, Location
from placement.runtime.modules import selectors
from placement.runtime.modules.choices import with_own_train
from placement.runtime.modules.inventory import ComponentInventory, Inventory, TensorRef
from placement.runtime.offload import kinds
from placement.runtime.offload.base import OffloadSettings
from placement.runtime.offload.kinds import KINDS, Kind
from placement.runtime.offload.streamer import Streamer
from placement.runtime.transition.request import Places, Request, ask


class _TensorState(NamedTuple):
    place: Location
    requires_grad: bool | None
    """`None` in a component whose `prepare` has yet to say what learns."""


class _ComponentState(NamedTuple):
    """A component as a whole. Tensors and modules that it gains later take after this."""

    place: Location | None
    training: bool
    offloads: Mapping[Kind, OffloadSettings]
    home: torch.device | None


@attrs.frozen(repr=False, eq=False)
class Snapshot:
    """What `Placer.save` returns. It never changes, so it can be restored any number of times.

    A tensor is recorded by its holder and key, since a library may replace the object. Holders are
    kept weakly, so a snapshot keeps nothing alive.
    """

    intent: Mapping[str, State]
    label: str
    _tensors: WeakKeyDictionary[Any, dict[str, _TensorState]]
    _modes: WeakKeyDictionary[Any, bool]
    _components: Mapping[str, _ComponentState]

    @classmethod
    def take(cls, inventory: Inventory, intent: Mapping[str, State], label: str) -> Snapshot:
        tensors: dict[Any, dict[str, _TensorState]] = {}
        for component in inventory.everything():
            for ref in component.refs:
                learns = ref.tensor.requires_grad if component.is_prepared else None
                state = _TensorState(inventory.place(ref.tensor), learns)
                tensors.setdefault(ref.holder, {})[ref.key] = state
        modes, components = {}, {}
        for name, component in inventory.components.items():
            modes.update({module: module.training for module in component.modules})
            components[name] = _state_of(inventory, component)
        return cls(intent, label, WeakKeyDictionary(tensors), WeakKeyDictionary(modes), components)

    def request(self, inventory: Inventory, plan: PlanConfig) -> Request:
        """What it takes to bring these modules back to the snapshot."""
        request = Request(self.intent)
        for component in inventory.everything():
            name, whole = component.name, self._components.get(component.name)
            for module in component.modules:
                mode = self._modes.get(module, whole.training if whole else None)
                if mode is not None:
                    request.modes[id(module)] = mode
            for module in with_own_train(component.roots):
                if request.modes.get(id(module), module.training) != module.training:
                    request.own_modes[module] = not module.training
            request.learns |= self._trainability(component)
            if whole:
                request.offloads |= {(name, kind): whole.offloads.get(kind) for kind in KINDS}
            places = (self.intent.get(name, State()).place, plan.written_state("train", name).place)
            if not component.manager and Place.EXTERNAL not in places:
                self._ask_for_places(request.places, component, whole)
        return request

    def _recorded(self, ref: TensorRef) -> _TensorState | None:
        return self._tensors.get(ref.holder, {}).get(ref.key)

    def _trainability(self, component: ComponentInventory) -> dict[int, bool]:
        """As recorded, or for a parameter that came later, as the states then in force say."""
        learns = {}
        for ref in component.parameters:
            recorded = self._recorded(ref)
            if recorded is None or recorded.requires_grad is None:
                continue
            was_frozen_since = recorded.requires_grad and not ref.tensor.requires_grad
            if not (was_frozen_since and is_quantized(ref.tensor)):
                learns[id(ref.tensor)] = recorded.requires_grad
        if len(learns) == len(component.parameters):
            return learns
        state = self.intent.get(component.name, State())
        return selectors.trainability_alone(component, state) | learns

    def _ask_for_places(
        self, places: Places, component: ComponentInventory, whole: _ComponentState | None
    ) -> None:
        """A tensor that came later goes with its parameter, or else with its component."""
        usual, home = (whole.place, whole.home) if whole else (None, None)
        is_streamed = whole is not None and Streamer in whole.offloads
        decided: dict[int, Location | None] = {}
        for ref in component.refs:
            recorded = self._recorded(ref)
            place = recorded.place if recorded else decided.get(id(ref.owner), usual)
            # Which weights are streamed is worked out again, from those on the device.
            if home is not None and (place == CPU or (is_streamed and place == Place.RELEASED)):
                place = home
            decided[id(ref.tensor)] = place
            if place is not None:
                ask(places, component.name, [ref], place)


def _state_of(inventory: Inventory, component: ComponentInventory) -> _ComponentState:
    home = kinds.home_of(component)
    places = Counter(inventory.place(ref.tensor) for ref in component.refs)
    place: Location | None
    if home is not None:
        place = home
    elif Place.RELEASED in places:
        place = Place.RELEASED
    else:
        place = max(places, key=places.__getitem__, default=None)
    offloads = {kind: hooks.settings for kind, hooks in kinds.running(component).items()}
    return _ComponentState(place, component.roots[0].training, offloads, home)
