"""Reading a SimpleTuner job, and the data backend file that it names, as a plan."""

from __future__ import annotations

import re

from placement.errors import quote
from placement.jobs import models
from placement.jobs.choosing import choose_model
from placement.jobs.job import Job, Trainer
from placement.jobs.settings import Settings, plain_key
from placement.jobs.simpletuner import sizes, weights
from placement.jobs.simpletuner.lycoris import read_lycoris
from placement.plan.state import Place
from placement.plan.values import Choice, Probability
from placement.search.levers import Price

_WEIGHTS = "pretrained_model_name_or_path"
# The flavours of each `model_family` that have a shipped architecture. "" is its default.
_FLAVOURS: dict[str, dict[str, tuple[str, ...]]] = {
    "sd1x": {"sd15": ("", "1.5", "1.4", "dreamshaper")},
    "sdxl": {"sdxl": ("", "base-1.0", "base-0.9"), "sdxl-refiner": ("refiner-1.0", "refiner-0.9")},
    "sd3": {"sd35-medium": ("", "medium"), "sd35-large": ("large",)},
    "flux": {
        "flux1-dev": ("", "dev", "krea", "schnell", "fluxbooru", "libreflux"),
        "flux1-kontext": ("kontext",),
    },
    "chroma": {"chroma": ("", "base", "hd", "flash")},
    "flux2": {
        "flux2-dev": ("dev",),
        "flux2-klein-4b": ("klein-4b",),
        "flux2-klein-9b": ("", "klein-9b"),
    },
    "z_image": {"z-image": ("", "base", "turbo", "turbo-ostris-v2", "ostris-de-turbo")},
    "krea2": {"krea2": ("", "raw", "turbo")},
    "qwen_image": {
        "qwen-image": ("", "v1.0", "v2.0"),
        "qwen-image-edit-2509": ("edit-v1", "edit-v2", "edit-v2+", "edit-v3"),
    },
    "wan": {
        "wan21-t2v-1.3b": ("", "t2v-480p-1.3b-2.1"),
        "wan21-t2v-14b": ("t2v-480p-14b-2.1",),
        "wan22-t2v-a14b": ("animegen-t2v-high", "animegen-t2v-low"),
        "wan22-i2v-a14b": ("i2v-14b-2.2-high", "i2v-14b-2.2-low"),
        "wan22-ti2v-5b": ("ti2v-5b-2.2",),
    },
    "ltxvideo2": {"ltx-2.3": ("2.3-dev", "2.3-distilled")},
}
_PRESET_KEYS = {"extends", "flags", "workload", "phases", "model"}
_TELLING_KEYS = {"model_family", "data_backend_config"}
_MODEL_TYPE = Choice("model type", ("full", "lora"))
_LORA_TYPE = Choice("LoRA type", ("standard", "lycoris"))
_MIXED_PRECISION = Choice("precision", ("bf16", "fp16", "fp8", "no"), {"false": "no"})
_VAE_DTYPE = Choice("dtype", ("bf16", "fp16", "fp32"), {"default": "bf16", "none": "bf16"})
_FLUX_ATTENTION_TARGETS = ("all", "context", "mmdit", "tiny", "nano", "controlnet")
# With 16-bit weights these keep more than their namesakes: a Kahan sum, or moments in fp32.
_LARGER_STATE = (
    (r"optimi-(lion|sgd)", "adamw"),
    (r"optimi-(adam|radam|stable)\w*|adamw_schedulefree(\+aggressive)?", "adamw_bf16"),
    (r"optimi-ranger|bnb-adamw?(-paged)?", "prodigy"),
    (r"bnb-(lion|adagrad)(-paged)?", "adamw"),
)
_UNACCOUNTED = {
    "control": "the control image's channels",
    "tread_config": "every token is counted in every block",
    "diffusion_blocks_config": "training part of the blocks at a time",
    "distillation_method": "the teacher and its passes",
    "twinflow_enabled": "its extra passes",
    "scheduled_sampling_max_step_offset": "its extra passes",
    "xm_enabled": "its extra candidates",
    **{f"{name}_enabled": "its encoder and projector" for name in ("crepa", "irepa", "urepa")},
    **{f"{name}_enabled": "its extra head" for name in ("nextlat", "internal_guidance")},
    "layersync_enabled": "the hidden states that it keeps",
    "max_grounding_entities": "the grounding layers",
    "evaluation_type": "the model that scores the samples",
    "enable_nsfw_check": "its classifiers",
    "assistant_lora_path": "the assistant LoRA",
    "validation_adapter_path": "the LoRA for sampling",
    "validation_adapter_config": "the LoRAs for sampling",
    "validation_preview": "its small decoder",
    "wan_validation_load_other_stage": "the other expert, which is loaded for samples",
    "init_lora": "its rank may replace lora_rank",
    "slider_lora_target": "its choice of layers",
    "layer_freeze_strategy": "training only some layers",
    "quantization_config": "the model is counted as base_model_precision says",
    "quantize_activations": "activations are counted unquantised",
    "sdnq_weights_dtype": "the model is counted as base_model_precision says",
    **{
        f"pretrained_{part}_model_name_or_path": "it is sized as the model's own"
        for part in ("transformer", "unet", "vae", "t5", "gemma")
    },
    "qwen_text_encoder_model_name_or_path": "it is sized as the model's own",
    "gradient_checkpointing_offload_attention": "what attention keeps is counted on the card",
    "ramtorch_target_modules": "every block is counted as matching",
    "ramtorch_vae": "the VAE is counted on the card",
    "ramtorch_controlnet": "the ControlNet is counted on the card",
    "group_offload_vae": "the VAE is counted on the card",
    "group_offload_text_encoder": "the text encoder is counted on the card",
    "group_offload_to_disk_path": "the blocks are counted in RAM",
    "optimizer_cpu_offload_method": "the optimizer is counted on the card",
    "optimizer_offload_gradients": "the gradients are counted on the card",
    "keep_vae_loaded": "the VAE's weights during training",
    "vae_enable_patch_conv": "the VAE may need less",
    "vae_enable_temporal_roll": "the VAE may need less",
    "enable_chunked_feed_forward": "the feed-forward layers may need less",
    "unet_attention_slice": "attention in slices",
    "flux_attention_masked_training": "attention with a mask",
    "fuse_qkv_projections": "the projections are counted apart",
    "fused_qkv_projections": "the projections are counted apart",
    "dynamo_backend": "compiled layers may keep less",
}
# The value of each that the plan describes, and what is said of any other.
_USUAL = {
    "gradient_checkpointing_interval": ("1", "every block is counted as recomputed by itself"),
    "gradient_checkpointing_backend": ("torch", "plain checkpointing is counted"),
    "attention_mechanism": ("diffusers", "torch's own attention is counted"),
    "group_offload_blocks_per_group": ("1", "blocks are counted as moving one by one"),
    "text_encoder_batch_size": ("1", "captions are counted as encoded at the usual batch size"),
    "num_validation_images": ("1", "samples are counted one at a time"),
    "gradient_precision": ("unmodified", "gradients are counted in the weights' dtype"),
    "base_model_default_dtype": ("bf16", "what is not quantised is counted in the training dtype"),
    "sdxl_validation_pipeline_mode": ("trained-stage", "the other stage's model"),
    "ltx2_validation_pipeline_mode": ("trained-stage", "the upsampler and its second pass"),
}


