"""Reading a job of kohya's musubi-tuner as a plan."""

from __future__ import annotations

import functools
import re

import attrs

from placement.jobs import models
from placement.jobs.job import ASSUMED_FRAMES, Job, Trainer
from placement.jobs.kohya import common
from placement.jobs.kohya.common import Scope, Swap
from placement.jobs.settings import Edits, Settings
from placement.plan.quantization import FP8
from placement.plan.state import Place
from placement.plan.values import Choice
from placement.search.levers import Price

_TELLING_KEYS = ("dit", "dit_high_noise", "task", "model_version")
_OWN_MODULES = (
    r"musubi|lora_(wan|qwen|zimage|flux_2|krea2|hv_|framepack|kandinsky|ideogram|hidream)"
)
_WAN_TASKS = {
    "t2v-1.3b": "wan21-t2v-1.3b",
    "t2v-14b": "wan21-t2v-14b",
    "t2i-14b": "wan21-t2v-14b",
    "t2v-a14b": "wan22-t2v-a14b",
    "i2v-a14b": "wan22-i2v-a14b",
}
_VERSIONS = {
    "dev": "flux2-dev",
    **dict.fromkeys(("klein-4b", "klein-base-4b"), "flux2-klein-4b"),
    **dict.fromkeys(("klein-9b", "klein-base-9b"), "flux2-klein-9b"),
    "original": "qwen-image",
    **dict.fromkeys(("edit", "edit-2509", "edit-2511"), "qwen-image-edit-2509"),
}
# Each script's network module, and the words in the name of its weights' file.
_MODULES = {
    "wan": r"wan",
    "qwen_image": r"qwen",
    "zimage": r"z[-_ ]?image",
    "flux_2": r"flux[-_. ]?2|klein",
    "flux": r"kontext",
    "krea2": r"krea[-_ ]?2",
}
# How each script's name begins, and the end of the name of its network module.
_SCRIPT_NAMES = {
    **{f"{name}_train": name for name in _MODULES if name != "flux"},
    **{f"{name}_train": name for name in ("hv", "hv_1_5", "fpack", "kandinsky5", "ideogram4")},
    "flux_kontext_train": "flux",
    "hidream_o1_train": "hidream_o1",
}
_NEUTRAL_MODULES = r"|.*(loha|lokr|lycoris).*"
_EXTRACTION = Choice("frame_extraction", ("head", "chunk", "slide", "uniform", "full"))
_EDIT_MODELS = ("flux1-kontext", "flux2", "qwen-image-edit")
_DEFAULT_SIZE = (544, 960)
_UNACCOUNTED = {
    "compile": "compiled layers may keep less",
    "split_attn": "attention is counted for the whole batch at once",
    "img_in_txt_in_offloading": "those two layers are counted on the card",
    "vae_cache_cpu": "the VAE's cache is counted on the card",
    "vae_tiling": "the VAE is counted without tiles",
    "one_frame": "its control frames",
    "num_layers": "the model is counted with all its blocks",
    "use_32bit_attention": "attention is counted in 16 bits",
    "turbo_dit": "the second model, for samples",
}
_UNACCOUNTED_IN_DATASET = {
    "control_resolution": "control images are counted at the target's size",
    "no_resize_control": "control images are counted at the target's size",
    "multiple_target": "each sample is counted with one target",
    "image_jsonl_file": "any control images that it lists",
}


def _flux2_blocks(double: int, single: int, number: int) -> int:
    """The number is shared out in the model's own ratio, and two double blocks always stay."""
    ratio = single / double
    doubles = round(number / (1 + ratio / 2))
    singles = round(doubles * ratio)
    excess = max(doubles - (double - 2), 0)
    return max(doubles + singles + excess, 1)  # Two single blocks go for each double one too many.


@attrs.frozen
class _Script:
    """What the script for one model does. The defaults are for a model that is not known."""

    swap: Swap | None = None
    fp8_encoder: str | None = None
    """The option that stores its large text encoder in 8 bits."""
    vae_dtype: str = "bf16"
    can_fine_tune: bool = False
    can_offload_activations: bool = True


