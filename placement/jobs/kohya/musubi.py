"""Reading a job of kohya's musubi-tuner as a plan."""

from __future__ import annotations

import re
from collections.abc import Sequence

import attrs

from placement.estimate.habits import Decoding, Form, Held, Moment, Network
from placement.jobs import caching, checkpoints, models
from placement.jobs.choosing import choose_model
from placement.jobs.job import ASSUMED_FRAMES, Job, Trainer
from placement.jobs.kohya import adapters, common, networks, swapping
from placement.jobs.kohya.common import Scope
from placement.jobs.kohya.swapping import Swap
from placement.jobs.settings import Edits, Settings
from placement.models.parameters import Fp8Layout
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
_OTHER_CHECKPOINTS = {
    **dict.fromkeys(("t5", "text_encoder", "text_encoder2"), "text_encoder"),
    "text_encoder1": "text_encoder_2",
    "vae": "vae",
    "turbo_dit": None,
}
_ONE_TIME_EMBEDDING = "force_v2_1_time_embedding"
_UNACCOUNTED = {
    "compile": "compiled layers may keep less",
    "split_attn": "attention is counted for the whole batch at once",
    "img_in_txt_in_offloading": "those two layers are counted on the card",
    "vae_cache_cpu": "the VAE's cache is counted on the card",
    "vae_tiling": "the VAE is counted without tiles",
    "one_frame": "its control frames",
    "num_layers": "the model is counted with all its blocks",
    "use_32bit_attention": "attention is counted in 16 bits",
    "turbo_dit_cache": "the second model, in RAM",
}
_UNACCOUNTED_IN_DATASET = {
    "control_resolution": "control images are counted at the target's size",
    "no_resize_control": "control images are counted at the target's size",
    "multiple_target": "each sample is counted with one target",
    "image_jsonl_file": "any control images that it lists",
}


@attrs.frozen
class _Script:
    """What the script for one model does. The defaults are for a model that is not known."""

    network: Network | None = None
    swap: Swap | None = None
    fp8_encoder: str | None = None
    """The option that stores its large text encoder in 8 bits."""
    vae_dtype: str = "bf16"
    pads_captions: bool = True
    can_fine_tune: bool = False
    can_offload_activations: bool = True


