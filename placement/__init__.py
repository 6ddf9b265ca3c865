"""Plan where each component of a diffusion training run lives, and apply it exactly."""

from pathlib import Path
from typing import TYPE_CHECKING

from placement.errors import PlacementError, PlanError, StateError
from placement.formats.position import Origins
from placement.plan import sources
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


def _read_job(path: Path, data: object, origins: Origins, model: str | None) -> sources.Document:
    """`Plan.load` takes other trainers' jobs, whose readers lie above it. Here the two meet."""
    from placement.jobs import known

    return known.read_as_plan(path, data, origins, model)


sources.read_other_format = _read_job


def __getattr__(name: str) -> object:
    # The Placer needs torch, whose import takes seconds that the dry run must not pay.
    if name == "Placer":
        from placement.placer import Placer

        return Placer
    if name == "fit":
        from placement.fitting import fit

        return fit
    raise AttributeError(f"module 'placement' has no attribute {name!r}")
