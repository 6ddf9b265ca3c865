"""Transitions: take the inventory, resolve a request against it, and do all or nothing."""

from __future__ import annotations

import time
import traceback
from collections.abc import Callable, Collection, Mapping

import attrs
import torch
from torch.profiler import record_function

from placement.errors import StateError, first_line
from placement.log import logger
from placement.plan.config import PlanConfig
from placement.plan.intent import updated
from placement.plan.state import Place, State
from placement.plan.streaming import keeps_first_blocks
from placement.runtime.libraries import torch_parallel, wrappers
from placement.runtime.libraries.torch_private import as_scripts_see, as_stored
from placement.runtime.loading.own_buffers import unshare_buffers
from placement.runtime.loading.verify import ReleaseVerifier
from placement.runtime.memory import devices
from placement.runtime.memory.host import HostMemory
from placement.runtime.memory.spans import plain_mode
from placement.runtime.modules.choices import FrozenAdapters
from placement.runtime.modules.components import Components, LifeStage, modules_in
from placement.runtime.modules.hooks import Resettable
from placement.runtime.modules.inventory import Inventory, scan
from placement.runtime.modules.optimizers import TrackedOptimizers
from placement.runtime.offload import kinds, saved_tensors
from placement.runtime.offload.streamer import Streamer
from placement.runtime.stepping import steppers
from placement.runtime.stepping.rounding import RoundedWeights
from placement.runtime.stepping.stepper import Stepper
from placement.runtime.transition import away_marks
from placement.runtime.transition.ddp import SyncedParameters
from placement.runtime.transition.diff import misplaced
from placement.runtime.transition.mover import Mover
from placement.runtime.transition.request import (
    Request,
    from_states,
    keep_loaded,
    keep_released,
    keep_shards,
)
from placement.runtime.transition.snapshot import Snapshot
from placement.runtime.transition.target import Target
from placement.runtime.transition.targeting import find_target
from placement.runtime.transition.transition import Transition
from placement.runtime.transition.visits import Visits

_RequestBuilder = Callable[[Inventory], Request]
"""A request is good for one inventory only, so a transition takes that first."""


