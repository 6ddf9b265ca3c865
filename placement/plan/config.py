"""A plan as typed data, and the state that it gives each component in each phase."""

from __future__ import annotations

import os
from collections.abc import Collection, Iterator, Mapping, Sequence
from pathlib import Path
from types import MappingProxyType
from typing import Any

import attrs

from placement.checkpoints import model_folder
from placement.errors import PlanError, quote, unknown
from placement.formats.position import Position
from placement.plan import phases, quantization, schema, sources
from placement.plan.roles import ATTACHED, DENOISERS, MEMBERS, Roles
from placement.plan.rules import Flags
from placement.plan.sources import Document
from placement.plan.state import Parallel, Place, State, States, Workload
from placement.plan.values import component_context
from placement.units import parse_size


@attrs.frozen(eq=False, kw_only=True)
class PlanConfig:
    """The settings of one document. It remembers the states that it has worked out."""

    document: Document
    description: str | None
    model: str | None
    files: Mapping[str, str]
    """The absolute path of each checkpoint, by a component's name or role."""
    device: str
    parallel: Parallel | None
    """As it is written. `across_ranks` says whether it applies."""
    flags: Flags
    roles: Roles
    dtypes: Mapping[str, str]
    workload: Workload
    pinned_memory: int | None
    """The most bytes that may be pinned, or `None` for `auto`."""
    stochastic_rounding: bool | None
    """`None` is for the weights that the Placer cast or loaded, and not for the user's own."""
    overlays: Mapping[str, States]
    """Each phase, with what the document says of it, by a component's name or role."""
    _resolved: dict[tuple[str, ...], dict[str, State]] = attrs.field(factory=dict, init=False)

    @classmethod
    def of(cls, document: Document) -> PlanConfig:
        data = document.data
        written: dict[str, Any] = {name: {} for name in schema.PHASE_NAMES} | data.get("phases", {})
        overlays = {name: _states_in(phase) for name, phase in written.items() if phase is not None}
        flags = Flags(**data.get("flags", {}))
        _check_flags(flags, Position(document.origins) / "flags")
        return cls(
            document=document,
            description=data.get("description"),
            model=data.get("model"),
            files=MappingProxyType(data.get("files", {})),
            device=data.get("device", "auto"),
            parallel=Parallel(data["parallel"]) if data.get("parallel") else None,
            flags=flags,
            roles=Roles(tuple(data.get("roles", {}).items())),
            dtypes=MappingProxyType(data.get("dtypes", {})),
            workload=Workload(**data.get("workload", {})),
            pinned_memory=_pinned_bytes(data.get("pinned_memory", "auto")),
            stochastic_rounding=data.get("stochastic_rounding"),
            overlays=overlays,
        )

    @classmethod
    def from_dict(cls, data: Mapping[str, Any]) -> PlanConfig:
        return cls.of(sources.layer(Document(), data, {}))

    @classmethod
    def empty(cls) -> PlanConfig:
        """That of a Placer which was given no plan. It has not even the standard phases."""
        return attrs.evolve(cls.of(Document()), overlays={})

    def __reduce__(self) -> tuple[Any, ...]:
        return PlanConfig.of, (self.document,)  # A read-only mapping cannot be pickled.

    def amended(self, data: Mapping[str, Any]) -> PlanConfig:
        return PlanConfig.of(sources.layer(self.document, data, {}))

    @property
    def phases(self) -> tuple[str, ...]:
        return tuple(self.overlays)

    @property
    def across_ranks(self) -> Parallel | None:
        """`parallel`, which does nothing in one process."""
        return self.parallel if (self.workload.processes or 1) > 1 else None

    def would_shard(self, name: str, train: State) -> bool:
        """Whether `shard` is for a component with this state in `train`."""
        role = self.roles.of(name)
        if train.place is Place.EXTERNAL or role in ("lora", *ATTACHED):
            return False
        return role in DENOISERS or bool(train.requires_grad or "all" in train.selectors)

    def shards(self, name: str, train: State) -> bool:
        return self.across_ranks is Parallel.SHARD and self.would_shard(name, train)

    def quantization(self, name: str) -> str | None:
        """How `workload.quantize` has a component quantised, if it has."""
        method = self.roles.lookup(self.workload.quantize, name)
        return None if method == quantization.NONE else method

    def keys_of_files(self, names: Collection[str]) -> dict[str, str]:
        """The key of `files` that gives each of these components its weights, if one does.

        A key that addresses none is refused: the run would start from other weights in silence.
        """
        try:
            keys = self.roles.one_each(self.files, names, "files")
        except PlanError as error:
            raise self.position("files").error(str(error)) from None
        for name in keys.keys() - set(names):
            raise self.position("files", name).error(unknown("component", name, names, " in files"))
        return keys

    # The states of a run that has the components `names`.

    def states(self, phase: str, names: Collection[str]) -> dict[str, State]:
        """The state of each component that a phase addresses."""
        if phase not in self.overlays:
            raise self._no_such_phase(phase)
        key = (phase, *names)
        if key not in self._resolved:
            standard = self.flagged_states(phase, names)
            if phase == "unload":
                parked = dict.fromkeys(self._placed_by_name(names), State(place=Place.HOST))
                standard = parked | standard
            train = {} if phase == "train" else self.train_states(names)
            states = phases.overlaid_states(
                self.roles, standard, self.overlays[phase], [*names, *ATTACHED], train
            )
            self._resolved[key] = self._as_sharded(states, train or states)
        return dict(self._resolved[key])

    def train_states(self, names: Collection[str]) -> dict[str, State]:
        return self.states("train", names) if self.overlays else {}

    def states_in_dict(self, phase_dict: object, names: Collection[str]) -> dict[str, State]:
        """The same for a phase that the script gives as plain data."""
        parsed = schema.parse_phase(phase_dict, Position())
        for key in parsed:
            self.require_known(Position() / key, names)
        train = self.train_states(names)
        states = phases.overlaid_states(
            self.roles, {}, _states_in(parsed), [*names, *ATTACHED], train
        )
        return self._as_sharded(states, train)

    def _as_sharded(self, states: dict[str, State], train: States) -> dict[str, State]:
        if self.across_ranks is not Parallel.SHARD:
            return states
        for name, state in states.items():
            if name == "optimizer":  # Each rank has only its share of the gradients as it is.
                states[name] = attrs.evolve(state, step_in_backward=None)
            elif name in train and self.shards(name, train[name]):
                states[name] = phases.sharded_state(state, train[name])
        return states

    def flagged_states(self, phase: str, names: Collection[str]) -> dict[str, State]:
        """Each role's state in a phase, from the flags alone."""
        return phases.standard_states(self.flags, phase, bool(self.roles.addressed("lora", names)))

    def written_state(self, phase: str, name: str) -> State:
        """What the plan's own `phases` say of a component, without what the flags give."""
        return phases.overlay_state(self.roles, self.overlays.get(phase, {}), name) or State()

    def _placed_by_name(self, names: Collection[str]) -> Iterator[str]:
        """The components that have no role, and that some phase gives a place."""
        for overlay in self.overlays.values():
            for name, state in overlay.items():
                is_placed = state.place not in (None, Place.EXTERNAL)
                if is_placed and name in names and self.roles.of(name) is None:
                    yield name

    def _no_such_phase(self, phase: str) -> PlanError:
        if not self.overlays:
            return PlanError(
                f"there is no phase {quote(phase)}, as this Placer has no plan. Pass one, or "
                "give a preset dict."
            )
        if phase in schema.PHASE_NAMES:
            return PlanError(f"this plan has no phase {phase!r}. It has {', '.join(self.phases)}.")
        return PlanError(unknown("phase", phase, self.phases))

    def require_known(self, at: Position, names: Collection[str]) -> None:
        """Refuse the key at this position if it addresses no component."""
        key = str(at.path[-1])
        if self.roles.is_stranger(key, names):
            raise at.error(unknown("component", key, [*names, *MEMBERS], component_context(at)))

    # Where the settings were written.

    def inputs(self) -> Iterator[Path]:
        """The files that the plan was read from, and its model's configs and checkpoints."""
        yield from self.document.inputs
        yield from map(Path, self.files.values())
        if self.model is not None:
            yield from model_folder.files_at_hand(self.model)

    def position(self, *path: str) -> Position:
        return Position(self.document.origins, path)

    def is_shipped(self, setting: Position) -> bool:
        """Whether a shipped preset has this setting, and no later layer sets it."""
        file = self.document.origins.get(setting.path, "").rpartition(":")[0]
        return Path(file) in sources.shipped_presets().values()

    def written_at(self, paths: Sequence[tuple[str, ...]]) -> Position:
        """The last of these keys that the plan's files have."""
        written = [path for path in paths if path in self.document.origins]
        return self.position(*(written or paths)[-1])

    def setting_at(self, phase: str, name: str, key: str) -> Position:
        """Where the plan sets this key for a component: in the phase, or else in `train`."""
        addresses = self.roles.keys_for(name)
        return self.written_at([("phases", p, a, key) for p in ("train", phase) for a in addresses])

    def train_reasons(self, names: Collection[str]) -> dict[str, dict[str, str]]:
        """For each component, the rule or the line of the file that decided each key in `train`."""
        rules = phases.train_states(self.flags, bool(self.roles.addressed("lora", names)))[1]
        written = self.document.data.get("phases", {}).get("train", {})
        reasons = {}
        for name in names:
            why = dict(rules.get(self.roles.of(name) or "", {}))
            for key in self.roles.keys_for(name):
                for setting in written.get(key, {}):
                    origin = self.document.origins.get(("phases", "train", key, setting))
                    label = "trainable" if setting == "requires_grad" else setting
                    why[label] = os.path.basename(origin) if origin else f"phases.train.{key}"
            reasons[name] = why
        return reasons


def _states_in(phase: Mapping[str, Any]) -> dict[str, State]:
    return {key: State.from_dict(state) for key, state in phase.items() if state is not None}


def _pinned_bytes(value: str | int) -> int | None:
    if value == "auto":
        return None
    return parse_size(value, "pinned_memory") if isinstance(value, str) else int(value)


def _check_flags(flags: Flags, at: Position) -> None:
    for flag in ("train_text_encoder", "train_embedding"):
        if flags.unload_text_encoder and getattr(flags, flag):
            raise (at / flag).error(
                f"{flag} needs the text encoder at every step, but unload_text_encoder is "
                "set. Turn one of them off."
            )
    hosts = flags.train_unet or flags.train_text_encoder or flags.train_refiner
    if flags.train_lora and not hosts:
        raise (at / "train_lora").error(
            "train_lora has nowhere to learn. Add train_unet, train_text_encoder or train_refiner."
        )
