"""Taking components in: the checks and the casts that are made once."""

from __future__ import annotations

from collections.abc import Collection, Mapping
from typing import Any
from weakref import WeakKeyDictionary, WeakSet

import torch
from torch import nn

from placement.policy.plan import Plan, check_names, states_of
from placement.policy.state import RELEASED, State
from placement.runtime.libraries.quantizers.registry import quantizer_of
from placement.runtime.loading.verify import ReleaseVerifier
from placement.runtime.modules import selectors
from placement.runtime.modules.inventory import ComponentInventory, Inventory
from placement.runtime.modules.token_rows import TokenIds
from placement.runtime.offload.selection import select_streamed
from placement.runtime.prepare import dtypes, pretrained
from placement.runtime.transition.engine import Engine, plain_mode
from placement.runtime.transition.request import place_of, refuse_managed


class Preparer:
    """Checks the plan against the components, and casts each of them exactly once.

    Nothing is cast until every check has passed. It keeps modules weakly, and remembers the dtypes
    that it left them in, so that `check()` can tell when someone has cast one again.
    """

    def __init__(
        self,
        plan: Plan | None,
        engine: Engine,
        verifier: ReleaseVerifier,
        tokens: TokenIds,
    ) -> None:
        self._plan = plan
        self._engine = engine
        self._verifier = verifier
        self._tokens = tokens
        self._done: WeakSet[nn.Module] = WeakSet()
        self.dtypes: WeakKeyDictionary[Any, dict[str, torch.dtype]] = WeakKeyDictionary()
        """By module and key."""

    def take_in(
        self, inventory: Inventory, lazy: Collection[str], unprepared: Collection[str]
    ) -> None:
        """Deal with the components that are new.

        `lazy` ones were built empty. `unprepared` ones are taken in again after their `prepare`.
        """
        wanted: Mapping[int, torch.dtype] = {}
        if self._plan is not None:
            self._check_plan(self._plan, inventory, unprepared)
            wanted = dtypes.wanted_dtypes(self._plan, inventory.components, unprepared)
        with plain_mode():
            for name, component in inventory.components.items():
                if all(root in self._done for root in component.roots):
                    continue
                if name in lazy and any(ref.tensor.is_meta for ref in component.parameters):
                    pretrained.start_released(component, self._verifier.sources[name], wanted)
                elif not inventory.is_released(component):
                    _finish_quantising(component)
                    dtypes.cast(component, wanted)
                if name not in unprepared:
                    self._mark_done(component)

    def _mark_done(self, component: ComponentInventory) -> None:
        self._done.update(component.roots)
        for ref in component.parameters:
            # `start_released` has replaced the tensors that the inventory found.
            self.dtypes.setdefault(ref.holder, {})[ref.key] = ref.slots[ref.key].dtype

    def check_states(self, states: Mapping[str, State]) -> None:
        """Refuse states that need a loader or token ids that were not given."""
        for name, state in states.items():
            if state.device == RELEASED and name not in self._verifier.sources:
                inventory = self._engine.inventory()  # Another Placer may have released it.
                if not inventory.is_released(inventory.components[name]):
                    self._verifier.require_source(name)
            if "embedding" in state.selectors:
                self._tokens.require(name)

    def _check_plan(self, plan: Plan, inventory: Inventory, unprepared: Collection[str]) -> None:
        """Raise now what any phase of the plan would raise later."""
        components = inventory.components
        check_names(plan, components)
        phases = {phase: states_of(plan, phase, components) for phase in plan.phases}
        learning = {
            phase: selectors.trainability(components, states, unprepared)
            for phase, states in phases.items()
        }
        for phase, states in phases.items():
            self.check_states(states)
            for name, component in components.items():
                state = states.get(name, State())
                if place_of(state, self._engine.accelerator) is not None:
                    refuse_managed(component)
                if state.stream_blocks and name not in unprepared:
                    learns = learning["train"] | learning[phase]
                    select_streamed(inventory, component, state.stream_blocks, learns)


def _finish_quantising(component: ComponentInventory) -> None:
    for ref in component.parameters:
        if quantizer := quantizer_of(ref.tensor):
            quantizer.finish(ref.tensor)