_QWEN = _Script(
    networks.QWEN_IMAGE,
    swapping.one_list("transformer_blocks", 60),
    "fp8_vl",
    pads_captions=False,
    can_fine_tune=True,
)
_WAN_14B = _Script(networks.WAN_14B, swapping.one_list("blocks", 40), "fp8_t5")
_WAN_2_2 = attrs.evolve(_WAN_14B, network=networks.WAN_2_2)
_KLEIN = _Script(fp8_encoder="fp8_text_encoder", vae_dtype="fp32")
_SCRIPTS = {
    "wan21-t2v-1.3b": _Script(networks.WAN_1_3B, swapping.one_list("blocks", 30), "fp8_t5"),
    "wan21-t2v-14b": _WAN_14B,
    "wan22-t2v-a14b": _WAN_2_2,
    "wan22-i2v-a14b": _WAN_2_2,
    "qwen-image": _QWEN,
    "qwen-image-edit-2509": _QWEN,
    "z-image": _Script(
        networks.Z_IMAGE,
        swapping.one_list("layers", 30),
        "fp8_llm",
        "fp32",
        pads_captions=False,
        can_fine_tune=True,
    ),
    # Its scripts have an fp8_t5, and stop at a misspelt dtype when they use it.
    "flux1-kontext": _Script(networks.FLUX_1, swapping.flux_1(34, further_singles=1)),
    "flux2-dev": _Script(networks.FLUX_2_DEV, swapping.flux_2(29, 8, 48), vae_dtype="fp32"),
    "flux2-klein-4b": attrs.evolve(
        _KLEIN, network=networks.FLUX_2_KLEIN_4B, swap=swapping.flux_2(13, 5, 20)
    ),
    "flux2-klein-9b": attrs.evolve(
        _KLEIN, network=networks.FLUX_2_KLEIN_9B, swap=swapping.flux_2(16, 8, 24)
    ),
    "krea2": _Script(
        networks.KREA_2,
        swapping.one_list("transformer_blocks", 28),
        pads_captions=False,
        can_offload_activations=False,
    ),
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
    held = job.read_weights("dit").families
    family = choose_model(job, "dit", _families(job.settings, held)) or ""
    script = _SCRIPTS.get(family, _Script())
    is_lora = job.settings.has("network_module")
    if family in _SCRIPTS and not (is_lora or script.can_fine_tune):
        raise common.refuse(job, "network_module", f"needs a network_module to train {family}")
    job.put("flags", {"train_unet": True, "train_lora": is_lora})
    _describe_caches(job)
    if is_lora:
        adapters.read(job)
    _read_datasets(job, family)
    _read_network(job, script)
    _read_dtypes(job, family, script)
    _read_quantization(job, family, script)
    common.read_step(job, job.settings.text("optimizer_type", "AdamW"))
    if not is_lora and job.settings.flag("fused_backward_pass"):
        common.step_in_backward(job, "fused_backward_pass")
    samples = _read_sampling(job, family)
    denoisers = _read_experts(job)
    _read_offloading(job, script, denoisers)
    _read_checkpoints(job, family)
    _read_loading(job, family, denoisers)
    job.list_unaccounted(_UNACCOUNTED)
    _offer_offloading(job, script)
    _offer_savings(job, family, script, samples)
    if samples:
        job.offer("Make no samples", {"sample_prompts": ""}, price=Price.SAMPLES)


def _script_name(settings: Settings, held: Sequence[str]) -> str | None:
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
    told = " ".join(held) or models.file_name(settings.text("dit")).lower()
    return next((name for name, words in _MODULES.items() if re.search(words, told)), None)


def _families(settings: Settings, held: Sequence[str]) -> list[str]:
    """`held` has those that the header of `dit` allows."""
    name = _script_name(settings, held)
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


def _describe_caches(job: Job) -> None:
    """Other scripts fill both caches before the job starts, and take options of their own."""
    job.put("flags.cached_latents", True)
    job.put("flags.unload_text_encoder", True)
    job.put("phases.train.text_encoder.device", Place.RELEASED)
    job.assumed.append("the caches are made with this job's batch size, VAE dtype and fp8 settings")
    for phase in ("cache_latents", "cache_text"):
        job.in_trainer(phase, "unet", device=Place.RELEASED)
    for phase in ("cache_latents", "sample", "denoise", "decode"):
        job.in_trainer(phase, "text_encoder", device=Place.RELEASED)


def _read_network(job: Job, script: _Script) -> None:
    settings, network = job.settings, script.network
    is_masked = job.data["workload"]["batch_size"] > 1 and not settings.is_on("split_attn")
    if network is networks.Z_IMAGE and is_masked:
        network = networks.Z_IMAGE_MASKED
    elif network is networks.WAN_2_2 and settings.flag(_ONE_TIME_EMBEDDING):
        network = networks.WAN_14B
    elif network is networks.WAN_2_2:
        job.offer("Embed the timestep once, and not for each token", {_ONE_TIME_EMBEDDING: True})
    job.set_network(network)
    if not script.pads_captions:
        job.assume_short_captions()


def _read_datasets(job: Job, family: str) -> None:
    loads = [_load_of(job, scopes) for scopes in common.dataset_scopes(job)]
    if not loads:
        frames = ASSUMED_FRAMES if job.facts.frame_step else 1
        loads = [common.Load(1, _DEFAULT_SIZE, frames)]
        what = f"clip of {frames} frames" if frames > 1 else "image"
        job.assumed.append(f"one {what} of 960x544 in each step, for want of a dataset file")
    load = common.set_heaviest(job, loads)
    if load.batch > 1:
        job.caching_flags.append(caching.ONE_IMAGE_AT_A_TIME)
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
    if family.startswith("wan") and job.storage and job.storage.dtype == "float32":
        job.put("dtypes.unet", "fp32")  # Wan's script takes the dtype of the file.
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
        job.adopt(fp8_layout=Fp8Layout.GROUPS if scaled else Fp8Layout.CAST)
    for key in ("fp8_t5", "fp8_vl", "fp8_llm", "fp8_text_encoder"):
        if key != script.fp8_encoder:
            job.list_unaccounted({key: "this model's text encoder is counted in 16 bits"})
        elif settings.flag(key):
            job.put("workload.quantize.text_encoder", FP8)


def _read_sampling(job: Job, family: str) -> bool:
    if not common.read_sampling(job, default_side=256):
        # Only for the samples' prompts does the trainer itself put the encoder on the card.
        job.caching_flags.append(caching.TEXT_ON_CPU)
        return False
    if family == "flux1-kontext" and job.settings.flag("fp8_t5"):
        raise common.refuse(job, "fp8_t5", "crashes on fp8_t5 for FLUX Kontext. Remove it")
    if _has_two_experts(job) and job.settings.flag("offload_inactive_dit"):
        common.sample_from_cached_prompts(job, "text_encoder", Place.ON_DEMAND)
        job.in_trainer("denoise", "unet", device=Place.ON_DEMAND)
        job.in_trainer("decode", "transformer", device=Place.ACCELERATOR)
    else:
        common.sample_from_cached_prompts(job, "text_encoder")
        job.sample_beside_denoiser()
    if family.startswith(("wan", "qwen", "krea")):
        job.adopt(decoding=Decoding.WIDENED)
    return True


def _has_two_experts(job: Job) -> bool:
    return "transformer_2" in job.facts.blocks and job.settings.has("dit_high_noise")


def _read_experts(job: Job) -> list[str]:
    """Return the denoisers that the job loads. Wan 2.2 has two, and `dit` is one of them."""
    settings = job.settings
    if "transformer_2" not in job.facts.blocks:
        job.list_unaccounted({"dit_high_noise": "one model is counted"})
        return job.facts.members("unet")
    if not _has_two_experts(job):
        job.leave_out_second_expert()
        return ["transformer"]
    job.in_trainer("train", "transformer_2", trainable="none")  # The two share one LoRA.
    if settings.flag("offload_inactive_dit"):
        if settings.count(swapping.KEY):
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
    number = settings.count(swapping.KEY)
    if number and settings.has("turbo_dit"):
        raise common.refuse(
            job, "turbo_dit", f"cannot use turbo_dit with {swapping.KEY}. Remove one"
        )
    ring = 0
    if number and settings.flag("block_swap_h2d_only"):
        if not job.data["workload"]["gradient_checkpointing"]:
            cause = "needs gradient_checkpointing = true beside block_swap_h2d_only"
            raise common.refuse(job, "block_swap_h2d_only", cause)
        ring = settings.get("block_swap_ring_size", common.POSITIVE, 2)
    is_pinned = bool(number) and settings.flag("use_pinned_memory_for_block_swap")
    copying = swapping.Copying(ring=ring, is_pinned=is_pinned)
    swapping.read(job, number, script.swap, denoisers, copying)


def _read_checkpoints(job: Job, family: str) -> None:
    """Every script casts its encoders and its VAE, so how their files store them is no matter."""
    for key, component in _OTHER_CHECKPOINTS.items():
        found = job.checkpoint(key, component)
        if found.is_gguf:
            job.check_plain(found, None)
    denoisers = [job.weights]
    if _has_two_experts(job):
        job.files["transformer_2"] = job.weights
        job.files["transformer"] = job.checkpoint("dit_high_noise")
        denoisers.append(job.files["transformer"])
    for each in denoisers:
        storage = each.storage(job.facts.table("transformer"))
        job.check_plain(each, storage)
        is_scaled = job.habits.fp8_layout is Fp8Layout.GROUPS
        if storage and storage.is_fp8 and is_scaled and family != "flux1-kontext":
            job.cannot_load(each, "needs a file in 16 bits for fp8_scaled, and this one is in fp8")
    if family.startswith("wan") and job.storage:
        needed = {"float16": "fp16", "bfloat16": "bf16"}.get(job.storage.dtype)
        if needed and job.data["workload"].get("autocast", needed) != needed:
            job.cannot_load(job.weights, f'needs mixed_precision = "{needed}" for this file')


def _read_loading(job: Job, family: str, denoisers: list[str]) -> None:
    """With swapped blocks the model is read into RAM, and else straight onto the card."""
    settings, first = job.settings, denoisers[:1]
    is_in_ram = bool(job.habits.swapping)
    together = first if settings.is_on("offload_inactive_dit") else denoisers
    held: Held = tuple((name, Form.QUANTIZED) for name in together)
    if job.habits.fp8_layout is not Fp8Layout.ROWS and not _has_fp8_file(job):
        is_scaled = job.habits.fp8_layout is Fp8Layout.GROUPS
        whole: Held = tuple((name, Form.WHOLE) for name in first)
        if family.startswith("wan") and not is_scaled:
            held += whole  # The file's tensors live on until all have been cast.
        elif family == "flux1-kontext":
            held, is_in_ram = whole, is_in_ram or is_scaled
    is_widened = job.habits.fp8_layout is Fp8Layout.ROWS and job.storage and job.storage.is_fp8
    if is_widened and family.startswith("wan"):
        held += tuple((name, Form.FP8) for name in first)  # Here too the file's tensors live on.
    if is_in_ram:
        staying = tuple((name, Form.AS_IN_TRAINING) for name in together)
        job.adopt(loading=(Moment(in_ram=held), Moment(on_card=staying)))
    else:
        job.adopt(loading=(Moment(on_card=held),))


def _has_fp8_file(job: Job) -> bool:
    return job.storage.is_fp8 if job.storage else checkpoints.is_named_fp8(job.settings.text("dit"))


def _offer_offloading(job: Job, script: _Script) -> None:
    settings = job.settings
    job.offer("Recompute instead of remembering", {"gradient_checkpointing": True})
    number = settings.count(swapping.KEY)
    if script.swap and _has_two_experts(job) and not number:
        _offer_experts(job, script.swap)
    elif settings.has("turbo_dit"):
        off = common.those_on(settings, {"turbo_dit": "", "turbo_dit_cache": False})
        what = "Keep part of the model in RAM, and so sample without the Turbo model"
        swapping.offer(job, number, script.swap, off, what, Price.RESULTS)
    else:
        swapping.offer(job, number, script.swap, {})
    if script.can_offload_activations:
        edits = {"gradient_checkpointing": True, "gradient_checkpointing_cpu_offload": True}
        job.offer("Keep what is remembered for the backward pass in RAM", edits)


def _offer_experts(job: Job, swap: Swap) -> None:
    """The two ways exclude each other. Swapping saves more only from half of the blocks on."""
    key = "offload_inactive_dit"
    numbers = range(job.facts.blocks["transformer"] // 2 + 1, swap.most + 1)
    steps: list[Edits] = [swapping.edits_for(number) for number in numbers]
    if job.settings.flag(key):
        steps = [{**step, key: False} for step in steps]
    else:
        steps.insert(0, {key: True})
    job.offer("Keep part of the two models in RAM", *steps)


def _offer_savings(job: Job, family: str, script: _Script, samples: bool) -> None:
    settings, is_lora = job.settings, job.data["flags"]["train_lora"]
    if samples and (key := script.fp8_encoder):
        what = f"Store the text encoder in 8 bits, and give --{key} to the caching script too"
        job.offer(what, {key: True}, price=Price.RESULTS)
    # Weights that are in 8 bits already cannot be scaled, and Krea 2's have to be.
    if is_lora and not settings.flag("fp8_base") and not (family == "krea2" and _has_fp8_file(job)):
        edits = {"fp8_base": True}
        if script.swap and not _has_fp8_file(job):
            edits["fp8_scaled"] = True
        job.offer("Store the model in 8 bits", edits, price=Price.RESULTS, quantizes_denoiser=True)
    common.offer_smaller_optimizer(job, not is_lora, {})
    if not is_lora and job.data["workload"].get("autocast") == "bf16":
        job.offer("Train the weights in 16 bits", {"full_bf16": True}, price=Price.RESULTS)


TRAINER = Trainer("musubi-tuner", _claims, _read, Settings.flattened)
