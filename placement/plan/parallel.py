"""Several ranks: what they cannot combine, and what they share. The dry run and the Placer ask."""

from __future__ import annotations

from collections.abc import Collection, Mapping
from typing import Any

from placement.plan import quantization
from placement.plan.config import PlanConfig
from placement.plan.roles import ATTACHED, KNOWN_NAMES
from placement.plan.state import Parallel, Place, State, States

USUAL_RANKS_PER_MACHINE = 8
BUCKET_BYTES = 1 << 25
"""How much of the gradients that DDP cannot see is averaged at once, unless one is larger."""
COUPLED_OPTIMIZERS = ("prodigy",)
"""Those of `workload.optimizer` whose step for one parameter depends on the others."""
BY_ELEMENT_OPTIMIZERS = ("adamw", "sgd")
"""Those that step a rank's own rows of a sharded weight. For any other, the weight is gathered."""

_INSTEAD = "Use `parallel: replicate`"


def ranks_per_machine(plan: PlanConfig) -> int:
    workload = plan.workload
    return min(workload.processes or 1, workload.processes_per_machine or USUAL_RANKS_PER_MACHINE)


def why_not_sharded(plan: PlanConfig, name: str, train: State) -> tuple[str, str] | None:
    """The key that rules out sharding a component with this state in `train`, and the cause."""
    method = plan.quantization(name)
    if method in (quantization.FP8, quantization.INT8):
        library = quantization.LIBRARIES[method]
        return "quantize", (
            f"{name!r} is quantised to {method} by {library}, whose weights FSDP2 cannot shard. "
            f"{_INSTEAD}, or nf4, or no quantisation."
        )
    if train.disk_blocks:
        return "disk_blocks", (
            f"{name!r} has disk_blocks, and FSDP2 keeps its shards in memory. {_INSTEAD}, or "
            "remove disk_blocks: the ranks then hold one copy between them."
        )
    if train.base_learns and plan.workload.optimizer in COUPLED_OPTIMIZERS:
        return "optimizer", (
            f"{plan.workload.optimizer} couples its parameters, and no rank has all of those of "
            f"{name!r}. {_INSTEAD}, or another optimizer."
        )
    return None


def can_shard(plan: PlanConfig, names: Collection[str]) -> bool:
    """Whether nothing rules out `parallel: shard` for these components."""
    for name, train in plan.train_states(names).items():
        if plan.would_shard(name, train) and why_not_sharded(plan, name, train):
            return False
    return True


def check_parallel(plan: PlanConfig, names: Collection[str] | None = None) -> None:
    """Refuse what `parallel: shard` rules out. With no `names`, any usual component may be there.

    A plan that does not say how many processes it has is taken to have several.
    """
    if plan.parallel is not Parallel.SHARD or plan.workload.processes == 1:
        return
    if names is None:
        names = [name for name in KNOWN_NAMES if name not in (*ATTACHED, "lora")]
        names += [name for name, _ in plan.roles.declared]
    for name, train in plan.train_states(names).items():
        if not plan.would_shard(name, train):
            continue
        if found := why_not_sharded(plan, name, train):
            key, cause = found
            at = plan.position("workload", key)
            if key == "disk_blocks":
                at = plan.setting_at("train", name, key)
            raise at.error(f"`parallel: shard` cannot be used: {cause}")


def can_share(plan: PlanConfig, name: str, phases: Mapping[str, States]) -> bool:
    """Whether a machine's ranks leave this component in its checkpoint, which the system caches.

    That needs weights that stay as the file has them. `waits: cpu` or `disk_blocks: 0` opts out.
    """
    train = phases["train"].get(name)
    if train is None or name in ATTACHED or not plan.across_ranks or ranks_per_machine(plan) == 1:
        return False
    if plan.shards(name, train) or plan.quantization(name) or train.place is Place.EXTERNAL:
        return False
    if any(states.get(name, State()).base_learns for states in phases.values()):
        return False
    written = plan.written_state("train", name)
    return not (written.waits is Place.HOST or written.disk_blocks == 0)


def with_shared_weights(
    plan: PlanConfig, names: Collection[str], in_files: Collection[str]
) -> PlanConfig:
    """The plan, with whatever a machine's ranks can share read from its checkpoint.

    `in_files` has those of the components whose checkpoint can be read a tensor at a time.
    """
    if not plan.phases:
        return plan
    phases: dict[str, dict[str, Mapping[str, Any]]] = {phase: {} for phase in plan.phases}
    given = {phase: plan.states(phase, names) for phase in plan.phases}
    for name in in_files:
        if not can_share(plan, name, given):
            continue
        for phase, states in given.items():
            state = states.get(name, State())
            if state.stream_blocks and plan.written_state(phase, name).disk_blocks != 0:
                phases[phase][name] = {"disk_blocks": state.stream_blocks}
        phases["train"][name] = {"waits": Place.RELEASED.value, **phases["train"].get(name, {})}
    changed = {phase: states for phase, states in phases.items() if states}
    return plan.amended({"phases": changed}) if changed else plan
