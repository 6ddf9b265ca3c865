"""Each component in each phase: its state as entered from `train`, and its bytes."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

import attrs

from placement.errors import PlanError, quote
from placement.estimate.catalog import Model
from placement.estimate.weights import TrainableWeights, Weights, WeightSettings, lora_layers, weigh
from placement.policy import roles
from placement.policy.formats.position import Position
from placement.policy.phases import overlay_state, train_states
from placement.policy.plan import Plan, overlay_of, position, states_of
from placement.policy.rules import ACCELERATOR, HOST
from placement.policy.state import EXTERNAL, RELEASED, State, Workload
from placement.policy.streaming import choose_blocks
from placement.policy.units import DTYPE_BYTES

ELSEWHERE = "elsewhere"


@attrs.frozen
class ComponentInPhase:
    name: str
    state: State
    place: str
    """`accelerator`, `cpu`, `released`, `external`, or `elsewhere` for another card."""
    selectors: tuple[str, ...]
    weights: Weights | None
    learners: TrainableWeights | None
    streamed: tuple[int, ...]
    """The bytes of each streamed block."""
    optimised: TrainableWeights | None
    """What has gradients and optimizer state: a phase that freezes it does not free those."""
    trains: bool
    """Whether this phase runs it with gradients."""

    @property
    def role(self) -> str | None:
        return roles.role_of(self.name)

    @property
    def learns(self) -> bool:
        return bool(self.selectors) and (self.learners is None or bool(self.learners.weights))


def place_of(plan: Plan, device: str | None) -> str:
    """A component that no state places is counted on the host, where it is loaded."""
    if device in (None, HOST, RELEASED, EXTERNAL, ACCELERATOR):
        return device or HOST
    indices = {name.partition(":")[2] or "0" for name in (str(device), plan.device)}
    return ACCELERATOR if len(indices) == 1 else ELSEWHERE


def phase_states(plan: Plan, model: Model) -> dict[str, dict[str, State]]:
    flagged = train_states(plan.flags, "lora" in model.tables)[0]
    train = {
        name: _entered(
            state, State(trainable=flagged.get(roles.role_of(name) or "", State()).trainable)
        )
        for name, state in states_of(plan, "train", model.tables).items()
    }
    result = {}
    for phase in plan.phases:
        own = states_of(plan, phase, model.tables)
        states = {n: _entered(own.get(n, State()), train.get(n, State())) for n in model.tables}
        result[phase] = states | {name: own.get(name, State()) for name in roles.ATTACHED}
    return result


def _entered(state: State, before: State) -> State:
    """`requires_grad` speaks for the base weights, and leaves a LoRA learning."""
    if state.requires_grad is not None:
        adapters = ["lora"] * ("lora" in (before.trainable or ()))
        chosen = "all" if state.requires_grad else adapters or "none"
        state = attrs.evolve(state, trainable=chosen, requires_grad=None)
    return state.over(before)


def lay_out(
    plan: Plan, model: Model, workload: Workload, states: Mapping[str, Mapping[str, State]]
) -> dict[str, list[ComponentInPhase]]:
    weights = {name: _weigh(plan, model, workload, name, states) for name in model.tables}
    result = {}
    _refuse_empty_targets(plan, workload, list(weights.values()))
    for phase in states:
        result[phase] = [_part(plan, phase, name, states, weights[name]) for name in weights]
        _refuse_empty_selectors(plan, phase, result[phase])
    return result


def _selectors(state: State) -> tuple[str, ...]:
    return tuple(selector for selector in state.trainable or () if selector != "none")


def _weigh(
    plan: Plan,
    model: Model,
    workload: Workload,
    name: str,
    states: Mapping[str, Mapping[str, State]],
) -> Weights | None:
    table, dtypes = model.tables[name], plan.dtypes
    if table is None:
        return None
    selectors = frozenset(s for by_name in states.values() for s in _selectors(by_name[name]))
    has_lora = any("lora" in selector for selector in selectors)
    quantize = roles.lookup(workload.quantize, name)
    settings = WeightSettings(
        frozen=DTYPE_BYTES.get(roles.lookup(dtypes, name) or dtypes.get("frozen", "")),
        trainable=DTYPE_BYTES.get(dtypes.get("trainable", "")),
        selectors=selectors,
        lora=(workload.lora_targets or ()) if has_lora else (),
        rank=workload.lora_rank or 1,
        quantize=None if quantize == "none" else quantize,
    )
    try:
        return weigh(table, settings)
    except PlanError as error:
        spots = [("workload", "quantize", key) for key in roles.keys_for(name)]
        raise _written_at(plan, spots).error(f"{name}: {error}") from None


def _part(
    plan: Plan,
    phase: str,
    name: str,
    states: Mapping[str, Mapping[str, State]],
    weights: Weights | None,
) -> ComponentInPhase:
    state = states[phase][name]
    place, selectors = place_of(plan, state.device), _selectors(state)
    learners = weights.learners(selectors) if weights else None
    ever = tuple(dict.fromkeys((*_selectors(states["train"][name]), *selectors)))
    own = overlay_state(overlay_of(plan, phase), name) or State()
    trains = bool(selectors) and bool(state.training or own.learns or phase == "train")
    streamed: tuple[int, ...] = ()
    if learners and state.stream_blocks and place == ACCELERATOR:
        try:
            chosen = choose_blocks(name, state.stream_blocks, learners.frozen_by_block)
        except PlanError as error:
            raise _setting(plan, phase, name, "stream_blocks").error(str(error)) from None
        streamed = tuple(learners.frozen_by_block[index] for index in chosen)
    optimised = weights.learners(ever) if weights else None
    return ComponentInPhase(
        name, state, place, selectors, weights, learners, streamed, optimised, trains
    )


def _written_at(plan: Plan, paths: Sequence[tuple[str, ...]]) -> Position:
    """The last of these keys that the plan's files have."""
    spots = [position(plan, *path) for path in paths]
    return next((spot for spot in spots[::-1] if spot.path in spot.origins), spots[-1])


def _setting(plan: Plan, phase: str, name: str, key: str) -> Position:
    keys = roles.keys_for(name)
    return _written_at(plan, [("phases", p, k, key) for p in ("train", phase) for k in keys])


def _refuse_empty_selectors(plan: Plan, phase: str, parts: list[ComponentInPhase]) -> None:
    for part in parts:
        for selector in part.selectors:
            peers = [p for p in parts if (p.role or p.name) == (part.role or part.name)]
            if any(p.weights is None or p.weights.has_match(selector) for p in peers):
                continue
            if selector == "lora":
                raise _no_layer(plan, f"lora_targets matches no layer of {part.name!r}")
            raise _setting(plan, phase, part.name, "trainable").error(
                f"the selector {quote(selector)} matches no parameter of {part.name!r}. "
                "Use none, all, lora, embedding or a glob on whole names."
            )


def _refuse_empty_targets(plan: Plan, workload: Workload, weights: list[Weights | None]) -> None:
    hosts = [w.table for w in weights if w and w.settings.lora and not w.table.lora]
    for target in workload.lora_targets or ():
        named = hosts and target not in ("attention", "all-linear")
        if named and not any(lora_layers(table.rows, [target]) for table in hosts):
            raise _no_layer(plan, f"lora_targets matches no layer with {quote(target)}")


def _no_layer(plan: Plan, cause: str) -> PlanError:
    way_out = "Use attention, all-linear or endings of linear or convolution layers' names."
    return position(plan, "workload", "lora_targets").error(f"{cause}. {way_out}")
