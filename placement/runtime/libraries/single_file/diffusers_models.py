"""The makers' names for diffusers' models: its own converters, and what they leave undone."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import torch

from placement.runtime.libraries.single_file.tracing import traced
from placement.runtime.libraries.single_file.views import Converter, Layout, Renames, renamed


class _Rules(NamedTuple):
    """What a class needs around diffusers' converter."""

    before: Renames = ()
    after: Renames = ()
    converter_of: str | None = None
    """The class whose converter it borrows."""
    prefix: str = ""
    """What the converter expects every key to start with."""
    scattered: str | None = None
    """Finds its keys, and where their names start, in a file that has no one prefix for them."""


_FLUX = _Rules(before=[(r"(query_norm|key_norm|_layer\.norms\.\d+)\.weight$", r"\1.scale")])
_WAN_22_STAGE = r"^(encoder|decoder)\.(down|up)samples\.(\d+)\.\2samples\.(\d+)\."
_WAN_VAE = _Rules(
    converter_of="AutoencoderKLWan",
    # Wan 2.2 nests its blocks in stages, which the converter does not know.
    before=[
        (_WAN_22_STAGE + r"(resample|time_conv)\.", r"\1.\2_blocks.\3.\2sampler.\5."),
        (_WAN_22_STAGE, r"\1.\2_blocks.\3.resnets.\4."),
        (r"(resnets\.\d+)\.residual\.0\.", r"\1.norm1."),
        (r"(resnets\.\d+)\.residual\.2\.", r"\1.conv1."),
        (r"(resnets\.\d+)\.residual\.3\.", r"\1.norm2."),
        (r"(resnets\.\d+)\.residual\.6\.", r"\1.conv2."),
        (r"(resnets\.\d+)\.shortcut\.", r"\1.conv_shortcut."),
    ],
)
_LTX_VOCODER = _Rules(
    after=[
        (r"\bups\.", "upsamplers."),
        (r"\bresblocks\.", "resnets."),
        (r"\bconv_pre\.", "conv_in."),
        (r"\b(conv|act)_post\.", r"\1_out."),
        (r"\.downsample\.lowpass\.", ".downsample."),
    ]
)
_RULES = {
    "UNet2DConditionModel": _Rules(prefix="model.diffusion_model."),
    "ControlNetModel": _Rules(
        after=[
            (r"^label_emb\.0\.0\.", "add_embedding.linear_1."),
            (r"^label_emb\.0\.2\.", "add_embedding.linear_2."),
        ]
    ),
    "FluxTransformer2DModel": _FLUX,
    "ChromaTransformer2DModel": _FLUX,
    "AutoencoderKLFlux2": _Rules(
        converter_of="AutoencoderKL",
        before=[(r"^(?:encoder|decoder)\.((?:post_)?quant_conv\.)", r"\1")],
    ),
    "AutoencoderKLWan": _WAN_VAE,
    "AutoencoderKLQwenImage": _WAN_VAE,
    "LTX2VideoTransformer3DModel": _Rules(after=[(r"prompt_adaln_single\.", "prompt_adaln.")]),
    "AutoencoderKLLTX2Video": _Rules(
        after=[
            (r"^decoder\.up_blocks\.7\.", "decoder.up_blocks.3.upsamplers.0."),
            (r"^decoder\.up_blocks\.8\.", "decoder.up_blocks.3."),
        ]
    ),
    "LTX2TextConnectors": _Rules(
        scattered=r"\b((video|audio)_embeddings_connector|text_embedding_projection)\.",
        after=[
            (r"^(video|audio)_embeddings_connector\.", r"\1_connector."),
            (r"^text_embedding_projection\.(video_|audio_|)aggregate_embed\.", r"\1text_proj_in."),
            (r"\.transformer_1d_blocks\.", ".transformer_blocks."),
            (r"\.([qk])_norm\.", r".norm_\1."),
        ],
    ),
    "LTX2Vocoder": _LTX_VOCODER,
    "LTX2VocoderWithBWE": _LTX_VOCODER,
}


def converters(model: Any) -> list[Converter]:
    from diffusers.loaders.single_file_model import SINGLE_FILE_LOADABLE_CLASSES

    rules = _rules_for(model)
    for name in (rules.converter_of, *_class_names(model)):
        if name in SINGLE_FILE_LOADABLE_CLASSES:
            function = SINGLE_FILE_LOADABLE_CLASSES[name]["checkpoint_mapping_fn"]
            return [functools.partial(_convert, function, dict(model.config), rules)]
    return [functools.partial(renamed, renames=rules.after)] if rules.after else []


def scattered_keys(model: Any) -> str | None:
    return _rules_for(model).scattered


def _class_names(model: Any) -> list[str]:
    return [base.__name__ for base in type(model).__mro__]


def _rules_for(model: Any) -> _Rules:
    return next((_RULES[name] for name in _class_names(model) if name in _RULES), _Rules())


def _convert(
    function: Callable[..., Any], config: dict[str, Any], rules: _Rules, layout: Layout
) -> Layout:
    def convert(checkpoint: dict[str, torch.Tensor]) -> Any:
        if rules.prefix:
            checkpoint = {rules.prefix + name: tensor for name, tensor in checkpoint.items()}
        return function(checkpoint=checkpoint, config=config)

    return renamed(traced(convert, renamed(layout, rules.before)), rules.after)
