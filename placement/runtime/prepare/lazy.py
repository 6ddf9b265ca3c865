"""First loads: when a component that was built empty gets its weights and its `prepare`."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch
from torch import nn

from placement.errors import PlanError, unknown
from placement.log import logger
from placement.plan.config import PlanConfig
from placement.plan.phases import overlay_state
from placement.plan.state import Place, State, States
from placement.runtime.loading.recipes import WeightSource
from placement.runtime.loading.released import letting_run
from placement.runtime.modules.components import Components, LifeStage
from placement.runtime.prepare.precision import FullPrecision
from placement.runtime.prepare.quantize import guarding_prepare
from placement.runtime.transition.engine import Engine
from placement.runtime.transition.request import keep_released
from placement.units import DTYPE_NAMES

Prepare = Callable[[Any], object]


class LazyComponents:
    """The components that `from_pretrained` built empty, and each `prepare` that has yet to run.

    Such a component starts out released, so its first load is an ordinary refill. This class only
    says which need no load, and runs a `prepare` once: one that has run is never undone. Everyone
    else reads a component's `LifeStage`.
    """

    def __init__(
        self,
        plan: PlanConfig,
        engine: Engine,
        components: Components,
        sources: Mapping[str, WeightSource],
        prepare: Mapping[str, Prepare],
    ) -> None:
        for name in prepare:
            if name not in sources:
                raise PlanError(unknown("component", name, sources, " in prepare"))
        for name in sources:
            components.stages[name] = LifeStage.UNPREPARED if name in prepare else LifeStage.LAZY
        self._plan = plan
        self._engine = engine
        self._components = components
        self._prepare = dict(prepare)
        self._sources = sources
        dtype = plan.dtypes.get("trainable")
        self._learning_dtype = getattr(torch, DTYPE_NAMES[dtype]) if dtype else None
        self.watched: dict[str, FullPrecision] = {}
        """What was seen of a `prepare`, while its component is being taken in again."""

    def not_needed(self, states: Mapping[str, State], overlay: States) -> set[str]:
        """Those that a phase only wants out of the way, which is no reason to load one.

        One is needed if the plan's `overlay` for that phase puts it on the host in so many words.
        """
        found = set()
        for name in states.keys() & self._components.stages:
            written = overlay_state(self._components.roles, overlay, name)
            is_asked_for = (written or State()).place is not None
            if states[name].place == Place.HOST and not (is_asked_for or states[name].learns):
                found.add(name)
        return found

    @contextlib.contextmanager
    def prepared_for(
        self, states: Mapping[str, State], overlay: States, label: str
    ) -> Iterator[bool]:
        """Load and prepare what these states need, and yield whether there was any.

        If that or the block fails, put all back.
        """
        due = self._due(states, overlay)
        if not due:
            yield False
            return
        before = self._engine.save()
        try:
            for name in due:
                self._load_and_prepare(name, label)
            yield True
        except BaseException as error:
            self._engine.roll_back(before, error)
            raise

    def _due(self, states: Mapping[str, State], overlay: States) -> list[str]:
        if not self._prepare:
            return []
        needed = keep_released(self._engine.inventory(), states, self.not_needed(states, overlay))
        unloaded = (None, Place.RELEASED, Place.EXTERNAL)
        return [name for name in self._prepare if needed.get(name, State()).place not in unloaded]

    def _load_and_prepare(self, name: str, label: str) -> None:
        first = State(place=Place.HOST)
        train = self._plan.train_states(self._components).get(name, State())
        if train.waits_on_disk or self._plan.shards(name, train):
            # RAM may have no room for it. A frozen weight that `prepare` reads is not kept.
            first = State(place=Place.RELEASED, requires_grad=False)
        self._apply(name, first, label, f"load {name!r}")
        logger.debug("%r goes through its `prepare`", name)
        module = self._components[name]
        precision = FullPrecision(self._learning_dtype, self._sources[name])
        with guarding_prepare(name, module):
            component = self._engine.inventory().components[name]
            with letting_run(component), torch.inference_mode(False), precision:
                result = self._prepare[name](module)
            self._engine.release_what_was_read()
            del self._prepare[name]
            self._components.stages[name] = LifeStage.LAZY
            prepared = result if _replaces(result, module) else self._components[name]
            # Setting it, even to the same module, has it checked and cast.
            try:
                self.watched = {name: precision}
                self._components[name] = prepared
            finally:
                self.watched = {}
        # Trainability that earlier phases asked for could not reach parameters that did not exist.
        earlier = self._engine.intent.get(name, State())
        self._apply(name, State(trainable=earlier.trainable), label, f"prepare {name!r}")

    def _apply(self, name: str, state: State, label: str, title: str) -> None:
        """Change one component, and leave the intent as it is."""
        self._engine.enter({name: state}, self._engine.intent, label, title)


def _replaces(result: object, module: nn.Module) -> bool:
    """A small part of the module is only what a lambda's call gave, as after resizing a table."""
    if not isinstance(result, nn.Module):
        return False
    is_part = result is not module and result in set(module.modules())
    return not is_part or 2 * len(list(result.parameters())) > len(list(module.parameters()))
