"""What a trainer is taken to run of a denoiser or an encoder. It works on any device."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any

import attrs
import torch
from torch.nn import functional

from placement.estimate.tracing.calls.adapting import adapt_to_meta
from placement.estimate.tracing.calls.factory import InputFactory
from placement.estimate.tracing.calls.geometry import CONNECTORS
from placement.estimate.tracing.calls.inputs import denoiser_inputs
from placement.runtime.libraries import huggingface
from placement.runtime.libraries.torch_private import tree_leaves

Context = Callable[[], AbstractContextManager[Any]]

_CAPTIONS = ("encoder_hidden_states", "cap_feats", "text_bth", "text_encoder_layers", "clip_text")


def is_encoder(model: Any) -> bool:
    return huggingface.is_transformers(model) or _is_connectors(model)


def _is_connectors(model: Any) -> bool:
    return type(model).__name__ == CONNECTORS


def denoise(
    model: Any,
    make: InputFactory,
    context: Context,
    text_learns: bool = False,
    controlnet: Any = None,
) -> tuple[torch.Tensor, object]:
    """One forward on noised latents. Return the loss, and what a trainer's variables hold."""
    inputs = denoiser_inputs(model, make)
    # Cosmos 3 alone takes its caption before its latents.
    noisy = tree_leaves(inputs.get("vision_tokens") or next(iter(inputs.values())))
    latents, noise = ([torch.zeros_like(each) for each in noisy] for _ in range(2))
    for name, value in inputs.items():
        if text_learns and any(word in name for word in _CAPTIONS) and "mask" not in name:
            for caption in tree_leaves(value):
                caption.requires_grad_()
    if make.device.type == "meta":
        adapt_to_meta(model)
    with context():
        if controlnet is not None:
            inputs |= _control(controlnet, inputs, make)
        output = model(**inputs)
    # There are several for a batch that is a list, and for a clip with sound.
    predictions = [leaf for leaf in tree_leaves(output) if isinstance(leaf, torch.Tensor)]
    losses = []
    for prediction in predictions:
        if not latents[0].is_floating_point():  # They are codes, and it predicts their logits.
            losses.append(functional.cross_entropy(prediction.float(), latents[0]))
            continue
        target = noise[0] if noise[0].shape == prediction.shape else torch.zeros_like(prediction)
        losses.append(functional.mse_loss(prediction.float(), target.float()))
    return sum(losses[1:], losses[0]), (latents, noise, inputs, predictions)


def _control(controlnet: Any, inputs: Any, make: InputFactory) -> dict[str, Any]:
    dtype = controlnet.conv_in.weight.dtype
    scale = 2 ** (len(controlnet.config.conditioning_embedding_out_channels) - 1)
    sizes = make.sizes
    image = attrs.evolve(make, dtype=dtype)(
        sizes.batch, 3, sizes.height * scale, sizes.width * scale
    )
    own = inputs | {name: inputs[name].to(dtype) for name in ("encoder_hidden_states", "sample")}
    down, middle = controlnet(**own, controlnet_cond=image)
    return {
        "down_block_additional_residuals": [residual.to(make.dtype) for residual in down],
        "mid_block_additional_residual": middle.to(make.dtype),
    }


def encode_text(model: Any, make: InputFactory, context: Context) -> tuple[torch.Tensor, object]:
    if _is_connectors(model):
        return _connect(model, make, context)
    batch, config = make.sizes.batch, model.config
    if model.main_input_name == "pixel_values":  # An image encoder that was given this role.
        inputs = {"pixel_values": make(batch, 3, config.image_size, config.image_size)}
    else:
        inputs = {"input_ids": make.indices(batch, make.sizes.tokens)}
    # Pipelines take an inner layer's output from every encoder but T5's kind.
    every_layer = not hasattr(config, "d_ff")
    with context():
        output = model(**inputs, output_hidden_states=every_layer)
    hidden = output.hidden_states[-1] if every_layer else output.last_hidden_state
    return hidden.float().square().mean(), hidden


def _connect(model: Any, make: InputFactory, context: Context) -> tuple[torch.Tensor, object]:
    """LTX's connectors turn the outputs of all the encoder's layers into two captions."""
    batch, tokens = make.sizes.batch, make.sizes.tokens
    layers = make(batch, tokens, model.config.caption_channels * model.config.text_proj_in_factor)
    with context():
        video, audio, _ = model(layers, make.indices(batch, tokens))
    return video.float().square().mean() + audio.float().square().mean(), (video, audio)
