"""The arguments that no shape in `denoisers.json` can describe, with a function for each class.

A function takes the config, the sizes by name and the factory. What it leaves out is made as usual.
"""

from __future__ import annotations

import importlib.util
from collections.abc import Callable, Mapping
from typing import Any

import torch

from placement.estimate.tracing.calls.factory import InputFactory, Inputs
from placement.models.trace_settings import NotTraced
from placement.version import installed

Named = Mapping[str, int]


def _clip(n: Named, make: InputFactory, channels: int, frames: int) -> torch.Tensor:
    return make(n["batch"], channels, frames, n["height"], n["width"])


def _grids(n: Named) -> list[list[tuple[int, int, int]]]:
    """For each sample, the tokens of its image and of each control image."""
    return [[(1, n["rows"], n["columns"])] * n["frames"]] * n["batch"]


def _unet(config: Any, n: Named, make: InputFactory) -> Inputs:
    if config.addition_embed_type != "text_time":
        return {}
    pooled = config.projection_class_embeddings_input_dim - 5 * config.addition_time_embed_dim
    added = {"text_embeds": make(n["batch"], pooled), "time_ids": make(n["batch"], 5)}
    return {"added_cond_kwargs": added}


def _qwen_image(config: Any, n: Named, make: InputFactory) -> Inputs:
    """Control images count as further frames. Up to diffusers 0.36 it needs the text's lengths."""
    grid = (n["frames"], n["rows"], n["columns"])
    inputs: Inputs = {"img_shapes": [[grid]] * n["batch"]}
    if installed("diffusers") <= (0, 36):
        inputs["txt_seq_lens"] = [n["text"]] * n["batch"]
    return inputs


def _wan(config: Any, n: Named, make: InputFactory) -> Inputs:
    """The 5B model, which alone has these latents, is given a timestep for each token."""
    return {"timestep": make(n["batch"], n["patches"])} if config.out_channels == 48 else {}


def _z_image(config: Any, n: Named, make: InputFactory) -> Inputs:
    latents = make(n["batch"], config.in_channels, 1, n["height"], n["width"])
    captions = make(n["batch"], n["text"], config.cap_feat_dim)
    return {"x": list(latents), "cap_feats": list(captions)}


def _ltx2(config: Any, n: Named, make: InputFactory) -> Inputs:
    """From 2.3 on, the connectors project the caption, and not the denoiser."""
    widths = [config.cross_attention_dim, config.audio_cross_attention_dim]
    if config.get("use_prompt_embeddings", True):
        widths = [config.caption_channels] * 2
    video, audio = (make(n["batch"], n["text"], width) for width in widths)
    return {"encoder_hidden_states": video, "audio_encoder_hidden_states": audio}


def _allegro(config: Any, n: Named, make: InputFactory) -> Inputs:
    """Each axis has its own table of rotations, and each token a position on each axis."""
    width = config.attention_head_dim // 3
    tables = tuple(make.rotary(n[axis], width) for axis in ("frames", "rows", "columns"))
    positions = tuple(make.indices(3, 1, n["patches"]))
    return {"image_rotary_emb": (tables, positions)}


def _fibo(config: Any, n: Named, make: InputFactory) -> Inputs:
    """Each block reads its own layer of the text encoder."""
    blocks = config.num_layers + config.num_single_layers
    layers = [make(n["batch"], n["text"], config.text_encoder_dim) for _ in range(blocks)]
    return {"text_encoder_layers": layers}


def _fibo2(config: Any, n: Named, make: InputFactory) -> Inputs:
    """One caption is for its perceiver, and one for each block that reads the text."""
    captions = 1 + len(config.injection_layer_ids)
    return {"encoder_hidden_states": make(n["batch"], captions, n["text"], config.cap_feat_dim)}


def _consis_id(config: Any, n: Named, make: InputFactory) -> Inputs:
    """One face serves the whole batch. Its encoder gives 577 tokens at each of several depths."""
    if not config.is_train_face:
        return {}
    depths = [make(1, 577, config.LFE_vit_dim) for _ in range(config.LFE_num_scale)]
    return {"id_cond": make(1, config.LFE_id_dim), "id_vit_hidden": depths}


def _cosmos(config: Any, n: Named, make: InputFactory) -> Inputs:
    """A model that continues a clip has a channel for its mask, and a timestep for each frame."""
    if config.get("img_context_dim_in") or config.get("controlnet_block_every_n"):
        raise NotTraced("its pipeline runs it with a ControlNet")
    if config.concat_padding_mask and importlib.util.find_spec("torchvision") is None:
        raise NotTraced("its forward needs torchvision, which is not installed")
    inputs = {"padding_mask": make(1, 1, n["height"], n["width"])}
    if config.get("use_crossattn_projection"):
        width = config.crossattn_proj_in_channels
        inputs["encoder_hidden_states"] = make(n["batch"], n["text"], width)
    if config.in_channels > config.out_channels:
        inputs["hidden_states"] = _clip(n, make, config.out_channels, n["frames"])
        inputs["condition_mask"] = _clip(n, make, 1, n["frames"])
        inputs["timestep"] = make(n["batch"], 1, n["frames"], 1, 1)
    return inputs


