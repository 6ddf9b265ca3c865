"""Components that share tensors or modules, and whose states cannot all be met."""

from __future__ import annotations

from collections.abc import Mapping

import attrs
import torch

from placement.plan.state import Place, State
from placement.runtime.memory import spans
from placement.runtime.memory.devices import CPU, Location, is_accelerator
from placement.runtime.modules import selectors
from placement.runtime.modules.inventory import ComponentInventory, Inventory
from placement.runtime.modules.state_lists import by_element
from placement.runtime.transition.request import place_of
from placement.units import format_size


@attrs.define
class Disputes:
    """What two components' states disagree on. Either outcome is by the plan, and so no drift."""

    places: set[int] = attrs.field(factory=set)
    """The ids of tensors that one component keeps where another does not want them."""
    switches: set[int] = attrs.field(factory=set)
    """The ids of modules with two wanted modes, and of parameters that only one wants to learn."""
    messages: list[tuple[str, str]] = attrs.field(factory=list)
    """The name of a component that does not get its state, and who stands in the way."""


def find_disputes(
    inventory: Inventory, states: Mapping[str, State], accelerator: torch.device
) -> Disputes:
    components, states = by_element(inventory.components, states)
    states = {name: states.get(name, State()) for name in components}
    found = Disputes()
    places = {name: place_of(state, accelerator) for name, state in states.items()}
    _over_places(found, inventory, components, places)
    _over_modes(found, components, states)
    wishes: dict[int, bool] = {}
    for name, component in components.items():
        for key, learns in selectors.trainability_alone(component, states[name]).items():
            if wishes.setdefault(key, learns) != learns:
                found.switches.add(key)
    return found


def _over_places(
    found: Disputes,
    inventory: Inventory,
    components: Mapping[str, ComponentInventory],
    places: Mapping[str, Location | None],
) -> None:
    holders: dict[int, set[str]] = {}
    tensors = []
    for name, component in components.items():
        for ref in component.refs:
            if spans.has_bytes(ref.tensor) and id(ref.tensor) not in inventory.released:
                holders.setdefault(id(ref.tensor), set()).add(name)
                tensors.append(ref.tensor)
    held: dict[tuple[str, str, torch.device], int] = {}
    for span in spans.group(tensors):
        keys, now = [id(tensor) for tensor, _ in span.members], span.first.device
        names = sorted(set().union(*(holders[key] for key in keys)))
        keeper = next((name for name in names if places[name] in (now, None)), None)
        lower = (CPU, Place.RELEASED) if is_accelerator(now) else (Place.RELEASED,)
        for name in names:
            if keeper is not None and places[name] in lower:
                found.places.update(keys)
                held[name, keeper, now] = held.get((name, keeper, now), 0) + span.nbytes
    for (name, keeper, now), size in held.items():
        text = (
            f"{format_size(size)} stay on {now}, because {keeper!r} holds them too. Move "
            f"{keeper!r} in the same phase."
        )
        found.messages.append((components[name].name, text))


def _over_modes(
    found: Disputes, components: Mapping[str, ComponentInventory], states: Mapping[str, State]
) -> None:
    trainers = {
        id(module): name
        for name, component in components.items()
        if states[name].training
        for module in component.modules
    }
    for name, component in components.items():
        if states[name].training is not False:
            continue
        found.switches.update(trainers.keys() & map(id, component.modules))
        root = next((r for r in component.roots if r.training and id(r) in trainers), None)
        if root is not None:
            text = f"it stays in train mode, because it is part of {trainers[id(root)]!r}."
            found.messages.append((component.name, text))
