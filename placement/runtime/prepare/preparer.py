"""Taking components in: the checks, the casts and the workload, each once."""

from __future__ import annotations

from collections.abc import Collection, Iterable, Mapping
from typing import Any
from weakref import WeakKeyDictionary, WeakSet

import attrs
import torch
from torch import nn

from placement.errors import PlanError
from placement.plan.checks import check_names, why_not_on_disk
from placement.plan.config import PlanConfig
from placement.plan.parallel import check_parallel
from placement.plan.state import Place, State
from placement.plan.stepping import check_stepping
from placement.runtime.libraries.quantizers.registry import quantizer_of
from placement.runtime.loading.verify import ReleaseVerifier
from placement.runtime.memory.devices import CPU
from placement.runtime.memory.spans import plain_mode
from placement.runtime.modules import selectors
from placement.runtime.modules.components import LifeStage
from placement.runtime.modules.inventory import ComponentInventory, Inventory, scan
from placement.runtime.modules.token_rows import TokenIds
from placement.runtime.offload.selection import select_on_disk, select_streamed
from placement.runtime.prepare import dtypes, packing, quantize, quantized_guards, switches
from placement.runtime.prepare.empty import EmptyComponent
from placement.runtime.prepare.precision import FullPrecision
from placement.runtime.transition import away_marks
from placement.runtime.transition.engine import Engine
from placement.runtime.transition.request import place_of, refuse_managed

_HAVE_QUANTIZING_KERNELS = ("cuda", "xpu")