def _claims(whole: Settings) -> bool:
    # Only the keys are looked at, since a lookup refuses a setting that is spelt in two ways.
    keys = {plain_key(key) for key in whole.data}
    return bool(keys & _TELLING_KEYS) and not keys & _PRESET_KEYS


def _read(job: Job) -> None:
    settings = job.settings
    _read_model(job)
    backends = sizes.read_backends(job)
    _read_flags(job, backends)
    _read_training(job)
    _read_optimizer(job)
    sizes.read_sizes(job, backends)
    weights.read_quantization(job)
    weights.read_offloading(job)
    _read_caching(job)
    sizes.read_sampling(job, backends)
    if "transformer_2" in job.facts.blocks:
        job.leave_out_second_expert()
    read = [key for key, checkpoint in job.checkpoints.items() if checkpoint.families]
    job.list_unaccounted({key: why for key, why in _UNACCOUNTED.items() if key not in read})
    for key, (usual, why) in _USUAL.items():
        if not settings.says(key, usual):
            job.list_unaccounted({key: why})
    _offer_lossless(job)
    weights.offer_offloading(job)
    weights.offer_quantization(job)
    _offer_lossy(job)


def _read_model(job: Job) -> None:
    settings = job.settings
    name = sizes.family_of(settings)
    if not name:
        raise settings.find("model_family")[1].error(
            "a SimpleTuner job needs 'model_family', such as flux or sdxl."
        )
    flavour, path = sizes.flavour_of(settings), settings.text(_WEIGHTS)
    known = _FLAVOURS.get(name, {})
    families = [family for family, flavours in known.items() if flavour in flavours]
    held = job.read_weights(_denoiser_key(settings, name)).families
    if (exact := models.shipped_family(path)) in known:
        families = [str(exact)]
    elif held and not flavour:
        families += [family for family in known if family not in families]
    elif path and not flavour:
        families = _told_by_name(name, models.file_name(path).lower())
    if not (families or held or path or job.given_model):
        if known:
            named = f"the flavour {quote(flavour)}" if flavour else "the default flavour"
            key, what = "model_flavour", f"{named} of {name}"
        else:
            key, what = "model_family", quote(name)
        raise settings.find(key)[1].error(
            f"{what} is not one of the models that `placement models` lists. Add --model with "
            "its diffusers folder or its hub id."
        )
    job.checkpoint(_WEIGHTS)
    choose_model(job, _WEIGHTS, families)
    # These two have loaders of their own for quantised files.
    if not job.weights.is_gguf and name not in ("z_image", "krea2"):
        job.check_plain(job.weights, job.storage)
    if _has_assistant_lora(settings):
        job.unaccounted.append("model_flavour (the assistant LoRA that it loads)")


