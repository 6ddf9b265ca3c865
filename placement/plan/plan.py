"""The plan: named phases, each a state per component."""

from __future__ import annotations

import copy
import json
import os
from collections.abc import Collection, Iterator, Mapping, Sequence
from pathlib import Path
from types import MappingProxyType
from typing import Any

import attrs
import yaml

from placement.checkpoints.model_folder import is_hub_id
from placement.errors import PlanError, nearest, quote, unknown
from placement.formats import output
from placement.formats.position import Position
from placement.jobs.job import Job
from placement.plan import phases, quantization, schema, sources
from placement.plan.roles import ATTACHED, MEMBERS, Roles
from placement.plan.rules import HOST, Flags
from placement.plan.sources import Document
from placement.plan.state import EXTERNAL, RELEASED, State, Workload
from placement.plan.values import Text, component_context
from placement.units import parse_size


@attrs.frozen(eq=False, repr=False)
class Plan:
    """Immutable data about a run. Build one with `from_flags`, `load` or `from_dict`."""

    _document: Document = attrs.field(factory=Document)
    _resolved: dict[tuple[str, ...], dict[str, State]] = attrs.field(factory=dict, init=False)

    def __attrs_post_init__(self) -> None:
        flags, at = self.flags, Position(self._document.origins) / "flags"
        for flag in ("train_text_encoder", "train_embedding"):
            if flags.unload_text_encoder and getattr(flags, flag):
                raise (at / flag).error(
                    f"{flag} needs the text encoder at every step, but unload_text_encoder is "
                    "set. Turn one of them off."
                )
        hosts = flags.train_unet or flags.train_text_encoder or flags.train_refiner
        if flags.train_lora and not hosts:
            raise (at / "train_lora").error(
                "train_lora has nowhere to learn. Add train_unet, train_text_encoder or "
                "train_refiner."
            )

    @classmethod
    def from_flags(cls, device: Any = "auto", **flags: bool) -> Plan:
        """The seven standard phases for these training flags."""
        return cls.from_dict({"device": device, "flags": flags})

    @classmethod
    def load(cls, name_or_path: str | os.PathLike[str], **overrides: Any) -> Plan:
        """Read a preset or a trainer's job. `overrides` are top-level keys, laid over it."""
        path = sources.locate(
            Text().parse(name_or_path, Position() / "name_or_path"), Path(), Position()
        )
        return cls(sources.layer(sources.load(path, model=overrides.get("model")), overrides, {}))

    @classmethod
    def from_dict(cls, mapping: Mapping[str, Any]) -> Plan:
        """Build a plan from data in the shape of a preset file."""
        return cls(sources.layer(Document(), mapping, {}))

    def to_dict(self) -> dict[str, Any]:
        """The plan as JSON-safe data, with `extends` resolved."""
        data = {**self._document.data, "version": schema.VERSION}
        return {key: copy.deepcopy(data[key]) for key in schema.DOCUMENT.fields if key in data}

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write a preset file: JSON if the name ends in `.json`, else YAML.

        A file that is there already is replaced only once the new one is complete.

        Raises:
            PlanError: It would change a file that this plan was read from, or a model's config.
            OSError: The file could not be written.
        """
        file = Path(path).expanduser()
        if file.suffix.lower() == ".json":
            text = json.dumps(self.to_dict(), indent=2) + "\n"
        else:
            text = to_yaml(self.to_dict())
        if os.path.isfile(file) and _holds(file, text):
            return  # As when a resumed run saves the plan that it loaded.
        output.refuse_input(file, inputs_of(self))
        output.write_file(file, text)

    @property
    def description(self) -> str | None:
        return self._document.data.get("description")

    @property
    def model(self) -> str | None:
        return self._document.data.get("model")

    @property
    def device(self) -> str:
        return str(self._document.data.get("device", "auto"))

    @property
    def flags(self) -> Flags:
        return Flags(**self._document.data.get("flags", {}))

    @property
    def dtypes(self) -> Mapping[str, str]:
        return MappingProxyType(self._document.data.get("dtypes", {}))

    @property
    def workload(self) -> Workload:
        return Workload(**self._document.data.get("workload", {}))

    @property
    def phases(self) -> tuple[str, ...]:
        """The names of the phases, the standard ones first."""
        given = self._document.data.get("phases", {})
        names = dict.fromkeys((*schema.PHASE_NAMES, *given))
        return tuple(name for name in names if given.get(name, {}) is not None)

    def __eq__(self, other: object) -> bool:
        return self.to_dict() == other.to_dict() if isinstance(other, Plan) else NotImplemented

    def __hash__(self) -> int:
        return hash(json.dumps(self.to_dict(), sort_keys=True))

    def __repr__(self) -> str:
        return f"Plan.from_dict({self.to_dict()!r})"


def _holds(file: Path, text: str) -> bool:
    with file.open(encoding="utf-8", errors="replace") as stream:
        return stream.read(len(text) + 1) == text


# What follows is for the rest of the package, and is kept off the public class.


def to_yaml(data: Mapping[str, Any]) -> str:
    return yaml.safe_dump(
        dict(data), sort_keys=False, allow_unicode=True, default_flow_style=None, width=100
    )


def amended(plan: Plan, data: Mapping[str, Any]) -> Plan:
    return Plan(sources.layer(plan._document, data, {}))


def inputs_of(plan: Plan) -> Iterator[Path]:
    """The files that the plan was read from, and its model's configs."""
    yield from plan._document.inputs
    if plan.model is None:
        return
    folder = Path(os.path.expanduser(plan.model))
    if os.path.isdir(folder):
        for pattern in ("model_index.json", "*config.json", "*/*config.json"):
            yield from folder.glob(pattern)
    elif is_hub_id(plan.model):
        from huggingface_hub import constants

        cached = Path(constants.HF_HUB_CACHE, f"models--{plan.model.replace('/', '--')}")
        yield from cached.rglob("*")


