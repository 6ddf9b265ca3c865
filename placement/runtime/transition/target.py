"""Targets: what every tensor and module should be. States and snapshots both become one."""

from __future__ import annotations

from collections.abc import Collection, Iterable, Mapping

import attrs
import torch

from placement.errors import StateError
from placement.policy.rules import ACCELERATOR
from placement.policy.state import EXTERNAL, RELEASED, State
from placement.runtime.memory import devices
from placement.runtime.memory.devices import CPU, NOWHERE
from placement.runtime.modules import selectors
from placement.runtime.modules.inventory import Held, Holdings, Inventory
from placement.runtime.offload.activations import ActivationOffload
from placement.runtime.offload.streamer import Stream, Streamer


@attrs.define
class Target:
    """Tensors and modules are keyed by id. What is not listed stays as it is."""

    intent: Mapping[str, State]
    """What the states applied so far ask of each component, for `check`."""
    places: dict[int, torch.device] = attrs.field(factory=dict)
    learns: dict[int, bool] = attrs.field(factory=dict)
    modes: dict[int, bool] = attrs.field(factory=dict)
    streams: dict[str, Stream | None] = attrs.field(factory=dict)
    offloads: dict[str, bool] = attrs.field(factory=dict)

    def vote(self, holdings: Holdings, held: Iterable[Held], place: torch.device) -> None:
        """Ask for a place. A tensor that is asked for twice gets the more demanding one."""
        ids = holdings.ids if held is holdings.held else [id(entry.tensor) for entry in held]
        asked = dict.fromkeys(ids, place)
        for key in asked.keys() & self.places.keys():
            asked[key] = most_demanding((place, self.places[key]), holdings.name)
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
    accelerators = distinct - {CPU, NOWHERE}
    if len(accelerators) > 1:
        both = " and ".join(sorted(map(str, accelerators)))
        raise StateError(
            f"{name!r} shares a tensor with another component, which cannot be on both {both}. "
            "Put the two on one device."
        )
    return accelerators.pop() if accelerators else CPU if CPU in distinct else NOWHERE


def place_of(state: State, accelerator: torch.device) -> torch.device | None:
    if state.device is None or state.device == EXTERNAL:
        return None
    named = {ACCELERATOR: accelerator, RELEASED: NOWHERE, "cpu": CPU}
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
    for name, holdings in inventory.components.items():
        state = states.get(name, State())
        place = place_of(state, accelerator)
        if place is None:
            staying.append(holdings)
        else:
            refuse_managed(holdings)
            _place_component(target, inventory, holdings, place)
        if name in states:
            target.streams[name] = _stream(holdings, state, place)
            target.offloads[name] = bool(state.offload_activations)
    for mode in (False, True):
        for name, holdings in inventory.components.items():
            if name in states and states[name].training is mode:
                target.modes.update(dict.fromkeys(map(id, holdings.modules), mode))
    for holdings in staying if target.places else ():
        for held in holdings.held:
            if id(held.tensor) in target.places:
                target.vote(holdings, [held], inventory.place(held.tensor))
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


def refuse_managed(holdings: Holdings) -> None:
    if holdings.manager:
        raise StateError(
            f"{holdings.name!r} is placed by {holdings.manager}. Give it 'device: external' in "
            "the 'train' phase, or take it out of them."
        )


def _place_component(
    target: Target, inventory: Inventory, holdings: Holdings, place: torch.device
) -> None:
    if place == NOWHERE and inventory.is_released(holdings):
        # What is left was found to be beyond the loader, and is not examined again.
        gone = [held for held in holdings.held if id(held.tensor) in inventory.absent]
        left = [held for held in holdings.held if id(held.tensor) not in inventory.absent]
        target.vote(holdings, gone, NOWHERE)
        target.vote(holdings, left, CPU)
    else:
        target.vote(holdings, holdings.held, place)


def _stream(holdings: Holdings, state: State, place: torch.device | None) -> Stream | None:
    if not state.stream_blocks:
        return None
    if place is None:
        running = current_stream(holdings)
        found = {held.tensor.device for held in holdings.parameters} | {CPU}
        place = running.device if running else most_demanding(found, holdings.name)
    return Stream(state.stream_blocks, place)


def current_stream(holdings: Holdings) -> Stream | None:
    streamer = Streamer.among(holdings.attachments)
    return streamer.stream if streamer else None


def is_offloading(holdings: Holdings) -> bool:
    return ActivationOffload.among(holdings.attachments) is not None


def place_attached(inventory: Inventory, target: Target, accelerator: torch.device) -> None:
    """Attached state goes where the phase says, or else where its parameter is going."""
    for name, holdings in inventory.attached.items():
        state = target.intent.get(name, State())
        named = place_of(state, accelerator)
        by_place: dict[torch.device, list[Held]] = {}
        for held in holdings.held if state.device != EXTERNAL else ():
            owner = held.owner
            if id(held.tensor) in target.places or owner is None or hasattr(owner, "device_mesh"):
                continue
            place = named or target.places.get(id(owner), owner.device)
            by_place.setdefault(CPU if place == NOWHERE else place, []).append(held)
        for place, entries in by_place.items():
            target.vote(holdings, entries, place)
