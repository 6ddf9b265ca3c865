"""OpenCLIP's, Wan's and ComfyUI's names for transformers' models."""

from __future__ import annotations

import functools
from typing import Any

import torch

from placement.runtime.libraries.single_file.tracing import traced
from placement.runtime.libraries.single_file.views import Arranged, Converter, Layout, add, renamed

_VISION_PARTS = ("visual", "vision_tower", "multi_modal_projector")
_PROJECTION = "text_projection.weight"
_WAN_T5 = [
    (r"^token_embedding\.", "shared."),
    (r"^norm\.", "encoder.final_layer_norm."),
    (r"^(blocks\.\d+)\.norm1\.", r"\1.layer.0.layer_norm."),
    (r"^(blocks\.\d+)\.norm2\.", r"\1.layer.1.layer_norm."),
    (r"^(blocks\.\d+)\.pos_embedding\.embedding\.", r"\1.attn.relative_attention_bias."),
    (r"^(blocks\.\d+)\.attn\.", r"\1.layer.0.SelfAttention."),
    (r"^(blocks\.\d+)\.ffn\.gate\.0\.", r"\1.layer.1.DenseReluDense.wi_0."),
    (r"^(blocks\.\d+)\.ffn\.fc1\.", r"\1.layer.1.DenseReluDense.wi_1."),
    (r"^(blocks\.\d+)\.ffn\.fc2\.", r"\1.layer.1.DenseReluDense.wo."),
    (r"^blocks\.", "encoder.block."),
]


def converters(model: Any) -> list[Converter]:
    if model.config.model_type == "clip_text_model":
        return [functools.partial(_clip, model), functools.partial(_open_clip, model)]
    if model.config.model_type in ("t5", "umt5"):
        return [functools.partial(renamed, renames=_WAN_T5)]
    if language_model_prefix(model) is not None:
        return [functools.partial(_language_model, model)]
    return []


def vision_parts(model: Any) -> tuple[str, ...]:
    """The modules of a multimodal model that a prompt without images never reaches."""
    for prefix, holder in (("", model), ("model.", getattr(model, "model", None))):
        children = dict(holder.named_children()) if isinstance(holder, torch.nn.Module) else {}
        if "language_model" in children:
            return tuple(prefix + name for name in _VISION_PARTS if name in children)
    return ()


def language_model_prefix(model: Any) -> str | None:
    """What the names of a decoder's `embed_tokens`, `layers` and `norm` start with."""
    for name, module in model.named_modules():
        if {"embed_tokens", "layers", "norm"} <= dict(module.named_children()).keys():
            return f"{name}." if name else ""
    return None


def with_identity_projection(model: Any, layout: Layout) -> Layout:
    """SD3's CLIP-L is published with no projection, and its makers use the identity.

    CLIP-G, which has another activation, has a learnt one that nothing can stand in for.
    """
    config = model.config
    if config.model_type != "clip_text_model" or not hasattr(model, "text_projection"):
        return layout
    is_clip_l = config.hidden_act == "quick_gelu" and config.projection_dim == config.hidden_size
    if not is_clip_l or any("text_projection" in name for name in layout):
        return layout
    shape = (config.hidden_size, config.hidden_size)
    return layout | {_PROJECTION: Arranged(shape, (), _identity)}


def _identity(zeros: torch.Tensor) -> torch.Tensor:
    return torch.eye(len(zeros), dtype=zeros.dtype, device=zeros.device)


def _clip(model: Any, layout: Layout) -> Layout:
    """transformers' names, with or without `text_model`, which some of its releases lack."""
    inner = "text_model." if hasattr(model, "text_model") else ""
    pattern = r"^(?:text_model\.)?(embeddings|encoder|final_layer_norm)\."
    layout = renamed(layout, [(pattern, inner + r"\1.")])
    if "text_projection" in layout:
        # A bare parameter multiplies from the right, so it is a linear layer's weight transposed.
        (view,) = layout.pop("text_projection").views
        transposed = view._replace(shape=view.shape[::-1], stride=view.stride[::-1])
        add(layout, _PROJECTION, Arranged(transposed.shape, (transposed,)))
    return layout


def _open_clip(model: Any, layout: Layout) -> Layout:
    from diffusers.loaders.single_file_utils import convert_open_clip_checkpoint

    convert = functools.partial(convert_open_clip_checkpoint, model, prefix="")
    return _clip(model, traced(convert, layout))


def _language_model(model: Any, layout: Layout) -> Layout:
    """ComfyUI saves the decoder of a multimodal model as if it were the whole model."""
    decoder = r"^(?:model\.)?(?:language_model\.)?(?:model\.)?(embed_tokens|layers|norm)\."
    renames = [
        (decoder, rf"{language_model_prefix(model)}\1."),
        (r"^vision_model\.", "vision_tower.vision_model."),
    ]
    return renamed(layout, renames)