def job_of(plan: Plan) -> Job | None:
    return plan._document.job


def with_job(plan: Plan, job: Job) -> Plan:
    """The plan from another reading of its job, under the same overrides."""
    return Plan(sources.of_job(job, plan._document.overrides))


def overridden_in_job(plan: Plan) -> list[str]:
    """The dotted keys that were laid over a job. Saying which model it is changes nothing of it."""
    paths = [path for data, _ in plan._document.overrides for path in sources.key_paths(data)]
    harmless = ("model", "roles", "description")
    return list(dict.fromkeys(".".join(path) for path in paths if path[0] not in harmless))


def position(plan: Plan, *path: str) -> Position:
    return Position(plan._document.origins, path)


def setting_at(plan: Plan, phase: str, name: str, key: str) -> Position:
    """Where the plan sets this key for a component: in the phase, or else in `train`."""
    addresses = roles_of(plan).keys_for(name)
    return written_at(plan, [("phases", p, a, key) for p in ("train", phase) for a in addresses])


def written_at(plan: Plan, paths: Sequence[tuple[str, ...]]) -> Position:
    """The last of these keys that the plan's files have."""
    spots = [position(plan, *path) for path in paths]
    return next((spot for spot in reversed(spots) if spot.path in spot.origins), spots[-1])


def notes_of(plan: Plan) -> tuple[str, ...]:
    return plan._document.notes


def roles_of(plan: Plan) -> Roles:
    return Roles(tuple(plan._document.data.get("roles", {}).items()))


def quantization_of(plan: Plan, name: str) -> str | None:
    return quantization.method_for(roles_of(plan), plan.workload.quantize, name)


def flagged_states(plan: Plan, phase: str, names: Collection[str]) -> dict[str, State]:
    """Each role's state in a phase from the flags alone, for a run with these components."""
    return phases.standard_states(plan.flags, phase, _has_outside_lora(plan, names))


def _has_outside_lora(plan: Plan, names: Collection[str]) -> bool:
    return bool(roles_of(plan).addressed("lora", names))


def written_state(plan: Plan, phase: str, name: str) -> State:
    """What the plan's own `phases` say of a component, without what the flags give."""
    return phases.overlay_state(roles_of(plan), overlay_of(plan, phase), name) or State()


def pinned_limit(plan: Plan) -> int | None:
    """`pinned_memory` in bytes, or `None` for `auto`."""
    value = plan._document.data.get("pinned_memory", "auto")
    if value == "auto":
        return None
    return parse_size(value, "pinned_memory") if isinstance(value, str) else int(value)


def rounds_stochastically(plan: Plan) -> bool | None:
    """`None` is for the weights that the Placer cast or loaded, and not for the user's own."""
    value: bool | None = plan._document.data.get("stochastic_rounding")
    return value


def mistyped_phases(plan: Plan) -> Iterator[str]:
    """A warning for each phase of the user's own whose name is nearly a standard one's."""
    for phase in plan.phases:
        match = nearest(phase.removesuffix("ing"), schema.PHASE_NAMES, cutoff=0.8)
        if match and phase != match and not phase.startswith(f"{match}_"):
            yield f"{phase!r} is a new phase. Did you mean {match!r}?"


def overlay_of(plan: Plan, phase: str) -> phases.Overlay:
    overlay: phases.Overlay = plan._document.data.get("phases", {}).get(phase, {})
    return overlay


