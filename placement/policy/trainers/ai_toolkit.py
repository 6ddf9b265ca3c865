"""Reading an ai-toolkit job file as a plan, and saying what was and was not accounted for."""

from __future__ import annotations

import os
import re
from collections.abc import Mapping
from typing import Any

from placement.errors import quote
from placement.policy.formats.position import Origins, Position
from placement.policy.formats.schema import DTYPE, OPTIMIZERS
from placement.policy.formats.values import (
    Boolean,
    Integer,
    Probability,
    Text,
    as_mapping,
    wrong_type,
)
from placement.policy.trainers.job import Job

_FLAG_ARCHITECTURES = {
    f"is_{flag}": arch
    for flag, arch in (
        *(("v2", "sd2"), ("v3", "sd3"), ("xl", "sdxl"), ("flux", "flux")),
        *((name, name) for name in ("pixart", "auraflow", "lumina2", "vega", "ssd")),
    )
}
_METHODS = {"qfloat8": "fp8", "float8": "fp8", "qint8": "fp8", "int8": "fp8"}
_OPTIMIZERS = {"adam": "adamw", "adam8bit": "adamw8bit", "adamw8": "adamw8bit"}
# Settings that take memory in ways that a plan cannot describe.
_UNACCOUNTED = {
    "decorator": "the decorator's weights",
    "slider": "the slider's extra passes",
    "model.assistant_lora_path": "the assistant LoRA",
    "model.only_if_contains": "training only some layers",
    "model.text_encoder_bits": "its effect on the text encoder",
    "model.low_vram": "how it orders loading",
    "network.network_kwargs": "its choice of layers",
    "network.conv": "LoRA on convolutions",
    "train.diff_output_preservation": "its second pass",
    "train.do_paramiter_swapping": "training part of the weights at a time",
}
_COUNT = Integer(0, 10**6)


def is_job(data: object) -> bool:
    return isinstance(data, Mapping) and ("job" in data or "config" in data)


def read_job(data: Mapping[str, Any], origins: Origins) -> Job:
    at = Position(origins) / "config"
    config = as_mapping(data.get("config"), at)
    processes, at = config.get("process"), at / "process"
    if not isinstance(processes, list):
        raise wrong_type(processes, at, "a list of processes")
    trainers = [i for i, p in enumerate(processes) if isinstance(p, Mapping) and "train" in p]
    if not trainers:
        raise at.error("no process has a 'train' section, so this job trains nothing to plan.")
    job = Job(processes[trainers[0]], at / trainers[0])
    job.origins[()] = origins[()]
    if len(trainers) > 1:
        job.unaccounted.append("the processes after the first that trains")
    name = str(config.get("name") or "job")
    job.put("description", f"ai-toolkit: {name}")
    _read_model(job, name)
    _read_flags(job)
    _read_workload(job)
    _read_quantisation(job)
    job.unaccounted += [f"{k} ({why})" for k, why in _UNACCOUNTED.items() if job.find(k)[0]]
    return job


def _read_model(job: Job, name: str) -> None:
    flagged = [arch for key, arch in _FLAG_ARCHITECTURES.items() if _is_set(job, f"model.{key}")]
    arch = job.get("model.arch", Text(), next(iter(flagged), "sd1"))
    arch, _, size = arch.lower().partition(":")
    path = job.get("model.name_or_path", Text(), "").replace("[name]", name)
    hint = f"{size} {os.path.basename(path.rstrip('/'))}".lower()
    family = {
        "sd1": "sd15",
        "sdxl": "sdxl",
        "flux": None if "flex" in hint else "flux1-dev",
        "sd3": next((f"sd35-{word}" for word in ("large", "medium") if word in hint), None),
        "qwen_image": "qwen-image",
        "wan21": None if "14b" in hint else "wan21-t2v-1.3b",
    }.get(arch)
    if os.path.isfile(os.path.join(os.path.expanduser(path), "model_index.json")):
        family = None
    if not (family or path):
        raise job.find("model")[1].error(f"the architecture {quote(arch)} needs a name_or_path.")
    if family and path:
        job.unaccounted.append(f"model.name_or_path (sized as {family}; --model overrides that)")
    job.put("model", family or path)


def _is_set(job: Job, path: str) -> bool:
    value, at = job.find(path)
    return value is not None and Boolean().parse(value, at) and job.get(path, Boolean())


def _datasets(job: Job) -> list[str]:
    datasets, at = job.find("datasets")
    if not isinstance(datasets, list | None):
        raise wrong_type(datasets, at, "a list")
    return [f"datasets.{index}" for index in range(len(datasets or ()))]