def _denoiser_key(settings: Settings, family: str) -> str:
    part = "unet" if family in ("sd1x", "sdxl") else "transformer"
    key = f"pretrained_{part}_model_name_or_path"
    return key if settings.is_on(key) else _WEIGHTS


def _has_assistant_lora(settings: Settings) -> bool:
    flavour = sizes.flavour_of(settings)
    if settings.flag("disable_assistant_lora") or not _is_lora(settings):
        return False
    if sizes.family_of(settings) != "z_image":
        return flavour == "schnell"
    if not flavour:  # The default flavour applies only to a job that names no weights.
        return not settings.has(_WEIGHTS)
    return flavour in ("turbo", "turbo-ostris-v2")


def _told_by_name(name: str, file_name: str) -> list[str]:
    """The families that weights of this name can be, when no flavour says."""
    known = _FLAVOURS.get(name, {})
    if name == "wan":
        is_plain = not re.search(r"i2v|a14b|vace|flf2v", file_name)
        return ["wan21-t2v-1.3b", "wan21-t2v-14b"] if is_plain else []
    if name == "ltxvideo2":
        return list(known) if "2.3" in file_name else []
    if name in ("sd3", "flux2"):
        return list(known)
    return [family for family, flavours in known.items() if "" in flavours]


def _is_lora(settings: Settings) -> bool:
    return bool(settings.get("model_type", _MODEL_TYPE, "full") == "lora")


