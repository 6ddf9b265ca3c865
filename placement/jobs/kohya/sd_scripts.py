"""Reading a job of kohya's sd-scripts as a plan."""

from __future__ import annotations

from collections.abc import Sequence

import attrs

from placement.estimate.habits import Attention, Decoding, Form, Held, Moment, Network
from placement.jobs import checkpoints, models
from placement.jobs.checkpoints import Checkpoint, Storage
from placement.jobs.choosing import choose_model
from placement.jobs.job import Job, Trainer
from placement.jobs.kohya import adapters, common, networks, swapping
from placement.jobs.kohya.common import Scope
from placement.jobs.kohya.swapping import Swap
from placement.jobs.settings import Edits, Settings
from placement.models.adapters import FULL
from placement.models.parameters import Fp8Layout
from placement.plan.quantization import FP8
from placement.plan.state import Place
from placement.search.levers import Price

_WEIGHTS = "pretrained_model_name_or_path"
_TELLING_KEYS = (_WEIGHTS, "network_module", "train_data_dir", "dataset_config")
_OTHER_MODELS = ("lumina", "anima", "hunyuan")
_KEYS_OF_OTHER_MODELS = ("v2", "gemma2", "qwen3", "byt5")
_KEYS_OF_SDXL = ("learning_rate_te1", "learning_rate_te2", "fused_optimizer_groups", "block_lr")
_CACHES_LATENTS = ("cache_latents", "cache_latents_to_disk")
_CACHES_TEXT = ("cache_text_encoder_outputs", "cache_text_encoder_outputs_to_disk")
# What changes an image or a caption in each epoch rules its cache out. These values turn it off.
_VARIES_IMAGES = {"color_aug": False, "random_crop": False}
_VARIES_CAPTIONS = {
    "shuffle_caption": False,
    "caption_dropout_rate": 0.0,
    "caption_tag_dropout_rate": 0.0,
    "token_warmup_step": 0.0,
}
_UNACCOUNTED = {
    "torch_compile": "compiled layers may keep less",
    "lowram": "it loads the checkpoint straight onto the card",
    "mem_eff_attn": "attention is counted as PyTorch's own",
    "apply_t5_attn_mask": "attention with a mask",
    "num_last_block_to_freeze": "every block is counted as learning",
    "block_lr": "every block is counted as learning",
    "fused_optimizer_groups": "all the gradients are counted",
}


@attrs.frozen
class _Scripts:
    """What the scripts for one model do. The defaults are for a model that is not known."""

    name: str = "other"
    usual_side: int = 1024
    t5: str | None = None
    """T5's component. It is cached and frozen even while the CLIP encoders learn."""
    swap: Swap | None = None
    network: Network | None = None
    attention: tuple[Attention, ...] = ()
    """Its self-attention, which is plain unless an option says otherwise."""

    @property
    def has_unet(self) -> bool:
        return self.name in ("sd", "sdxl")


_SD3 = _Scripts("sd3", t5="text_encoder_3")
_FLUX = _Scripts("flux", t5="text_encoder_2", swap=swapping.flux_1(35), network=networks.FLUX_1)
_SCRIPTS = {
    "sd15": _Scripts("sd", 512, attention=tuple(Attention(5, 8, stride) for stride in (1, 2, 4))),
    "sdxl": _Scripts("sdxl", attention=(Attention(10, 10, 2), Attention(60, 20, 4))),
    "sd35-medium": attrs.evolve(_SD3, swap=swapping.one_list("transformer_blocks", 24)),
    "sd35-large": attrs.evolve(_SD3, swap=swapping.one_list("transformer_blocks", 38)),
    "flux1-dev": _FLUX,
    "chroma": attrs.evolve(_FLUX, name="chroma", t5="text_encoder", network=None),
}


