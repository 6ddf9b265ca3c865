"""Carrying out the workload's `gradient_checkpointing` and `vae_tiling`."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from placement.plan.checks import cannot_tile
from placement.plan.config import PlanConfig
from placement.plan.roles import DENOISERS
from placement.plan.state import State
from placement.runtime.libraries import huggingface
from placement.runtime.modules.inventory import ComponentInventory, Inventory
from placement.runtime.prepare import checkpointing

Switch = Callable[[], None]


def to_turn_on(
    plan: PlanConfig, inventory: Inventory, component: ComponentInventory, states: Sequence[State]
) -> list[Switch]:
    """What is yet to be done to a component that has these states in the plan's phases.

    Nothing is changed here, and what cannot be done is refused.
    """
    switches: list[Switch] = []
    role = plan.roles.of(component.name)
    if plan.workload.gradient_checkpointing:
        trains = any(state.trains for state in states)
        switches += _checkpointing(plan, component, role, trains)
    if plan.workload.vae_tiling and role == "vae":
        switches += _tiling(plan, inventory, component)
    return switches


def _checkpointing(
    plan: PlanConfig, component: ComponentInventory, role: str | None, trains: bool
) -> Iterator[Switch]:
    # A denoiser that is frozen and in eval mode may still carry the gradients of an encoder.
    if not (trains or role in DENOISERS):
        return
    for root in component.roots:
        if huggingface.is_checkpointed(root.modules()):
            continue
        if huggingface.can_checkpoint(root):
            yield functools.partial(checkpointing.turn_on, root)
        elif trains and role in (*DENOISERS, "text_encoder"):
            raise plan.position("workload", "gradient_checkpointing").error(
                f"{component.name!r} is a {type(root).__name__}, which has no switch for gradient "
                "checkpointing. Set workload.gradient_checkpointing to false."
            )


def _tiling(
    plan: PlanConfig, inventory: Inventory, component: ComponentInventory
) -> Iterator[Switch]:
    """The role may also hold what has no picture to tile, such as a vocoder."""
    if not any(map(huggingface.can_tile, inventory.roots_in_role("vae"))):
        raise cannot_tile(plan, component.name, type(component.roots[0]).__name__)
    root: Any
    for root in component.roots:
        if huggingface.can_tile(root) and not root.use_tiling:
            yield root.enable_tiling
