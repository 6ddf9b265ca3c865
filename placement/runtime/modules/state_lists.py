"""Lists of states in a preset dict, which address a list of modules element by element."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from placement.errors import PlanError
from placement.plan.config import PlanConfig
from placement.plan.roles import ATTACHED
from placement.plan.state import Place, State
from placement.runtime.modules.components import Components, modules_in
from placement.runtime.modules.inventory import ComponentInventory, scan

_Element = tuple[str, int]
"""A component's name, and the index of one of its modules."""


def states_in_dict(plan: PlanConfig, phase_dict: Any, components: Components) -> dict[str, State]:
    """As `plan.states_in_dict`, for a dict in which a component may have a list of states."""
    given = phase_dict.items() if isinstance(phase_dict, Mapping) else ()
    lists = {key: value for key, value in given if isinstance(value, list | tuple)}
    if not lists or any(str(key).lower() in ATTACHED for key in lists):  # Those are refused.
        return plan.states_in_dict(phase_dict, components)
    # This also checks the lists' keys.
    states = plan.states_in_dict({**phase_dict, **dict.fromkeys(lists)}, components)
    own: dict[_Element, dict[str, Any]] = {}
    for key, entries in lists.items():
        for element, entry in zip(_elements(key, len(entries), components), entries, strict=False):
            own.setdefault(element, dict.fromkeys(lists))[key] = {} if entry is None else entry
    for name in dict.fromkeys(name for name, _ in own):
        each = [
            plan.states_in_dict({**phase_dict, **own[name, index]}, components).get(name, State())
            for index in range(len(modules_in(components[name])))
        ]
        states[name] = State.of_elements(each)
        _refuse_what_needs_the_whole(name, states[name])
    return states


def _elements(key: str, count: int, components: Components) -> list[_Element]:
    """The modules of the component of this name, or else those of every member of the role."""
    roles = components.roles
    members = sorted(roles.addressed(key.lower(), components) or roles.addressed(key, components))
    found: list[_Element] = []
    for names in ([name for name in members if name == key], members):
        found = [(n, index) for n in names for index in range(len(modules_in(components[n])))]
        if len(found) == count:
            return found
    if members:
        raise PlanError(
            f"{key!r} has a list of {count} states, and {len(found)} modules. Give one state for "
            "each module, or one state for them all."
        )
    return []


def _refuse_what_needs_the_whole(name: str, state: State) -> None:
    offloads = {
        (e.stream_blocks, e.disk_blocks, e.stream_trainable, e.offload_activations)
        for e in state.elements
    }
    devices = {each.device for each in state.elements}
    only_as_a_whole = {Place.ON_DEMAND, Place.RELEASED, Place.EXTERNAL}
    needs_one_device = state.stream_blocks or devices & only_as_a_whole
    if len(offloads) > 1 or (len(devices) > 1 and needs_one_device):
        raise PlanError(
            f"the modules of {name!r} stream, offload, or are on demand, released or external "
            f"only as a whole. Make each a component of its own, as {name!r} and '{name}_2'."
        )


def by_element(
    components: Mapping[str, ComponentInventory], states: Mapping[str, State]
) -> tuple[dict[str, ComponentInventory], dict[str, State]]:
    """Both again, with a component of its own for each module that has a state of its own."""
    parts, own_states = dict(components), dict(states)
    for name, component in components.items():
        if states.get(name, State()).elements:
            del parts[name], own_states[name]
            for index, state in enumerate(states[name].for_each(len(component.given))):
                key = f"{name}[{index}]"
                parts[key], own_states[key] = scan(name, [component.given[index]]), state
    return parts, own_states
