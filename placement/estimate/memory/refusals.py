"""What the Placer would refuse, said by the dry run with the line of the file that asks for it."""

from __future__ import annotations

import functools
from collections.abc import Mapping

from placement.errors import PlanError, quote
from placement.estimate.catalog import Model
from placement.estimate.memory.weights import ModelWeights, Trainability, trainability_of
from placement.models.lora import NAMED_TARGETS, lora_layers
from placement.plan import parameters as rules
from placement.plan.checks import cannot_tile
from placement.plan.config import PlanConfig
from placement.plan.quantization import FP8, INT8
from placement.plan.state import Parallel, State


def check_learning(
    plan: PlanConfig, model: Model, weights: ModelWeights, phases: Mapping[str, Mapping[str, State]]
) -> None:
    """Refuse LoRA targets and selectors that match nothing, and quantised weights that learn."""
    if target := _empty_target(weights):
        raise _no_layer(plan, f"lora_targets matches no layer with {quote(target)}")
    # The Placer has checked its own plan, and what `prepare` will add is not known.
    excused = frozenset(n for n, table in model.tables.items() if table is None or model.is_live)
    for phase, states in phases.items():
        stuck, empty = _faults(weights, trainability_of(states), excused)
        if stuck and weights.parameters[stuck[0]].settings.quantize:
            name, parameter = stuck
            paths = [("workload", "quantize", key) for key in model.roles.keys_for(name)]
            raise plan.written_at(paths).error(
                f"{name}: {quote(parameter)} would be quantised, and so cannot learn. Train a "
                "LoRA, or take the component out of workload.quantize."
            )
        if empty:
            name, selector = empty
            if selector == "lora":
                raise _no_layer(plan, f"lora_targets matches no layer of {name!r}")
            message = rules.describe_empty_selector(name, weights.parameters[name], selector)
            raise plan.setting_at(phase, name, "trainable").error(message)


def packed_among_sharded(plan: PlanConfig, model: Model) -> tuple[str, str] | None:
    """A component that `shard` is for, and the type that FSDP2 cannot shard its weights in."""
    for name, train in plan.train_states(model.tables).items():
        table = model.tables.get(name)
        if table is None or not plan.would_shard(name, train):
            continue
        if table.quantize in (FP8, INT8):
            return name, str(table.quantize)
        if table.packings and not (train.requires_grad or "all" in train.selectors):
            return name, ", ".join(table.packings)
    return None


def check_sharding(plan: PlanConfig, model: Model) -> None:
    if plan.across_ranks is Parallel.SHARD and (found := packed_among_sharded(plan, model)):
        name, kind = found
        raise plan.position("parallel").error(
            f"`parallel: shard` cannot be used: {name!r} has weights in {kind}, which FSDP2 cannot "
            "shard. Use `parallel: replicate`, or a checkpoint in 16 or 32 bits."
        )


def check_tiling(plan: PlanConfig, model: Model) -> None:
    if not plan.workload.vae_tiling or model.is_live:
        return
    vaes = {name: model.tables[name] for name in model.roles.addressed("vae", model.tables)}
    if any(table and table.geometry.tile is not None for table in vaes.values()):
        return  # The others, such as those for sound, run whole.
    for name, table in vaes.items():
        if table and table.spec:
            raise cannot_tile(plan, name, table.spec.class_name)


@functools.lru_cache(maxsize=16)
def _faults(
    weights: ModelWeights, phase: Trainability, excused: frozenset[str]
) -> tuple[tuple[str, str] | None, tuple[str, str] | None]:
    parameters, states = weights.parameters, dict(phase)
    stuck = rules.find_quantized_learner(parameters, rules.trainability(parameters, states))
    return stuck, rules.find_empty_selector(weights.roles, parameters, states, excused)


@functools.lru_cache(maxsize=16)
def _empty_target(weights: ModelWeights) -> str | None:
    """A layer name among the targets that no component with a LoRA has."""
    hosts = [parameters for parameters in weights.parameters.values() if parameters.settings.lora]
    for target in hosts[0].settings.lora if hosts else ():
        is_found = any(lora_layers(host.table.rows, [target]) for host in hosts)
        if target not in NAMED_TARGETS and not is_found:
            return target
    return None


def _no_layer(plan: PlanConfig, cause: str) -> PlanError:
    way_out = "Use attention, all-linear or endings of linear or convolution layers' names."
    return plan.position("workload", "lora_targets").error(f"{cause}. {way_out}")
