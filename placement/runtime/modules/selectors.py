"""Which parameters a state makes learn."""

from __future__ import annotations

import fnmatch
from collections.abc import Collection, Mapping

from placement.errors import PlanError, StateError, quote, unknown
from placement.policy.roles import role_of
from placement.policy.state import SELECTORS, State
from placement.runtime.libraries import huggingface, peft
from placement.runtime.modules.inventory import Holdings, is_quantised


def select(holdings: Holdings, selector: str) -> set[int]:
    """The ids of the parameters that one selector matches."""
    if selector == "none":
        return set()
    if selector == "all":
        return set(map(id, holdings.visible_parameters()))
    if selector == "lora":
        return {key for key, active in holdings.adapters.items() if active}
    if selector == "embedding":
        layers = map(huggingface.token_embedding, holdings.roots)
        return {id(layer.weight) for layer in layers if layer is not None}
    return {
        id(held.tensor)
        for held in holdings.parameters
        for path in holdings.paths(held)
        if any(fnmatch.fnmatchcase(name, selector) for name in (path, peft.original_name(path)))
    }


def trainability(
    components: Mapping[str, Holdings], states: Mapping[str, State], excused: Collection[str] = ()
) -> dict[int, bool]:
    """`requires_grad` for each parameter that the states speak of, by its id.

    A selector must match in at least one member of a role, unless one of them is `excused`.
    """
    learns: dict[int, bool] = {}
    chosen: set[int] = set()
    matched: set[tuple[str, str]] = set()
    asked: dict[tuple[str, str], Holdings] = {}
    for name, holdings in components.items():
        state = states.get(name)
        if state is None or not state.sets_trainability:
            continue
        if state.trainable is None:
            spoken_for = select(holdings, "all") - holdings.adapters.keys()
            own = spoken_for if state.requires_grad else set()
        else:
            spoken_for, own = set(holdings.ids[: len(holdings.parameters)]), set()
            for selector in state.trainable:
                key = (role_of(name) or name, selector)
                asked.setdefault(key, holdings)
                found = select(holdings, selector)
                if found or selector == "none" or name in excused:
                    matched.add(key)
                own |= found
        _refuse_quantised(holdings, own)
        learns.update(dict.fromkeys(spoken_for, False))
        chosen |= own
    for key, holdings in asked.items():
        if key not in matched:
            raise PlanError(_matches_nothing(holdings, key[1]))
    learns.update(dict.fromkeys(chosen, True))
    return learns


def _refuse_quantised(holdings: Holdings, chosen: set[int]) -> None:
    for held in holdings.parameters if chosen else ():
        if id(held.tensor) in chosen and is_quantised(held.tensor):
            raise StateError(
                f"{holdings.name}.{holdings.path(held)} is quantised or not floating-point, and "
                "cannot learn. Train a LoRA, or name the parameters that learn in 'trainable'."
            )


def _matches_nothing(holdings: Holdings, selector: str) -> str:
    start = f"the selector {quote(selector)} matches no parameter of {holdings.name!r}."
    if selector == "lora":
        return f"{start} Inject a PEFT adapter before building the Placer, and make it active."
    if selector in SELECTORS or not holdings.parameters:
        return f"{start} Use 'none', or name the parameters with a glob."
    example = holdings.path(holdings.parameters[-1])
    hint = unknown("selector", selector, SELECTORS).partition(". ")[2]
    return f"{start} A glob must match a whole name, such as {example!r}. {hint}"
