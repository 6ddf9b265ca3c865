"""The Placer: a plan, applied to live modules."""

from __future__ import annotations

import contextlib
import os
import sys
import traceback
import warnings
from collections.abc import Iterable, Iterator, Mapping, MutableMapping
from typing import TYPE_CHECKING, Any

import torch
from torch import nn

from placement import launch
from placement.checkpoints.model_folder import Hub
from placement.errors import PlacementError, PlanError, quote, unknown
from placement.plan import intent
from placement.plan.checks import mistyped_phases
from placement.plan.config import PlanConfig
from placement.plan.plan import Plan, config_of
from placement.plan.roles import MEMBERS
from placement.plan.state import State
from placement.runtime.diagnostics import findings, oom, records
from placement.runtime.diagnostics.findings import Finding
from placement.runtime.diagnostics.sharing import find_disputes
from placement.runtime.libraries import wrappers
from placement.runtime.libraries.torch_private import as_stored
from placement.runtime.loading.recipes import WeightSource, sources_of
from placement.runtime.loading.verify import ReleaseVerifier
from placement.runtime.loading.weight_files import Loader
from placement.runtime.memory import devices
from placement.runtime.modules.components import Components, modules_in
from placement.runtime.modules.inventory import Inventory, scan
from placement.runtime.modules.optimizers import parameters_of
from placement.runtime.modules.state_lists import by_element, states_in_dict
from placement.runtime.modules.step_guard import StepGuard
from placement.runtime.modules.token_rows import TokenIds
from placement.runtime.offload import kinds
from placement.runtime.parallel.data_parallel import DataParallel
from placement.runtime.prepare import pretrained
from placement.runtime.prepare.lazy import LazyComponents, Prepare
from placement.runtime.prepare.preparer import Preparer
from placement.runtime.stepping import steppers, unattached
from placement.runtime.stepping.watch import StepWatch
from placement.runtime.transition.engine import Engine
from placement.runtime.transition.request import as_intended, keep_released
from placement.runtime.transition.snapshot import Snapshot

if TYPE_CHECKING:
    from placement.report.explanation import Explanation

Phase = str | Mapping[str, Any]
StrPath = str | os.PathLike[str]


@contextlib.contextmanager
def _seeing_as_stored() -> Iterator[None]:
    """`as_stored`, as a decorator of what reads the inventory. See [Note: marked tensors]."""
    with as_stored():
        yield