def _read(job: Job) -> None:
    held = job.read_weights(_WEIGHTS).families
    family = choose_model(job, _WEIGHTS, _families(job.settings, held))
    scripts = _SCRIPTS.get(family or "", _Scripts())
    _read_checkpoints(job, scripts)
    subsets = _read_datasets(job, scripts)
    _read_learners(job, scripts, subsets)
    _read_text_encoders(job, scripts, subsets)
    _read_dtypes(job, scripts)
    _read_quantization(job, scripts)
    _read_step(job, scripts)
    swapped = _read_offloading(job, scripts)
    samples = _read_sampling(job, scripts)
    _read_loading(job, scripts)
    job.list_unaccounted(_UNACCOUNTED)
    _find_mistakes(job, scripts, subsets)
    _offer_caching(job, scripts, subsets)
    _offer_savings(job, scripts, swapped)
    if samples:
        # It takes an interval of 0 for none. An empty `sample_prompts` would stop it.
        off = dict(zip(common.SCHEDULE, (False, 0, 0), strict=True))
        job.offer("Make no samples", common.those_on(job.settings, off), price=Price.SAMPLES)


def _families(settings: Settings, held: Sequence[str]) -> list[str]:
    """`held` has those that the checkpoint's header allows. It takes the place of any guess."""
    module = f"{settings.script} {settings.text('network_module')}".lower()
    if any(word in module for word in _OTHER_MODELS):
        return []
    if any(map(settings.is_on, _KEYS_OF_OTHER_MODELS)):
        return []
    if settings.text("model_type").lower() == "chroma":
        return ["chroma"]
    if settings.script.startswith("sdxl_"):
        return ["sdxl"]
    if settings.script.startswith(("train_", "fine_tune")):
        return ["sd15"]
    if "sd3" in module or ("flux" not in module and settings.has("clip_g")):
        return ["sd35-large", "sd35-medium"]
    if "flux" in module or settings.has("ae"):
        return ["flux1-dev"]
    if known := [family for family in held if family in _SCRIPTS]:
        return known
    name = models.file_name(settings.text(_WEIGHTS)).lower()
    if settings.has("t5xxl") or name.startswith("sd3"):
        return ["sd35-large", "sd35-medium"]
    if any(map(settings.is_on, (*_KEYS_OF_SDXL, *_CACHES_TEXT))):
        return ["sdxl"]
    return ["sd15", "sdxl"]


def _read_checkpoints(job: Job, scripts: _Scripts) -> None:
    job.checkpoint("vae" if scripts.name in ("sd", "sdxl", "sd3") else "ae", "vae")
    if scripts.t5:
        job.checkpoint("t5xxl", scripts.t5)
        job.checkpoint("clip_l", None if scripts.name == "chroma" else "text_encoder")
        job.checkpoint("clip_g", "text_encoder_2" if scripts.name == "sd3" else None)
    if scripts.name == "sd3":  # An encoder in its checkpoint comes before any other file.
        for name in checkpoints.components_in(job.weights, job.data["model"]):
            if name != "vae":
                job.files.pop(name, None)
    keeps_fp8 = any(map(job.settings.is_on, ("fp8_base", "fp8_base_unet")))
    keeps_t5 = keeps_fp8 and not job.settings.is_on("fp8_base_unet")
    for checkpoint, storage, is_kept in (
        (job.weights, job.storage, keeps_fp8 and bool(scripts.t5)),
        (*_t5_checkpoint(job, scripts), keeps_t5),
    ):
        job.check_plain(checkpoint, storage)
        if is_kept and storage and storage.is_fp8 and storage.dtype != "float8_e4m3fn":
            job.cannot_load(checkpoint, f"takes no {storage.dtype} beside fp8_base, only e4m3fn")


def _t5_checkpoint(job: Job, scripts: _Scripts) -> tuple[Checkpoint, Storage | None]:
    if scripts.t5 is None:
        return Checkpoint(), None
    found = job.files.get(scripts.t5, job.weights if scripts.name == "sd3" else Checkpoint())
    return found, found.storage(job.facts.table(scripts.t5))


def _read_datasets(job: Job, scripts: _Scripts) -> list[list[Scope]]:
    """Return, for each subset, the tables in which its settings are looked for."""
    settings = job.settings
    datasets = [[*scopes, (settings, "")] for scopes in common.dataset_scopes(job)]
    loads, subsets = [], []
    for scopes in datasets or [[(settings, "")]]:
        size = common.inherited(scopes, "resolution", common.SIZE)
        if not size:
            size = (scripts.usual_side, scripts.usual_side)
            job.assumed.append(f"images of {scripts.usual_side} pixels, for want of a resolution")
        batch = common.inherited(scopes[:-1], "batch_size", common.POSITIVE) if datasets else None
        batch = batch or settings.get("train_batch_size", common.POSITIVE, 1)
        loads.append(common.Load(batch, size))
        file, table = scopes[0]
        own = [[(file, f"{subset}."), *scopes] for subset in file.items(f"{table}subsets")]
        subsets += own or [scopes]
    load = common.set_heaviest(job, loads)
    at_once = min(settings.count("vae_batch_size", 1), common.MOST)
    job.cache_images(at_once)
    if at_once > 1:
        job.offer("Encode one image at a time", {"vae_batch_size": 1})
    if settings.count("text_encoder_batch_size", 1) > load.batch:
        job.unaccounted.append("text_encoder_batch_size (captions are cached at the training one)")
    return subsets


