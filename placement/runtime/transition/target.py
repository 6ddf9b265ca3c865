"""Targets: what every tensor and module should be. States and snapshots both become one."""

from __future__ import annotations

from collections.abc import Collection, Iterable, Mapping

import attrs
import torch

from placement.errors import StateError
from placement.policy.rules import ACCELERATOR
from placement.policy.state import EXTERNAL, RELEASED, State
from placement.runtime.memory import devices
from placement.runtime.memory.devices import CPU, RELEASED_DEVICE
from placement.runtime.modules import selectors
from placement.runtime.modules.inventory import ComponentInventory, Inventory, TensorRef
from placement.runtime.offload.activations import ActivationOffload
from placement.runtime.offload.streamer import Streamer, StreamSettings


@attrs.define
class Target:
    """Tensors and modules are keyed by id. What is not listed stays as it is."""

    intent: Mapping[str, State]
    """What the states applied so far ask of each component, for `check`."""
    places: dict[int, torch.device] = attrs.field(factory=dict)
    learns: dict[int, bool] = attrs.field(factory=dict)
    modes: dict[int, bool] = attrs.field(factory=dict)
    streams: dict[str, StreamSettings | None] = attrs.field(factory=dict)
    offloads: dict[str, bool] = attrs.field(factory=dict)

    def request(
        self, component: ComponentInventory, ref: Iterable[TensorRef], place: torch.device
    ) -> None:
        """Ask for a place. A tensor that is asked for twice gets the more demanding one."""
        ids = component.ids if ref is component.refs else [id(entry.tensor) for entry in ref]
        asked = dict.fromkeys(ids, place)
        for key in asked.keys() & self.places.keys():
            asked[key] = most_demanding((place, self.places[key]), component.name)
        self.places.update(asked)

    def fill_from(self, other: Target) -> None:
        """Take from `other` whatever this target does not speak of."""
        self.places = other.places | self.places
        self.learns = other.learns | self.learns
        self.modes = other.modes | self.modes
        self.streams = other.streams | self.streams
        self.offloads = other.offloads | self.offloads


def most_demanding(places: Iterable[torch.device], name: str) -> torch.device:
    distinct = set(places)
    accelerators = distinct - {CPU, RELEASED_DEVICE}
    if len(accelerators) > 1:
        both = " and ".join(sorted(map(str, accelerators)))
        raise StateError(
            f"{name!r} shares a tensor with another component, which cannot be on both {both}. "
            "Put the two on one device."
        )
    return accelerators.pop() if accelerators else CPU if CPU in distinct else RELEASED_DEVICE


def place_of(state: State, accelerator: torch.device) -> torch.device | None:
    if state.device is None or state.device == EXTERNAL:
        return None
    named = {ACCELERATOR: accelerator, RELEASED: RELEASED_DEVICE, "cpu": CPU}
    return named.get(state.device) or devices.resolve(state.device)


def from_states(
    inventory: Inventory,
    states: Mapping[str, State],
    intent: Mapping[str, State],
    accelerator: torch.device,
    excused: Collection[str] = (),
) -> Target:
    learns = selectors.trainability(inventory.components, states, excused)
    target = Target(intent, learns=learns)
    staying = []
    for name, component in inventory.components.items():
        state = states.get(name, State())
        place = place_of(state, accelerator)
        if place is None:
            staying.append(component)
        else:
            refuse_managed(component)
            _place_component(target, inventory, component, place)
        if name in states:
            target.streams[name] = _stream(component, state, place)
            target.offloads[name] = bool(state.offload_activations)
    for mode in (False, True):
        for name, component in inventory.components.items():
            if name in states and states[name].training is mode:
                target.modes.update(dict.fromkeys(map(id, component.modules), mode))
    for component in staying if target.places else ():
        for ref in component.refs:
            if id(ref.tensor) in target.places:
                target.request(component, [ref], inventory.place(ref.tensor))
    return target


def as_intended(
    inventory: Inventory,
    states: Mapping[str, State],
    intent: Mapping[str, State],
    accelerator: torch.device,
) -> Target:
    """The target of the states in force. Unlike a transition, it refuses nothing."""
    components = inventory.components
    lenient = {
        name: attrs.evolve(state, device=None) if components[name].manager else state
        for name, state in states.items()
    }
    return from_states(inventory, lenient, intent, accelerator, components)


def refuse_managed(component: ComponentInventory) -> None:
    if component.manager:
        raise StateError(
            f"{component.name!r} is placed by {component.manager}. Give it 'device: external' in "
            "the 'train' phase, or take it out of them."
        )


def _place_component(
    target: Target, inventory: Inventory, component: ComponentInventory, place: torch.device
) -> None:
    if place == RELEASED_DEVICE and inventory.is_released(component):
        # What is left was found to be beyond the loader, and is not examined again.
        gone = [ref for ref in component.refs if id(ref.tensor) in inventory.released]
        left = [ref for ref in component.refs if id(ref.tensor) not in inventory.released]
        target.request(component, gone, RELEASED_DEVICE)
        target.request(component, left, CPU)
    else:
        target.request(component, component.refs, place)


def _stream(
    component: ComponentInventory, state: State, place: torch.device | None
) -> StreamSettings | None:
    if not state.stream_blocks:
        return None
    if place is None:
        running = current_stream(component)
        found = {ref.tensor.device for ref in component.parameters} | {CPU}
        place = running.device if running else most_demanding(found, component.name)
    return StreamSettings(state.stream_blocks, place)


def current_stream(component: ComponentInventory) -> StreamSettings | None:
    streamer = Streamer.among(component.hook_sets)
    return streamer.stream if streamer else None


def is_offloading(component: ComponentInventory) -> bool:
    return ActivationOffload.among(component.hook_sets) is not None


def place_attached(inventory: Inventory, target: Target, accelerator: torch.device) -> None:
    """Attached state goes where the phase says, or else where its parameter is going."""
    for name, component in inventory.attached.items():
        state = target.intent.get(name, State())
        named = place_of(state, accelerator)
        by_place: dict[torch.device, list[TensorRef]] = {}
        for ref in component.refs if state.device != EXTERNAL else ():
            owner = ref.owner
            if id(ref.tensor) in target.places or owner is None or hasattr(owner, "device_mesh"):
                continue
            place = named or target.places.get(id(owner), owner.device)
            by_place.setdefault(CPU if place == RELEASED_DEVICE else place, []).append(ref)
        for place, entries in by_place.items():
            target.request(component, entries, place)
