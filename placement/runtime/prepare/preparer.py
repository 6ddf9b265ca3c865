"""Taking components in: the checks and casts made once, and the first load of empty ones."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any
from weakref import WeakKeyDictionary, WeakSet

import attrs
import torch
from torch import nn

from placement.policy import roles
from placement.policy.plan import Plan, check_names, overlay_of, states_of
from placement.policy.rules import HOST
from placement.policy.state import EXTERNAL, RELEASED, State
from placement.runtime.libraries import torch_private
from placement.runtime.libraries.quantizers.registry import quantizer_of
from placement.runtime.loading.verify import ReleaseVerifier
from placement.runtime.memory.devices import CPU, RELEASED_DEVICE
from placement.runtime.modules import selectors
from placement.runtime.modules.inventory import Inventory
from placement.runtime.modules.token_rows import TokenIds
from placement.runtime.offload.selection import select_streamed
from placement.runtime.prepare import dtypes as casts
from placement.runtime.prepare import pretrained
from placement.runtime.transition import target as targets
from placement.runtime.transition.engine import plain_mode
from placement.runtime.transition.target import Target

Prepare = Callable[[Any], object]


class Preparer:
    def __init__(
        self,
        plan: Plan | None,
        accelerator: torch.device,
        verifier: ReleaseVerifier,
        tokens: TokenIds,
    ) -> None:
        self._plan = plan
        self._accelerator = accelerator
        self._verifier = verifier
        self._tokens = tokens
        self._adopted: WeakSet[nn.Module] = WeakSet()
        self.dtypes: WeakKeyDictionary[Any, dict[str, torch.dtype]] = WeakKeyDictionary()
        self.lazy: set[str] = set()
        """Components that were built empty."""
        self.unprepared: dict[str, Prepare] = {}

    def adopt(self, inventory: Inventory) -> None:
        """Check the plan against every component, then cast those that are new."""
        wanted = self._check(inventory) if self._plan else {}
        with plain_mode():
            for name, component in inventory.components.items():
                if all(root in self._adopted for root in component.roots):
                    continue
                if name in self.lazy and any(ref.tensor.is_meta for ref in component.parameters):
                    pretrained.start_released(component, self._verifier.sources[name], wanted)
                elif not inventory.is_released(component):
                    for ref in component.parameters:
                        if quantizer := quantizer_of(ref.tensor):
                            quantizer.finish(ref.tensor)
                    casts.cast(component, wanted)
                if name not in self.unprepared:
                    self._adopted.update(component.roots)
                    for module, key, *_ in component.parameters:
                        self.dtypes.setdefault(module, {})[key] = torch_private.own_parameters(
                            module
                        )[key].dtype

    def _check(self, inventory: Inventory) -> dict[int, torch.dtype]:
        plan, components = self._plan or Plan(), inventory.components
        check_names(plan, components)
        wanted = casts.wanted_dtypes(plan, components, self.unprepared)
        for phase in plan.phases:
            states = states_of(plan, phase, components)
            self.validate(inventory, states)
            for name, component in components.items():
                state = states.get(name, State())
                if targets.place_of(state, self._accelerator) is not None:
                    targets.refuse_managed(component)
                if state.stream_blocks and name not in self.unprepared:
                    train = states_of(plan, "train", components) | {
                        key: value for key, value in states.items() if value.sets_trainability
                    }
                    learns = selectors.trainability(components, train, self.unprepared)
                    select_streamed(inventory, component, state.stream_blocks, learns)
        return wanted

    def validate(self, inventory: Inventory, states: Mapping[str, State]) -> None:
        """Refuse states that need a loader or token ids that were not given."""
        for name, state in states.items():
            component = inventory.components.get(name)
            if component and state.device == RELEASED and not inventory.is_released(component):
                self._verifier.require_source(name)
            if component and "embedding" in (state.trainable or ()):
                self._tokens.require(name)

    def freeze_for_streaming(
        self, states: Mapping[str, State], intent: Mapping[str, State]
    ) -> dict[str, State]:
        """Only frozen weights stream, so a phase that comes before `train` freezes as it will."""
        result = dict(states)
        for name, state in states.items() if self._plan else ():
            known = state.sets_trainability or intent.get(name, State()).sets_trainability
            if state.stream_blocks and state.device not in (HOST, RELEASED) and not known:
                train = states_of(self._plan or Plan(), "train", states).get(name, State())
                frozen = State(trainable=train.trainable, requires_grad=train.requires_grad)
                result[name] = state.over(frozen)
        return result

    def defer_loads(
        self, inventory: Inventory, states: Mapping[str, State], phase: object
    ) -> dict[str, State]:
        """A phase that only wants an unloaded component out of the way does not load it."""
        overlay = overlay_of(self._plan, phase) if self._plan and isinstance(phase, str) else {}
        result = dict(states)
        for name in self.lazy & states.keys() & inventory.components.keys():
            state = states[name]
            asked = any("device" in overlay.get(key, {}) for key in roles.keys_for(name))
            unloaded = inventory.is_released(inventory.components[name])
            if unloaded and state.device == HOST and not (asked or state.learns):
                result[name] = attrs.evolve(state, device=RELEASED)
        return result

    def park_loaded(self, inventory: Inventory, target: Target) -> None:
        """Once loaded, a component goes back to where the plan wants it, not to the disk."""
        for name in self.lazy & inventory.components.keys():
            if target.intent.get(name, State()).device == HOST:
                for ref in inventory.components[name].refs:
                    key = id(ref.tensor)
                    if target.places.get(key) == RELEASED_DEVICE and key not in inventory.released:
                        target.places[key] = CPU

    def due(self, states: Mapping[str, State]) -> list[str]:
        """The components that these states load for the first time, and that have a `prepare`."""
        idle = (None, RELEASED, EXTERNAL)
        return [name for name in self.unprepared if states.get(name, State()).device not in idle]
