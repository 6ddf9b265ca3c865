"""From a request to a target: the hooks that are to be on, and the device of each tensor."""

from __future__ import annotations

import functools
from collections.abc import Collection, Mapping
from types import MappingProxyType
from typing import NamedTuple

import attrs
import torch

from placement.plan.residency import Conditions, Residency, WeightGroup, residency_of
from placement.plan.state import Place, State
from placement.plan.stepping import learns, state_visits
from placement.runtime.libraries.torch_parallel import is_dtensor
from placement.runtime.memory.devices import CPU, Location, is_accelerator
from placement.runtime.modules.inventory import ComponentInventory, Inventory
from placement.runtime.modules.optimizers import is_state
from placement.runtime.offload import kinds
from placement.runtime.offload.base import OffloadSettings
from placement.runtime.offload.kinds import KINDS, Kind
from placement.runtime.offload.on_demand import OnDemand, OnDemandSettings
from placement.runtime.transition import weight_groups
from placement.runtime.transition.request import Places, Request, ask, place_of, refuse_managed
from placement.runtime.transition.target import Offload, Target

_Settings = dict[Kind, OffloadSettings | None]
"""What one component is to have of each kind of offload."""


class _Facts(NamedTuple):
    """What the residency of one tensor follows from."""

    group: WeightGroup
    card: Location
    """The device that `Place.ACCELERATOR` stands for."""
    conditions: Conditions = Conditions()

    def residency(self, state_at: Place | None = None) -> Residency:
        """`state_at` is where the phase puts the optimizer's state or the EMA, if it says."""
        if state_at is None:
            return residency_of(self.group, self.conditions)
        return residency_of(self.group, self.conditions._replace(optimizer=state_at, ema=state_at))

    def locate(self, place: Place) -> Location:
        if place is Place.ACCELERATOR:
            return self.card
        return place if place is Place.RELEASED else CPU


@attrs.frozen
class _Residencies:
    """Gathers the facts about any tensor, for one request."""

    inventory: Inventory
    asked: Places
    visiting: Mapping[int, _Facts]
    """The tensors of on-demand components that come and go."""
    streamed: Collection[int]
    on_disk: Collection[int]
    synced: Collection[int]

    def facts_of(self, tensor: torch.Tensor, owner: torch.Tensor | None = None) -> _Facts:
        """`owner` is the weight that it is a part of."""
        key, weight = id(tensor), tensor if owner is None else owner
        if id(weight) in self.synced:
            return _Facts(WeightGroup(Place.ACCELERATOR, is_synced=True), weight.device)
        is_streamed, is_on_disk = key in self.streamed, key in self.on_disk
        if facts := self.visiting.get(key):
            group = facts.group._replace(is_streamed=is_streamed, is_on_disk=is_on_disk)
            return facts._replace(group=group)
        asked = self.asked.get(key) or self.inventory.place(tensor)
        return _facts_at(asked, is_streamed, is_on_disk)


@functools.cache
def _facts_at(asked: Location, is_streamed: bool, is_on_disk: bool) -> _Facts:
    if is_streamed or is_accelerator(asked):
        group = WeightGroup(Place.ACCELERATOR, is_streamed=is_streamed, is_on_disk=is_on_disk)
        return _Facts(group, asked)
    return _Facts(WeightGroup(Place.HOST if asked == CPU else Place.RELEASED), asked)


def find_target(
    inventory: Inventory, request: Request, synced: Collection[int], accelerator: torch.device
) -> Target:
    """`synced` has the ids of the parameters that DDP may be syncing."""
    visiting: dict[int, _Facts] = {}
    offloads: dict[tuple[str, Kind], Offload] = {}
    for component in inventory.components.values():
        settings = _settings(request, component)
        if isinstance(on_demand := settings[OnDemand], OnDemandSettings):
            visitors = _visiting_tensors(inventory, request, component, on_demand)
            visiting |= visitors
            # One that has nothing to send away is simply on the device.
            settings |= on_demand.implied() if visitors else {OnDemand: None}
        offloads |= _offloads(inventory, request, component, settings)
    streamed: set[int] = set()
    for offload in offloads.values():
        for _, tensors in offload.selection:
            streamed.update(map(id, tensors))
    on_disk = frozenset[int]().union(*(offload.on_disk for offload in offloads.values()))

    asked = _homes(inventory, offloads) | request.places
    residencies = _Residencies(inventory, asked, visiting, streamed, on_disk, synced)
    places = asked | _places_of_weights(residencies)
    for attached in inventory.attached.values():
        places |= _places_of_state(residencies, attached, request, accelerator)
    released = {key for key in on_disk if places[key] == Place.RELEASED}
    if_unproved: Places = {}
    for key, facts in visiting.items():
        group = facts.group._replace(is_in_checkpoint=False, is_streamed=key in on_disk)
        unproved = facts._replace(group=group)
        if_unproved[key] = facts.locate(unproved.residency().weights)

    return Target(
        intent=MappingProxyType(dict(request.intent)),
        accelerator=accelerator,
        places=MappingProxyType(places),
        learns=MappingProxyType(dict(request.learns)),
        modes=MappingProxyType(dict(request.modes)),
        offloads=MappingProxyType(offloads),
        streamed=frozenset(streamed - released),
        on_disk=frozenset(released),
        if_unproved=MappingProxyType(if_unproved),
    )