def _found_on(subsets: list[list[Scope]], *keys: str) -> list[tuple[Settings, str]]:
    """Each place where one of these settings is on for a subset."""
    places = [common.nearest(scopes, key) for scopes in subsets for key in keys]
    return [(settings, path) for settings, path in places if settings.is_on(path)]


def _read_learners(job: Job, scripts: _Scripts, subsets: list[list[Scope]]) -> None:
    settings = job.settings
    is_lora = settings.has("network_module")
    is_embedding = not is_lora and settings.has("token_string")
    has_conditions = bool(_found_on(subsets, "conditioning_data_dir"))
    is_controlnet = has_conditions and not settings.flag("masked_loss") and not is_lora
    if settings.is_on("cond_emb_dim") or (is_controlnet and not scripts.has_unet):
        raise settings.at.error(
            "this job trains a ControlNet-LLLite, or a ControlNet for a model without a UNet. "
            "Only the size of a ControlNet that copies the UNet is known."
        )
    only_text = is_lora and settings.flag("network_train_text_encoder_only")
    job.put("flags.train_lora", is_lora)
    job.put("flags.train_embedding", is_embedding)
    job.put("flags.train_adapter", is_controlnet)
    job.put("flags.train_unet", not (only_text or is_embedding or is_controlnet))
    job.put("flags.cached_latents", any(map(settings.flag, _CACHES_LATENTS)))
    if is_lora:
        adapters.read(job)


def _is_fine_tune(job: Job) -> bool:
    return bool(job.data["flags"]["train_unet"] and not job.data["flags"]["train_lora"])


def _t5_learns(job: Job) -> bool:
    if job.data["flags"]["train_lora"]:
        return common.arguments(job.settings, "network_args").get("train_t5xxl") == "True"
    return job.settings.flag("train_t5xxl")


def _text_learns(job: Job, scripts: _Scripts, subsets: list[list[Scope]]) -> bool:
    settings = job.settings
    if job.data["flags"]["train_lora"]:
        has_learner = scripts.name != "chroma" or _t5_learns(job)
        return has_learner and not settings.flag("network_train_unet_only")
    if not _is_fine_tune(job) or scripts.name in ("flux", "chroma"):
        return False
    likely = "fine_tune" if _found_on(subsets, "in_json", "metadata_file") else "train_db"
    if scripts.name == "sd" and (settings.script or likely) == "train_db":
        # There it learns unless it is stopped before the first step.
        return not settings.text("stop_text_encoder_training").startswith("-")
    return settings.flag("train_text_encoder")


def _caches_text(settings: Settings, scripts: _Scripts) -> bool:
    keys = (*_CACHES_TEXT, "use_t5xxl_cache_only")
    return scripts.name != "sd" and any(map(settings.flag, keys))


def _read_text_encoders(job: Job, scripts: _Scripts, subsets: list[list[Scope]]) -> None:
    settings = job.settings
    learns, caches = _text_learns(job, scripts, subsets), _caches_text(settings, scripts)
    t5_learns = learns and _t5_learns(job)
    keeps_clip = learns or settings.flag("use_t5xxl_cache_only")
    if caches and (t5_learns or (learns and scripts.name == "sdxl")):
        cause = "cannot cache the outputs of a text encoder that learns. Turn one of the two off"
        raise common.refuse(job, _CACHES_TEXT[0], cause)
    job.put("flags.train_text_encoder", learns)
    job.put("flags.unload_text_encoder", caches and not keeps_clip)
    if scripts.t5 and learns and not t5_learns:
        job.put(f"phases.train.{scripts.t5}.trainable", "none")
    if scripts.t5 and caches and keeps_clip:
        job.put(f"phases.train.{scripts.t5}.device", Place.HOST)
    if scripts.t5 and (tokens := settings.get("t5xxl_max_token_length", common.POSITIVE)):
        job.put("workload.text_tokens", tokens)
    if scripts.has_unet and settings.count("max_token_length") > 75:
        job.unaccounted.append("max_token_length (captions are counted at 75 tokens)")