def states_of(
    plan: Plan, phase: str | Mapping[str, Any], names: Collection[str]
) -> dict[str, State]:
    """The state of each addressed component, in a named phase or under a preset dict."""
    everything, roles = [*names, *ATTACHED], roles_of(plan)
    if isinstance(phase, str) and (known := plan._resolved.get((phase, *names))) is not None:
        return dict(known)
    train = {} if phase == "train" else states_of(plan, "train", names)
    if not isinstance(phase, str):
        preset = schema.parse_phase(phase, Position())
        for key in preset:
            _require_known(plan, key, names, Position() / key)
        return phases.overlaid_states(roles, {}, preset, everything, train)
    if phase not in plan.phases:
        if phase in schema.PHASE_NAMES:
            raise PlanError(f"this plan has no phase {phase!r}. It has {', '.join(plan.phases)}.")
        raise PlanError(unknown("phase", phase, plan.phases))
    standard = flagged_states(plan, phase, names)
    if phase == "unload":
        standard = dict.fromkeys(_placed_by_name(plan, names), State(device=HOST)) | standard
    states = phases.overlaid_states(roles, standard, overlay_of(plan, phase), everything, train)
    plan._resolved[phase, *names] = states
    return dict(states)


def _placed_by_name(plan: Plan, names: Collection[str]) -> Iterator[str]:
    """The components that have no role, and that some phase gives a device."""
    for phase in plan.phases:
        for name, state in overlay_of(plan, phase).items():
            is_placed = state.get("device") not in (None, EXTERNAL)
            if is_placed and name in names and roles_of(plan).of(name) is None:
                yield name


def train_reasons(plan: Plan, names: Collection[str]) -> dict[str, dict[str, str]]:
    """For each component, the rule or the line of the file that decided each key in `train`."""
    rules = phases.train_states(plan.flags, _has_outside_lora(plan, names))[1]
    reasons, roles = {}, roles_of(plan)
    for name in names:
        why = dict(rules.get(roles.of(name) or "", {}))
        for key in roles.keys_for(name):
            for setting in overlay_of(plan, "train").get(key, {}):
                origin = plan._document.origins.get(("phases", "train", key, setting))
                label = "trainable" if setting == "requires_grad" else setting
                why[label] = os.path.basename(origin) if origin else f"phases.train.{key}"
        reasons[name] = why
    return reasons


def check_names(plan: Plan, names: Collection[str]) -> None:
    """Refuse names that address nothing, and learning where there is nothing to learn."""
    for at in _component_keys(plan):
        _require_known(plan, str(at.path[-1]), names, at)
    _refuse_mistyped_roles(plan, names)
    roles = roles_of(plan)
    present = ", ".join(names) or "none"
    for phase in plan.phases:
        standard, overlay = flagged_states(plan, phase, names), overlay_of(plan, phase)
        by_key = phases.overlaid_states(roles, standard, overlay, [*standard, *overlay], {})
        for key, state in by_key.items():
            asked = key in standard or State(**overlay[key]).learns
            if state.learns and asked and not roles.addressed(key, names):
                flag = f"train_{key.removesuffix('_unet')}"
                path = ("phases", phase, key) if key in overlay else ("flags", flag)
                raise position(plan, *path).error(
                    f"phase {quote(phase)} makes {key!r} learn, but there is no such component "
                    f"(found: {present}). Add it, or stop training it."
                )
        for name, state in states_of(plan, phase, names).items():
            if state.learns and state.device == RELEASED:
                raise position(plan, "phases", phase, name).error(
                    f"{name!r} cannot both learn and be released in phase {quote(phase)}."
                )


def cannot_tile(plan: Plan, name: str, class_name: str) -> PlanError:
    return position(plan, "workload", "vae_tiling").error(
        f"{name!r} ({class_name}) cannot tile. Remove workload.vae_tiling, and lower the "
        "resolution if it does not fit."
    )


def _refuse_mistyped_roles(plan: Plan, names: Collection[str]) -> None:
    """`roles` may name what a model lacks, since one preset serves a whole family."""
    roles = roles_of(plan)
    without_role = [name for name in names if roles.of(name) is None]
    for name, _ in roles.declared:
        if name not in names and nearest(name, without_role, cutoff=0.8):
            message = unknown("component", name, without_role, " in 'roles'")
            raise position(plan, "roles", name).error(message)


def _component_keys(plan: Plan) -> Iterator[Position]:
    for key in plan.dtypes:
        if key not in ("frozen", "trainable"):
            yield position(plan, "dtypes", key)
    for key in plan.workload.quantize:
        yield position(plan, "workload", "quantize", key)
    for phase in plan.phases:
        for key in overlay_of(plan, phase):
            yield position(plan, "phases", phase, key)


def _require_known(plan: Plan, key: str, names: Collection[str], at: Position) -> None:
    if roles_of(plan).is_stranger(key, names):
        raise at.error(unknown("component", key, [*names, *MEMBERS], component_context(at)))