def _settings(request: Request, component: ComponentInventory) -> _Settings:
    """Each kind of offload is as requested, or else as it is now."""
    now = {kind: hooks.settings for kind, hooks in kinds.running(component).items()}
    return {kind: request.offloads.get((component.name, kind), now.get(kind)) for kind in KINDS}


def _visiting_tensors(
    inventory: Inventory, request: Request, component: ComponentInventory, wanted: OnDemandSettings
) -> dict[int, _Facts]:
    learning = component.learning(request.learns) - component.adapters.keys()
    intent = request.intent.get(component.name, State())
    keeps_learners = weight_groups.keeps_learners(inventory, component, learning, intent)
    conditions = wanted.conditions._replace(keeps_learners=keeps_learners)
    visiting = {}
    for ref, group in weight_groups.groups_on_demand(inventory, component, learning):
        if residency_of(group, conditions).visits:
            visiting[id(ref.tensor)] = _Facts(group, wanted.home, conditions)
    return visiting


def _offloads(
    inventory: Inventory, request: Request, component: ComponentInventory, wanted: _Settings
) -> dict[tuple[str, Kind], Offload]:
    """The tensors of each kind are always chosen afresh."""
    offloads = {}
    for kind, settings in wanted.items():
        if settings is None:
            continue
        if settings.home is not None:
            refuse_managed(component)
        selection = kind.select(inventory, component, settings, request.learns)
        on_disk = kind.select_on_disk(inventory, component, settings, selection, request.learns)
        offloads[component.name, kind] = Offload(settings, selection, on_disk)
    return offloads


def _homes(inventory: Inventory, offloads: Mapping[tuple[str, Kind], Offload]) -> Places:
    """A component whose weights only visit counts as on its device, so "stays" means there."""
    homes = {name: kinds.home_of(component) for name, component in inventory.components.items()}
    for (name, _), offload in offloads.items():
        homes[name] = offload.settings.home or homes[name]
    places: Places = {}
    for name, home in homes.items():
        if home is not None:
            for ref in inventory.components[name].refs:
                places.setdefault(id(ref.tensor), home)
    return places


def _places_of_weights(residencies: _Residencies) -> Places:
    """Those of the components' tensors that have been asked for. The others stay where they are."""
    places: Places = {}
    for component in residencies.inventory.components.values():
        for ref in component.refs:
            if id(ref.tensor) not in residencies.asked:
                continue
            if ref.kind == "gradient" and ref.owner is not None:
                facts = residencies.facts_of(ref.owner)
                place = facts.residency().gradients
            else:
                facts = residencies.facts_of(ref.tensor, ref.owner)
                place = facts.residency().weights
            places[id(ref.tensor)] = facts.locate(place)
    return places


def _places_of_state(
    residencies: _Residencies,
    attached: ComponentInventory,
    request: Request,
    accelerator: torch.device,
) -> Places:
    """Those of the optimizers' tensors, or of the EMAs'."""
    places: Places = {}
    state, is_optimizer = request.intent.get(attached.name, State()), attached.name == "optimizer"
    named = place_of(state, accelerator)
    sharded = residencies.inventory.sharded
    comes_for_step = is_optimizer and state_visits(request.intent)
    for ref in attached.refs:
        owners = attached.follows.get(id(ref.holder), []) if ref.owner is None else [ref.owner]
        is_sharded = bool(owners) and id(owners[0]) in sharded
        if not owners or (is_dtensor(owners[0]) and not is_sharded):  # FSDP places its own.
            continue
        # Only what is in `state`, under a parameter, is brought back for a step. The rest stays.
        said = None if comes_for_step and not is_state(ref) else state.place
        if is_sharded and not is_optimizer and learns(request.intent):
            said = None  # An average must be beside its shard to be stepped.
        going, is_tied = [], False
        for facts in map(residencies.facts_of, owners):
            residency = facts.residency(said)
            place = residency.optimizer if is_optimizer else residency.ema
            going.append(named if said and place is said else facts.locate(place))
            is_tied |= facts.group.is_synced and not said
            is_tied |= facts.group.is_streamed and is_optimizer
        # A snapshot's own record of it holds, as does `external`, unless its parameter is tied.
        if is_tied or not (id(ref.tensor) in request.places or state.place is Place.EXTERNAL):
            ask(places, attached.name, [ref], _one_of(going, ref.tensor.device))
    return places


def _one_of(going: list[Location | None], now: torch.device) -> Location:
    """State that several parameters share is on a device while any wants it there."""
    cards = [place for place in going if place is not None and is_accelerator(place)]
    return now if now in cards else next(iter(cards), CPU)