_QWEN = _Script(Swap(59), "fp8_vl", can_fine_tune=True)
_WAN_14B = _Script(Swap(39), "fp8_t5")
_SCRIPTS = {
    "wan21-t2v-1.3b": _Script(Swap(29), "fp8_t5"),
    "wan21-t2v-14b": _WAN_14B,
    "wan22-t2v-a14b": _WAN_14B,
    "wan22-i2v-a14b": _WAN_14B,
    "qwen-image": _QWEN,
    "qwen-image-edit-2509": _QWEN,
    "z-image": _Script(Swap(28), "fp8_llm", "fp32", can_fine_tune=True),
    "flux1-kontext": _Script(Swap(34, lambda number: common.flux_blocks(number) + 1), "fp8_t5"),
    "flux2-dev": _Script(Swap(29, functools.partial(_flux2_blocks, 8, 48)), None, "fp32"),
    "flux2-klein-4b": _Script(
        Swap(13, functools.partial(_flux2_blocks, 5, 20)), "fp8_text_encoder", "fp32"
    ),
    "flux2-klein-9b": _Script(
        Swap(16, functools.partial(_flux2_blocks, 8, 24)), "fp8_text_encoder", "fp32"
    ),
    "krea2": _Script(Swap(26, large_blocks=28), can_offload_activations=False),
}


def _claims(whole: Settings) -> bool:
    if common.has_any(whole, ("pretrained_model_name_or_path",)):
        return False
    if whole.script.startswith(tuple(_SCRIPT_NAMES)):
        return True
    if common.has_any(whole, _TELLING_KEYS[:2]):
        return True
    if not common.has_any(whole, ("network_module", "dataset_config")):
        return False
    module = str(whole.flattened().find("network_module")[0])
    return common.has_any(whole, _TELLING_KEYS) or bool(re.search(_OWN_MODULES, module))


def _read(job: Job) -> None:
    family = job.choose_model("dit", _families(job.settings)) or ""
    script = _SCRIPTS.get(family, _Script())
    is_lora = job.settings.has("network_module")
    if family in _SCRIPTS and not (is_lora or script.can_fine_tune):
        raise common.refuse(job, "network_module", f"needs a network_module to train {family}")
    job.put("flags", {"train_unet": True, "train_lora": is_lora})
    _describe_caches(job, family)
    if is_lora:
        common.read_lora(job)
    _read_datasets(job, family)
    _read_dtypes(job, family, script)
    _read_quantization(job, family, script)
    common.read_step(job, job.settings.text("optimizer_type", "AdamW"))
    if not is_lora and job.settings.flag("fused_backward_pass"):
        common.step_in_backward(job, "fused_backward_pass")
    samples = _read_sampling(job)
    _read_offloading(job, script, _read_experts(job))
    job.list_unaccounted(_UNACCOUNTED)
    _offer_offloading(job, script)
    _offer_savings(job, script)
    if samples:
        job.offer("Make no samples", {"sample_prompts": ""}, price=Price.SAMPLES)


def _script_name(settings: Settings) -> str | None:
    """The end of the name of the script's own network module. `None` if nothing tells."""
    if name := _SCRIPT_NAMES.get(settings.script.removesuffix("_network")):
        return name
    module = settings.text("network_module").lower()
    if not re.fullmatch(_NEUTRAL_MODULES, module):
        return module.rpartition(".")[2].removeprefix("lora_")
    if any(map(settings.has, ("task", "t5", "dit_high_noise"))):
        return "wan"
    if version := _VERSIONS.get(settings.text("model_version").lower()):
        return "flux_2" if version.startswith("flux2") else "qwen_image"
    file = models.file_name(settings.text("dit")).lower()
    return next((name for name, words in _MODULES.items() if re.search(words, file)), None)


def _families(settings: Settings) -> list[str]:
    name = _script_name(settings)
    if name is None:
        can_run = settings.has("network_module")
        return [family for family, script in _SCRIPTS.items() if can_run or script.can_fine_tune]
    if name == "wan":
        family = _WAN_TASKS.get(settings.text("task", "t2v-14B").lower())
    elif name == "flux_2":
        family = _VERSIONS.get(settings.text("model_version", "dev").lower())
    elif name == "qwen_image":
        default = "edit" if settings.flag("edit") or settings.flag("edit_plus") else "original"
        family = _VERSIONS.get(settings.text("model_version", default).lower())
    else:
        family = {"zimage": "z-image", "flux": "flux1-kontext", "krea2": "krea2"}.get(name)
    return [family] if family else []