class Preparer:
    """Checks the plan against the components, and prepares each of them exactly once.

    Nothing is changed until every check has passed. It keeps modules weakly, and remembers the
    dtypes that it left them in, so that `check()` can tell when someone has cast one again.
    """

    def __init__(
        self, plan: PlanConfig, engine: Engine, verifier: ReleaseVerifier, tokens: TokenIds
    ) -> None:
        self._plan = plan
        self._engine = engine
        self._verifier = verifier
        self._tokens = tokens
        self._done: WeakSet[nn.Module] = WeakSet()
        self.dtypes: WeakKeyDictionary[Any, dict[str, torch.dtype]] = WeakKeyDictionary()
        """By module and key."""

    def take_in(self, inventory: Inventory, watched: Mapping[str, FullPrecision]) -> None:
        """Deal with the components that are new.

        One that has a `prepare` is taken in again after it, and `watched` has what was seen of it.
        """
        if any(packing.has_packed_weights(inventory.components[name].modules) for name in watched):
            inventory = self._with_learners_unpacked(inventory, watched)
        new = {
            name: component
            for name, component in inventory.components.items()
            if not all(root in self._done for root in component.roots)
        }
        learning = self._check_plan(inventory)
        due = self._check_workload(inventory, new.values(), learning)
        wanted = dtypes.wanted_dtypes(self._plan, inventory.components)
        with plain_mode():
            for name, component in new.items():
                before = {id(ref.tensor): ref.tensor.dtype for ref in component.parameters}
                is_lazy = component.stage is not LifeStage.GIVEN
                if is_lazy and any(ref.tensor.is_meta for ref in component.parameters):
                    empty = EmptyComponent(component, self._verifier.sources[name])
                    empty.cast(wanted, dtypes.ever_trainable(self._plan, {name: component}))
                    self._verifier.trusted.add(name)
                    self._quantize(inventory, component)
                    empty.release(self._quantizing_device(name))
                elif name in watched or not inventory.is_released(component):
                    _finish_quantizing(component)
                    if name in watched:
                        watched[name].widen(component, wanted)
                    dtypes.cast(component, wanted)
                    self._quantize(inventory, component)
                taken_in = scan(name, component.given)
                cast = {key for key, dtype in before.items() if wanted.get(key, dtype) != dtype}
                everything = {id(ref.tensor) for ref in taken_in.parameters}
                self._engine.rounded.note(taken_in, everything if is_lazy else cast)
                away_marks.lift([taken_in])
                is_packed = packing.has_packed_weights(taken_in.modules)
                if is_packed or any(map(quantize.is_ours, taken_in.modules)):
                    quantized_guards.put_on(taken_in, self._verifier.sources.get(name))
                away_marks.put_on([taken_in], self._engine.accelerator)
                if component.is_prepared:
                    self._mark_done(taken_in)
        for turn_on in due:
            turn_on()

    def _with_learners_unpacked(self, inventory: Inventory, names: Iterable[str]) -> Inventory:
        learning = dtypes.ever_trainable(self._plan, inventory.components)
        with plain_mode():
            for name in names:
                packing.unpack_learners(inventory.components[name], learning)
        return self._engine.inventory()

    def _method_for(self, name: str) -> str | None:
        """How we are to quantise a component, if we are."""
        return self._plan.quantization(name) if self._plan.workload.apply else None

    def _quantize(self, inventory: Inventory, component: ComponentInventory) -> None:
        if method := self._method_for(component.name):
            # It may share layers with a component that has just been quantised.
            quantize.quantize(inventory, scan(component.name, component.given), method)

    def _quantizing_device(self, name: str) -> torch.device:
        """Where a component is quantised as it loads. The host would take minutes over it."""
        device = self._engine.accelerator
        if not self._method_for(name) or device.type not in _HAVE_QUANTIZING_KERNELS:
            return CPU
        self._verifier.quantized_on[name] = device
        return device

    def _mark_done(self, component: ComponentInventory) -> None:
        self._done.update(component.roots)
        for ref in component.parameters:
            self.dtypes.setdefault(ref.holder, {})[ref.key] = ref.tensor.dtype

    def check_states(self, states: Mapping[str, State], inventory: Inventory | None = None) -> None:
        """Refuse states that need a loader or token ids that were not given."""
        for name, state in states.items():
            if state.disk_blocks:
                self._check_disk(name, state)
            if state.needs_checkpoint and name not in self._verifier.sources:
                inventory = inventory or self._engine.inventory()
                component = inventory.components[name]
                # Another Placer may have released it.
                if not inventory.is_released(component):
                    self._verifier.require_source(component)
            if "embedding" in state.selectors:
                self._tokens.require(name)

    def _check_disk(self, name: str, state: State) -> None:
        if why := why_not_on_disk(self._plan, name, state):
            raise PlanError(why)
        source = self._verifier.sources.get(name)
        if source is not None and not source.is_read_in_place:
            raise PlanError(
                f"{name!r} has disk_blocks, and its loader is a function or a pickle that must be "
                "loaded whole. Give it a safetensors or GGUF file."
            )

    def without_needless_releases(self, states: Mapping[str, State]) -> dict[str, State]:
        """The states, with a component kept in RAM that has no checkpoint to be left in.

        The script has had such a module in memory, so there is room for it.
        """
        found, inventory = dict(states), None
        if not self._verifier.is_lenient:
            return found
        for name, state in states.items():
            if not state.needs_checkpoint or name in self._verifier.sources:
                continue
            inventory = inventory or self._engine.inventory()
            component = inventory.components[name]
            if not (inventory.is_released(component) or self._verifier.source_of(component)):
                place = Place.HOST if state.place is Place.RELEASED else state.place
                found[name] = attrs.evolve(state, place=place, waits=Place.HOST, disk_blocks=0)
        return found

    def _check_plan(self, inventory: Inventory) -> set[int]:
        """Raise now what any phase would raise later. Return the ids of what learns in any."""
        plan, components = self._plan, inventory.components
        check_names(plan, components)
        check_parallel(plan, components)
        check_stepping(plan, components)
        phases = {phase: plan.states(phase, components) for phase in plan.phases}
        learning = {
            phase: selectors.trainability(inventory, states) for phase, states in phases.items()
        }
        for phase, states in phases.items():
            self.check_states(self.without_needless_releases(states), inventory)
            for name, component in components.items():
                state = states.get(name, State())
                if place_of(state, self._engine.accelerator) is not None:
                    refuse_managed(component)
                if state.stream_blocks and component.is_prepared and not component.is_sharded:
                    learns = learning["train"] | learning[phase]
                    count, with_learners = state.stream_blocks, bool(state.stream_trainable)
                    selection = select_streamed(inventory, component, count, learns, with_learners)
                    select_on_disk(component, selection, state.disk_blocks or 0, learns)
        return {key for learns in learning.values() for key in learns if learns[key]}

    def _check_workload(
        self, inventory: Inventory, new: Iterable[ComponentInventory], learning: Collection[int]
    ) -> list[switches.Switch]:
        """Refuse what `workload.apply` cannot do. Return the switches that it will turn on."""
        plan = self._plan
        if not plan.workload.apply:
            return []
        phases = [plan.states(phase, inventory.components) for phase in plan.phases]
        due = []
        for component in new:
            if method := self._method_for(component.name):
                quantize.check(inventory, component, method, learning)
            own = [states.get(component.name, State()) for states in phases]
            due += switches.to_turn_on(plan, inventory, component, own)
        return due


def _finish_quantizing(component: ComponentInventory) -> None:
    for ref in component.parameters:
        if quantizer := quantizer_of(ref.tensor):
            quantizer.finish(ref.tensor)
