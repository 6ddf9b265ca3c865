"""Reading an ai-toolkit job as a plan."""

from __future__ import annotations

import os
from collections.abc import Mapping

import attrs

from placement.errors import quote
from placement.jobs import models
from placement.jobs.ai_toolkit import loading, weights
from placement.jobs.choosing import choose_model
from placement.jobs.job import ASSUMED_FRAMES, Job, Trainer
from placement.jobs.optimizers import ADAM_8_BIT_ARGUMENTS, finds_own_rate
from placement.jobs.settings import Settings
from placement.models.adapters import HUGE_RANK, LOKR, LORA, Adapter
from placement.plan.schema import DTYPE
from placement.plan.values import Choice, Integer, Probability
from placement.search.levers import Price

_FLAG_ARCHITECTURES = {
    **{"is_v2": "sd2", "is_v3": "sd3", "is_xl": "sdxl", "is_flux": "flux"},
    **{f"is_{a}": a for a in ("pixart", "pixart_sigma", "auraflow", "lumina2", "vega", "ssd")},
}
_FAMILIES = {
    "sd1": ["sd15"],
    "sd15": ["sd15"],
    "sdxl": ["sdxl"],
    "sd3": ["sd35-large", "sd35-medium"],
    "flux": ["flux1-dev"],
    "flux_kontext": ["flux1-kontext"],
    "chroma": ["chroma"],
    "flux2": ["flux2-dev"],
    "flux2_klein_4b": ["flux2-klein-4b"],
    "flux2_klein_9b": ["flux2-klein-9b"],
    "zimage": ["z-image"],
    "krea2": ["krea2"],
    "qwen_image": ["qwen-image"],
    "qwen_image_edit": ["qwen-image-edit-2509"],
    "qwen_image_edit_plus": ["qwen-image-edit-2509"],
    "wan21": ["wan21-t2v-1.3b", "wan21-t2v-14b"],
    "wan22_14b": ["wan22-t2v-a14b"],
    "wan22_14b_i2v": ["wan22-i2v-a14b"],
    "wan22_5b": ["wan22-ti2v-5b"],
    "ltx2.3": ["ltx-2.3"],
}
_TAKES_CONTROL_IMAGES = ("flux_kontext", "flux2", "qwen_image_edit", "krea2")
_UNPADDED_CAPTIONS = ("zimage", "qwen_image", "krea2")
_DTYPE = Choice("dtype", DTYPE.names, {**DTYPE.aliases, "single": "fp32"})
# Dropping whole captions goes on beside a cache. These stop.
_VARIES_CAPTIONS = ("token_dropout_rate", "shuffle_tokens")
_UNACCOUNTED = {
    "decorator": "the decorator's weights",
    "slider": "the slider's extra passes",
    "adapter": "only a ControlNet that copies the UNet has a known size",
    "model.assistant_lora_path": "the assistant LoRA",
    "model.inference_lora_path": "the LoRA for sampling",
    "model.unconditional_lora_path": "that LoRA",
    "model.accuracy_recovery_adapter": "that LoRA",
    "model.only_if_contains": "training only some layers",
    "model.ignore_if_contains": "training only some layers",
    "model.quantize_kwargs": "every linear layer is counted as quantised",
    "model.text_encoder_bits": "its effect on the text encoder",
    "model.te_name_or_path": "the model's own text encoder is counted",
    "model.te_device": "everything is counted on one card",
    "model.vae_device": "everything is counted on one card",
    "model.split_model_over_gpus": "everything is counted on one card",
    "model.attn_masking": "attention with a mask",
    "model.compile": "compiled layers may keep less",
    "network.network_kwargs": "its choice of layers",
    "network.layer_offloading": "the LoRA is counted on the card",
    "train.diff_output_preservation": "its second pass",
    "train.blank_prompt_preservation": "its second pass",
    "train.do_cfg": "it doubles the batch",
    "train.do_guidance_loss": "its second pass",
    "train.short_and_long_captions": "it doubles the batch",
    "train.single_item_batching": "the whole batch is counted",
    "train.do_paramiter_swapping": "training part of the weights at a time",
    "train.diffusion_feature_extractor_path": "that network",
    "train.latent_feature_extractor_path": "that network",
    "train.adapter_assist_name_or_path": "that adapter",
}


def _claims(whole: Settings) -> bool:
    return whole.has("job") or _is_section(whole, "config") or _is_process(whole)


