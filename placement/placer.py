"""The Placer: a plan, applied to live modules."""

from __future__ import annotations

import contextlib
import json
import os
import sys
import traceback
from collections.abc import Callable, Iterable, Iterator, Mapping, MutableMapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch
from torch import nn

from placement.errors import PlanError, quote, unknown
from placement.policy import roles
from placement.policy.phases import overlay_state
from placement.policy.plan import Plan, overlay_of, states_of
from placement.policy.rules import HOST
from placement.policy.state import EXTERNAL, State
from placement.runtime.diagnostics import findings as checks
from placement.runtime.diagnostics import records as ledger
from placement.runtime.diagnostics.findings import Finding
from placement.runtime.loading.recipes import WeightSource
from placement.runtime.loading.verify import ReleaseVerifier
from placement.runtime.loading.weight_files import Loader
from placement.runtime.memory import devices
from placement.runtime.memory.devices import CPU, RELEASED_DEVICE
from placement.runtime.modules.components import Components
from placement.runtime.modules.inventory import Inventory
from placement.runtime.modules.token_rows import TokenIds
from placement.runtime.prepare import pretrained
from placement.runtime.prepare.preparer import Preparer
from placement.runtime.transition import target as targets
from placement.runtime.transition.engine import Engine, TargetBuilder
from placement.runtime.transition.snapshot import Snapshot
from placement.runtime.transition.target import Target

if TYPE_CHECKING:
    from placement.report.explanation import Explanation

Phase = str | Mapping[str, Any]
StrPath = str | os.PathLike[str]


