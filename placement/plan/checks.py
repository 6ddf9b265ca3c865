"""What is wrong with a plan for a run's components. The dry run and the Placer both ask."""

from __future__ import annotations

from collections.abc import Collection, Iterator

from placement.errors import PlanError, nearest, quote, unknown
from placement.formats.position import Position
from placement.plan import phases, schema
from placement.plan.config import PlanConfig
from placement.plan.state import Place, State


def check_names(plan: PlanConfig, names: Collection[str]) -> None:
    """Refuse names that address nothing, and learning where there is nothing to learn."""
    for at in _component_keys(plan):
        plan.require_known(at, names)
    _refuse_mistyped_roles(plan, names)
    present = ", ".join(names) or "none"
    for phase, overlay in plan.overlays.items():
        standard = plan.flagged_states(phase, names)
        learners = [key for key, state in (*standard.items(), *overlay.items()) if state.learns]
        by_key = phases.overlaid_states(plan.roles, standard, overlay, learners, {})
        for key, state in by_key.items():
            asked = key in standard or overlay[key].learns
            if state.learns and asked and not plan.roles.addressed(key, names):
                flag = f"train_{key.removesuffix('_unet')}"
                path = ("phases", phase, key) if key in overlay else ("flags", flag)
                raise plan.position(*path).error(
                    f"phase {quote(phase)} makes {key!r} learn, but there is no such component "
                    f"(found: {present}). Add it, or stop training it."
                )
        for name, state in plan.states(phase, names).items():
            if state.learns and state.place == Place.RELEASED:
                raise plan.position("phases", phase, name).error(
                    f"{name!r} cannot both learn and be released in phase {quote(phase)}."
                )
            if state.disk_blocks and (why := why_not_on_disk(plan, name, state)):
                raise plan.setting_at(phase, name, "disk_blocks").error(why)


def why_not_on_disk(plan: PlanConfig, name: str, state: State) -> str | None:
    """What rules out the `disk_blocks` of a state, whatever the model is."""
    streamed = state.stream_blocks or 0
    if (state.disk_blocks or 0) > streamed:
        return (
            f"{name!r} has disk_blocks {state.disk_blocks}, and only {streamed} blocks are "
            f"streamed. Set stream_blocks to {state.disk_blocks} or more."
        )
    if method := plan.quantization(name):
        return (
            f"{name!r} is quantised to {method}, so its weights are not those of its checkpoint "
            "and cannot stay there. Remove disk_blocks or workload.quantize. A checkpoint that is "
            "already in fp8 or GGUF needs no quantising."
        )
    return None


def mistyped_phases(plan: PlanConfig) -> Iterator[str]:
    """A warning for each phase of the user's own whose name is nearly a standard one's."""
    for phase in (name for name in plan.phases if name not in schema.PHASE_NAMES):
        match = nearest(phase.removesuffix("ing"), schema.PHASE_NAMES, cutoff=0.8)
        if match and not phase.startswith(f"{match}_"):
            yield f"{phase!r} is a new phase. Did you mean {match!r}?"


def cannot_tile(plan: PlanConfig, name: str, class_name: str) -> PlanError:
    return plan.position("workload", "vae_tiling").error(
        f"{name!r} ({class_name}) cannot tile. Remove workload.vae_tiling, and lower the "
        "resolution if it does not fit."
    )


def _refuse_mistyped_roles(plan: PlanConfig, names: Collection[str]) -> None:
    """`roles` may name what a model lacks, since one preset serves a whole family."""
    without_role = [name for name in names if plan.roles.of(name) is None]
    for name, _ in plan.roles.declared:
        if name not in names and nearest(name, without_role, cutoff=0.8):
            message = unknown("component", name, without_role, " in 'roles'")
            raise plan.position("roles", name).error(message)


def _component_keys(plan: PlanConfig) -> Iterator[Position]:
    for key in plan.dtypes:
        if key not in ("frozen", "trainable"):
            yield plan.position("dtypes", key)
    for key in plan.workload.quantize:
        yield plan.position("workload", "quantize", key)
    for phase, overlay in plan.overlays.items():
        for key in overlay:
            yield plan.position("phases", phase, key)
