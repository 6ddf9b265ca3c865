"""Which parameters a state makes learn."""

from __future__ import annotations

import fnmatch
from collections.abc import Collection, Mapping

from placement.errors import PlanError, StateError, quote, unknown
from placement.policy.roles import role_of
from placement.policy.state import SELECTORS, State
from placement.runtime.libraries import huggingface, peft
from placement.runtime.libraries.quantizers.registry import is_quantised
from placement.runtime.modules.inventory import ComponentInventory


def select(component: ComponentInventory, selector: str) -> set[int]:
    """The ids of the parameters that one selector matches."""
    if selector == "none":
        return set()
    if selector == "all":
        return set(map(id, component.visible_parameters()))
    if selector == "lora":
        return {key for key, active in component.adapters.items() if active}
    if selector == "embedding":
        layers = map(huggingface.token_embedding, component.roots)
        return {id(layer.weight) for layer in layers if layer is not None}
    return {
        id(ref.tensor)
        for ref in component.parameters
        for path in component.paths(ref)
        if any(fnmatch.fnmatchcase(name, selector) for name in (path, peft.original_name(path)))
    }


def trainability(
    components: Mapping[str, ComponentInventory],
    states: Mapping[str, State],
    excused: Collection[str] = (),
) -> dict[int, bool]:
    """`requires_grad` for each parameter that the states speak of, by its id.

    A selector must match in at least one member of a role, unless one of them is `excused`.
    """
    learns: dict[int, bool] = {}
    chosen: set[int] = set()
    matched: set[tuple[str, str]] = set()
    asked: dict[tuple[str, str], ComponentInventory] = {}
    for name, component in components.items():
        state = states.get(name)
        if state is None or not state.sets_trainability:
            continue
        if state.trainable is None:
            spoken_for = select(component, "all") - component.adapters.keys()
            own = spoken_for if state.requires_grad else set()
        else:
            spoken_for, own = set(component.ids[: len(component.parameters)]), set()
            for selector in state.trainable:
                key = (role_of(name) or name, selector)
                asked.setdefault(key, component)
                found = select(component, selector)
                if found or selector == "none" or name in excused:
                    matched.add(key)
                own |= found
        _refuse_quantised(component, own)
        learns.update(dict.fromkeys(spoken_for, False))
        chosen |= own
    for key, component in asked.items():
        if key not in matched:
            raise PlanError(_matches_nothing(component, key[1]))
    learns.update(dict.fromkeys(chosen, True))
    return learns


def _refuse_quantised(component: ComponentInventory, chosen: set[int]) -> None:
    for ref in component.parameters if chosen else ():
        if id(ref.tensor) in chosen and is_quantised(ref.tensor):
            raise StateError(
                f"{component.name}.{component.path(ref)} is quantised or not floating-point, and "
                "cannot learn. Train a LoRA, or name the parameters that learn in 'trainable'."
            )


def _matches_nothing(component: ComponentInventory, selector: str) -> str:
    start = f"the selector {quote(selector)} matches no parameter of {component.name!r}."
    if selector == "lora":
        return f"{start} Inject a PEFT adapter before building the Placer, and make it active."
    if selector in SELECTORS or not component.parameters:
        return f"{start} Use 'none', or name the parameters with a glob."
    example = component.path(component.parameters[-1])
    hint = unknown("selector", selector, SELECTORS).partition(". ")[2]
    return f"{start} A glob must match a whole name, such as {example!r}. {hint}"
