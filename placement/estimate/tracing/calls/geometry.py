"""Reading off a model how pixels, frames and captions become the sizes that it sees."""

from __future__ import annotations

import itertools
from collections.abc import Mapping
from typing import Any

from torch import nn

from placement.errors import PlanError
from placement.estimate.tracing.calls.denoisers import Denoiser
from placement.models.table import AUDIO, VAE, VOCODER, Geometry
from placement.runtime.libraries import huggingface

CONNECTORS = "LTX2TextConnectors"
# A pipeline puts a system prompt before the caption, and drops it from the encoder's output.
_TEMPLATE_TOKENS = {"Qwen2_5_VLForConditionalGeneration": 34, "Qwen3VLModel": 34}
_AUDIO_PARTS = {
    "AutoencoderKLLTX2Audio": AUDIO,
    "LTX2Vocoder": VOCODER,
    "LTX2VocoderWithBWE": VOCODER,
}
_LATENT_CHANNELS = ("z_dim", "vq_embed_dim", "latent_channels", "z_channels")
# These state a temporal ratio, but their latent frames do not follow from it.
_NO_RATIO = {"AutoencoderKLMiniMaxH3", "AutoencoderVidTok"}
# Whatever their layers suggest, these compress no frames. The value is whether they take any.
_FRAMES_KEPT = {
    "AutoencoderKLHunyuanImageRefiner": True,
    "AutoencoderKLMiniMaxH3Image": False,
    "AutoencoderKLPH3Image": True,
    "AutoencoderKLQwenImage21": True,
    "AutoencoderKLTemporalDecoder": True,
}


def geometry(model: Any) -> Geometry:
    try:
        return _read(model)
    except (TypeError, ValueError) as error:
        if isinstance(error, PlanError):
            raise
        return Geometry()  # Its config has something else for a size, so none is known.


def _read(model: Any) -> Geometry:
    config, name = getattr(model, "config", None), type(model).__name__
    if name in _AUDIO_PARTS:
        return Geometry(kind=_AUDIO_PARTS[name], tile=_tile(model))
    if denoiser := Denoiser.of(model):
        return denoiser.geometry()
    if hasattr(model, "decode") and isinstance(config, Mapping) and (vae := _vae(model, config)):
        return vae
    return Geometry(
        tile=_tile(model),
        tokens=getattr(config, "max_position_embeddings", None),
        extra_tokens=_TEMPLATE_TOKENS.get(name, 0),
        guided_batch=2 if name == CONNECTORS else 1,  # They get both prompts at once.
    )


def _vae(model: Any, config: Mapping[str, Any]) -> Geometry | None:
    """`None` if it does not say how much it compresses."""
    name = type(model).__name__
    if name in _NO_RATIO or not hasattr(model, "encode"):
        return None
    scale, frame_scale = _compression(config, vars(model))
    is_video = any(isinstance(layer, nn.Conv3d) for layer in model.modules())
    if name in _FRAMES_KEPT:
        is_video, frame_scale = _FRAMES_KEPT[name], 1
    if not scale or (is_video and not frame_scale):
        return None
    return Geometry(
        kind=VAE,
        scale=scale,
        frame_scale=int(frame_scale) if is_video else 1,
        video=is_video,
        channels=next(filter(None, map(config.get, _LATENT_CHANNELS)), None),
        tile=_tile(model),
    )


def _compression(config: Mapping[str, Any], attributes: Mapping[str, Any]) -> tuple[Any, Any]:
    """In space and in time. The layers come first, since a stated ratio can disagree with them."""
    patch = config.get("patch_size") or 1
    if steps := config.get("temperal_downsample"):
        return 2 ** len(steps) * patch, 2 ** sum(steps)
    if (kinds := config.get("downsample_type")) and "spatio_temporal_scaling" in config:
        used = list(itertools.compress(kinds, config["spatio_temporal_scaling"]))
        in_space, in_time = len(used) - used.count("temporal"), len(used) - used.count("spatial")
        return 2**in_space * patch, 2**in_time * config["patch_size_t"]

    def stated(key: str) -> Any:
        return config.get(key) or attributes.get(key)

    scale = stated("spatial_compression_ratio")
    if not scale and (levels := config.get("block_out_channels") or config.get("ch_mult")):
        scale = 2 ** (len(levels) - 1)
    return scale, stated("temporal_compression_ratio") or stated("temporal_compress_times")


def _tile(model: Any) -> int | None:
    if not huggingface.can_tile(model):
        return None
    sides = [getattr(model, f"tile_sample_min_{key}", None) for key in ("size", "height", "width")]
    return min((side for side in sides if isinstance(side, int)), default=0)