def _describe_caches(job: Job, family: str) -> None:
    """Other scripts fill both caches before the job starts, and take options of their own."""
    job.put("flags.cached_latents", True)
    job.put("flags.unload_text_encoder", True)
    job.put("phases.train.text_encoder.device", Place.RELEASED)
    job.assumed.append("the caches are made with this job's batch size, VAE dtype and fp8 settings")
    if family == "flux2-dev":
        job.put("phases.cache_text", None)
        job.unaccounted.append(
            "caching the captions, which takes 45 GiB on the card unless that script is given "
            "--device cpu"
        )


def _read_datasets(job: Job, family: str) -> None:
    loads = [_load_of(job, scopes) for scopes in common.dataset_scopes(job)]
    if not loads:
        frames = ASSUMED_FRAMES if job.facts.frame_step else 1
        loads = [common.Load(1, _DEFAULT_SIZE, frames)]
        what = f"clip of {frames} frames" if frames > 1 else "image"
        job.assumed.append(f"one {what} of 960x544 in each step, for want of a dataset file")
    load = common.set_heaviest(job, loads)
    if load.controls and not family.startswith(_EDIT_MODELS):
        job.unaccounted.append("control_directory (this model is sized without control images)")
    elif load.controls:
        job.set_control_images(load.controls, "control_directory")
        job.assumed.append(
            "one control image for each sample, of the same size. For more, add "
            "--set workload.control_images=N"
        )


def _load_of(job: Job, scopes: list[Scope]) -> common.Load:
    file, table = scopes[0]
    is_still = file.has(f"{table}image_directory") or file.has(f"{table}image_jsonl_file")
    for key, why in _UNACCOUNTED_IN_DATASET.items():
        if file.is_on(common.nearest(scopes, key)[1]):
            job.unaccounted.append(f"{key} ({why})")
    return common.Load(
        batch=common.inherited(scopes, "batch_size", common.POSITIVE, 1),
        size=common.inherited(scopes, "resolution", common.SIZE, _DEFAULT_SIZE),
        frames=1 if is_still else _frames_of(job, scopes),
        controls=int(file.has(f"{table}control_directory")),
    )


def _frames_of(job: Job, scopes: list[Scope]) -> int:
    if common.inherited(scopes, "frame_extraction", _EXTRACTION) == "full":
        frames = int(common.inherited(scopes, "max_frames", common.POSITIVE, 129))
        job.assumed.append(f"a clip reaches the {frames} frames of max_frames")
        return frames
    file, path = common.nearest(scopes, "target_frames")
    return max((file.get(item, common.POSITIVE, 1) for item in file.one_or_more(path)), default=1)


def _read_dtypes(job: Job, family: str, script: _Script) -> None:
    settings, is_lora = job.settings, job.data["flags"]["train_lora"]
    if not settings.has("mixed_precision"):
        job.assumed.append("accelerate is set to bf16, since the job has no mixed_precision")
    dtype = common.mixed_precision(job, "bf16")
    # Only Z-Image's script widens the frozen model. No script has a LoRA in 16 bits.
    frozen = "bf16" if dtype == "fp32" and family != "z-image" else dtype
    trainable = "bf16" if not is_lora and settings.flag("full_bf16") else "fp32"
    job.put("dtypes", {"frozen": frozen, "trainable": trainable})
    vae = "fp32" if family == "z-image" else common.vae_dtype(settings, script.vae_dtype)
    job.put("dtypes.vae", vae)
    if is_lora:
        job.list_unaccounted(dict.fromkeys(("full_bf16", "full_fp16"), "a LoRA stays in fp32"))


def _read_quantization(job: Job, family: str, script: _Script) -> None:
    settings = job.settings
    job.cast_8_bits()
    base, scaled = settings.flag("fp8_base"), settings.flag("fp8_scaled")
    if not job.data["flags"]["train_lora"]:
        job.list_unaccounted({"fp8_base": "musubi-tuner ignores it in a fine-tune"})
    elif scaled and not base:
        raise common.refuse(job, "fp8_scaled", "needs fp8_base = true beside fp8_scaled")
    elif base and not scaled and family == "krea2":
        raise common.refuse(job, "fp8_base", "needs fp8_scaled = true beside fp8_base for Krea 2")
    elif base:
        job.put("workload.quantize.unet", FP8)
    for key in ("fp8_t5", "fp8_vl", "fp8_llm", "fp8_text_encoder"):
        if key != script.fp8_encoder:
            job.list_unaccounted({key: "this model's text encoder is counted in 16 bits"})
        elif settings.flag(key):
            encoder = "text_encoder_2" if family == "flux1-kontext" else "text_encoder"
            job.put(f"workload.quantize.{encoder}", FP8)