def _is_section(settings: Settings, key: str) -> bool:
    return isinstance(settings.find(key)[0], Mapping)


def _is_process(whole: Settings) -> bool:
    """Its UI prints one by itself. A preset's `model` is text."""
    return _is_section(whole, "train") and (whole.has("type") or _is_section(whole, "model"))


def _select(whole: Settings) -> Settings:
    if _is_process(whole):
        return attrs.evolve(whole, expands_variables=True)
    training = [p for p in whole.items("config.process") if whole.has(f"{p}.train")]
    if not training:
        raise whole.find("config.process")[1].error(
            "no process has a 'train' section, so this job trains nothing to plan."
        )
    process, at = whole.find(training[0])
    # These two stand outside the process, and no process has such keys.
    outside = {"job_name": whole.text("config.name", "job"), "other_processes": training[1:]}
    return Settings({**process, **outside}, at, expands_variables=True)


def _read(job: Job) -> None:
    settings = job.settings
    name = settings.find("job_name")[0]
    if name:
        job.put("description", f"ai-toolkit: {name}")
    if settings.is_on("other_processes"):
        job.unaccounted.append("the processes after the first that trains")
    arch = _read_model(job, str(name or "job"))
    job.check_plain(job.weights, job.storage)
    _read_flags(job)
    _read_training(job)
    _read_datasets(job, arch)
    if arch.startswith(_UNPADDED_CAPTIONS):
        job.assume_short_captions()
    weights.read_quantization(job, arch)
    weights.read_offloading(job, arch)
    loading.read(job, arch)
    _read_sampling(job, arch)
    job.list_unaccounted(_UNACCOUNTED)
    _offer_caching(job)
    weights.offer_savings(job, arch)
    _offer_lossy(job)


def _read_model(job: Job, name: str) -> str:
    """Return ai-toolkit's name for the architecture."""
    settings, key = job.settings, "model.name_or_path"
    flagged = [
        arch
        for flag, arch in _FLAG_ARCHITECTURES.items()
        if settings.is_on(f"model.{flag}") and settings.flag(f"model.{flag}")
    ]
    arch, _, size = settings.text("model.arch", next(iter(flagged), "sd1")).lower().partition(":")
    path = settings.text(key).replace("[name]", name)
    families = _FAMILIES.get(arch, [])
    hint = f"{size} {models.file_name(path)}".lower()
    if job.read_weights(key).families:
        choose_model(job, key, families, size)
        return "flux" if arch == "flex1" else arch
    if arch == "flux" and "flex" in hint:
        families = []
    elif arch == "wan21" and not models.named_in(hint, families):
        families = families[:1]
    elif arch == "sd3" and not models.named_in(hint, families) and not os.path.isdir(path):
        families = families[:1]  # That is the model whose other components it loads.
    if path and not families and not job.given_model:
        job.use_model(path)  # A Placer can use the plan without knowing the model's sizes.
    else:
        choose_model(job, key, families, size)
    return "flux" if arch == "flex1" else arch


def _caches_latents(settings: Settings, dataset: str) -> bool:
    keys = ("cache_latents", "cache_latents_to_disk")
    is_asked = any(settings.flag(f"{dataset}.{key}") for key in keys)
    return is_asked and not _is_augmented(settings, dataset)


def _is_augmented(settings: Settings, dataset: str) -> bool:
    return any(settings.is_on(f"{dataset}.{key}") for key in ("augmentations", "augments"))


def _read_flags(job: Job) -> None:
    settings = job.settings
    datasets = settings.items("datasets")
    job.put("flags.train_unet", settings.flag("train.train_unet", True))
    job.put("flags.train_text_encoder", settings.flag("train.train_text_encoder"))
    refiner = settings.has("model.refiner_name_or_path")
    job.put("flags.train_refiner", refiner and settings.flag("train.train_refiner", True))
    job.put("flags.train_lora", settings.has("network"))
    job.put("flags.train_embedding", settings.has("embedding"))
    job.put("flags.train_adapter", settings.flag("adapter.train"))
    job.put("flags.cached_latents", all(_caches_latents(settings, d) for d in datasets))
    keys = [f"{section}.cache_text_embeddings" for section in ("train", *datasets)]
    unloads = any(map(settings.flag, ("train.unload_text_encoder", *keys)))
    job.put("flags.unload_text_encoder", unloads)
    # With one of these and no network, ai-toolkit does not fine-tune the model itself.
    if not settings.has("network") and (settings.has("decorator") or settings.has("embedding")):
        job.put("flags.train_unet", False)
        job.put("flags.train_text_encoder", False)