def _cosmos3(config: Any, n: Named, make: InputFactory) -> Inputs:
    """A clip with no sound and no actions, all of whose frames are noisy."""
    if n["batch"] > 1:
        raise NotTraced("it takes one sample at a time")
    return {
        "vision_tokens": [_clip(n, make, config.latent_channel, n["frames"])],
        "vision_token_shapes": [(n["frames"], n["rows"], n["columns"])],
        "vision_noisy_frame_indexes": [make.indices(n["frames"])],
    }


def _dreamlite(config: Any, n: Named, make: InputFactory) -> Inputs:
    """The image to edit, or a blank one, lies beside the latents."""
    return {
        "sample": make(n["batch"], config.in_channels, n["height"], 2 * n["width"]),
        "added_cond_kwargs": {"time_ids": make(n["batch"], 2)},
    }


def _flux3(config: Any, n: Named, make: InputFactory) -> Inputs:
    """Control images have a stream of their own."""
    own, axes = n["rows"] * n["columns"], n["axes"]
    inputs = {"hidden_states": make(n["batch"], own, config.in_channels)}
    inputs["img_ids"] = make(own, axes)
    if controls := n["patches"] - own:
        inputs["image_cond_hidden_states"] = make(n["batch"], controls, config.cond_in_channels)
        inputs["image_cond_ids"] = make(controls, axes)
    return inputs


def _framepack(config: Any, n: Named, make: InputFactory) -> Inputs:
    """Each window of frames sees earlier ones, at three levels of detail."""
    if not (config.has_image_proj and config.has_clean_x_embedder):
        raise NotTraced("its forward needs has_image_proj and has_clean_x_embedder")
    inputs = {"indices_latents": make.indices(n["frames"])}
    for name, frames in {"clean": 2, "history_2x": 2, "history_4x": 16}.items():
        inputs[f"latents_{name}"] = _clip(n, make, config.in_channels, frames)
        inputs[f"indices_latents_{name}"] = make.indices(frames)
    return inputs


def _glm_image(config: Any, n: Named, make: InputFactory) -> Inputs:
    return {"prior_token_drop": ~make.mask(n["batch"], n["patches"])}


def _helios(config: Any, n: Named, make: InputFactory) -> Inputs:
    """Each window of frames sees earlier ones, at three levels of detail."""
    inputs = {"indices_hidden_states": make.indices(n["batch"], n["frames"])}
    for name, frames in {"short": 2, "mid": 2, "long": 16}.items():
        inputs[f"latents_history_{name}"] = _clip(n, make, config.in_channels, frames)
        inputs[f"indices_latents_history_{name}"] = make.indices(n["batch"], frames)
    return inputs


def _hidream(config: Any, n: Named, make: InputFactory) -> Inputs:
    """It is given every layer of Llama's output, and picks its own."""
    t5, llama = config.caption_channels
    layers = max(config.llama_layers) + 1
    return {
        "encoder_hidden_states_t5": make(n["batch"], n["text"], t5),
        "encoder_hidden_states_llama3": make(layers, n["batch"], n["text"], llama),
    }


def _hunyuan_image(config: Any, n: Named, make: InputFactory) -> Inputs:
    """The refiner takes its image as a clip of one frame."""
    if len(config.patch_size) == 2:
        return {}
    return {"hidden_states": _clip(n, make, config.in_channels, 1)}


def _joy_image_plus(config: Any, n: Named, make: InputFactory) -> Inputs:
    return {"shape_list": _grids(n)}


def _kandinsky(config: Any, n: Named, make: InputFactory) -> Inputs:
    """With `visual_cond`, the latents are followed by those of an image, and by a mask."""
    if config.get("attention_type") == "nabla":
        raise NotTraced("its sparse attention chooses its blocks by the tensors' values")
    channels = 2 * config.in_visual_dim + 1 if config.visual_cond else config.in_visual_dim
    return {
        "hidden_states": make(n["batch"], n["frames"], n["height"], n["width"], channels),
        "visual_rope_pos": [make.indices(n[axis]) for axis in ("frames", "rows", "columns")],
    }