class Placer:
    """Puts components where a phase says, in its modes, with exactly its parameters learning.

    Building it checks the plan against the components, and casts them to the plan's dtypes. Under
    `workload.apply` it also quantises them, and turns on checkpointing and tiling. Nothing changes
    device until the first `apply` or `phase`.

    Args:
        components: A diffusers pipeline, or a mapping of names to modules or to lists of them.
            Whatever is no module, such as a tokenizer, is left out.
        plan: The phases. With none, give `apply` and `phase` preset dicts.
        loaders: By name or role, what refills a component after a release: a checkpoint, its
            folder, or a callable that returns a state dict. The default is the plan's `files`, or
            else the folder that diffusers or transformers loaded the component from.
        token_ids: By a text encoder's name or role, the rows of its embeddings that may change.
        log: A file to which `measure`'s record is appended, as a line of JSON, for each change of
            phase.

    Raises:
        PlanError: An argument is wrong, or the plan does not suit the components, as when a name
            is unknown, a selector matches nothing or a released component has no loader.
        StateError: The plan's device is missing, or a component cannot take a phase's state, as
            when a quantised weight is to learn.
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
        self._set_up(components, plan, loaders or {}, token_ids, log, lazy={}, prepare={})

    @classmethod
    def from_pretrained(
        cls,
        folder_or_id: StrPath,
        plan: Plan,
        *,
        prepare: Mapping[str, Prepare] | None = None,
        variant: str | None = None,
        components: Mapping[str, Any] | None = None,
        loaders: Mapping[str, Loader] | None = None,
        token_ids: Mapping[str, Iterable[int]] | None = None,
        log: StrPath | None = None,
        revision: str | None = None,
        token: str | bool | None = None,
    ) -> Placer:
        """Build every component empty, and load each when a phase first needs it.

        Args:
            folder_or_id: A diffusers folder or a hub id, of a pipeline or of one model. A hub's
                files are downloaded now. Or else a shipped architecture's name, or a checkpoint of
                one, if that and the plan's `files` have the weights of every component.
            plan: The phases, the dtypes that the weights are loaded in, and any `files`.
            prepare: By name, a function of the module, such as one that adds a LoRA. It is called
                once, on the host, when a phase first needs the component. It may return a module to
                use instead.
            variant: The weights' variant, such as "fp16". A component that lacks it falls back on
                its plain weights.
            components: Your own modules, beside the folder's or in their place. `None` drops one.
            loaders: As for `Placer`. One for a component of the folder gives it other weights.
            token_ids: As for `Placer`.
            log: As for `Placer`.
            revision: The hub's branch, tag or commit.
            token: The hub's token, as in huggingface_hub.

        Returns:
            A Placer in which the folder's components are released, until a phase needs them.

        Raises:
            PlanError: The model or its variant cannot be found or built, or as for `Placer`.
            StateError: A checkpoint is missing or damaged, or does not fit its config, or as for
                `Placer`.
        """
        own, loaders = components or {}, loaders or {}
        built, sources = pretrained.build_components(
            os.fspath(folder_or_id), variant, own, Hub(revision, token), loaders, _config_of(plan)
        )
        self = cls.__new__(cls)
        self._set_up({**built, **own}, plan, loaders, token_ids, log, sources, prepare or {})
        return self

    def _set_up(
        self,
        components: Any,
        plan: Plan | None,
        loaders: Mapping[str, Loader],
        token_ids: Mapping[str, Iterable[int]] | None,
        log: StrPath | None,
        lazy: Mapping[str, WeightSource],
        prepare: Mapping[str, Prepare],
    ) -> None:
        """`lazy` has the loader of each component that was built empty."""
        self._plan, ranks = launch.for_this_launch(_config_of(plan))
        for warning in mistyped_phases(self._plan):
            warnings.warn(warning, stacklevel=3)
        self._components = Components(components, self._plan.roles, self._take_in)
        sources = sources_of(self._plan, loaders, self._components, lazy)
        is_lenient = bool(self._plan.workload.apply or ranks)
        verifier = ReleaseVerifier(sources, devices.by_name(self._plan.device), is_lenient)
        self._plan_to_explain = self._plan
        """The dry run counts what a machine's ranks share by itself."""
        if ranks:
            self._plan = launch.sharing_ram(self._plan, self._components, verifier)
        self._tokens = TokenIds(token_ids, self._components)
        self._engine = Engine(self._plan, self._components, verifier, self._annotate)
        self._preparer = Preparer(self._plan, self._engine, verifier, self._tokens)
        self._lazy = LazyComponents(self._plan, self._engine, self._components, lazy, prepare)
        self._parallel = ranks and DataParallel(
            self._plan, ranks, self._engine, self._components, verifier
        )
        self._with_prepare = frozenset(prepare)
        self._watch = StepWatch(self._notice, self._before_step)
        self._log = None if log is None else records.MemoryLog(log)
        self._take_in()

    @property
    def components(self) -> MutableMapping[str, Any]:
        """The components by name. One that is added or replaced is checked and cast at once.

        Setting one raises what building a Placer would, and then leaves the mapping as it was.
        """
        return self._components

    def apply(self, phase_or_preset: Phase) -> None:
        """Go to a phase, and stay there. If that fails, whatever had moved is put back.

        Args:
            phase_or_preset: The name of one of the plan's phases, or a preset dict.

        Raises:
            PlanError: The phase is unknown, the dict is wrong, or it needs a loader or token ids
                that were not given.
            StateError: A component cannot take its state, or its checkpoint cannot refill it.
            torch.OutOfMemoryError: The phase does not fit. A note on it says who holds the memory.
        """
        self._enter(phase_or_preset)
        self._write_log()

    @contextlib.contextmanager
    def phase(self, phase_or_preset: Phase) -> Iterator[None]:
        """Go to a phase, and on leaving restore the state on entry, whatever happened inside.

        The block runs under `no_grad` unless the phase trains something. An out-of-memory error
        from the block gets a note that says who holds the memory.

        Args:
            phase_or_preset: The name of one of the plan's phases, or a preset dict.

        Returns:
            A context manager. Nothing moves until it is entered.

        Raises:
            PlanError: As for `apply`.
            StateError: As for `apply` on entering, and as for `restore` on leaving.
        """
        saved = self.save()
        states = self._enter(phase_or_preset)
        try:
            self._write_log()
            trains = any(state.trains for state in states.values())
            with contextlib.nullcontext() if trains else torch.no_grad():
                yield
        except BaseException as error:
            for stepper in steppers.running(self._engine.attached):
                stepper.backward.note_progress(error)
            if devices.is_out_of_memory(error):
                self._annotate(error, self._engine.label)
                # The traceback holds the activations, and the way back needs their memory.
                traceback.clear_frames(error.__traceback__)
            raise
        finally:
            self.restore(saved)

    def save(self) -> Snapshot:
        """Record where every tensor is, what learns, and every module's mode. No value is copied.

        Returns:
            An opaque record, for any number of `restore` calls.
        """
        return self._engine.save()

    def restore(self, saved: Snapshot) -> None:
        """Give back every tensor's device and `requires_grad`, and every module's mode.

        Args:
            saved: What `save` returned.

        Raises:
            PlanError: `saved` is something else.
            StateError: A released component's checkpoint has changed, and cannot refill it.
        """
        if not isinstance(saved, Snapshot):
            raise PlanError(f"restore() takes what save() returned, not {type(saved).__name__}.")
        with self._transition():
            self._engine.restore(saved)
        self._write_log(f"back to {saved.label}")

    @_seeing_as_stored()
    def trainable_parameters(self, name: str | None = None) -> list[nn.Parameter]:
        """The parameters to build an optimizer from, once a phase has said what learns.

        Args:
            name: A component or a role. The default is every component.

        Returns:
            Each parameter that now requires grad, once. A component is left out until a phase has
            set what learns in it, since `requires_grad` is on by default.

        Raises:
            PlanError: `name` is neither a component nor a role.
        """
        roles = self._components.roles
        if name is not None and roles.is_stranger(name, self._components):
            raise PlanError(unknown("component", name, [*self._components, *MEMBERS]))
        found: dict[int, Any] = {}
        components, states = by_element(self._engine.inventory().components, self._engine.intent)
        for key, component in components.items():
            is_asked_for = name is None or name in roles.keys_for(component.name)
            if is_asked_for and states.get(key, State()).sets_trainability:
                found.update({id(p): p for p in component.visible_parameters() if p.requires_grad})
        return list(found.values())

    def attach(self, optimizer: Any, parameters: Iterable[torch.Tensor] | None = None) -> None:
        """Make an optimizer's state, or an EMA's, follow its parameters or the phase.

        An attached optimizer leaves frozen parameters alone, and every row of an embedding but
        those in `token_ids`. It is held weakly, and so is an EMA.

        Args:
            optimizer: A torch optimizer, a wrapper with one as `.optimizer`, or an EMA with
                `shadow_params`.
            parameters: For an EMA, the parameters that it was built from, in the same order.

        Raises:
            PlanError: It is none of those, an EMA's `parameters` are too few or too many, or the
                optimizer cannot be stepped as the phase says.
            StateError: The phase steps in backward, and a process group is active. Or a backward
                is running, under `stream_trainable` or `parallel`.
        """
        engine, parameters = self._engine, None if parameters is None else list(parameters)
        unattached.refuse_in_backward(engine.intent, is_parallel=self._parallel is not None)
        if self._parallel:
            self._parallel.before_attach(optimizer, parameters or ())
        engine.attached.add(optimizer, parameters, self._tokens.all_rows)
        try:
            sharded = engine.inventory().sharded if self._parallel else ()
            steppers.check(engine.attached, engine.intent, engine.accelerator, sharded)
        except PlacementError:
            engine.attached.remove(optimizer)
            raise
        with self._transition():
            engine.enter({}, engine.intent, engine.label, "attach")

    def close(self) -> None:
        """Park what streams or is on demand, take off this Placer's hooks, and free its copies.

        One that has blocks on disk is released, and a released component keeps the hooks that
        refuse its use. Closing twice does no harm.
        """
        if self._parallel:
            self._parallel.close()
        self._engine.close()
        self._watch.close()
        self._write_log()

    @_seeing_as_stored()
    def explain(self) -> Explanation:
        """Estimate the memory and the time of these live modules, and say who holds memory now.

        Returns:
            The dry run of the plan's phases, or with no plan of the states in force. Print it.
        """
        # These bring in the tracer and rich, which a training run need not import.
        from placement.estimate import cards, dry_run, live
        from placement.report.explanation import Explanation

        inventory = self._engine.inventory()
        device = self._measured(inventory)
        homes = {name: kinds.home_of(component) for name, component in inventory.components.items()}
        model = live.live_model(inventory, device, homes, self._plan)
        speeds = dry_run.Budgets(card=cards.installed_card(devices.product_name(device)))
        if self._plan.phases:
            result = dry_run.estimate(self._plan_to_explain, model, speeds)
        else:
            result = live.estimate_without_plan(model, device, self._engine.intent, speeds)
        return Explanation(result, self._note(inventory, self._engine.label, sys.exception()))

    @_seeing_as_stored()
    def check(self) -> list[Finding]:
        """Look for what has drifted from the phase, has leaked or will fail to learn.

        Returns:
            A finding for each, with a `kind`, a `component` and a `message`. An empty list means
            that all is well.
        """
        engine, inventory = self._engine, self._engine.inventory()
        states = {name: s for name, s in engine.intent.items() if name in inventory.components}
        states = self._preparer.without_needless_releases(states)
        states = keep_released(inventory, states, self._lazy.not_needed(states, overlay={}))
        request = as_intended(inventory, states, engine.intent, engine.accelerator)
        target = engine.target_for(inventory, request)
        disputes = find_disputes(inventory, states, engine.accelerator)
        found = [
            *findings.drift(inventory, target, disputes, self._preparer.dtypes),
            *findings.unaccounted(inventory, engine.accelerator),
            *findings.optimizers(inventory, engine.attached, engine.intent),
            *findings.checkpointing(inventory, engine.intent),
            *findings.workload(inventory, engine.attached, self._plan),
        ]
        if devices.is_out_of_memory(error := sys.exception()):
            found.append(Finding("workload", None, self._note(inventory, engine.label, error)))
        return found

    @_seeing_as_stored()
    def measure(self, label: str) -> dict[str, Any]:
        """Read the device's counters, and count each component's bytes.

        Args:
            label: A name for this moment, which the record carries.

        Returns:
            A JSON-safe record, as `log` gets. It has the allocator's `allocated`, `reserved` and
            `peak`, which are `None` on the CPU, and under `components` the bytes of each by kind,
            device and dtype.
        """
        inventory = self._engine.inventory()
        return records.record(inventory, self._measured(inventory), str(label))

    @_seeing_as_stored()
    def _take_in(self) -> None:
        if self._parallel:
            self._parallel.refuse_wrappers(self._engine.inventory())
        self._preparer.take_in(self._engine.inventory(), self._lazy.watched)
        if self._parallel:
            self._parallel.take_in(self._engine.inventory())
        self._watch.renew()

    def _transition(self) -> contextlib.AbstractContextManager[None]:
        return self._parallel.around_transition() if self._parallel else contextlib.nullcontext()

    def _before_step(self, optimizer: torch.optim.Optimizer) -> None:
        self._engine.release_what_was_read()
        if self._parallel:
            self._parallel.before_step(optimizer)

    @_seeing_as_stored()
    def _notice(self, optimizer: torch.optim.Optimizer) -> None:
        """An optimizer, which may have nothing to do with us, is about to step."""
        engine, stepped = self._engine, set(map(id, parameters_of(optimizer)))
        owners = {}
        for name, item in self._components.items():
            if any(id(p) in stepped for module in modules_in(item) for p in module.parameters()):
                owners[name] = scan(name, modules_in(item))
        if not owners:
            return
        train = self._plan.train_states(self._components)
        unattached.refuse_before_train(owners.values(), engine.intent, train)
        for name in owners.keys() & self._with_prepare:
            unattached.refuse_stale(owners[name], stepped)
        if StepGuard.on(wrappers.inner_optimizer(optimizer) or optimizer) is None:
            unattached.refuse_rival(engine.attached, stepped)
            is_rounded = not stepped.isdisjoint(engine.rounded.among(owners.values()))
            is_sharded = any(owner.is_sharded for owner in owners.values())
            if is_rounded or is_sharded or unattached.needs_attaching(owners, engine.intent):
                self.attach(optimizer)

    def _states(self, phase: Phase) -> dict[str, State]:
        if isinstance(phase, str):
            states = self._plan.states(phase, self._components)
            return self._preparer.without_needless_releases(states)
        return states_in_dict(self._plan, phase, self._components)

    def _enter(self, phase: Phase) -> dict[str, State]:
        """Make the transition, and return the states that the phase itself asks for."""
        asked = self._states(phase)
        engine, lazy = self._engine, self._lazy
        label = phase if isinstance(phase, str) else "preset"
        overlay = self._plan.overlays[phase] if isinstance(phase, str) else {}
        if self._parallel:
            self._parallel.before_phase(label)
        with self._transition(), lazy.prepared_for(asked, overlay, label) as has_prepared:
            if has_prepared:  # That may have added a component, such as a LoRA network.
                asked = self._states(phase)
            states = intent.frozen_for_streaming(self._plan, engine.intent, asked)
            new_intent = intent.updated(engine.intent, states)
            self._preparer.check_states(states)
            not_needed = lazy.not_needed(states, overlay)
            if self._parallel:
                self._parallel.shard_for(states, not_needed)
            engine.enter(states, new_intent, label, not_needed=not_needed)
        self._watch.renew()
        return asked

    def _write_log(self, label: str | None = None) -> None:
        if self._log:
            self._log.append(self.measure(label or self._engine.label))

    @_seeing_as_stored()
    def _annotate(self, error: BaseException, label: str) -> None:
        notes = getattr(error, "__notes__", ())
        is_noted = any(note.startswith(oom.OUT_OF_MEMORY) for note in notes)
        if devices.is_out_of_memory(error) and not is_noted:
            error.add_note(self._note(self._engine.inventory(), label, error))

    def _note(self, inventory: Inventory, label: str, error: BaseException | None) -> str:
        cause = error if devices.is_out_of_memory(error) else None
        return oom.memory_note(inventory, self._measured(inventory), label, cause)

    def _measured(self, inventory: Inventory) -> torch.device:
        """The plan's device, or with no plan the one that the preset dicts have used."""
        device = self._engine.accelerator
        if self._plan.phases:
            return device
        places = {ref.tensor.device for c in inventory.components.values() for ref in c.parameters}
        used = set(filter(devices.is_accelerator, places))
        return device if device in used or not used else min(used, key=str)


def _config_of(plan: Plan | None) -> PlanConfig:
    if not isinstance(plan, Plan | None):
        raise PlanError(
            f"plan must be a Plan, not {quote(plan)}. Use Plan.load for a name or a file, "
            "and pass a preset dict to apply()."
        )
    return PlanConfig.empty() if plan is None else config_of(plan)