def _read_training(job: Job) -> None:
    settings, flags = job.settings, job.data["flags"]
    dtype = settings.get("train.dtype", _DTYPE, "fp32")
    # ai-toolkit keeps a LoRA in fp32, and trains a whole model in the training dtype.
    is_small = flags["train_lora"] or flags["train_embedding"] or flags["train_adapter"]
    job.put("dtypes", {"frozen": dtype, "trainable": "fp32" if is_small else dtype})
    for role, key in (("vae", "model.vae_dtype"), ("text_encoder", "model.te_dtype")):
        if own := settings.get(key, _DTYPE):
            job.put(f"dtypes.{role}", own)
    job.put("workload.gradient_checkpointing", settings.flag("train.gradient_checkpointing", True))
    job.put("workload.ema", settings.flag("train.ema_config.use_ema"))
    job.set_optimizer("train.optimizer", settings.text("train.optimizer", "adamw"))
    batches = settings.count("train.gradient_accumulation", 1)
    if str(settings.find("train.gradient_accumulation_steps")[0]).strip() == "-1":
        batches = 2  # A whole epoch. Any number above one takes the same memory.
    else:
        # Under that older key, each batch counts as one of `steps`.
        older = settings.count("train.gradient_accumulation_steps", 1)
        batches = max(batches, older)
        job.set_steps("train.steps", per_update=max(older, 1))
    if batches > 1:
        job.put("workload.gradient_accumulation", batches)
    if flags["train_lora"]:
        _read_network(job)


def _read_network(job: Job) -> None:
    settings, any_rank = job.settings, Integer(0, HUGE_RANK)
    kind = settings.text("network.type", "lora").lower()
    rank = settings.get("network.rank", any_rank) or settings.get("network.linear", any_rank, 4)
    conv_rank = settings.get("network.conv", any_rank, 0) if "unet" in job.facts.blocks else 0
    job.put("workload.lora_dropout", settings.get("network.dropout", Probability()))
    job.put("workload.lora_targets", "all-linear")
    job.adopt(drops_inputs=False)
    job.unaccounted.append("which layers get LoRA (every linear one is counted)")
    if kind == LOKR:
        if settings.flag("network.lokr_full_rank", True):
            rank = conv_rank = HUGE_RANK
        factor = settings.get("network.lokr_factor", Integer(-1, HUGE_RANK), -1)
        # It multiplies by the two factors in turn.
        lokr = Adapter(
            kind=LOKR, rank=rank, conv_rank=conv_rank, factor=factor, builds_weights=False
        )
        job.set_adapter(lokr)
    elif kind not in ("lora", "lierla", "locon", "lycoris"):
        job.cannot_size(f"network.type {quote(kind)} is not an adapter that is sized")
    elif conv_rank:
        job.set_adapter(Adapter(kind=LORA, rank=rank, conv_rank=conv_rank, builds_weights=False))
    else:
        job.put("workload.lora_rank", rank)


def _read_datasets(job: Job, arch: str) -> None:
    """The dataset whose batch has the most pixels decides the peak."""
    settings = job.settings
    batch = settings.count("train.batch_size", 1)
    job.put("workload.batch_size", batch)
    job.cache_images(at_once=1)
    loads = [_load_of(job, dataset, batch) for dataset in settings.items("datasets")]
    if not loads:
        loads = [(batch, settings.count("sample.width", 512), 1)]
    own_batch, side, frames = max(loads, key=lambda load: load[0] * load[1] ** 2 * load[2])
    if own_batch != batch:
        job.put("workload.batch_size", own_batch)
    job.set_size(side, side, frames)
    if len(datasets := settings.items("datasets")) == 1:
        job.adopt(smaller_sides=tuple(sorted(_sides_of(settings, datasets[0]))[:-1]))
    controls = max((_controls_of(settings, d) for d in settings.items("datasets")), default=0)
    if arch.startswith(_TAKES_CONTROL_IMAGES):
        job.set_control_images(controls, "datasets.control_path")
    elif controls:
        job.unaccounted.append("datasets.control_path (this model is sized without control images)")


