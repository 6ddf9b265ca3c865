"""The intent: what the states applied so far, one over another, ask of each component."""

from __future__ import annotations

from placement.plan import roles
from placement.plan.config import PlanConfig
from placement.plan.state import Place, State, States


def updated(intent: States, states: States) -> dict[str, State]:
    """What a phase leaves unsaid stays, except that the optimizer and the EMA follow again."""
    result = {name: state for name, state in intent.items() if name not in roles.ATTACHED}
    for name, state in states.items():
        result[name] = state.over(result.get(name, State()))
    return result


def frozen_for_streaming(plan: PlanConfig, intent: States, states: States) -> dict[str, State]:
    """What streams depends on what learns, so a phase before `train` freezes as `train` will."""
    result = dict(states)
    for name, state in states.items():
        is_settled = state.sets_trainability or intent.get(name, State()).sets_trainability
        is_off_card = state.place in (Place.HOST, Place.RELEASED)
        if state.stream_blocks and not (is_off_card or is_settled):
            train = plan.train_states(states).get(name, State())
            frozen = State(trainable=train.trainable, requires_grad=train.requires_grad)
            result[name] = state.over(frozen)
    return result