def _read_dtypes(job: Job, scripts: _Scripts) -> None:
    settings = job.settings
    dtype = common.mixed_precision(job, "no")
    trainable = "fp32"
    for half in ("fp16", "bf16"):
        if settings.flag(f"full_{half}"):
            if dtype != half:
                cause = f'needs mixed_precision = "{half}" for this'
                raise common.refuse(job, f"full_{half}", cause)
            trainable = half
    if _is_fine_tune(job) and scripts.t5:
        trainable = dtype  # These scripts load the model in 16 bits, and never widen it.
    elif _is_fine_tune(job) and scripts.name == "sd" and trainable == "bf16":
        trainable = "fp32"
        job.unaccounted.append("full_bf16 (sd-scripts ignores it when it fine-tunes this model)")
    job.put("dtypes", {"frozen": dtype, "trainable": trainable})
    if (scripts.has_unet or not _is_fine_tune(job)) and settings.flag("no_half_vae"):
        job.put("dtypes.vae", "fp32")


def _read_quantization(job: Job, scripts: _Scripts) -> None:
    settings, flags = job.settings, job.data["flags"]
    keys = [key for key in ("fp8_base", "fp8_base_unet") if settings.flag(key)]
    if not keys:
        return
    if not flags["train_lora"]:
        job.unaccounted.append(f"{keys[0]} (sd-scripts uses it only beside a network)")
        return
    if job.data["dtypes"]["frozen"] == "fp32":
        raise common.refuse(job, keys[0], f'needs mixed_precision = "bf16" or "fp16" for {keys[0]}')
    job.put("workload.quantize.unet", FP8)
    job.cast_8_bits()
    job.adopt(fp8_layout=Fp8Layout.CAST, samples_unquantized=scripts.name == "sdxl")
    if "fp8_base_unet" in keys:
        return
    # The encoders are cast after the captions are cached. Until then T5 is as its file has it.
    if not _caches_text(settings, scripts):
        job.put("workload.quantize.text_encoder", FP8)
        return
    if scripts.t5 and _has_fp8_t5(job, scripts):
        job.put(f"workload.quantize.{scripts.t5}", FP8)
    if not flags["unload_text_encoder"]:
        job.unaccounted.append("fp8_base (CLIP is counted in 16 bits)")


def _has_fp8_t5(job: Job, scripts: _Scripts) -> bool:
    name, storage = job.settings.text("t5xxl"), _t5_checkpoint(job, scripts)[1]
    return storage.is_fp8 if storage else checkpoints.is_named_fp8(name)


def _read_step(job: Job, scripts: _Scripts) -> None:
    settings = job.settings
    optimizer = settings.text("optimizer_type", "AdamW")
    if settings.flag("use_8bit_adam"):
        optimizer = "AdamW8bit"
    elif settings.flag("use_lion_optimizer"):
        optimizer = "Lion"
    common.read_step(job, optimizer)
    if scripts.has_unet and not any(map(settings.flag, ("sdpa", "xformers", "mem_eff_attn"))):
        job.adopt(plain_attention=scripts.attention)
        job.offer("Use PyTorch's own attention", {"sdpa": True})
    job.set_network(scripts.network)
    for key in filter(settings.flag, ("fused_backward_pass", "blockwise_fused_optimizers")):
        is_for_unet = scripts.has_unet and key == "blockwise_fused_optimizers"
        if _can_fuse(job, scripts) and not is_for_unet:
            common.step_in_backward(job, key)
        else:
            job.unaccounted.append(f"{key} (all the gradients are counted for this kind of job)")


def _can_fuse(job: Job, scripts: _Scripts) -> bool:
    return _is_fine_tune(job) and scripts.name != "sd"