def _load_of(job: Job, dataset: str, batch: int) -> tuple[int, int, int]:
    """Its batch size, its longest side and its frames."""
    settings = job.settings
    frames = settings.count(f"{dataset}.num_frames", 1)
    if settings.flag(f"{dataset}.auto_frame_count") and job.facts.frame_step:
        frames = frames if frames > 1 else ASSUMED_FRAMES
        job.assumed.append(
            f"clips of {frames} frames, since auto_frame_count takes each at its own length. Give "
            "the longest with --set workload.frames=N"
        )
    return settings.count(f"{dataset}.batch_size", batch), max(_sides_of(settings, dataset)), frames


def _sides_of(settings: Settings, dataset: str) -> list[int]:
    """It trains on the whole dataset at each of these."""
    items = settings.one_or_more(f"{dataset}.resolution")
    return [settings.count(item, 512) for item in items] or [512]


def _controls_of(settings: Settings, dataset: str) -> int:
    numbered = sum(settings.has(f"{dataset}.control_path_{number}") for number in (1, 2, 3))
    count = numbered or sum(map(settings.has, settings.one_or_more(f"{dataset}.control_path")))
    if settings.flag(f"{dataset}.control_from_same_folder"):
        return max(count, settings.count(f"{dataset}.num_controls_from_same_folder", 1))
    return count


def _read_sampling(job: Job, arch: str) -> None:
    settings = job.settings
    low_vram = settings.flag("model.low_vram")
    options = settings.find("model.model_kwargs")[0]
    unknown = sorted(set(options) - {"vae_tiling"}) if isinstance(options, Mapping) else []
    if unknown:
        job.unaccounted.append(f"model.model_kwargs ({', '.join(unknown)})")
    if settings.flag("train.disable_sampling"):
        job.never_samples()
        return
    if low_vram and arch.startswith(weights.TILED_BY_LOW_VRAM):
        job.tile_vae("model.low_vram")
    elif arch.startswith("wan") and settings.flag("model.model_kwargs.vae_tiling"):
        job.tile_vae("model.model_kwargs.vae_tiling")
    if low_vram and arch.startswith("wan22"):
        job.sample_in_turn("text_encoder", "unet", "vae")
    elif low_vram and arch == "wan21":
        job.sample_in_turn("text_encoder", "unet")
    else:
        job.sample_beside_denoiser()
    if job.data["flags"]["unload_text_encoder"]:
        job.cache_prompts("text_encoder")
    if settings.has("sample"):
        defaults = {"height": 512, "width": 512, "num_frames": 1}
        usual = {key: settings.count(f"sample.{key}", size) for key, size in defaults.items()}
        sizes = [
            [settings.count(f"{sample}.{key}", size) for key, size in usual.items()]
            for sample in settings.items("sample.samples") or ["sample"]
        ]
        job.set_sample_size(*max(sizes, key=lambda size: size[0] * size[1] * size[2]))


def _offer_caching(job: Job) -> None:
    settings, flags = job.settings, job.data["flags"]
    uncached = [d for d in settings.items("datasets") if not _caches_latents(settings, d)]
    if uncached and not any(_is_augmented(settings, dataset) for dataset in uncached):
        edits = {f"{dataset}.cache_latents_to_disk": True for dataset in uncached}
        job.offer("Encode the images once, before training", edits)
    if not (flags["train_text_encoder"] or flags["train_embedding"]):
        what, price = "Encode the captions once, before training", Price.TIME
        datasets = settings.items("datasets")
        if any(settings.is_on(f"{d}.{key}") for d in datasets for key in _VARIES_CAPTIONS):
            what, price = f"{what}, and so stop varying them", Price.RESULTS
        job.offer(what, {"train.cache_text_embeddings": True}, price=price)
    job.offer("Recompute instead of remembering", {"train.gradient_checkpointing": True})


def _offer_lossy(job: Job) -> None:
    settings = job.settings
    is_adam = job.data["workload"]["optimizer"] == "adamw"
    if is_adam and not finds_own_rate(settings.text("train.optimizer")):
        edits: dict[str, object] = {"train.optimizer": "adamw8bit"}
        given = settings.find("train.optimizer_params")[0]
        if isinstance(given, Mapping) and given.keys() - ADAM_8_BIT_ARGUMENTS:
            kept = {key: value for key, value in given.items() if key in ADAM_8_BIT_ARGUMENTS}
            edits["train.optimizer_params"] = kept
        job.offer("Store the optimizer's state in 8 bits", edits, price=Price.RESULTS)
    if settings.has("sample") or "sample" not in job.data.get("phases", {}):
        job.offer("Make no samples", {"train.disable_sampling": True}, price=Price.SAMPLES)


TRAINER = Trainer("ai-toolkit", _claims, _read, _select)