def _read_sampling(job: Job) -> bool:
    if not common.read_sampling(job, default_side=256):
        return False
    takes_turns = _has_two_experts(job) and job.settings.flag("offload_inactive_dit")
    common.sample_from_cached_prompts(
        job, "text_encoder", Place.ON_DEMAND if takes_turns else Place.ACCELERATOR
    )
    return True


def _has_two_experts(job: Job) -> bool:
    return "transformer_2" in job.facts.blocks and job.settings.has("dit_high_noise")


def _read_experts(job: Job) -> list[str]:
    """Return the denoisers that the job loads. Wan 2.2 has two, and `dit` is one of them."""
    settings = job.settings
    if "transformer_2" not in job.facts.blocks:
        job.list_unaccounted({"dit_high_noise": "one model is counted"})
        return job.facts.members("unet")
    if not settings.flag("force_v2_1_time_embedding"):
        job.unaccounted.append(
            "a time embedding for each token, which force_v2_1_time_embedding = true avoids"
        )
    if not _has_two_experts(job):
        job.leave_out_second_expert()
        return ["transformer"]
    job.unaccounted.append("that both models share one LoRA (each is counted with its own)")
    if settings.flag("offload_inactive_dit"):
        if settings.count("blocks_to_swap"):
            cause = "cannot use offload_inactive_dit with blocks_to_swap. Remove one"
            raise common.refuse(job, "offload_inactive_dit", cause)
        job.put("phases.train.unet.device", Place.ON_DEMAND)
    return ["transformer", "transformer_2"]


def _read_offloading(job: Job, script: _Script, denoisers: list[str]) -> None:
    settings, key = job.settings, "gradient_checkpointing_cpu_offload"
    if not script.can_offload_activations:
        job.list_unaccounted({key: "musubi-tuner ignores it for this model"})
    elif settings.flag(key) and job.data["workload"]["gradient_checkpointing"]:
        job.put("phases.train.unet.offload_activations", True)
    number = settings.count("blocks_to_swap")
    common.swap_blocks(job, number, script.swap, denoisers)
    has_ring = number and settings.flag("block_swap_h2d_only")
    if has_ring and settings.count("block_swap_ring_size", 2) != 2:
        job.unaccounted.append("block_swap_ring_size (two buffers are counted)")


def _offer_offloading(job: Job, script: _Script) -> None:
    settings = job.settings
    job.offer("Recompute instead of remembering", {"gradient_checkpointing": True})
    number = settings.count("blocks_to_swap")
    if script.swap and _has_two_experts(job) and not number:
        _offer_experts(job, script.swap)
    else:
        common.offer_swap(job, number, script.swap, {})
    if script.can_offload_activations:
        edits = {"gradient_checkpointing": True, "gradient_checkpointing_cpu_offload": True}
        job.offer("Keep what is remembered for the backward pass in RAM", edits)


def _offer_experts(job: Job, swap: Swap) -> None:
    """The two ways exclude each other. Swapping saves more only from half of the blocks on."""
    key = "offload_inactive_dit"
    numbers = range(job.facts.blocks["transformer"] // 2 + 2, swap.most + 1)
    steps: list[Edits] = [{"blocks_to_swap": number} for number in numbers]
    if job.settings.flag(key):
        steps = [{**step, key: False} for step in steps]
    else:
        steps.insert(0, {key: True})
    job.offer("Keep part of the two models in RAM", *steps)


def _offer_savings(job: Job, script: _Script) -> None:
    settings, is_lora = job.settings, job.data["flags"]["train_lora"]
    if key := script.fp8_encoder:
        what = f"Store the text encoder in 8 bits, and give --{key} to the caching script too"
        job.offer(what, {key: True}, price=Price.RESULTS)
    if is_lora and not settings.flag("fp8_base"):
        edits = {"fp8_base": True}
        # Weights that are in 8 bits already cannot be scaled.
        if script.swap and "fp8" not in models.file_name(settings.text("dit")).lower():
            edits["fp8_scaled"] = True
        job.offer("Store the model in 8 bits", edits, price=Price.RESULTS, quantizes_denoiser=True)
    common.offer_smaller_optimizer(job, not is_lora, {})
    if not is_lora and job.data["workload"].get("autocast") == "bf16":
        job.offer("Train the weights in 16 bits", {"full_bf16": True}, price=Price.RESULTS)


TRAINER = Trainer("musubi-tuner", _claims, _read, Settings.flattened)
