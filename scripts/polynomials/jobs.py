"""The sd-scripts jobs that the shipped tables answer, with all that `fit` tries on them."""

import itertools
from pathlib import Path

from placement.jobs import known, models

_MODELS = {
    "sd15": {"resolution": 512},
    "sdxl": {},
    "sd35-medium": {"clip_g": "clip_g.safetensors"},
    "sd35-large": {"clip_g": "clip_g.safetensors"},
    "flux1-dev": {"ae": "ae.safetensors"},
    "chroma": {"model_type": "chroma"},
}
_COMMON = {
    "sdpa": True,
    "mixed_precision": "bf16",
    "sample_at_first": True,
    "sample_prompts": "prompts.txt",
}
_LORA = {"network_module": "networks.lora"}
_FUSED = {"fused_backward_pass": True, "optimizer_type": "Adafactor"}


def _kinds(family):
    """What learns, and in how many bits."""
    has_unet = family in ("sd15", "sdxl")
    for learners in (_LORA, _LORA | {"network_train_unet_only": True}):
        for precision, storage in itertools.product(
            ({}, {"full_bf16": True}), ({}, {"fp8_base": True})
        ):
            yield learners | precision | storage
        if has_unet:
            yield learners | {"mixed_precision": "no"}
    for precision, step in itertools.product(({}, {"full_bf16": True}), ({}, _FUSED)):
        if has_unet:
            yield {"train_text_encoder": True} | precision | step


def everyday_jobs(family):
    if family not in _MODELS:
        return
    for kind, checkpointing, batch in itertools.product(_kinds(family), (False, True), (1, 2)):
        step = {"gradient_checkpointing": checkpointing, "train_batch_size": batch}
        data = {"pretrained_model_name_or_path": family} | _MODELS[family] | _COMMON | kind | step
        path = Path("job.toml")
        yield known.read_job(path, data, {(): "job.toml:1"}, family, models.shipped_facts)
