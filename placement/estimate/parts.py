"""Each component in each phase: its state as entered from `train`, and its bytes."""

from __future__ import annotations

from collections.abc import Mapping

import attrs

from placement.errors import PlanError, quote
from placement.estimate.models import Model
from placement.estimate.weights import Learners, Treatment, Weights, weigh
from placement.policy import roles
from placement.policy.blocks import choose_blocks
from placement.policy.plan import Plan, position, states_of
from placement.policy.rules import ACCELERATOR, HOST
from placement.policy.state import EXTERNAL, RELEASED, State, Workload
from placement.policy.units import DTYPE_BYTES

ELSEWHERE = "elsewhere"


@attrs.frozen
class Part:
    name: str
    state: State
    place: str
    """`accelerator`, `cpu`, `released`, `external`, or `elsewhere` for another card."""
    selectors: tuple[str, ...]
    weights: Weights | None
    learners: Learners | None
    streamed: tuple[int, ...]
    """The bytes of each streamed block."""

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
    train = states_of(plan, "train", model.tables)
    result = {}
    for phase in plan.phases:
        own = states_of(plan, phase, model.tables)
        states = {n: own.get(n, State()).over(train.get(n, State())) for n in model.tables}
        result[phase] = states | {name: own.get(name, State()) for name in roles.ATTACHED}
    return result


def lay_out(
    plan: Plan, model: Model, workload: Workload, states: Mapping[str, Mapping[str, State]]
) -> dict[str, list[Part]]:
    weights = {name: _weigh(plan, model, workload, name, states) for name in model.tables}
    result = {}
    for phase, by_name in states.items():
        result[phase] = [_part(plan, phase, name, by_name[name], weights[name]) for name in weights]
        _refuse_empty_selectors(plan, phase, result[phase])
    return result


def _selectors(state: State) -> tuple[str, ...]:
    chosen = state.trainable or (("all",) if state.requires_grad else ())
    return tuple(selector for selector in chosen if selector != "none")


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
    treatment = Treatment(
        frozen=DTYPE_BYTES.get(roles.lookup(dtypes, name) or dtypes.get("frozen", "")),
        trainable=DTYPE_BYTES.get(dtypes.get("trainable", "")),
        selectors=selectors,
        lora=(workload.lora_targets or ()) if has_lora else (),
        rank=workload.lora_rank or 1,
        quantize=None if quantize == "none" else quantize,
    )
    try:
        return weigh(table, treatment)
    except PlanError as error:
        raise position(plan, "workload", "quantize").error(f"{name}: {error}") from None


def _part(plan: Plan, phase: str, name: str, state: State, weights: Weights | None) -> Part:
    place, selectors = place_of(plan, state.device), _selectors(state)
    learners = weights.learners(selectors) if weights else None
    streamed: tuple[int, ...] = ()
    if learners and state.stream_blocks and place == ACCELERATOR:
        try:
            chosen = choose_blocks(name, state.stream_blocks, learners.frozen_by_block)
        except PlanError as error:
            at = position(plan, "phases", phase)
            spots = [at / key / "stream_blocks" for key in roles.keys_for(name)[::-1]]
            raise next((s for s in spots if s.path in s.origins), at).error(str(error)) from None
        streamed = tuple(learners.frozen_by_block[index] for index in chosen)
    return Part(name, state, place, selectors, weights, learners, streamed)


def _refuse_empty_selectors(plan: Plan, phase: str, parts: list[Part]) -> None:
    for part in parts:
        for selector in part.selectors:
            peers = [p for p in parts if (p.role or p.name) == (part.role or part.name)]
            if any(p.weights is None or p.weights.has_match(selector) for p in peers):
                continue
            if selector == "lora":
                raise position(plan, "workload", "lora_targets").error(
                    f"lora_targets matches no linear or convolution layer of {part.name!r}. "
                    "Use attention, all-linear or endings of layer names, such as to_q."
                )
            raise position(plan, "phases", phase, part.role or part.name, "trainable").error(
                f"the selector {quote(selector)} matches no parameter of {part.name!r}. "
                "Use none, all, lora, embedding or a glob on whole names."
            )
