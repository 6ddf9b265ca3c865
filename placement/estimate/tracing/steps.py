"""The reference steps: what a trainer is taken to run. They work on any device."""

from __future__ import annotations

import contextlib
import inspect
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from typing import Any

import attrs
import torch
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from placement.estimate.tables.table import AUDIO, VAE, VOCODER
from placement.estimate.tables.trace_settings import NotTraced
from placement.estimate.tracing.factory import InputFactory
from placement.estimate.tracing.geometry import geometry
from placement.estimate.tracing.inputs import denoiser_inputs
from placement.estimate.tracing.odd_inputs import adapt_to_meta
from placement.runtime.libraries import huggingface
from placement.runtime.libraries.torch_private import tree_leaves

Context = Callable[[], AbstractContextManager[Any]]

_CAPTIONS = ("encoder_hidden_states", "cap_feats", "text_bth", "text_encoder_layers", "clip_text")
# LTX's sound: two channels of 64 mel bins, with 4 x 4 of their cells in a latent one.
_MEL_CHANNELS, _MEL_BINS, _MEL_SCALE = 2, 64, 4


def is_encoder(model: Any) -> bool:
    return huggingface.is_transformers(model) or _is_connectors(model)


def _is_connectors(model: Any) -> bool:
    return type(model).__name__ == "LTX2TextConnectors"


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
    with context(), _meta_autocast():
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


class _FullPrecision(TorchFunctionMode):
    """Gives an fp32 result back its dtype, which a trace's own autocast may have lowered."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        if getattr(func, "__name__", "") not in ("einsum", "matmul", "__matmul__"):
            return result
        dtypes = {leaf.dtype for leaf in tree_leaves(args) if isinstance(leaf, torch.Tensor)}
        return result.float() if dtypes == {torch.float32} else result


@contextlib.contextmanager
def _meta_autocast() -> Iterator[None]:
    """Models turn autocast off around their rotary tables, and torch refuses that for `meta`."""
    real = torch.autocast

    def autocast(device_type: str, *args: Any, **kwargs: Any) -> Any:
        return _FullPrecision() if device_type == "meta" else real(device_type, *args, **kwargs)

    torch.autocast = autocast  # type: ignore[misc, assignment]
    try:
        yield
    finally:
        torch.autocast = real  # type: ignore[misc]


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
    """Here `frames` are those of the sound's latents."""
    batch, frames = make.sizes.batch, make.sizes.frames
    mel_shape = (batch, _MEL_CHANNELS, (frames - 1) * _MEL_SCALE + 1, _MEL_BINS)
    with context():
        if geometry(model).kind == VOCODER:
            return model(make(*mel_shape))
        if task == "encode":
            return model.encode(make(*mel_shape)).latent_dist.mode()
        latents = make(batch, model.config.latent_channels, frames, _MEL_BINS // _MEL_SCALE)
        return model.decode(latents, return_dict=False)