def _blocks_to_swap(job: Job) -> int:
    """Two older ways of asking still work."""
    settings = job.settings
    if settings.has("blocks_to_swap"):
        return settings.count("blocks_to_swap")
    if _is_fine_tune(job):
        double = settings.count("double_blocks_to_swap")
        return double + settings.count("single_blocks_to_swap") // 2
    return 18 if settings.flag("split_mode") else 0


def _read_offloading(job: Job, scripts: _Scripts) -> int:
    """Return the job's `blocks_to_swap`."""
    key, number = "cpu_offload_checkpointing", _blocks_to_swap(job)
    if scripts.has_unet:
        job.list_unaccounted(dict.fromkeys(("blocks_to_swap", key), "it is not for this model"))
        return 0
    if job.settings.flag(key):
        if number:
            raise common.refuse(job, key, f"cannot use {key} with blocks_to_swap. Remove one")
        if scripts.name == "flux" and _is_fine_tune(job):
            job.put("workload.gradient_checkpointing", True)
        if scripts.name != "flux":
            job.unaccounted.append(f"{key} (the activations are counted on the card)")
        elif job.data["workload"]["gradient_checkpointing"]:
            job.put("phases.train.unet.offload_activations", True)
    swapping.read(job, number, scripts.swap, job.facts.members("unet"), swapping.Copying())
    return number


def _read_sampling(job: Job, scripts: _Scripts) -> bool:
    if not common.read_sampling(job, default_side=512):
        return False
    if job.data["flags"]["unload_text_encoder"]:
        common.sample_from_cached_prompts(job, "text_encoder")
    elif scripts.t5 and _caches_text(job.settings, scripts):
        common.sample_from_cached_prompts(job, scripts.t5)
        job.put("phases.decode.text_encoder.device", Place.ACCELERATOR)
        job.put(f"phases.decode.{scripts.t5}.device", Place.HOST)
    job.sample_beside_denoiser()
    if scripts.has_unet:
        job.adopt(decoding=Decoding.NO_AUTOCAST)
    return True


def _read_loading(job: Job, scripts: _Scripts) -> None:
    """Everything is read into RAM first. Encoders that are not cached come to the card uncast."""
    settings, roles = job.settings, ("unet", "text_encoder", "vae")
    if scripts.has_unet:
        moments = [Moment(in_ram=tuple((role, Form.FP32) for role in roles))]
    else:
        all_of_it: Held = tuple((role, Form.QUANTIZED) for role in roles)
        moments = [Moment(in_ram=(("unet", _as_read(job)),)), Moment(in_ram=all_of_it)]
    if not _caches_text(settings, scripts):
        form = Form.QUANTIZED if _has_fp8_t5(job, scripts) else Form.WHOLE
        moments.append(Moment(on_card=(("text_encoder", form),)))
    job.adopt(loading=tuple(moments))


def _as_read(job: Job) -> Form:
    """Only beside `fp8_base` is a transformer read in the dtype of its file."""
    if job.storage is None:
        is_fp8 = checkpoints.is_named_fp8(job.settings.text(_WEIGHTS))
        return Form.QUANTIZED if is_fp8 else Form.WHOLE
    if job.storage.dtype == "float32" and job.habits.fp8_layout is Fp8Layout.CAST:
        return Form.FP32
    return Form.QUANTIZED if job.storage.is_fp8 else Form.WHOLE


def _rules_out_text_cache(job: Job, scripts: _Scripts) -> Edits:
    if scripts.name == "sdxl" and _is_fine_tune(job):
        return {**_VARIES_CAPTIONS, "weighted_captions": False}
    return _VARIES_CAPTIONS


def _find_mistakes(job: Job, scripts: _Scripts, subsets: list[list[Scope]]) -> None:
    settings, pairs = job.settings, []
    if job.data["flags"]["cached_latents"]:
        pairs += [("cached latents", place) for place in _found_on(subsets, *_VARIES_IMAGES)]
    if _caches_text(settings, scripts):
        places = _found_on(subsets, *_rules_out_text_cache(job, scripts))
        pairs += [("cached captions", place) for place in places]
    if settings.is_on("fused_backward_pass") and "gradient_accumulation" in job.data["workload"]:
        pairs.append(("fused_backward_pass", (settings, "gradient_accumulation_steps")))
    for other, (file, path) in pairs:
        at = file.find(path)[1]
        job.mistakes.append(f"{at.origin}: sd-scripts stops at {at.path[-1]} beside {other}")


