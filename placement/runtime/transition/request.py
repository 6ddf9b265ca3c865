"""Requests: what a phase or a snapshot asks of each tensor and module, before anything follows."""

from __future__ import annotations

from collections.abc import Collection, Iterable, Mapping

import attrs
import torch
from torch import nn

from placement.errors import StateError
from placement.plan.state import RUNNING, Place, State
from placement.runtime.memory import devices
from placement.runtime.memory.devices import CPU, Location
from placement.runtime.modules import selectors
from placement.runtime.modules.choices import with_own_train
from placement.runtime.modules.components import LifeStage
from placement.runtime.modules.inventory import ComponentInventory, Inventory, TensorRef
from placement.runtime.modules.state_lists import by_element
from placement.runtime.offload.base import OffloadSettings
from placement.runtime.offload.kinds import KINDS, Kind
from placement.runtime.offload.on_demand import OnDemand

Places = dict[int, Location]

_OFF_DEVICE: dict[Place | None, Location] = {Place.HOST: CPU, Place.RELEASED: Place.RELEASED}


@attrs.define
class Request:
    """Tensors and modules are keyed by id, so it is good for one inventory only.

    What it does not list stays as it is. Whoever builds it may edit it, until `find_target` has it.
    """

    intent: Mapping[str, State]
    """What the states applied so far ask of each component, this request's included."""
    places: Places = attrs.field(factory=dict)
    learns: dict[int, bool] = attrs.field(factory=dict)
    modes: dict[int, bool] = attrs.field(factory=dict)
    own_modes: dict[nn.Module, bool] = attrs.field(factory=dict)
    """The modules whose own `train()` is to be called. What is also in `modes` is set after it."""
    offloads: dict[tuple[str, Kind], OffloadSettings | None] = attrs.field(factory=dict)
    """By component and kind. `None` turns that kind off."""

    def over(self, other: Request) -> Request:
        """This request, and `other` for whatever this one does not speak of."""
        return Request(
            self.intent,
            other.places | self.places,
            other.learns | self.learns,
            other.modes | self.modes,
            other.own_modes | self.own_modes,
            other.offloads | self.offloads,
        )


def ask(places: Places, name: str, refs: Iterable[TensorRef], place: Location) -> None:
    """Ask for a place for a component's tensors. One asked for twice gets the more demanding."""
    for ref in refs:
        earlier = places.setdefault(id(ref.tensor), place)
        if earlier != place:
            places[id(ref.tensor)] = devices.most_demanding((earlier, place), name)


def place_of(state: State, accelerator: torch.device) -> Location | None:
    """Where a state puts its component, or `None` if it leaves it where it is.

    One that is on demand counts as on the device. `find_target` takes off what waits elsewhere.
    """
    if state.place in RUNNING:
        return devices.by_name(state.card) if state.card else accelerator
    return _OFF_DEVICE.get(state.place)


def from_states(
    inventory: Inventory,
    states: Mapping[str, State],
    intent: Mapping[str, State],
    accelerator: torch.device,
    lenient: bool = False,
) -> Request:
    """If `lenient`, the selectors need not match anything."""
    request = Request(intent, learns=selectors.trainability(inventory, states, lenient))
    for name in inventory.components.keys() & states:
        component, state = inventory.components[name], states[name]
        for kind in KINDS:
            settings = kind.settings_for(component, state, place_of(state, accelerator))
            request.offloads[name, kind] = settings
    staying = []
    components, states = by_element(inventory.components, states)
    for name, component in components.items():
        state = states.get(name, State())
        place = place_of(state, accelerator)
        if place is None:
            staying.append(component)
        else:
            refuse_managed(component)
            _ask_for_component(request.places, inventory, component, place)
        if state.training is not None:
            _ask_for_mode(request, component, state.training)
    # A component that stays put asks for its shared tensors to stay where they are, unless it has
    # wanted them off the device and another component kept them there.
    for component in staying:
        wanted = _OFF_DEVICE.get(intent.get(component.name, State()).place)
        for ref in component.refs:
            if id(ref.tensor) in request.places:
                ask(request.places, component.name, [ref], wanted or inventory.place(ref.tensor))
    return request


def _ask_for_mode(request: Request, component: ComponentInventory, training: bool) -> None:
    """A module that is shared trains if either component says so."""
    deciding = list(with_own_train(component.roots))
    decided = {inner for module in deciding for inner in module.modules()}
    for module in deciding:
        request.own_modes[module] = training or request.own_modes.get(module, False)
    for module in component.modules:
        if module not in decided:
            request.modes[id(module)] = training or request.modes.get(id(module), False)


def as_intended(
    inventory: Inventory,
    states: Mapping[str, State],
    intent: Mapping[str, State],
    accelerator: torch.device,
) -> Request:
    """The request of the states in force, for `check`. Unlike a transition, it refuses nothing."""
    components = inventory.components
    unmanaged = {
        name: attrs.evolve(state, place=None) if components[name].manager else state
        for name, state in states.items()
    }
    request = from_states(inventory, unmanaged, intent, accelerator, lenient=True)
    for name, component in components.items():
        # The intent, unlike a phase's own states, cannot say whether the phase trains it.
        if request.offloads.get((name, OnDemand)) and OnDemand.among(component.hook_sets):
            del request.offloads[name, OnDemand]
    return request


def keep_released(
    inventory: Inventory, states: Mapping[str, State], names: Collection[str]
) -> dict[str, State]:
    """The states, with each of these components left released if it is so now."""
    kept = dict(states)
    for name in inventory.components.keys() & names:
        if inventory.is_released(inventory.components[name]):
            kept[name] = attrs.evolve(states[name], place=Place.RELEASED)
    return kept


def keep_loaded(inventory: Inventory, request: Request) -> None:
    """Edit a restore: once loaded, a component goes to where the plan wants it, not to disk."""
    for name, component in inventory.components.items():
        is_parked = request.intent.get(name, State()).place == Place.HOST
        if component.stage is LifeStage.GIVEN or not is_parked:
            continue
        for ref in component.refs:
            key = id(ref.tensor)
            if request.places.get(key) == Place.RELEASED and key not in inventory.released:
                request.places[key] = CPU


def keep_shards(inventory: Inventory, request: Request) -> None:
    """Edit a request: a sharded component that has been read is parked, and never released."""
    for component in inventory.components.values():
        for ref in component.refs if component.is_sharded else ():
            key = id(ref.tensor)
            if request.places.get(key) == Place.RELEASED and key not in inventory.released:
                request.places[key] = CPU


def refuse_managed(component: ComponentInventory) -> None:
    if component.manager:
        raise StateError(
            f"{component.name!r} is placed by {component.manager}. Give it 'device: external' in "
            "the 'train' phase, or take it out of them."
        )


def _ask_for_component(
    places: Places, inventory: Inventory, component: ComponentInventory, place: Location
) -> None:
    if place == Place.RELEASED and inventory.is_released(component):
        # What is left was found to be beyond the loader, and is not examined again.
        gone = [ref for ref in component.refs if id(ref.tensor) in inventory.released]
        left = [ref for ref in component.refs if id(ref.tensor) not in inventory.released]
        ask(places, component.name, gone, Place.RELEASED)
        ask(places, component.name, left, CPU)
    else:
        ask(places, component.name, component.refs, place)
