"""What a trainer is taken to run of a VAE, or of the parts that make sound."""

from __future__ import annotations

import inspect
from typing import Any

import torch

from placement.estimate.tracing.calls.factory import InputFactory
from placement.estimate.tracing.calls.geometry import geometry
from placement.estimate.tracing.calls.steps import Context
from placement.models.table import AUDIO, AUDIO_FRAMES_PER_SECOND, VAE, VOCODER
from placement.models.trace_settings import NotTraced

# LTX's sound: two channels of 64 mel bins, with 4 x 4 of their cells in a latent one.
_MEL_CHANNELS, _MEL_BINS, _MEL_SCALE = 2, 64, 4


def run_vae(model: Any, make: InputFactory, context: Context, task: str) -> object:
    vae, sizes = geometry(model), make.sizes
    if vae.kind in (AUDIO, VOCODER):
        return _run_audio(model, make, context, task)
    if vae.kind != VAE or vae.channels is None:
        raise NotTraced(f"the latents of a {type(model).__name__} are not known")
    if "num_frames" in inspect.signature(model.decode).parameters:
        return _run_on_frames(model, make, context, task)
    if task == "decode":
        frames = [sizes.frames] if vae.video else []
        latents = make(sizes.batch, vae.channels, *frames, sizes.height, sizes.width)
        with context():
            return model.decode(latents, return_dict=False)
    frames = [(sizes.frames - 1) * vae.frame_scale + 1] if vae.video else []
    colours = 4 if model.config.get("in_channels") == 4 else 3
    pixels = make(sizes.batch, colours, *frames, sizes.height * vae.scale, sizes.width * vae.scale)
    with context():
        (encoded,) = model.encode(pixels, return_dict=False)
        return encoded if isinstance(encoded, torch.Tensor) else encoded.mode()


def _run_on_frames(model: Any, make: InputFactory, context: Context, task: str) -> object:
    """Stable Video Diffusion's VAE takes the frames of its clips as one batch of images."""
    vae, sizes = geometry(model), make.sizes
    images = sizes.batch * sizes.frames
    if task == "decode":
        latents = make(images, model.config.latent_channels, sizes.height, sizes.width)
        with context():
            return model.decode(latents, num_frames=sizes.frames, return_dict=False)
    pixels = make(images, 3, sizes.height * vae.scale, sizes.width * vae.scale)
    with context():
        return model.encode(pixels).latent_dist.mode()


def _run_audio(model: Any, make: InputFactory, context: Context, task: str) -> object:
    """Here the size `frames` counts seconds."""
    batch, frames = make.sizes.batch, make.sizes.frames * AUDIO_FRAMES_PER_SECOND
    mel_shape = (batch, _MEL_CHANNELS, (frames - 1) * _MEL_SCALE + 1, _MEL_BINS)
    with context():
        if geometry(model).kind == VOCODER:
            return model(make(*mel_shape))
        if task == "encode":
            return model.encode(make(*mel_shape)).latent_dist.mode()
        latents = make(batch, model.config.latent_channels, frames, _MEL_BINS // _MEL_SCALE)
        return model.decode(latents, return_dict=False)
