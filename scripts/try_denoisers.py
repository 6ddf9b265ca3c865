"""Try every denoiser class of the installed diffusers, and list those that get no peak.

    python scripts/try_denoisers.py [CLASS ...]

Each class is built from its default config, cut to a few blocks, and traced through one
checkpointed LoRA training step on `attention`. The report is Markdown.
"""

import inspect
import re
import sys

import diffusers
from diffusers.models import transformers, unets

from placement.checkpoints.model_folder import ModelSpec
from placement.errors import PlanError
from placement.estimate.tracing.describe import describe
from placement.estimate.tracing.trace import trace
from placement.models.lora import lora_layers
from placement.models.trace_settings import NotTraced, Sizes, TraceSettings

SET_APART = {
    "Audio": """
        AceStepTransformer1DModel LongCatAudioDiTTransformer MiniMaxMusic3RVQDepthDecoder
        MiniMaxMusic3Transformer1DModel StableAudio3DiTModel StableAudioDiTModel T5FilmDecoder
        UNet1DModel
        """.split(),
    "Proteins": ["RFD4ProteinaTransformer"],
    "Embeddings": ["PriorTransformer"],
    "Parts of other models": """
        DreamLiteTransformer2DModel MotionAdapter Transformer2DModel TransformerTemporalModel
        """.split(),
}
_ROPE = {"type": "su", "short_factor": [1.0] * 48, "long_factor": [1.0] * 48}
# What a default config lacks to be usable. A class that needs this still counts as having no peak.
COMPLETED = {
    "CosmosTransformer3DModel": {"concat_padding_mask": False},
    "EasyAnimateTransformer3DModel": {"in_channels": 16, "out_channels": 16, "patch_size": 2},
    "HiDreamImageTransformer2DModel": {
        **{"patch_size": 2, "in_channels": 16, "caption_channels": [4096, 4096]},
        **{"axes_dims_rope": [64, 32, 32], "llama_layers": [0, 1, 2, 3]},
    },
    "HunyuanDiT2DModel": {"in_channels": 4, "patch_size": 2, "hidden_size": 1408},
    "HunyuanVideoFramepackTransformer3DModel": {
        "has_image_proj": True,
        "has_clean_x_embedder": True,
    },
    "LatteTransformer3DModel": {
        **{"in_channels": 4, "out_channels": 8, "patch_size": 2, "attention_head_dim": 72},
        **{"caption_channels": 4096, "cross_attention_dim": 1152, "video_length": 3},
        **{"norm_type": "ada_norm_single", "num_embeds_ada_norm": 1000},
    },
    "LuminaNextDiT2DModel": {"num_kv_heads": 8},
    "OmniGenTransformer2DModel": {"rope_scaling": _ROPE},
}
_DEPTH = re.compile(r"(n|num)_(\w+_)?(layers|blocks)|depth|mmdit_layers")
# These settings name blocks by their number, or count something other than blocks.
_CUTS = {
    "BriaFibo2Transformer2DModel": {"injection_layer_ids": [1]},
    "Krea2Transformer2DModel": {"num_text_layers": 12},
    "NucleusMoEImageTransformer2DModel": {"num_layers": 5},  # The first three have no experts.
    "StableCascadeUNet": {"down_num_layers_per_block": [1, 1], "up_num_layers_per_block": [1, 1]},
    "WanAnimateTransformer3DModel": {"inject_face_latents_blocks": 2},
    "WanVACETransformer3DModel": {"vace_layers": [0]},
}


def denoiser_classes():
    """The names of the image and video denoisers."""
    found = {**vars(transformers), **vars(unets)}
    apart = {name for names in SET_APART.values() for name in names}
    return sorted(
        name
        for name, cls in found.items()
        if inspect.isclass(cls) and issubclass(cls, diffusers.ModelMixin) and name not in apart
    )


def cut_spec(name, **changes):
    config = {}
    for key, parameter in inspect.signature(getattr(diffusers, name).__init__).parameters.items():
        if key == "layers_per_block" and name != "Kandinsky3UNet":
            config[key] = 1
        elif _DEPTH.fullmatch(key) and isinstance(parameter.default, int):
            config[key] = min(parameter.default, 2)
    return ModelSpec("diffusers", name, config | _CUTS.get(name, {}) | changes)


def can_checkpoint(name):
    """UVit2DModel claims to, but its forward raises a TypeError then."""
    return getattr(diffusers, name)._supports_gradient_checkpointing and name != "UVit2DModel"


def why_no_peak(spec):
    """`None` if a training step has a peak."""
    settings = TraceSettings(
        task="train",
        half=True,
        autocast=True,
        trainable=("lora",),
        lora=("attention",),
        checkpointing=can_checkpoint(spec.class_name),
    )
    try:
        table = describe(spec)
        geometry = table.geometry
        sizes = Sizes(
            batch=1,
            height=32,
            width=32,
            frames=3 if geometry.video else 1,
            tokens=geometry.tokens or 1,
            rank=16,
            audio=8,
        )
        # A class that cannot be traced at all says so first.
        if not lora_layers(table.rows, settings.lora):
            trace(spec, table.rows, TraceSettings(task="infer", half=True), sizes)
            return "`attention` names none of its layers"
        peak = trace(spec, table.rows, settings, sizes).resident.peak
    except (NotTraced, PlanError) as error:
        return str(error)
    return None if peak > 0 else "its peak is 0"


def sweep(names):
    """The reason for each of these classes that has no peak with its default config."""
    reasons = {name: why_no_peak(cut_spec(name)) for name in names}
    return {name: reason for name, reason in reasons.items() if reason}


def main(names):
    reasons = sweep(names)
    traced = [name for name in names if name not in reasons]
    print(
        f"With diffusers {diffusers.__version__}, {len(traced)} of {len(names)} image and video "
        f"denoisers ({len(traced) / len(names):.0%}) have a peak with their default config.\n"
    )
    for name, reason in reasons.items():
        line = f"- `{name}`: {reason.rstrip('.')}."
        if name in COMPLETED:
            still = why_no_peak(cut_spec(name, **COMPLETED[name]))
            keys = ", ".join(f"`{key}`" for key in COMPLETED[name])
            line += f" With {keys} set: {still or 'it has a peak'}."
        print(line)
    print()
    plain = [name for name in traced if not can_checkpoint(name)]
    groups = {"Traced without checkpointing, which diffusers cannot do for them": plain}
    groups |= {f"{kind}, not counted": apart for kind, apart in SET_APART.items()}
    for title, members in groups.items():
        if members:
            print(f"{title}: {', '.join(f'`{name}`' for name in members)}.\n")


if __name__ == "__main__":
    main(sys.argv[1:] or denoiser_classes())
