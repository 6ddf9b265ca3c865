"""Plan where each component of a diffusion training run lives, and apply it exactly."""

from typing import TYPE_CHECKING

from placement.errors import PlacementError, PlanError, StateError
from placement.plan.plan import Plan
from placement.plan.rules import empty_preset, get_train_sd_device_state_preset

if TYPE_CHECKING:
    from placement.fitting import fit
    from placement.placer import Placer

__all__ = [
    "PlacementError",
    "Placer",
    "Plan",
    "PlanError",
    "StateError",
    "empty_preset",
    "fit",
    "get_train_sd_device_state_preset",
]


def __getattr__(name: str) -> object:
    # The Placer needs torch, whose import takes seconds that the dry run must not pay.
    if name == "Placer":
        from placement.placer import Placer

        return Placer
    if name == "fit":
        from placement.fitting import fit

        return fit
    raise AttributeError(f"module 'placement' has no attribute {name!r}")