class Placer:
    """Puts components where a phase says, in its modes, with exactly its parameters learning.

    `components` is a diffusers pipeline, or a mapping of names to modules. `loaders` maps a name
    to the checkpoint, or the callable, that refills it after a release. `token_ids` maps a text
    encoder to the rows of its embeddings that may change. `log` gets a record per transition.
    """

    def __init__(
        self,
        components: Any,
        plan: Plan | None = None,
        *,
        loaders: Mapping[str, Loader] | None = None,
        token_ids: Mapping[str, Iterable[int]] | None = None,
        log: StrPath | None = None,
    ) -> None:
        self._set_up(components, plan, loaders or {}, token_ids, log)
        self._adopt()

    @classmethod
    def from_pretrained(
        cls,
        folder_or_id: StrPath,
        plan: Plan,
        *,
        prepare: Mapping[str, Callable[[Any], object]] | None = None,
        variant: str | None = None,
        components: Mapping[str, Any] | None = None,
        loaders: Mapping[str, Loader] | None = None,
        token_ids: Mapping[str, Iterable[int]] | None = None,
        log: StrPath | None = None,
    ) -> Placer:
        """Build every component empty, and load each when a phase first needs it.

        `prepare` maps a name to a function of the module, called on the host after its first
        load. `components` adds modules of your own, or replaces the folder's; `None` drops one.
        """
        own = components or {}
        built, sources = pretrained.build_components(os.fspath(folder_or_id), variant, own)
        self = cls.__new__(cls)
        self._set_up({**built, **own}, plan, loaders or {}, token_ids, log, sources)
        self._preparer.lazy.update(built)
        for name, function in (prepare or {}).items():
            if name not in built:
                raise PlanError(unknown("component", name, built, " in prepare"))
            self._preparer.unprepared[name] = function
        self._adopt()
        return self

    def _set_up(
        self,
        components: Any,
        plan: Plan | None,
        loaders: Mapping[str, Loader],
        token_ids: Mapping[str, Iterable[int]] | None,
        log: StrPath | None,
        sources: Mapping[str, WeightSource] | None = None,
    ) -> None:
        if not isinstance(plan, Plan | None):
            raise PlanError(
                f"plan must be a Plan, not {quote(plan)}. Use Plan.load for a name or a file, "
                "and pass a preset dict to apply()."
            )
        self._has_plan, self._plan = plan is not None, plan or Plan()
        self._components = Components(components, self._adopt)
        for name, loader in loaders.items():
            if roles.is_stranger(name, self._components):
                raise PlanError(unknown("component", name, self._components, " in loaders"))
            if not (callable(loader) or isinstance(loader, str | os.PathLike)):
                raise PlanError(f"loaders[{name!r}] must be a path or a callable.")
        device = devices.resolve(self._plan.device)
        given = {name: WeightSource(name, loader) for name, loader in loaders.items()}
        verifier = ReleaseVerifier({**(sources or {}), **given}, device)
        self._tokens = TokenIds(token_ids, self._components)
        self._preparer = Preparer(plan, device, verifier, self._tokens)
        unprepared = self._preparer.unprepared
        self._engine = Engine(self._components, device, verifier, self._is_external, unprepared)
        self._log = None if log is None else Path(log).expanduser().absolute()
        if self._log:
            try:
                self._log.parent.mkdir(parents=True, exist_ok=True)
                self._log.touch()
            except OSError as error:
                raise PlanError(f"{log}: cannot be written: {error.strerror}.") from None

    @property
    def components(self) -> MutableMapping[str, Any]:
        """The components by name. One that is added or replaced is checked and cast at once."""
        return self._components

    def apply(self, phase_or_preset: Phase) -> None:
        """Go to a named phase or a preset dict, and stay there."""
        self._enter(phase_or_preset, self._states(phase_or_preset))

    @contextlib.contextmanager
    def phase(self, phase_or_preset: Phase) -> Iterator[None]:
        """Go to a phase, and on leaving restore the state on entry, whatever happened inside.

        The block runs under `no_grad` unless the phase trains something.
        """
        states = self._states(phase_or_preset)
        trains = any(state.training or state.learns for state in states.values())
        saved = self.save()
        self._enter(phase_or_preset, states)
        try:
            with contextlib.nullcontext() if trains else torch.no_grad():
                yield
        except BaseException as error:
            if devices.is_out_of_memory(error):
                self._annotate(error, self._engine.label)
                # The traceback holds the activations, and the way back needs their memory.
                traceback.clear_frames(error.__traceback__)
            raise
        finally:
            self.restore(saved)

    def save(self) -> Snapshot:
        """Return an opaque record of the present state, for any number of `restore` calls."""
        return self._engine.save()

    def restore(self, saved: Snapshot) -> None:
        """Give back every tensor's device and `requires_grad`, and every module's mode."""
        if not isinstance(saved, Snapshot):
            raise PlanError(f"restore() takes what save() returned, not {type(saved).__name__}.")

        def aim(inventory: Inventory) -> Target:
            target = self._engine.aim_at(saved)(inventory)
            self._preparer.park_loaded(inventory, target)
            return target

        self._run(aim, saved.label, f"back to {saved.label}")

    def trainable_parameters(self, name: str | None = None) -> list[nn.Parameter]:
        """What now requires grad where a state has set that: all of it, or one name's part."""
        if name is not None and roles.is_stranger(name, self._components):
            raise PlanError(unknown("component", name, [*self._components, *roles.MEMBERS]))
        names = list(self._components) if name is None else roles.addressed(name, self._components)
        components, intent = self._engine.inventory().components, self._engine.intent
        found: dict[int, Any] = {
            id(parameter): parameter
            for member in names
            if intent.get(member, State()).sets_trainability
            for parameter in components[member].visible_parameters()
            if parameter.requires_grad
        }
        return list(found.values())

    def attach(self, optimizer: Any, parameters: Iterable[torch.Tensor] | None = None) -> None:
        """Make an optimizer's state, or an EMA's, follow its parameters or the phase."""
        engine = self._engine
        engine.attached.add(optimizer, parameters, self._tokens.all_rows)
        self._run(lambda _: Target(engine.intent), engine.label, None)

    def explain(self) -> Explanation:
        """The dry run for these live modules, and who holds the device's memory now."""
        from placement.estimate.live import estimate_live
        from placement.report.explanation import Explanation

        inventory, device = self._engine.inventory(), self._engine.accelerator
        unprepared = self._preparer.unprepared
        result = estimate_live(self._plan, inventory, device, unprepared)
        ref = self._note(inventory, self._engine.label, sys.exception())
        return Explanation(result, ref)

    def check(self) -> list[Finding]:
        """What has drifted, leaked or will fail to learn. An empty list means all is well."""
        engine, inventory = self._engine, self._engine.inventory()
        states = {name: s for name, s in engine.intent.items() if name in inventory.components}
        states = self._preparer.defer_loads(inventory, states, None)
        target = targets.as_intended(inventory, states, engine.intent, engine.accelerator)
        engine.complete(inventory, target)
        train = states_of(self._plan, "train", self._components)
        findings = [
            *checks.drift(inventory, target, self._preparer.dtypes),
            *checks.unaccounted(inventory, engine.accelerator),
            *checks.optimizers(inventory, engine.attached, engine.intent),
            *checks.checkpointing(inventory, engine.intent),
            *checks.workload(inventory, engine.attached, self._plan.workload, train),
        ]
        if devices.is_out_of_memory(error := sys.exception()):
            findings.append(Finding("workload", None, self._note(inventory, engine.label, error)))
        return findings

    def measure(self, label: str) -> dict[str, Any]:
        """The device's counters, and each component's bytes by kind, device and dtype."""
        inventory = self._engine.inventory()
        return ledger.record(inventory, self._measured(inventory), str(label))

    def _adopt(self) -> None:
        self._preparer.adopt(self._engine.inventory())

    def _is_external(self, name: str) -> bool:
        state = overlay_state(overlay_of(self._plan, "train"), name)
        return state is not None and state.device == EXTERNAL

    def _states(self, phase: Phase) -> dict[str, State]:
        if isinstance(phase, str) and not self._has_plan:
            raise PlanError(
                f"there is no phase {quote(phase)}, as this Placer has no plan. Pass one, or "
                "give a preset dict."
            )
        return states_of(self._plan, phase, self._components)

    def _enter(self, phase: Phase, states: Mapping[str, State]) -> None:
        engine, preparer = self._engine, self._preparer
        label = phase if isinstance(phase, str) else "preset"
        states = preparer.freeze_for_streaming(states, engine.intent)
        intent = {name: s for name, s in engine.intent.items() if name not in roles.ATTACHED}
        intent |= {name: state.over(intent.get(name, State())) for name, state in states.items()}

        def aim(inventory: Inventory) -> Target:
            needed = preparer.defer_loads(inventory, states, phase)
            preparer.validate(inventory, needed)
            device = engine.accelerator
            return targets.from_states(inventory, needed, intent, device, preparer.unprepared)

        due = preparer.unprepared and preparer.due(
            preparer.defer_loads(engine.inventory(), states, phase)
        )
        if not due:
            self._run(aim, label, label)
            return
        before = self.save()
        try:
            for name in due:
                self._load_and_prepare(name, label)
            self._run(aim, label, label)
        except BaseException as error:
            engine.roll_back(before, error, lambda _: None)
            raise

    def _load_and_prepare(self, name: str, label: str) -> None:
        engine, states = self._engine, {name: State(device=HOST)}
        self._run(lambda found: targets.from_states(found, states, engine.intent, CPU), label, None)
        with torch.inference_mode(False):
            result = self._preparer.unprepared[name](self._components[name])
        del self._preparer.unprepared[name]
        self._components[name] = result if isinstance(result, nn.Module) else self._components[name]
        # Trainability that earlier phases asked for could not reach parameters that did not exist.
        known = {name: State(trainable=engine.intent.get(name, State()).trainable)}
        self._run(lambda found: targets.from_states(found, known, engine.intent, CPU), label, None)

    def _run(self, aim: TargetBuilder, label: str, logged_as: str | None) -> None:
        self._engine.run(aim, label, lambda error: self._annotate(error, label))
        if self._log and logged_as:
            with self._log.open("a", encoding="utf-8") as file:
                file.write(json.dumps(self.measure(logged_as)) + "\n")

    def _annotate(self, error: BaseException, label: str) -> None:
        noted = any(note.startswith("Out of memory") for note in getattr(error, "__notes__", ()))
        if devices.is_out_of_memory(error) and not noted:
            error.add_note(self._note(self._engine.inventory(), label, error))

    def _note(self, inventory: Inventory, label: str, error: BaseException | None) -> str:
        cause = error if devices.is_out_of_memory(error) else None
        return ledger.memory_note(inventory, self._measured(inventory), label, cause)

    def _measured(self, inventory: Inventory) -> torch.device:
        """The plan's device, or with no plan the one that the preset dicts have used."""
        used = {ref.tensor.device for h in inventory.everything() for ref in h.parameters}
        used -= {CPU, RELEASED_DEVICE}
        device = self._engine.accelerator
        return device if self._has_plan or device in used or not used else min(used, key=str)
