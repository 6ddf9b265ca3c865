"""Live components, as the rules of `plan/parameters.py` see them."""

from __future__ import annotations

import functools
from collections.abc import Mapping

from placement.errors import PlanError, StateError
from placement.plan import parameters as rules
from placement.plan.parameters import Key
from placement.plan.state import SELECTORS, State
from placement.runtime.libraries import huggingface, peft
from placement.runtime.libraries.quantizers.registry import is_quantized
from placement.runtime.modules.inventory import ComponentInventory, Inventory
from placement.runtime.modules.state_lists import by_element


class LiveParameters:
    """One component's parameters, keyed by id. Each fact is read when a rule first asks for it."""

    def __init__(self, component: ComponentInventory) -> None:
        self._component = component
        self._tensors = {id(ref.tensor): ref.tensor for ref in component.parameters}

    @functools.cached_property
    def keys(self) -> set[Key]:
        return set(self._tensors)

    @functools.cached_property
    def names(self) -> dict[Key, list[str]]:
        names: dict[Key, list[str]] = {}
        for ref in self._component.parameters:
            names.setdefault(id(ref.tensor), []).extend(self._component.paths(ref))
        return names

    @functools.cached_property
    def visible(self) -> set[Key]:
        return {id(parameter) for parameter in self._component.visible_parameters()}

    @property
    def adapters(self) -> dict[Key, bool]:
        return self._component.adapters

    @functools.cached_property
    def adapter_biases(self) -> set[Key]:
        return peft.trained_biases(self._component.modules) - self.adapters.keys()

    @functools.cached_property
    def token_tables(self) -> set[Key]:
        layers = [huggingface.token_embedding(root) for root in self._component.roots]
        return {id(layer.weight) for layer in layers if layer is not None}

    @functools.cached_property
    def quantized(self) -> set[Key]:
        return {key for key, tensor in self._tensors.items() if is_quantized(tensor)}

    @functools.cached_property
    def castable(self) -> set[Key]:
        if self._component.manager:
            return set()
        floating = {key for key, t in self._tensors.items() if t.is_floating_point()}
        return floating - self.quantized

    @functools.cached_property
    def kept_in_fp32(self) -> set[Key]:
        return self._kept(under_fp16=False)

    @functools.cached_property
    def kept_from_fp16(self) -> set[Key]:
        return self._kept(under_fp16=True) - self.kept_in_fp32

    def _kept(self, under_fp16: bool) -> set[Key]:
        tests = [huggingface.kept_in_fp32(root, under_fp16) for root in self._component.roots]
        return {key for key, names in self.names.items() if any(test(names[0]) for test in tests)}


def parameters_of(components: Mapping[str, ComponentInventory]) -> dict[str, LiveParameters]:
    return {name: LiveParameters(component) for name, component in components.items()}


def trainability(
    inventory: Inventory, states: Mapping[str, State], lenient: bool = False
) -> dict[Key, bool]:
    """`requires_grad` for each parameter that the states speak of, by its id.

    What cannot be so is refused, but a selector needs no match if `lenient`, or before `prepare`.
    """
    components, states = by_element(inventory.components, states)
    excused = set()
    for key, part in components.items():
        if lenient or not inventory.components[part.name].is_prepared:
            excused.add(key)
    parameters = parameters_of(components)
    learns = rules.trainability(parameters, states)
    for key, component in components.items():
        if held := inventory.components[component.name].held_frozen:
            globs = set(states.get(key, State()).selectors) - set(SELECTORS)
            learns |= dict.fromkeys(
                (held & learns.keys()) - rules.select(parameters[key], globs), False
            )
    if stuck := rules.find_quantized_learner(parameters, learns):
        raise StateError(
            f"{'.'.join(stuck)} is quantised or not floating-point, and cannot learn. Train a "
            "LoRA, or name the parameters that learn in 'trainable'."
        )
    if empty := rules.find_empty_selector(inventory.roles, parameters, states, excused):
        name, selector = empty
        raise PlanError(rules.describe_empty_selector(name, parameters[name], selector))
    return learns


def trainability_alone(component: ComponentInventory, state: State) -> dict[Key, bool]:
    """The same for one component, whatever others ask. Its selectors need no match."""
    name = component.name
    return trainability(Inventory({name: component}, {}, {}), {name: state}, lenient=True)