def _read_flags(job: Job, backends: list[sizes.Backend]) -> None:
    settings = job.settings
    lora = _is_lora(settings)
    controlnet = settings.flag("controlnet")
    has_controlnet = controlnet and "unet" in job.facts.blocks
    job.put("flags.train_unet", not has_controlnet)
    job.put("flags.train_lora", lora and not has_controlnet)
    job.put("flags.train_adapter", has_controlnet)
    if controlnet and not has_controlnet:
        job.unaccounted.append(
            "controlnet (its own weights and passes, so the run needs more than this. The model "
            "is counted as learning in its place)"
        )
    elif controlnet and lora:
        job.unaccounted.append("controlnet (all of it is counted as learning, not only a LoRA)")
    job.put("flags.cached_latents", not _encodes_in_steps(settings, backends, "vae"))
    keeps_encoder = _encodes_in_steps(settings, backends, "text")
    if settings.flag("train_text_encoder"):
        # It freezes the encoders and gives them no LoRA, so all this does is keep them loaded.
        keeps_encoder = keeps_encoder or lora
        job.unaccounted.append("train_text_encoder (the encoders are counted as frozen)")
    job.put("flags.unload_text_encoder", not keeps_encoder)


def _read_caching(job: Job) -> None:
    """The VAE and the encoders fill the caches together. Then the denoiser takes their place."""
    job.in_trainer("cache_latents", "text_encoder", device=Place.ACCELERATOR)
    for phase in ("cache_latents", "cache_text"):
        job.in_trainer(phase, "unet", device=Place.RELEASED)
    if job.data["flags"]["unload_text_encoder"]:
        # The encoders are dropped, but torch keeps what RamTorch has pinned for them.
        left = Place.HOST if weights.encoders_in_ramtorch(job.settings) else Place.RELEASED
        for phase in ("train", "sample", "denoise", "decode"):
            job.in_trainer(phase, "text_encoder", device=left)


def _encodes_in_steps(settings: Settings, backends: list[sizes.Backend], cache: str) -> bool:
    keys = (f"{cache}_cache_ondemand", f"{cache}_cache_disable")
    if cache == "vae" and not settings.flag("vae_cache_preprocess", True):
        return True
    in_backends = any(backend.flag(key) for backend in backends for key in keys)
    return any(map(settings.flag, keys)) or in_backends


def _read_training(job: Job) -> None:
    settings = job.settings
    mixed = settings.get("mixed_precision", _MIXED_PRECISION, "bf16")
    if mixed == "fp8":
        job.unaccounted.append("mixed_precision (activations are counted in bf16)")
        job.put("workload.autocast", "bf16")
    elif mixed != "no":
        job.put("workload.autocast", mixed)
    dtype = mixed if mixed in ("bf16", "fp16") else "fp32"
    is_quantized = _is_lora(settings) and weights.precision(settings)
    if is_quantized and settings.text("base_model_default_dtype", "bf16") == "bf16":
        dtype = "bf16"
    # What learns has the model's dtype too, be it a LoRA.
    job.put("dtypes", {"frozen": dtype, "trainable": dtype})
    job.put("dtypes.vae", settings.get("vae_dtype", _VAE_DTYPE, "bf16"))
    job.put("workload.gradient_checkpointing", settings.flag("gradient_checkpointing", True))
    job.put("workload.gradient_accumulation", settings.count("gradient_accumulation_steps", 1))
    job.set_steps("max_train_steps")
    job.put("workload.processes", settings.count("num_processes", 1))
    if job.data["flags"]["train_lora"]:
        _read_lora(job)
    job.put("workload.ema", settings.flag("use_ema"))
    if settings.flag("use_ema") and settings.flag("ema_cpu_only"):
        job.put("phases.train.ema.device", Place.HOST)
    elif settings.flag("use_ema") and settings.text("ema_device", "cpu") == "cpu":
        job.assumed.append("the EMA is on the card, since it goes there for each update")


