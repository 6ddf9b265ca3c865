"""The reference steps: what a trainer is taken to run. They work on any device."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any

import attrs
import torch
from torch.nn import functional

from placement.estimate.tracing.inputs import InputFactory, denoiser_spec, geometry

Context = Callable[[], AbstractContextManager[Any]]


def denoise(
    model: Any,
    make: InputFactory,
    context: Context,
    text_learns: bool = False,
    controlnet: Any = None,
) -> tuple[torch.Tensor, object]:
    """One forward on noised latents. Return the loss, and what a trainer's variables hold."""
    denoiser = denoiser_spec(model)
    if denoiser is None:
        raise NotImplementedError(f"the inputs of a {type(model).__name__} are not known")
    latents, noise = (make(*denoiser.latent_shape(model.config, make.sizes)) for _ in range(2))
    noisy = latents + noise
    inputs = denoiser.conditions(model.config, make)
    inputs["encoder_hidden_states"].requires_grad_(text_learns)
    with context():
        if controlnet is not None:
            inputs |= _control(controlnet, noisy, inputs, make)
        prediction = model(noisy, **inputs, return_dict=False)[0]
    target = noise if noise.shape == prediction.shape else torch.zeros_like(prediction)
    loss = functional.mse_loss(prediction.float(), target.float())
    return loss, (latents, noise, noisy, inputs, prediction)


def _control(
    controlnet: Any, noisy: torch.Tensor, inputs: Any, make: InputFactory
) -> dict[str, Any]:
    dtype = controlnet.conv_in.weight.dtype
    scale = 2 ** (len(controlnet.config.conditioning_embedding_out_channels) - 1)
    sizes = make.sizes
    image = attrs.evolve(make, dtype=dtype)(
        sizes.batch, 3, sizes.height * scale, sizes.width * scale
    )
    own = inputs | {"encoder_hidden_states": inputs["encoder_hidden_states"].to(dtype)}
    down, middle = controlnet(noisy.to(dtype), controlnet_cond=image, **own, return_dict=False)
    return {
        "down_block_additional_residuals": [residual.to(noisy.dtype) for residual in down],
        "mid_block_additional_residual": middle.to(noisy.dtype),
    }


def encode_text(model: Any, make: InputFactory, context: Context) -> tuple[torch.Tensor, object]:
    batch, config = make.sizes.batch, model.config
    if model.main_input_name == "pixel_values":  # An image encoder that was given this role.
        inputs = {"pixel_values": make(batch, 3, config.image_size, config.image_size)}
    else:
        shape = (batch, make.sizes.tokens)
        inputs = {"input_ids": torch.zeros(shape, dtype=torch.long, device=make.device)}
    # Pipelines take an inner layer's output from every encoder but T5's kind.
    every_layer = not hasattr(config, "d_ff")
    with context():
        output = model(**inputs, output_hidden_states=every_layer)
    hidden = output.hidden_states[-1] if every_layer else output.last_hidden_state
    return hidden.float().square().mean(), hidden


def run_vae(model: Any, make: InputFactory, context: Context, task: str) -> object:
    vae, sizes = geometry(model), make.sizes
    if task == "decode":
        channels = model.config.get("z_dim") or model.config.latent_channels
        frames = [sizes.frames] if vae.video else []
        latents = make(sizes.batch, channels, *frames, sizes.height, sizes.width)
        with context():
            return model.decode(latents, return_dict=False)
    frames = [(sizes.frames - 1) * vae.frame_scale + 1] if vae.video else []
    pixels = make(sizes.batch, 3, *frames, sizes.height * vae.scale, sizes.width * vae.scale)
    with context():
        return model.encode(pixels).latent_dist.mode()
