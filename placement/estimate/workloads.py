"""A plan's workload, completed with defaults and checked against what the model can take."""

from __future__ import annotations

import math
from collections.abc import Mapping

import attrs

from placement.estimate.catalog import Model
from placement.models.families import CONTROL_TOKENS, is_edit_pipeline
from placement.models.table import AUDIO_FRAMES_PER_SECOND, DENOISER, USUAL_TOKENS, VAE, Geometry
from placement.models.trace_settings import NotTraced, Sizes
from placement.plan.config import PlanConfig
from placement.plan.parallel import ranks_per_machine


@attrs.frozen(kw_only=True)
class FullWorkload:
    """A plan's workload, with a default for all that it leaves out.

    A resolution or a caption's length stays `None` only if the model has none to go by.
    """

    apply: bool = False
    resolution: tuple[int, int] | None = None
    frames: int = 1
    control_images: int = 0
    sample_resolution: tuple[int, int] | None = None
    sample_frames: int = 1
    batch_size: int = 1
    text_tokens: int | None = None
    lora_rank: int = 16
    lora_targets: tuple[str, ...] = ("attention",)
    lora_dropout: float | None = None
    optimizer: str = "adamw"
    ema: bool = False
    gradient_accumulation: int = 1
    gradient_checkpointing: bool = False
    vae_tiling: bool = False
    autocast: str | None = None
    quantize: Mapping[str, str]
    processes: int = 1
    processes_per_machine: int | None = None
    steps: int | None = None


# In pixels, for a denoiser whose config gives no size.
_USUAL_SIDE, _USUAL_VIDEO_SIDE = 1024, 512


def _geometries(model: Model, *roles: str) -> dict[str, Geometry]:
    names = [name for role in roles for name in model.roles.addressed(role, model.tables)]
    return {name: table.geometry for name in names if (table := model.tables[name])}


def denoiser_of(model: Model) -> Geometry | None:
    found = _geometries(model, "unet", "refiner_unet").values()
    return next((geometry for geometry in found if geometry.kind == DENOISER), None)


def _vae_of(model: Model) -> Geometry:
    """The VAE that makes the denoiser's latents. With none, they are those usual for its class."""
    vaes = {n: g for n, g in _geometries(model, "vae").items() if not g.is_of_sound}
    every_component = [table.geometry for table in model.tables.values() if table]
    for geometry in vaes.values() or every_component:  # A VAE may have been given no role.
        if geometry.kind == VAE:
            return geometry
    if vaes:
        raise NotTraced(f"{next(iter(vaes))!r} does not say how much it compresses")
    usual = (denoiser_of(model) or Geometry()).usual_vae
    if not usual:
        raise NotTraced("there is no VAE, and the denoiser does not say how large its latents are")
    return Geometry(scale=usual[0], frame_scale=usual[1])


def assumed_compression(model: Model) -> int | None:
    """The pixels per side of a latent cell, if no VAE is there to say."""
    try:
        vae = _vae_of(model)
    except NotTraced:
        return None
    return vae.scale if denoiser_of(model) and vae.kind != VAE else None


def _pixels_per_cell(denoiser: Geometry, vae: Geometry) -> int:
    """Some pipelines fold 2 x 2 latent cells into one first, and the channels show that."""
    if denoiser.cell != denoiser.scale:  # A UNet's never does.
        return vae.scale
    if vae.channels and denoiser.channels == 4 * vae.channels:
        return vae.scale * 2
    if denoiser.channels and vae.channels == 4 * denoiser.channels:
        return vae.scale // 2
    return vae.scale


def complete(plan: PlanConfig, model: Model) -> FullWorkload:
    given = {k: v for k, v in attrs.asdict(plan.workload, recurse=False).items() if v is not None}
    if ranks := [table.rank for table in model.tables.values() if table and table.rank]:
        given["lora_rank"] = max(ranks)
    if model.processes:
        given.setdefault("processes", model.processes)
    if plan.across_ranks:
        given["processes_per_machine"] = ranks_per_machine(plan)
    if denoiser := denoiser_of(model):
        given.setdefault("text_tokens", denoiser.tokens)
        if is_edit_pipeline(model.pipeline) and denoiser.control_tokens is not None:
            given.setdefault("control_images", 1)
        _check_control_images(plan, denoiser)
        try:
            vae = _vae_of(model)
        except NotTraced:
            pass  # Each phase that needs the latents' size says that it is not known.
        else:
            given.setdefault("resolution", (_usual_side(denoiser, vae),) * 2)
            _check_sizes(plan, denoiser, vae)
    given.setdefault("sample_resolution", given.get("resolution"))
    given.setdefault("sample_frames", given.get("frames", 1))
    return FullWorkload(**given)


def _usual_side(denoiser: Geometry, vae: Geometry) -> int:
    if denoiser.native is None:
        return _USUAL_VIDEO_SIDE if denoiser.video else _USUAL_SIDE
    return denoiser.native // denoiser.scale * denoiser.scale * _pixels_per_cell(denoiser, vae)