def _lumina(config: Any, n: Named, make: InputFactory) -> Inputs:
    """Its pipeline makes complex rotations for 384 x 384 tokens, whatever the image's size."""
    shape = (384, 384, config.hidden_size // config.num_attention_heads // 2)
    rotations = torch.ones(shape, dtype=torch.complex64, device=make.device)
    return {"image_rotary_emb": rotations, "cross_attention_kwargs": {}}


def _nucleus(config: Any, n: Named, make: InputFactory) -> Inputs:
    return {"img_shapes": [(1, n["rows"], n["columns"])] * n["batch"]}


def _omnigen(config: Any, n: Named, make: InputFactory) -> Inputs:
    """The timestep is one more token."""
    length = n["sequence"] + 1
    return {
        "input_img_latents": [],
        "input_image_sizes": {},
        "attention_mask": torch.ones(n["batch"], length, length, device=make.device),
        "position_ids": make.indices(n["batch"], length),
    }


def _pixart(config: Any, n: Named, make: InputFactory) -> Inputs:
    sizes = {"resolution": make(n["batch"], 2), "aspect_ratio": make(n["batch"], 1)}
    return {"added_cond_kwargs": sizes}


def _qwen_image21(config: Any, n: Named, make: InputFactory) -> Inputs:
    """The mask marks the slots that follow the caption. Each stands for four tokens of image."""
    slots = make.mask(n["batch"], n["text"] + n["patches"] // 4)
    slots[:, : n["text"]] = False
    return {"img_shapes": _grids(n), "img_mask": slots}


def _skyreels(config: Any, n: Named, make: InputFactory) -> Inputs:
    """The models for diffusion forcing are told the frame rate, and a timestep for each frame."""
    if not config.inject_sample_info:
        return {}
    return {
        "timestep": make(n["batch"], n["frames"]),
        "enable_diffusion_forcing": True,
        "fps": [1] * n["batch"],
    }


def _stable_cascade(config: Any, n: Named, make: InputFactory) -> Inputs:
    """A cell here is 128 px, which is 3 of the prior's latents and 32 of the decoder's."""

    def latents(channels: int, per_cell: int) -> torch.Tensor:
        return make(n["batch"], channels, n["height"] * per_cell, n["width"] * per_cell)

    if not config.effnet_in_channels:
        return {"sample": latents(config.in_channels, 3)}
    prior = latents(config.effnet_in_channels, 3)
    return {"sample": latents(config.in_channels, 32), "effnet": prior}


def _wan_animate(config: Any, n: Named, make: InputFactory) -> Inputs:
    """A reference frame comes before the clip, and each frame of pixels has a crop of the face."""
    side, pixel_frames = config.motion_encoder_size, 4 * n["frames"] - 3
    return {
        "hidden_states": _clip(n, make, config.in_channels, n["frames"] + 1),
        "pose_hidden_states": _clip(n, make, config.latent_channels, n["frames"]),
        "face_pixel_values": make(n["batch"], 3, pixel_frames, side, side),
    }


ODD_INPUTS: dict[str, Callable[[Any, Named, InputFactory], Inputs]] = {
    "AllegroTransformer3DModel": _allegro,
    "BriaFibo2Transformer2DModel": _fibo2,
    "BriaFiboTransformer2DModel": _fibo,
    "ConsisIDTransformer3DModel": _consis_id,
    "Cosmos3OmniTransformer": _cosmos3,
    "CosmosTransformer3DModel": _cosmos,
    "DreamLiteUNetModel": _dreamlite,
    "Flux3Transformer2DModel": _flux3,
    "GlmImageTransformer2DModel": _glm_image,
    "HeliosTransformer3DModel": _helios,
    "HiDreamImageTransformer2DModel": _hidream,
    "HunyuanImageTransformer2DModel": _hunyuan_image,
    "HunyuanVideoFramepackTransformer3DModel": _framepack,
    "JoyImageEditPlusTransformer3DModel": _joy_image_plus,
    "Kandinsky5Transformer3DModel": _kandinsky,
    "Kandinsky6Transformer3DModel": _kandinsky,
    "LTX2VideoTransformer3DModel": _ltx2,
    "LuminaNextDiT2DModel": _lumina,
    "NucleusMoEImageTransformer2DModel": _nucleus,
    "OmniGenTransformer2DModel": _omnigen,
    "PixArtTransformer2DModel": _pixart,
    "QwenImage21Transformer2DModel": _qwen_image21,
    "QwenImageTransformer2DModel": _qwen_image,
    "SkyReelsV2Transformer3DModel": _skyreels,
    "StableCascadeUNet": _stable_cascade,
    "UNet2DConditionModel": _unet,
    "UNetMotionModel": _unet,
    "WanAnimateTransformer3DModel": _wan_animate,
    "WanTransformer3DModel": _wan,
    "ZImageTransformer2DModel": _z_image,
}