def _read_flags(job: Job) -> None:
    def cached(dataset: str) -> bool:
        keys = ("cache_latents", "cache_latents_to_disk")
        augmented = any(job.find(f"{dataset}.{key}")[0] for key in ("augmentations", "augments"))
        return any(_is_set(job, f"{dataset}.{key}") for key in keys) and not augmented

    job.put("flags.train_unet", job.get("train.train_unet", Boolean(), True))
    job.put("flags.train_text_encoder", job.get("train.train_text_encoder", Boolean(), False))
    refiner = job.has("model.refiner_name_or_path")
    job.put("flags.train_refiner", refiner and job.get("train.train_refiner", Boolean(), True))
    job.put("flags.train_lora", job.has("network"))
    job.put("flags.train_embedding", job.has("embedding"))
    job.put("flags.train_adapter", job.get("adapter.train", Boolean(), False))
    job.put("flags.cached_latents", all(map(cached, _datasets(job))))
    keys = [f"{section}.cache_text_embeddings" for section in ("train", *_datasets(job))]
    unload = any(_is_set(job, key) for key in ("train.unload_text_encoder", *keys))
    job.put("flags.unload_text_encoder", unload)
    if job.find("adapter")[0] is not None:
        job.unaccounted.append("adapter (only a ControlNet that copies the UNet has a known size)")
    # With one of these and no network, ai-toolkit does not fine-tune the model itself.
    if not job.has("network") and (job.has("decorator") or job.has("embedding")):
        job.put("flags.train_unet", False)
        job.put("flags.train_text_encoder", False)


def _read_workload(job: Job) -> None:
    dtype = job.get("train.dtype", DTYPE, "fp32")
    # ai-toolkit keeps a LoRA in fp32, and trains a whole model in the training dtype.
    flags = job.data["flags"]
    small = flags["train_lora"] or flags["train_embedding"] or flags["train_adapter"]
    job.put("dtypes", {"frozen": dtype, "trainable": "fp32" if small else dtype})
    job.put("workload.batch_size", job.get("train.batch_size", _COUNT, 1))
    checkpointing = job.get("train.gradient_checkpointing", Boolean(), True)
    job.put("workload.gradient_checkpointing", checkpointing)
    job.put("workload.ema", job.get("train.ema_config.use_ema", Boolean(), False))
    optimizer = job.get("train.optimizer", Text(), "adamw").lower()
    if (known := _OPTIMIZERS.get(optimizer, optimizer)) not in OPTIMIZERS:
        job.unaccounted.append(f"train.optimizer ({quote(optimizer)} is counted as adamw)")
    job.put("workload.optimizer", known if known in OPTIMIZERS else "adamw")
    if flags["train_lora"]:
        rank = job.get("network.rank", _COUNT) or job.get("network.linear", _COUNT, 4)
        job.put("workload.lora_rank", rank)
        job.put("workload.lora_dropout", job.get("network.dropout", Probability()))
        if (kind := job.get("network.type", Text(), "lora")).lower() not in ("lora", "lierla"):
            job.unaccounted.append(f"network.type ({quote(kind)} is counted as a plain LoRA)")
        job.put("workload.lora_targets", "all-linear")
        job.unaccounted.append("which layers get LoRA (every linear one is counted)")
    sides = [side for dataset in _datasets(job) for side in _sides(job, f"{dataset}.resolution")]
    side = max(sides or [job.get("sample.width", _COUNT, 512)])
    # Buckets are cut to what the model can take. Some that go by a path need multiples of 32.
    step = 32 if re.search(r"[/\\]", job.data["model"]) else 16
    job.put("workload.resolution", side // step * step or side)
    frames = max((job.get(f"{d}.num_frames", _COUNT, 1) for d in _datasets(job)), default=1)
    job.put("workload.frames", frames - (frames - 1) % 4 if frames > 0 else frames)
    if any(job.find(f"{dataset}.control_path")[0] for dataset in _datasets(job)):
        job.unaccounted.append("datasets.control_path (the control images' tokens)")
    if job.get("train.disable_sampling", Boolean(), False):
        job.put("phases", dict.fromkeys(("sample", "denoise", "decode")))
    elif job.find("sample")[0]:
        job.unaccounted.append("sample (sampling is counted at the training size)")
    keys = ("train.gradient_accumulation", "train.gradient_accumulation_steps")
    job.unaccounted += [
        f"{key} (gradients stay through the next forward)"
        for key in keys
        if str(job.find(key)[0]) not in ("None", "1")
    ]


def _sides(job: Job, path: str) -> list[int]:
    value = job.find(path)[0]
    paths = [f"{path}.{i}" for i in range(len(value))] if isinstance(value, list) else [path]
    return [job.get(item, _COUNT, 512) for item in paths]


def _read_quantisation(job: Job) -> None:
    quantize = job.get("model.quantize", Boolean(), False)
    for role, is_on, key in (
        ("unet", quantize, "model.qtype"),
        ("text_encoder", job.get("model.quantize_te", Boolean(), quantize), "model.qtype_te"),
    ):
        if is_on:
            qtype = job.get(key, Text(), "qfloat8").lower()
            stem = qtype.partition("|")[0]
            # Every 8-bit type here is a wrapper subclass, which allocates as fp8 does.
            method = _METHODS.get(stem, "nf4" if re.search("[2-4]$", stem) else "fp8")
            if qtype not in _METHODS:
                job.unaccounted.append(f"{key} ({quote(stem)} is counted as {method})")
            job.put(f"workload.quantize.{role}", method)
    if job.find("model.layer_offloading")[0]:
        job.unaccounted.append("model.layer_offloading (`placement fit` chooses blocks to stream)")
