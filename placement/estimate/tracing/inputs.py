"""How each class of denoiser is called. A new family needs one entry here."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import torch

from placement.estimate.tables.table import Geometry

Inputs = dict[str, Any]
Shape = tuple[int, ...]


class InputFactory(NamedTuple):
    """The sizes of one call, and the means to make its tensors."""

    b: int
    h: int
    w: int
    f: int
    t: int
    dtype: torch.dtype
    device: torch.device

    def __call__(self, *shape: int) -> torch.Tensor:
        return torch.zeros(shape, dtype=self.dtype, device=self.device)


class DenoiserSpec(NamedTuple):
    geometry: Callable[[Any], Geometry]
    latents: Callable[[Any, InputFactory], Shape]
    conditions: Callable[[Any, InputFactory], Inputs]
    """Every argument of `forward` but the latents."""
    unbounded: Mapping[str, int] = {}
    """Config values that lift a limit on sizes, since a trace is larger than a tiny model."""


def _unet_geometry(config: Any) -> Geometry:
    size = config.get("sample_size") or 64
    cell = 2 ** (len(config.block_out_channels) - 1)
    native = size if isinstance(size, int) else size[0]
    return Geometry(cell=cell, native=native, tokens=77, guided_batch=2)


def _unet_latents(config: Any, make: InputFactory) -> Shape:
    cell = _unet_geometry(config).cell
    return make.b, config.in_channels, make.h * cell, make.w * cell


def _unet_conditions(config: Any, make: InputFactory) -> Inputs:
    width = config.encoder_hid_dim or config.cross_attention_dim
    inputs: Inputs = {
        "timestep": make(make.b),
        "encoder_hidden_states": make(make.b, make.t, width),
    }
    if config.addition_embed_type == "text_time":
        pooled = config.projection_class_embeddings_input_dim - 5 * config.addition_time_embed_dim
        added = {"text_embeds": make(make.b, pooled), "time_ids": make(make.b, 5)}
        inputs["added_cond_kwargs"] = added
    return inputs


def _packed_latents(config: Any, make: InputFactory) -> Shape:
    return make.b, make.h * make.w, config.in_channels


def _text(make: InputFactory, width: int) -> Inputs:
    return {"timestep": make(make.b), "encoder_hidden_states": make(make.b, make.t, width)}


DENOISER_SPECS = {
    "UNet2DConditionModel": DenoiserSpec(_unet_geometry, _unet_latents, _unet_conditions),
    "FluxTransformer2DModel": DenoiserSpec(
        lambda config: Geometry(scale=2, cell=2, native=128, tokens=512),
        _packed_latents,
        lambda config, make: {
            **_text(make, config.joint_attention_dim),
            "pooled_projections": make(make.b, config.pooled_projection_dim),
            "img_ids": make(make.h * make.w, 3),
            "txt_ids": make(make.t, 3),
            "guidance": make(make.b) if config.guidance_embeds else None,
        },
    ),
    "SD3Transformer2DModel": DenoiserSpec(
        lambda config: Geometry(
            scale=config.patch_size,
            cell=config.patch_size,
            native=config.sample_size,
            max_side=config.pos_embed_max_size and config.pos_embed_max_size * config.patch_size,
            tokens=256,
            extra_tokens=77,  # CLIP's tokens go before T5's.
            guided_batch=2,
        ),
        lambda config, make: (
            make.b,
            config.in_channels,
            make.h * config.patch_size,
            make.w * config.patch_size,
        ),
        lambda config, make: {
            **_text(make, config.joint_attention_dim),
            "pooled_projections": make(make.b, config.pooled_projection_dim),
        },
        {"pos_embed_max_size": 128},
    ),
    "QwenImageTransformer2DModel": DenoiserSpec(
        lambda config: Geometry(scale=2, cell=2, native=128, tokens=512),
        _packed_latents,
        lambda config, make: {
            **_text(make, config.joint_attention_dim),
            "img_shapes": [[(1, make.h, make.w)]] * make.b,
        },
    ),
    "WanTransformer3DModel": DenoiserSpec(
        lambda config: Geometry(
            scale=config.patch_size[1],
            cell=config.patch_size[1],
            video=True,
            native=60,
            max_side=config.rope_max_seq_len * config.patch_size[1],
            tokens=512,
        ),
        lambda config, make: (
            make.b,
            config.in_channels,
            *(n * patch for n, patch in zip(make[3:4] + make[1:3], config.patch_size, strict=True)),
        ),
        lambda config, make: _text(make, config.text_dim),
        {"rope_max_seq_len": 1024},
    ),
}


def denoiser_spec(model: object) -> DenoiserSpec | None:
    return next(
        (DENOISER_SPECS[c.__name__] for c in type(model).__mro__ if c.__name__ in DENOISER_SPECS),
        None,
    )


def geometry(model: Any) -> Geometry:
    config: Any = getattr(model, "config", None)
    if family := denoiser_spec(model):
        return family.geometry(config)
    if hasattr(model, "decode") and hasattr(config, "temperal_downsample"):
        steps = config.temperal_downsample
        scale = 2 ** len(steps) * (config.get("patch_size") or 1)
        return Geometry(scale=scale, frame_scale=2 ** sum(steps), video=True)
    if hasattr(model, "decode") and hasattr(config, "block_out_channels"):
        return Geometry(scale=2 ** (len(config.block_out_channels) - 1))
    return Geometry(tokens=getattr(config, "max_position_embeddings", None))
