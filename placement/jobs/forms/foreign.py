"""Naming the jobs of trainers that are not read, and the files that only lie beside a job."""

from __future__ import annotations

import re
from collections.abc import Collection, Mapping
from typing import Any

from placement.errors import PlanError

_READ = "ai-toolkit, OneTrainer, SimpleTuner, musubi-tuner and sd-scripts"
# All the keys of one set are at the top of the file.
_KEYS = {
    "diffusion-pipe": (
        {"micro_batch_size_per_gpu"},
        {"pipeline_stages"},
        {"model", "dataset", "output_dir", "optimizer", "epochs"},
        {"model", "dataset", "adapter"},
    ),
    "x-flux": ({"model_name", "data_config"},),
    "LTX-Video's trainer": ({"model", "optimization", "acceleration"},),
    "finetrainers": ({"model_name", "training_type"},),
    "EveryDream": ({"resume_ckpt", "data_root"},),
}
# Any one of these is among the command's options.
_OPTIONS = {
    "diffusion-pipe": {"regenerate_cache", "cache_only", "trust_cache"},
    "DiffSynth-Studio": {"dataset_base_path", "model_id_with_origin_paths", "train_architecture"},
    "finetrainers": {"training_type", "parallel_backend"},
    "one of diffusers' example scripts": {"instance_data_dir", "instance_prompt", "report_to"},
}
_DIFFUSERS = r"train_(dreambooth|text_to_image|unconditional|instruct_pix2pix)\w*|textual_inversion"


def trainer_of_command(program: str, options: Collection[str]) -> str | None:
    if program == "train" and {"deepspeed", "config"} <= set(options):
        return "diffusion-pipe"
    if re.fullmatch(_DIFFUSERS, program):
        return "one of diffusers' example scripts"
    return next((name for name, own in _OPTIONS.items() if own & set(options)), None)


def refuse_file(origin: str, data: Any) -> None:
    keys = {key.strip().lower() for key in data} if isinstance(data, Mapping) else set()
    for name, signs in _KEYS.items():
        if any(sign <= keys for sign in signs):
            raise not_read(origin, f"this is a job for {name}")
    if "distributed_type" in keys or "zero_optimization" in keys:
        owner = "accelerate" if "distributed_type" in keys else "DeepSpeed"
        raise PlanError(f"{origin}: these are {owner}'s settings. Give the job that is run so.")


def not_read(origin: str, what: str) -> PlanError:
    return PlanError(f"{origin}: {what}, which placement does not read. It reads {_READ}.")