def size_steps(model: Model) -> tuple[int, int | None] | None:
    """What an image's sides are multiples of, and a clip's frames less one, if it makes clips."""
    denoiser = denoiser_of(model)
    try:
        vae = _vae_of(model)
    except NotTraced:
        return None
    if denoiser is None:
        return None
    side = _pixels_per_cell(denoiser, vae) * denoiser.scale
    return side, vae.frame_scale if denoiser.video else None


def for_sampling(workload: FullWorkload) -> FullWorkload:
    return attrs.evolve(
        workload, resolution=workload.sample_resolution, frames=workload.sample_frames
    )


def is_tiled(workload: FullWorkload, vae: Geometry) -> bool:
    """Whether a VAE really cuts this workload's images into tiles."""
    if not workload.vae_tiling or vae.tile is None:
        return False
    return max(workload.resolution or (0,)) > vae.tile


def would_tile(workload: FullWorkload, vae: Geometry) -> bool:
    """Whether it does so in training or in sampling."""
    return is_tiled(workload, vae) or is_tiled(for_sampling(workload), vae)


def caption_tokens(model: Model, workload: FullWorkload) -> int:
    """An encoder that sees the control images adds their tokens to the caption."""
    usual = (denoiser_of(model) or Geometry()).control_tokens or 0
    per_image = CONTROL_TOKENS.get(model.pipeline, usual)
    return (workload.text_tokens or USUAL_TOKENS) + per_image * workload.control_images


def vae_sizes(model: Model, workload: FullWorkload, own: Geometry) -> Sizes:
    """One sample, in the latent cells of a component that has the VAE's role.

    Sound is counted in whole seconds. A VAE for images takes a clip's frames as its batch.
    """
    denoiser = denoiser_of(model) or Geometry()
    if own.is_of_sound:
        return Sizes(frames=math.ceil(_audio_frames(denoiser, workload) / AUDIO_FRAMES_PER_SECOND))
    vae = own if own.kind == VAE else _vae_of(model)
    sizes = _latent_sizes(workload, vae.scale, vae.frame_scale)
    return sizes if own.video else sizes._replace(batch=sizes.frames, frames=1)


def denoiser_sizes(
    model: Model, workload: FullWorkload, own: Geometry, training: FullWorkload
) -> Sizes:
    """One sample as a denoiser sees it. Control images count as further latent frames.

    They keep the size that they have in `training` beside a sample that is smaller.
    """
    vae = _vae_of(model)
    sizes = _latent_sizes(workload, _pixels_per_cell(own, vae), vae.frame_scale)
    larger = math.prod(training.resolution or ()) / math.prod(workload.resolution or ())
    return sizes._replace(
        frames=sizes.frames + round(workload.control_images * max(1, larger)),
        tokens=caption_tokens(model, workload) + own.extra_tokens,
        audio=_audio_frames(own, workload),
    )


def _latent_sizes(workload: FullWorkload, scale: int, frame_scale: int) -> Sizes:
    if workload.resolution is None:
        raise NotTraced("workload.resolution is not given")
    height, width = (side // scale for side in workload.resolution)
    return Sizes(height=height, width=width, frames=(workload.frames - 1) // frame_scale + 1)


def _audio_frames(denoiser: Geometry, workload: FullWorkload) -> int:
    return max(1, round(workload.frames * denoiser.audio_per_frame))


def _check_control_images(plan: PlanConfig, denoiser: Geometry) -> None:
    if plan.workload.control_images and denoiser.control_tokens is None:
        raise plan.position("workload", "control_images").error(
            "this model takes no control images as tokens. Use 0. Those that a model takes as "
            "channels are counted from its config."
        )


def _check_sizes(plan: PlanConfig, denoiser: Geometry, vae: Geometry) -> None:
    pixels, at = _pixels_per_cell(denoiser, vae), plan.position("workload")
    step = pixels * denoiser.scale
    for key in ("resolution", "sample_resolution"):
        for side in getattr(plan.workload, key) or ():
            if side % step:
                raise (at / key).error(
                    f"this model cannot take {side} px: sides are multiples of {step}. "
                    f"Use {max(step, side // step * step)}."
                )
            if denoiser.max_side and side > (most := denoiser.max_side * pixels):
                raise (at / key).error(
                    f"this model cannot take {side} px: its position table ends at {most}."
                )
    for key in ("frames", "sample_frames"):
        frames = getattr(plan.workload, key) or 1
        if frames > 1 and not denoiser.video:
            raise (at / key).error(f"this model makes images, not {frames} frames. Use 1.")
        if extra := (frames - 1) % vae.frame_scale:
            raise (at / key).error(
                f"this model cannot take {frames} frames: clips have 1 more than a multiple of "
                f"{vae.frame_scale}. Use {frames - extra}."
            )
