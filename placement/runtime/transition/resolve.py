"""From a request to a target. This is the one place that decides where a tensor goes."""

from __future__ import annotations

from collections.abc import Mapping
from types import MappingProxyType

import torch

from placement.policy.state import EXTERNAL, State
from placement.runtime.memory.devices import CPU, RELEASED_DEVICE, is_accelerator
from placement.runtime.modules.inventory import Inventory
from placement.runtime.offload import kinds
from placement.runtime.offload.kinds import KINDS, Kind
from placement.runtime.transition.ddp import SyncedParameters
from placement.runtime.transition.request import Places, Request, ask, place_of, refuse_managed
from placement.runtime.transition.target import Offload, Target


def resolve(
    inventory: Inventory, request: Request, synced: SyncedParameters, accelerator: torch.device
) -> Target:
    """Each step overrides those before it."""
    offloads = _offloads(inventory, request)
    selections = [offload.selection for offload in offloads.values()]
    streamed = frozenset(id(t) for chosen in selections for _, tensors in chosen for t in tensors)

    # 1. What was requested. Streamed weights count as on the device, so "stays" means there.
    places = _homes(inventory, offloads) | request.places
    # 2. Streamed weights wait on the host.
    places |= dict.fromkeys(streamed, CPU)
    # 3. What DDP may be syncing does not move at all.
    immovable = synced.places(inventory)
    places |= immovable
    # 4. Optimizer state goes where the phase says, or else where its parameter is going.
    places |= _attached(inventory, request.intent, places, immovable, accelerator)

    return Target(
        intent=MappingProxyType(dict(request.intent)),
        places=MappingProxyType(places),
        learns=MappingProxyType(dict(request.learns)),
        modes=MappingProxyType(dict(request.modes)),
        offloads=MappingProxyType(offloads),
        streamed=streamed,
    )


def _offloads(inventory: Inventory, request: Request) -> dict[tuple[str, Kind], Offload]:
    """Each kind is as requested, or else as it is now. Its tensors are always chosen afresh."""
    offloads = {}
    for name, component in inventory.components.items():
        present = {kind: hooks.settings for kind, hooks in kinds.running(component).items()}
        for kind in KINDS:
            settings = request.offloads.get((name, kind), present.get(kind))
            if settings is None:
                continue
            if settings.home is not None:
                refuse_managed(component)
            selection = kind.select(inventory, component, settings, request.learns)
            offloads[name, kind] = Offload(settings, selection)
    return offloads


def _homes(inventory: Inventory, offloads: Mapping[tuple[str, Kind], Offload]) -> Places:
    """The whole of each component that streams now, or is about to, on the device it runs on."""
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
        if state.device == EXTERNAL:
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
            place = named or _place_beside(ref.tensor, owners, places)
            ask(found, name, [ref], CPU if place == RELEASED_DEVICE else place)
    return found


def _place_beside(tensor: torch.Tensor, owners: list[torch.Tensor], places: Places) -> torch.device:
    """On a device for as long as any of its parameters is, and if possible on the one it is on."""
    going = [places.get(id(owner), owner.device) for owner in owners]
    devices = [place for place in going if is_accelerator(place)]
    return tensor.device if tensor.device in devices else next(iter(devices), CPU)
