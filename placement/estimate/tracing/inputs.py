"""How each class of denoiser is called. A new class needs one entry in `DENOISER_SPECS`."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple

import attrs
import torch

from placement.estimate.tables.table import Geometry
from placement.estimate.tables.trace_settings import Sizes
from placement.runtime.libraries import huggingface
from placement.version import installed

Inputs = dict[str, Any]


@attrs.frozen
class InputFactory:
    """The sizes of one call. Calling it with a shape makes a tensor for that call."""

    sizes: Sizes
    dtype: torch.dtype
    device: torch.device

    def __call__(self, *shape: int) -> torch.Tensor:
        return torch.zeros(shape, dtype=self.dtype, device=self.device)


class DenoiserSpec(NamedTuple):
    """Three functions of a model's config."""

    geometry: Callable[[Any], Geometry]
    latent_shape: Callable[[Any, Sizes], tuple[int, ...]]
    conditions: Callable[[Any, InputFactory], Inputs]
    """Every argument of `forward` but the latents."""


def _image_latents(config: Any, sizes: Sizes) -> tuple[int, ...]:
    return sizes.batch, config.in_channels, sizes.height, sizes.width


def _video_latents(config: Any, sizes: Sizes) -> tuple[int, ...]:
    frames = sizes.frames * config.patch_size[0]
    return sizes.batch, config.in_channels, frames, sizes.height, sizes.width


def _packed_latents(config: Any, sizes: Sizes) -> tuple[int, ...]:
    """The pipeline makes a token of each 2 x 2 latent cells."""
    return sizes.batch, (sizes.height // 2) * (sizes.width // 2), config.in_channels


def _time_and_text(make: InputFactory, width: int) -> Inputs:
    batch, tokens = make.sizes.batch, make.sizes.tokens
    return {"timestep": make(batch), "encoder_hidden_states": make(batch, tokens, width)}


def _unet_geometry(config: Any) -> Geometry:
    size = config.get("sample_size") or 64
    cell = 2 ** (len(config.block_out_channels) - 1)
    native = size if isinstance(size, int) else size[0]
    return Geometry(cell=cell, native=native, tokens=77, guided_batch=2)


def _unet_conditions(config: Any, make: InputFactory) -> Inputs:
    inputs = _time_and_text(make, config.encoder_hid_dim or config.cross_attention_dim)
    if config.addition_embed_type == "text_time":
        batch = make.sizes.batch
        pooled = config.projection_class_embeddings_input_dim - 5 * config.addition_time_embed_dim
        added = {"text_embeds": make(batch, pooled), "time_ids": make(batch, 5)}
        inputs["added_cond_kwargs"] = added
    return inputs


def _packed_geometry(config: Any) -> Geometry:
    return Geometry(scale=2, cell=2, native=128, tokens=512)


def _flux_conditions(config: Any, make: InputFactory) -> Inputs:
    batch, image_tokens, _ = _packed_latents(config, make.sizes)
    return {
        **_time_and_text(make, config.joint_attention_dim),
        "pooled_projections": make(batch, config.pooled_projection_dim),
        "img_ids": make(image_tokens, 3),
        "txt_ids": make(make.sizes.tokens, 3),
        "guidance": make(batch) if config.guidance_embeds else None,
    }


def _qwen_conditions(config: Any, make: InputFactory) -> Inputs:
    grid = (1, make.sizes.height // 2, make.sizes.width // 2)
    shapes = [[grid]] * make.sizes.batch
    inputs = {**_time_and_text(make, config.joint_attention_dim), "img_shapes": shapes}
    if installed("diffusers") <= (0, 36):  # Later releases take the lengths from the text itself.
        inputs["txt_seq_lens"] = [make.sizes.tokens] * make.sizes.batch
    return inputs


def _sd3_geometry(config: Any) -> Geometry:
    return Geometry(
        scale=config.patch_size,
        cell=config.patch_size,
        native=config.sample_size,
        max_side=config.pos_embed_max_size and config.pos_embed_max_size * config.patch_size,
        tokens=256,
        extra_tokens=77,  # CLIP's tokens go before T5's.
        guided_batch=2,
    )


def _sd3_conditions(config: Any, make: InputFactory) -> Inputs:
    pooled = make(make.sizes.batch, config.pooled_projection_dim)
    return {**_time_and_text(make, config.joint_attention_dim), "pooled_projections": pooled}


def _wan_geometry(config: Any) -> Geometry:
    patch = config.patch_size[1]
    max_side = config.rope_max_seq_len * patch
    return Geometry(scale=patch, cell=patch, video=True, native=60, max_side=max_side, tokens=512)


def _wan_conditions(config: Any, make: InputFactory) -> Inputs:
    return _time_and_text(make, config.text_dim)


DENOISER_SPECS = {
    "UNet2DConditionModel": DenoiserSpec(_unet_geometry, _image_latents, _unet_conditions),
    "FluxTransformer2DModel": DenoiserSpec(_packed_geometry, _packed_latents, _flux_conditions),
    "SD3Transformer2DModel": DenoiserSpec(_sd3_geometry, _image_latents, _sd3_conditions),
    "QwenImageTransformer2DModel": DenoiserSpec(
        _packed_geometry, _packed_latents, _qwen_conditions
    ),
    "WanTransformer3DModel": DenoiserSpec(_wan_geometry, _video_latents, _wan_conditions),
}


# A pipeline puts a system prompt before the caption, and drops it from the encoder's output.
_TEMPLATE_TOKENS = {"Qwen2_5_VLForConditionalGeneration": 34}


def denoiser_spec(model: object) -> DenoiserSpec | None:
    for cls in type(model).__mro__:
        if cls.__name__ in DENOISER_SPECS:
            return DENOISER_SPECS[cls.__name__]
    return None


def _tile(model: Any) -> int | None:
    if not huggingface.can_tile(model):
        return None
    sides = [getattr(model, f"tile_sample_min_{key}", None) for key in ("size", "height", "width")]
    return min((side for side in sides if isinstance(side, int)), default=0)


def geometry(model: Any) -> Geometry:
    config: Any = getattr(model, "config", None)
    if denoiser := denoiser_spec(model):
        return denoiser.geometry(config)
    if hasattr(model, "decode") and hasattr(config, "temperal_downsample"):
        steps = config.temperal_downsample
        scale = 2 ** len(steps) * (config.get("patch_size") or 1)
        return Geometry(scale=scale, frame_scale=2 ** sum(steps), video=True, tile=_tile(model))
    if hasattr(model, "decode") and hasattr(config, "block_out_channels"):
        return Geometry(scale=2 ** (len(config.block_out_channels) - 1), tile=_tile(model))
    return Geometry(
        tile=_tile(model),
        tokens=getattr(config, "max_position_embeddings", None),
        extra_tokens=_TEMPLATE_TOKENS.get(type(model).__name__, 0),
    )
