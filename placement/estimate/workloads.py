"""A plan's workload, completed with defaults and checked against what the model can take."""

from __future__ import annotations

import attrs

from placement.estimate.catalog import Model
from placement.estimate.tables.table import Geometry
from placement.estimate.tables.trace_settings import NotTraced, Sizes
from placement.policy.plan import Plan, position
from placement.policy.state import Workload

_DEFAULTS = Workload(
    apply=False,
    frames=1,
    batch_size=1,
    lora_rank=16,
    lora_targets="attention",
    optimizer="adamw",
    ema=False,
    gradient_accumulation=1,
    gradient_checkpointing=False,
    vae_tiling=False,
    processes=1,
)
# With no VAE among the components, the latents are those of nearly every model.
_DEFAULT_VAE = Geometry(scale=8, frame_scale=4)


def _geometry_of(model: Model, role: str) -> Geometry | None:
    tables = (model.tables[name] for name in model.roles.addressed(role, model.tables))
    return next((table.geometry for table in tables if table), None)


def complete(plan: Plan, model: Model) -> Workload:
    given = {k: v for k, v in attrs.asdict(plan.workload, recurse=False).items() if v is not None}
    if ranks := [table.rank for table in model.tables.values() if table and table.rank]:
        given["lora_rank"] = max(ranks)
    workload = attrs.evolve(_DEFAULTS, **given)
    denoiser = _geometry_of(model, "unet") or _geometry_of(model, "refiner_unet")
    if denoiser is None or denoiser.native is None:
        return workload
    vae = _geometry_of(model, "vae") or _DEFAULT_VAE
    side = denoiser.native * vae.scale
    workload = attrs.evolve(
        workload,
        resolution=workload.resolution or (side, side),
        text_tokens=workload.text_tokens or denoiser.tokens,
    )
    _check(plan, workload, denoiser, vae)
    return workload


def is_tiled(workload: Workload, vae: Geometry) -> bool:
    """Whether a VAE really cuts this workload's images into tiles."""
    if not workload.vae_tiling or vae.tile is None:
        return False
    return max(workload.resolution or (0,)) > vae.tile


def latent_sizes(model: Model, workload: Workload) -> Sizes:
    """The height, width and frames of one sample, in latent cells."""
    if workload.resolution is None:
        raise NotTraced("workload.resolution is not given")
    vae = _geometry_of(model, "vae") or _DEFAULT_VAE
    height, width = (side // vae.scale for side in workload.resolution)
    frames = ((workload.frames or 1) - 1) // vae.frame_scale + 1
    return Sizes(height=height, width=width, frames=frames)


def _check(plan: Plan, workload: Workload, denoiser: Geometry, vae: Geometry) -> None:
    step, at = vae.scale * denoiser.scale, position(plan, "workload")
    for side in workload.resolution or ():
        if side % step:
            raise (at / "resolution").error(
                f"this model cannot take {side} px: sides are multiples of {step}. "
                f"Use {max(step, side // step * step)}."
            )
        if denoiser.max_side and side > denoiser.max_side * vae.scale:
            most = denoiser.max_side * vae.scale
            raise (at / "resolution").error(
                f"this model cannot take {side} px: its position table ends at {most}."
            )
    frames = workload.frames or 1
    if frames > 1 and not denoiser.video:
        raise (at / "frames").error(f"this model makes images, not {frames} frames. Use 1.")
    if extra := (frames - 1) % vae.frame_scale:
        raise (at / "frames").error(
            f"this model cannot take {frames} frames: clips have 1 more than a multiple of "
            f"{vae.frame_scale}. Use {frames - extra}."
        )