def _read_lora(job: Job) -> None:
    settings = job.settings
    job.put("workload.lora_rank", settings.count("lora_rank", 16))
    if settings.get("lora_type", _LORA_TYPE) == "lycoris":
        read_lycoris(job)
        return
    if settings.flag("use_dora"):
        job.cannot_size("use_dora makes a DoRA, which is not sized")
    if (mode := settings.text("peft_lora_mode", "standard").lower()) != "standard":
        job.cannot_size(f"peft_lora_mode {quote(mode)} is not an adapter that is sized")
    job.put("workload.lora_dropout", settings.get("lora_dropout", Probability(), 0.1))
    targets = "attention"
    if settings.is_on("peft_lora_target_modules"):
        targets = "all-linear"
        job.unaccounted.append("peft_lora_target_modules (every linear layer is counted)")
    elif sizes.family_of(settings) in ("flux", "chroma"):
        choice = settings.text("flux_lora_target", "all").lower()
        targets = "attention" if choice in _FLUX_ATTENTION_TARGETS else "all-linear"
        if choice != "all":
            job.unaccounted.append(f"flux_lora_target ({quote(choice)} is counted as {targets})")
    job.put("workload.lora_targets", targets)


def _read_optimizer(job: Job) -> None:
    settings, workload = job.settings, job.data["workload"]
    name = settings.text("optimizer", "adamw_bf16").lower()
    larger = [like for pattern, like in _LARGER_STATE if re.fullmatch(pattern, name)]
    if larger and job.data["dtypes"]["trainable"] != "fp32":
        job.put("workload.optimizer", larger[0])
        job.unaccounted.append(f"optimizer ({quote(name)} is counted as {larger[0]})")
    else:
        job.set_optimizer("optimizer", name)
    if name.startswith("optimi-") and settings.flag("optimizer_release_gradients"):
        steps_in_parts = workload["optimizer"] != "prodigy"
        steps_each_batch = workload["gradient_accumulation"] == 1
        if steps_in_parts and steps_each_batch and weights.can_move_gradients(job):
            job.put("phases.train.optimizer.step_in_backward", True)
        else:
            job.unaccounted.append("optimizer_release_gradients (every gradient is counted)")


def _offer_lossless(job: Job) -> None:
    settings = job.settings
    for cache, what in (("vae", "images"), ("text", "captions")):
        keys = (f"{cache}_cache_ondemand", f"{cache}_cache_disable")
        edits = {key: False for key in keys if settings.is_on(key)}
        if cache == "vae" and not settings.flag("vae_cache_preprocess", True):
            edits["vae_cache_preprocess"] = True
        if edits:
            job.offer(f"Encode the {what} once, before training", edits)
    job.offer("Recompute instead of remembering", {"gradient_checkpointing": True})
    job.offer("Encode the images one at a time", {"vae_batch_size": 1})
    job.offer("Encode and decode in tiles", {"vae_enable_tiling": True})
    if settings.flag("use_ema"):
        job.offer("Keep the EMA in RAM", {"ema_cpu_only": True})


def _offer_lossy(job: Job) -> None:
    settings = job.settings
    name = settings.text("optimizer", "adamw_bf16").lower()
    is_adam = re.fullmatch(r"(torch-|optimi-|bnb-)?adamw?(_bf16)?", name)
    # With optimizer_release_gradients, SimpleTuner never steps an optimizer that is not optimi's.
    is_stepped = not settings.is_on("optimizer_release_gradients")
    # SimpleTuner drops the arguments that an optimizer lacks. 8-bit Adam has this, and refuses it.
    has_amsgrad = "amsgrad=true" in settings.text("optimizer_config").lower()
    if is_adam and is_stepped and not has_amsgrad:
        edits = {"optimizer": "bnb-adamw8bit"}
        job.offer("Store the optimizer's state in 8 bits", edits, price=Price.RESULTS)
    job.offer("Make no samples", {"validation_disable": True}, price=Price.SAMPLES)


TRAINER = Trainer("SimpleTuner", _claims, _read)
