"""The ways of stepping a full fine-tune, and the plans that cannot have them."""

from __future__ import annotations

from collections.abc import Collection, Sequence

from placement.plan.config import PlanConfig
from placement.plan.parallel import COUPLED_OPTIMIZERS
from placement.plan.state import Place, State, States

ROUNDED_AT_ONCE = 1 << 22
"""How many values of 16-bit weights are stepped together in fp32, unless one weight has more."""

VISITING_AT_ONCE = 1 << 25
"""How many values of streamed weights visit the card together in `step()`, unless one has more."""

ON_HOST = "`optimizer: {device: cpu}`"
NEEDS_SCALER = (
    "cannot be used with fp16, whose GradScaler needs every gradient on the device before any "
    "weight is stepped. Use bf16"
)
HIDDEN_FROM_DDP = (
    "cannot be used with DDP, which would not see the gradients. Set `parallel: auto` and wrap "
    "nothing, or train in one process"
)
NOT_YET_AVERAGED = (
    "would step each replica by its own gradients. Use `parallel: shard`, under which a rank has "
    "only its share of them, or stream_trainable"
)
NO_ACCUMULATION = (
    "cannot accumulate gradients, since it frees them in each backward. Use stream_trainable or "
    f"{ON_HOST} instead"
)


def learns(states: States) -> bool:
    """Whether these states train. Sampling leaves `requires_grad` on, but in eval mode."""
    return any(state.learns and state.training is not False for state in states.values())


def state_visits(states: States) -> bool:
    """Whether the optimizer's state lives on the host, and visits the device to be stepped."""
    return states.get("optimizer", State()).place == Place.HOST and learns(states)


def steps_in_backward(states: States) -> bool:
    return bool(states.get("optimizer", State()).step_in_backward)


def steps_on_cpu(states: States, optimizer: str | None) -> bool:
    """Whether there are streamed learners that `step()` leaves to the CPU.

    `optimizer` is that of the workload. One that couples its parameters cannot take them in pieces.
    """
    streams = any(state.stream_blocks and state.stream_trainable for state in states.values())
    is_asked = bool(states.get("optimizer", State()).step_on_cpu)
    return streams and (is_asked or optimizer in COUPLED_OPTIMIZERS)


def cut_into_pieces(sizes: Sequence[int]) -> list[range]:
    """Which of a block's weights visit the card together, given the number of values in each.

    A piece may run a little over, so that a bias travels with the large weight before it.
    """
    pieces, start, count, largest = [], 0, 0, VISITING_AT_ONCE
    for index, size in enumerate(sizes):
        if count and count + size > max(largest, size) + VISITING_AT_ONCE // 32:
            pieces.append(range(start, index))
            start, count, largest = index, 0, VISITING_AT_ONCE
        count, largest = count + size, max(largest, size)
    return [*pieces, range(start, len(sizes))]


def why_not_stream_trainable(plan: PlanConfig) -> str | None:
    """What in the plan's workload rules this switch out, if anything. So do the next two."""
    if "fp16" in (plan.workload.autocast, plan.dtypes.get("trainable")):
        return NEEDS_SCALER
    is_the_trainers_ddp = (plan.workload.processes or 1) > 1 and plan.parallel is None
    return HIDDEN_FROM_DDP if is_the_trainers_ddp else None


def why_not_state_on_host(plan: PlanConfig) -> str | None:
    if plan.workload.optimizer not in COUPLED_OPTIMIZERS:
        return None
    return (
        f"steps the optimizer in parts, but {plan.workload.optimizer} couples its parameters. "
        "Remove this, and save memory with stream_trainable alone"
    )


def why_not_step_in_backward(plan: PlanConfig) -> str | None:
    if (plan.workload.gradient_accumulation or 1) > 1:
        return NO_ACCUMULATION
    if plan.across_ranks:
        return NOT_YET_AVERAGED
    return why_not_stream_trainable(plan) or why_not_state_on_host(plan)


def check_stepping(plan: PlanConfig, names: Collection[str]) -> None:
    """Refuse a way of stepping that the plan's own workload rules out."""
    for phase in plan.phases:
        states = plan.states(phase, names)
        if steps_in_backward(states) and (why := why_not_step_in_backward(plan)):
            at = plan.position("phases", phase, "optimizer", "step_in_backward")
            raise at.error(f"step_in_backward {why}.")
        if steps_in_backward(states) and states["optimizer"].step_on_cpu:
            raise plan.setting_at(phase, "optimizer", "step_on_cpu").error(
                "step_on_cpu has the CPU step the streamed blocks, and step_in_backward has the "
                "card step them. Set one of the two to false."
            )
        if plan.device == Place.HOST:  # Nothing streams or visits there.
            continue
        if state_visits(states) and (why := why_not_state_on_host(plan)):
            raise plan.setting_at(phase, "optimizer", "device").error(f"{ON_HOST} {why}.")
        for name, state in states.items():
            if _streams_learners(state) and (why := why_not_stream_trainable(plan)):
                at = plan.setting_at(phase, name, "stream_trainable")
                raise at.error(f"stream_trainable {why}.")


def _streams_learners(state: State) -> bool:
    return bool(state.stream_blocks and state.stream_trainable and state.base_learns)
