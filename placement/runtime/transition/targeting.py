"""From a request to a target. This is the one place that decides where a tensor goes."""

from __future__ import annotations

from collections.abc import Mapping
from types import MappingProxyType
from typing import Any, NamedTuple

import torch

from placement.plan.state import Place, State
from placement.plan.stepping import state_visits
from placement.runtime.memory.devices import CPU, Location, is_accelerator
from placement.runtime.memory.spans import has_bytes
from placement.runtime.modules.inventory import GRADIENT, ComponentInventory, Inventory
from placement.runtime.modules.optimizers import is_state
from placement.runtime.offload import kinds
from placement.runtime.offload.kinds import KINDS, Kind
from placement.runtime.offload.on_demand import OnDemand, OnDemandSettings
from placement.runtime.offload.selection import first_weights, statistics, staying_on_device
from placement.runtime.offload.streamer import Streamer, StreamSettings
from placement.runtime.transition.ddp import SyncedParameters
from placement.runtime.transition.request import (
    Places,
    Request,
    ask,
    ask_for_component,
    place_of,
    refuse_managed,
)
from placement.runtime.transition.target import Offload, Target


def find_target(
    inventory: Inventory, request: Request, synced: SyncedParameters, accelerator: torch.device
) -> Target:
    """Each step overrides those before it."""
    waiting = _waiting(inventory, request)
    offloads = _offloads(inventory, request, waiting)
    selections = [offload.selection for offload in offloads.values()]
    streamed = frozenset(id(t) for chosen in selections for _, tensors in chosen for t in tensors)

    # 1. What was requested. Weights that only visit count as on the device, so "stays" means there.
    places = _homes(inventory, offloads) | request.places
    # 2. Streamed weights wait on the host, with their gradients and their optimizer state.
    places |= dict.fromkeys(streamed | _following(inventory, streamed), CPU)
    # 3. An on-demand component waits off the device, unless it has been called.
    without_state: Places = {}
    if_unproved: Places = {}
    for settings, away, firsts in waiting.values():
        if not settings.is_here:
            places |= away
            if_unproved |= dict.fromkeys(firsts, settings.home)
        elif not settings.trains:
            without_state |= away
    # 4. What DDP may be syncing does not move at all.
    immovable = synced.places(inventory)
    places |= immovable
    # 5. Optimizer state goes where the phase says, or else where its parameter is going.
    followed = places | without_state | immovable
    places |= _attached(inventory, request.intent, followed, immovable, accelerator)

    return Target(
        intent=MappingProxyType(dict(request.intent)),
        accelerator=accelerator,
        places=MappingProxyType(places),
        learns=MappingProxyType(dict(request.learns)),
        modes=MappingProxyType(dict(request.modes)),
        offloads=MappingProxyType(offloads),
        streamed=streamed,
        if_unproved=MappingProxyType(if_unproved),
    )


class _Waiting(NamedTuple):
    """One on-demand component."""

    settings: OnDemandSettings
    away: Places
    """Where its tensors are between visits, except those that stay on the device."""
    firsts: set[int]
    """The tensors of its first parameter. They stay, unless they can be released."""


def _settings(request: Request, component: ComponentInventory, kind: Kind) -> Any:
    """Each kind is as requested, or else as it is now."""
    hooks = kind.among(component.hook_sets)
    return request.offloads.get((component.name, kind), hooks.settings if hooks else None)


def _waiting(inventory: Inventory, request: Request) -> dict[str, _Waiting]:
    """The on-demand components. One that has nothing to send away is simply on the device."""
    found = {}
    for name, component in inventory.components.items():
        settings = _settings(request, component, OnDemand)
        if settings is None:
            continue
        away: Places = {}
        off_device: Location = Place.RELEASED if settings.waits_released else CPU
        ask_for_component(away, inventory, component, off_device)
        away |= dict.fromkeys(statistics(inventory, component), CPU)
        intent = request.intent.get(name, State())
        staying = staying_on_device(inventory, component, request.learns, intent)
        firsts = first_weights(component)
        staying |= {key for key in firsts if away.get(key) == CPU}
        # A wrapper has no bytes of its own, and goes on showing the device.
        staying |= firsts & {id(ref.tensor) for ref in component.refs if not has_bytes(ref.tensor)}
        if away := {key: place for key, place in away.items() if key not in staying}:
            found[name] = _Waiting(settings, away, firsts)
    return found


