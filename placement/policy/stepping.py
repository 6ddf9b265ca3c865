"""The ways of stepping a full fine-tune, and the plans that cannot have them."""

from __future__ import annotations

from collections.abc import Collection

from placement.policy.plan import Plan, position, setting_at, states_of
from placement.policy.rules import HOST
from placement.policy.state import State, States

COUPLED_OPTIMIZERS = ("prodigy",)
"""Those of `workload.optimizer` whose step for one parameter depends on the others."""

NEEDS_SCALER = (
    "cannot be used with fp16, whose GradScaler needs every gradient on the device before any "
    "weight is stepped. Use bf16"
)
HIDDEN_FROM_DDP = "cannot be used with DDP, which would not see the gradients. Train in one process"
NO_ACCUMULATION = (
    "cannot accumulate gradients, since it frees them in each backward. Use stream_trainable or "
    "`optimizer: {device: cpu}` instead"
)


def learns(states: States) -> bool:
    """Whether these states train. Sampling leaves `requires_grad` on, but in eval mode."""
    return any(state.learns and state.training is not False for state in states.values())


def state_visits(states: States) -> bool:
    """Whether the optimizer's state lives on the host, and visits the device to be stepped."""
    return states.get("optimizer", State()).device == HOST and learns(states)


def steps_in_backward(states: States) -> bool:
    return bool(states.get("optimizer", State()).step_in_backward)


def check_stepping(plan: Plan, names: Collection[str]) -> None:
    """Refuse a way of stepping that the plan's own workload rules out."""
    workload = plan.workload
    is_fp16 = "fp16" in (workload.autocast, plan.dtypes.get("trainable"))
    has_ranks = (workload.processes or 1) > 1
    in_parts = f"steps the optimizer in parts, but {workload.optimizer} couples its parameters"
    is_coupled = workload.optimizer in COUPLED_OPTIMIZERS
    for phase in plan.phases:
        states = states_of(plan, phase, names)
        if steps_in_backward(states):
            at = position(plan, "phases", phase, "optimizer", "step_in_backward")
            for applies, why in (
                (is_fp16, NEEDS_SCALER),
                (has_ranks, HIDDEN_FROM_DDP),
                ((workload.gradient_accumulation or 1) > 1, NO_ACCUMULATION),
                (is_coupled, f"{in_parts}. Use stream_trainable instead"),
            ):
                if applies:
                    raise at.error(f"step_in_backward {why}.")
        if is_coupled and state_visits(states) and plan.device != HOST:
            raise setting_at(plan, phase, "optimizer", "device").error(
                f"`optimizer: {{device: cpu}}` {in_parts}. Use stream_trainable instead."
            )
        for name, state in states.items():
            if not _streams_learners(state):
                continue
            for applies, why in ((is_fp16, NEEDS_SCALER), (has_ranks, HIDDEN_FROM_DDP)):
                if applies:
                    at = setting_at(plan, phase, name, "stream_trainable")
                    raise at.error(f"stream_trainable {why}.")


def _streams_learners(state: State) -> bool:
    """Adapters and token embeddings are in no streamed block."""
    base_learns = state.requires_grad or set(state.selectors) - {"lora", "embedding"}
    return bool(state.stream_blocks and state.stream_trainable and base_learns)