def _offer_cache(
    job: Job, what: str, edits: Edits, varies: Edits, subsets: list[list[Scope]]
) -> None:
    """What is in a cache's way can be turned off in the job file, but not in the dataset's."""
    obstacles = _found_on(subsets, *varies)
    if not obstacles:
        job.offer(what, edits)
    elif all(settings is job.settings for settings, _ in obstacles):
        off = {key: varies[key] for _, key in obstacles}
        job.offer(f"{what}, and so stop varying them", {**edits, **off}, price=Price.RESULTS)


def _offer_caching(job: Job, scripts: _Scripts, subsets: list[list[Scope]]) -> None:
    settings, flags = job.settings, job.data["flags"]
    if not flags["cached_latents"]:
        what = "Encode the images once, before training"
        _offer_cache(job, what, {"cache_latents": True}, _VARIES_IMAGES, subsets)
    varies_captions = _rules_out_text_cache(job, scripts)
    learns = flags["train_text_encoder"]
    clip_learns_beside_cache = scripts.t5 and flags["train_lora"] and not _t5_learns(job)
    can_cache = scripts.name != "sd" and not flags["train_embedding"]
    if can_cache and not _caches_text(settings, scripts):
        edits = {_CACHES_TEXT[0]: True}
        if not learns or clip_learns_beside_cache:
            what = "Encode the captions once, before training"
            _offer_cache(job, what, edits, varies_captions, subsets)
        elif flags["train_unet"] and not _found_on(subsets, *varies_captions):
            if flags["train_lora"]:
                edits["network_train_unet_only"] = True
            else:
                edits |= common.those_on(
                    settings, {"train_text_encoder": False, "train_t5xxl": False}
                )
            what = "Leave the text encoders untrained, and encode the captions once"
            job.offer(what, edits, price=Price.RESULTS)


def _offer_savings(job: Job, scripts: _Scripts, swapped: int) -> None:
    settings, dtypes = job.settings, job.data["dtypes"]
    job.offer("Recompute instead of remembering", {"gradient_checkpointing": True})
    beside: Edits = {}
    if settings.is_on("cpu_offload_checkpointing"):
        beside = {"cpu_offload_checkpointing": False}
    adapter = job.habits.adapter
    if not (adapter and adapter.kind == FULL):  # That takes the place of the swapped weights.
        swapping.offer(job, swapped, scripts.swap, beside)
    if dtypes["frozen"] == "fp32":
        job.offer("Compute in 16 bits", {"mixed_precision": "bf16"}, price=Price.RESULTS)
    # LyCORIS adds to the model's own weights, and torch cannot add in fp8.
    if job.data["flags"]["train_lora"] and not (adapter and adapter.builds_weights):
        _offer_fp8(job, scripts)
    old_switches = common.those_on(settings, {"use_8bit_adam": False, "use_lion_optimizer": False})
    is_fused = any(map(settings.is_on, ("blockwise_fused_optimizers", "fused_optimizer_groups")))
    common.offer_smaller_optimizer(job, _can_fuse(job, scripts) and not is_fused, old_switches)
    if _is_fine_tune(job) and scripts.name == "sdxl" and dtypes["frozen"] != "fp16":
        job.offer("Train the weights in 16 bits", {"full_bf16": True}, price=Price.RESULTS)


def _offer_fp8(job: Job, scripts: _Scripts) -> None:
    settings = job.settings
    edits = {"fp8_base": True, **common.those_on(settings, {"fp8_base_unet": False})}
    job.offer("Store the model in 8 bits", edits, price=Price.RESULTS, quantizes_denoiser=True)
    if scripts.t5 and settings.has("t5xxl") and not _has_fp8_t5(job, scripts):
        path = settings.text("t5xxl")
        folder = path.removesuffix(models.file_name(path))
        job.offer(
            "Store the model in 8 bits, and download the text encoder's 8-bit file",
            {**edits, "t5xxl": f"{folder}t5xxl_fp8_e4m3fn.safetensors"},
            price=Price.RESULTS,
            quantizes_denoiser=True,
        )


TRAINER = Trainer(
    "sd-scripts", lambda whole: common.has_any(whole, _TELLING_KEYS), _read, Settings.flattened
)