class Engine:
    """Runs every transition of one Placer: phases, presets, restores and rollbacks alike.

    It remembers no tensor's state, since that is read afresh each time. It remembers what was
    asked for, and `intent` and `label` change only when a transition has succeeded.

    `on_error` sees a failure, and the label of the phase that was being entered, before the failure
    is rolled back.
    """

    def __init__(
        self,
        plan: PlanConfig,
        components: Components,
        verifier: ReleaseVerifier,
        on_error: Callable[[BaseException, str], None],
    ) -> None:
        self.accelerator = devices.by_name(plan.device)
        self.host = HostMemory(plan.pinned_memory)
        self.attached = TrackedOptimizers(self.host, self.accelerator)
        self.rounded = RoundedWeights(plan.stochastic_rounding)
        self.intent: Mapping[str, State] = {}
        """What the states applied so far ask of each component."""
        self.label = "start"
        """The name of the phase that is in force."""
        self._components = components
        self._verifier = verifier
        self._plan = plan
        self._on_error = on_error
        self._mover = Mover(self.host)
        self._frozen = FrozenAdapters()
        self._synced = SyncedParameters()
        self._visits = Visits(self.inventory, self.target_for, self.host, verifier)
        self._pending_rollback: Snapshot | None = None
        """Set while a rollback is unfinished. The next transition completes it."""

    def inventory(self) -> Inventory:
        """Read its tensors under `as_stored`."""
        with as_stored():
            given = self._components.items()
            components = {name: scan(name, modules_in(item)) for name, item in given}
            for component in components.values():
                component.stage = self._components.stages.get(component.name, LifeStage.GIVEN)
                component.is_parallel = self._plan.across_ranks is not None
                component.held_frozen = self._frozen.find(component)
            attached = self.attached.scan(components.values())
            return kinds.with_residence(Inventory(components, attached, {}, self._components.roles))

    def target_for(self, inventory: Inventory, request: Request) -> Target:
        keep_shards(inventory, request)
        return find_target(inventory, request, self._synced.among(inventory), self.accelerator)

    def save(self) -> Snapshot:
        with plain_mode():
            self.release_what_was_read()
            return self._snapshot(self.inventory())

    def release_what_was_read(self) -> None:
        for item in self._components.values():
            for module in modules_in(item):
                away_marks.release_what_was_read(wrappers.unwrapped(module))

    def enter(
        self,
        states: Mapping[str, State],
        intent: Mapping[str, State],
        label: str,
        title: str | None = None,
        not_needed: Collection[str] = (),
    ) -> None:
        """Go to these states, and call the result `label`. `title` is for logs and profiles.

        A released component that is `not_needed` stays released.
        """

        def build(inventory: Inventory) -> Request:
            needed = keep_released(inventory, states, not_needed)
            return from_states(inventory, needed, intent, self.accelerator)

        self._run(build, label, title or label)

    def restore(self, saved: Snapshot) -> None:
        """Go back to a snapshot. A lazy component that has been loaded since may stay so."""

        def build(inventory: Inventory) -> Request:
            request = saved.request(inventory, self._plan)
            keep_loaded(inventory, request)
            return request

        self._run(build, saved.label, f"back to {saved.label}")

    def close(self) -> None:
        """Park what only visits, and leave no hook but the guards of released components."""
        with plain_mode():
            inventory, states = self._reset_and_scan(), {}
        for name, component in inventory.components.items():
            place = None
            if kinds.home_of(component) is not None:
                lacks_some = any(id(ref.tensor) in inventory.released for ref in component.refs)
                place = Place.RELEASED if lacks_some else Place.HOST
            if kinds.running(component):
                states[name] = State(
                    place=place, stream_blocks=0, disk_blocks=0, offload_activations=False
                )
        intent = updated(self.intent, states)

        def park_the_rest(inventory: Inventory) -> Request:
            parking = attrs.evolve(inventory, streamed=())
            return from_states(parking, states, intent, self.accelerator)

        try:
            self.enter(states, intent, "closed")
        except StateError:  # A checkpoint is lost, so nothing more can be released.
            self._run(park_the_rest, "closed", "closed")
        away_marks.hand_over(self.inventory().components.values())
        for stepper in steppers.running(self.attached):
            stepper.detach()
        self.attached.clear()
        self.host.copies.clear()
        self.host.pinned.give_back()

    def _run(self, build: _RequestBuilder, label: str, title: str) -> None:
        started = time.perf_counter()
        with record_function(f"placement.transition {title}"), plain_mode():
            summary = self._carry_out(build, label)
        logger.info("%s: %s, in %.3f s", title, summary, time.perf_counter() - started)

    def _carry_out(self, build: _RequestBuilder, label: str) -> str:
        """Return a summary of what moved."""
        inventory = self._reset_and_scan()
        request = build(inventory)
        if self._pending_rollback:
            request = request.over(self._pending_rollback.request(inventory, self._plan))
        steppers.check(self.attached, request.intent, self.accelerator, inventory.sharded)
        self._synced.note(inventory, self.intent)
        transition = self._transition_to(inventory, request)
        if not (transition or request.own_modes or self._pending_rollback):
            self._arrive(inventory, request.intent, label)
            return "nothing moved"
        before = self._snapshot(inventory)
        try:
            transition.carry_out(self._mover)
            _call_own_train(request)
            summary = self._mover.summary()
            self._arrive(inventory, request.intent, label)
        except BaseException as error:
            del transition, inventory  # They hold memory that the way back may need.
            self.roll_back(before, error, failed_label=label)
            raise
        return summary

    def roll_back(
        self, before: Snapshot, error: BaseException, failed_label: str | None = None
    ) -> None:
        """Go back to `before`, by the same path. If that fails too, say so in a note on `error`."""
        self.intent, self.label, self._pending_rollback = before.intent, before.label, before
        try:
            self._mover.finish_moves()
            if failed_label is not None:
                self._on_error(error, failed_label)
            # The frames of the failed move hold device memory too.
            traceback.clear_frames(error.__traceback__)
            with record_function("placement.transition roll back"), plain_mode():
                inventory = self._reset_and_scan()
                request = before.request(inventory, self._plan)
                self._transition_to(inventory, request).carry_out(self._mover)
                _call_own_train(request)
                self._arrive(inventory, before.intent, before.label)
        except BaseException as second:
            with plain_mode():
                self._mover.finish_moves()
                misplaced_now = self._describe_misplaced(before)
            error.add_note(
                f"Putting things back failed too ({first_line(second)}). No value is lost. "
                f"Misplaced: {misplaced_now}. The next transition mends it."
            )
        else:
            cause, traffic = type(error).__name__, self._mover.summary()
            logger.info("roll back to %r after %s: %s", before.label, cause, traffic)

    def _transition_to(self, inventory: Inventory, request: Request) -> Transition:
        return Transition(inventory, self.target_for(inventory, request), self.host, self._verifier)

    def _arrive(self, inventory: Inventory, intent: Mapping[str, State], label: str) -> None:
        self._visits.adopt(inventory, intent)
        streamed = kinds.streamed(inventory.components.values())
        rounded = (
            self.rounded.among(inventory.components.values()) if self.attached.optimizers else ()
        )
        visiting = kinds.streamed_with_learners(inventory.components.values())
        steppers.arrange(
            self.attached,
            inventory,
            intent,
            streamed,
            visiting,
            rounded,
            self.host,
            self.accelerator,
        )
        _link_steppers(inventory)
        for name, component in inventory.components.items():
            if streamer := Streamer.among(component.hook_sets):
                streamer.kept.is_allowed = keeps_first_blocks(name, intent)
        self.attached.mark_averages()
        self._frozen.note(inventory.components.values())
        self.intent, self.label, self._pending_rollback = intent, label, None

    def _snapshot(self, inventory: Inventory) -> Snapshot:
        if self._pending_rollback:  # The modules are between two states, and this is the true one.
            return self._pending_rollback
        return Snapshot.take(inventory, self.intent, self.label)

    def _reset_and_scan(self) -> Inventory:
        """The inventory, once every pass has ended and every cache of device memory is empty."""
        on_optimizers: list[Resettable] = list(self.attached.optimizers.values())
        on_optimizers += steppers.running(self.attached)
        for hooks in on_optimizers:
            hooks.reset()
        saved_tensors.remove_all()
        self.release_what_was_read()
        for name, source in self._verifier.sources.items():
            if callable(source.loader):
                unshare_buffers(modules_in(self._components.get(name)), source.loader)
        inventory = self.inventory()
        for component in inventory.components.values():
            kinds.reset(component)
            for root in component.roots if component.is_sharded else ():
                torch_parallel.end_failed_backward(root)
            if component.manager or component.is_sharded:
                wrappers.reshard(component.modules)
        # Autocast's cached casts hold device memory too, and lose their graph under `no_grad`.
        torch.clear_autocast_cache()
        if any(each.manager or each.is_sharded for each in inventory.components.values()):
            return self.inventory()  # Resharding replaces parameters.
        return kinds.with_residence(inventory)

    def _describe_misplaced(self, saved: Snapshot) -> str:
        inventory = self.inventory()
        target = self.target_for(inventory, saved.request(inventory, self._plan))
        found = [
            f"{len(wrong)} tensors of {component.name!r}, such as {component.path(wrong[0])}"
            for component in inventory.everything()
            if (wrong := misplaced(inventory, component, target))
        ]
        return "; ".join(found) or "no tensor"


def _link_steppers(inventory: Inventory) -> None:
    """Hooks find the steppers that are there when they are built. A new stepper comes later."""
    for component in inventory.components.values():
        for hooks in component.hook_sets:
            if isinstance(hooks, Streamer | away_marks.AwayMarks):
                hooks.steppers.update(Stepper.all_among(component.hook_sets))


def _call_own_train(request: Request) -> None:
    """It comes after the moves, since it may use the weights, as one that merges a LoRA does."""
    for module, training in request.own_modes.items():
        with as_scripts_see():
            module.train(training)
        for inner in module.modules():
            inner.training = request.modes.get(id(inner), inner.training)