def _offloads(
    inventory: Inventory, request: Request, waiting: Mapping[str, _Waiting]
) -> dict[tuple[str, Kind], Offload]:
    """The tensors of each kind are always chosen afresh."""
    offloads = {}
    for name, component in inventory.components.items():
        wanted = {kind: _settings(request, component, kind) for kind in KINDS} | {OnDemand: None}
        if name in waiting:
            wanted[OnDemand] = waiting[name].settings
            wanted[Streamer] = _streaming_of(waiting[name].settings)
        for kind, settings in wanted.items():
            if settings is None:
                continue
            if settings.home is not None:
                refuse_managed(component)
            selection = kind.select(inventory, component, settings, request.learns)
            offloads[name, kind] = Offload(settings, selection)
    return offloads


def _streaming_of(settings: OnDemandSettings) -> StreamSettings | None:
    """Blocks that wait on the host keep their streamer between visits, and its learnt order."""
    if not settings.stream_blocks or (settings.waits_released and not settings.is_here):
        return None
    return StreamSettings(
        home=settings.home, blocks=settings.stream_blocks, with_learners=settings.stream_trainable
    )


def _following(inventory: Inventory, weights: frozenset[int]) -> set[int]:
    refs = [r for c in inventory.components.values() for r in c.others if r.kind == GRADIENT]
    if optimizer := inventory.attached.get("optimizer"):
        refs += optimizer.refs
    return {id(ref.tensor) for ref in refs if id(ref.owner) in weights}


def _homes(inventory: Inventory, offloads: Mapping[tuple[str, Kind], Offload]) -> Places:
    """The whole of each component whose weights only visit, or are about to, on its device."""
    homes = {name: kinds.home_of(component) for name, component in inventory.components.items()}
    for (name, _), offload in offloads.items():
        homes[name] = offload.settings.home or homes[name]
    places: Places = {}
    for name, home in homes.items():
        if home is not None:
            for ref in inventory.components[name].refs:
                places.setdefault(id(ref.tensor), home)
    return places


def _attached(
    inventory: Inventory,
    intent: Mapping[str, State],
    places: Places,
    immovable: Places,
    accelerator: torch.device,
) -> Places:
    found: Places = {}
    for name, attached in inventory.attached.items():
        state = intent.get(name, State())
        if state.place == Place.EXTERNAL:
            continue
        named = place_of(state, accelerator)
        for ref in attached.refs:
            owners = attached.follows.get(id(ref.holder), []) if ref.owner is None else [ref.owner]
            if not owners or hasattr(owners[0], "device_mesh"):  # FSDP places its own.
                continue
            # A snapshot has its own record of this tensor. That holds, unless the parameter that
            # it follows was kept from going back.
            follows_immovable = named is None and any(id(owner) in immovable for owner in owners)
            if id(ref.tensor) in places and not follows_immovable:
                continue
            # Only what is in `state`, under a parameter, is brought back for a step.
            stays_for_step = name == "optimizer" and state_visits(intent) and not is_state(ref)
            place: Location = _place_beside(ref.tensor, owners, places)
            if named is not None and not stays_for_step:
                place = named
            ask(found, name, [ref], CPU if place == Place.RELEASED else place)
    return found


def _place_beside(tensor: torch.Tensor, owners: list[torch.Tensor], places: Places) -> torch.device:
    """On a device for as long as any of its parameters is, and if possible on the one it is on."""
    going = [places.get(id(owner), owner.device) for owner in owners]
    devices = [place for place in going if is_accelerator(place)]
    return tensor.device if tensor.device in devices else next(iter(devices), CPU)
