"""Reading a OneTrainer preset or saved config as a plan."""

from __future__ import annotations

import math
import re

from placement.errors import quote
from placement.policy.formats.values import Probability, Resolution
from placement.policy.jobs import models
from placement.policy.jobs.job import Job, Trainer
from placement.policy.jobs.settings import Settings
from placement.policy.quantization import FP8, INT8, NF4, NONE
from placement.policy.rules import ACCELERATOR, HOST
from placement.policy.state import ON_DEMAND, RELEASED
from placement.policy.streaming import BUFFERS
from placement.policy.trainers.onetrainer_config import MODEL_TYPES, PLAIN_DTYPES, VERSION, Config
from placement.policy.trainers.onetrainer_levers import offer_levers

_FEWEST_LOADED_BLOCKS = 2
_CAPTION_LENGTHS = {
    "FLUX_DEV_1": ("text_encoder_2_sequence_length", 77),
    "FLUX_FILL_DEV_1": ("text_encoder_2_sequence_length", 77),
    "FLUX_2": ("text_encoder_sequence_length", 512),
}
_STATE_OPTIONS = ("amsgrad", "nnmf_factor", "use_ademamix", "factored", "is_paged")
_UNACCOUNTED = {
    "compile": "compiled layers may keep less",
    "multi_gpu": "one card is counted, without buffers for the others' gradients",
    "quantization.svd_dtype": "SVDQuant's small matrices",
    "transformer.attention_mask": "attention with a mask",
    "masked_prior_preservation_weight": "its second pass",
    "only_cache": "training is counted too",
}


def _claims(whole: Settings) -> bool:
    """Other trainers have a `model_type` too, in lower case."""
    is_known_type = str(whole.find("model_type")[0]).strip() in MODEL_TYPES
    return is_known_type or whole.has("training_method") or whole.has("base_model_name")


def _read(job: Job) -> None:
    config = Config.of(job.settings)
    config.check_method()
    hint = models.file_name(job.settings.text(config.key("transformer", "model_name")))
    job.choose_model("base_model_name", config.model_type.families, hint)
    _read_version(job, config)
    _read_learning(job, config)
    _read_dtypes(job, config)
    _read_lora(job, config)
    _read_optimizer(job, config)
    _read_sizes(job, config)
    _read_offloading(job, config)
    _read_sampling(job, config)
    _read_what_stays(job, config)
    job.list_unaccounted(_UNACCOUNTED)
    offer_levers(job, config)


def _read_version(job: Job, config: Config) -> None:
    if config.version > VERSION:
        job.assumed.append(f"version {config.version} has the settings of version {VERSION}")
    if config.offloads_by_part:
        why = "OneTrainer reads it only in a file with an older __version"
        job.list_unaccounted({"layer_offload_fraction": why})
        if job.settings.find("gradient_checkpointing")[0] is not None:
            job.unaccounted.append(f"gradient_checkpointing ({why})")


def _has_embedding(config: Config, encoder: str) -> bool:
    """Whether a token's embedding learns through this encoder."""
    settings, model_type = config.settings, config.model_type
    if not model_type.trains_embeddings or not config.is_loaded(encoder):
        return False
    learning = [
        e for e in settings.items("additional_embeddings") if settings.flag(f"{e}.train", True)
    ]
    if config.method == "EMBEDDING":
        learning.append("embedding")
    if all(settings.flag(f"{embedding}.is_output_embedding") for embedding in learning):
        return False
    return model_type.encoders == 1 or settings.flag(f"{encoder}.train_embedding", True)


def _read_learning(job: Job, config: Config) -> None:
    """One switch caches the latents, and the output of each encoder in which nothing learns."""
    denoiser, encoders = config.model_type.denoiser, config.encoders(job.facts)
    caches = job.settings.flag("latent_caching", True)
    selectors = {name: _selector(config, name) for name in encoders}
    running = [n for n in encoders if selectors[n] != "none" or _has_embedding(config, n)]
    is_alike = len(set(selectors.values())) <= 1 and len(running) in (0, len(encoders))
    learning = set(selectors.values()) - {"none"}
    if not learning and not running and not config.learns(denoiser):
        job.unaccounted.append("a backward pass, since no weights of the model are set to learn")
    job.put("flags.train_unet", config.learns(denoiser))
    job.put("flags.train_lora", config.method == "LORA")
    job.put("flags.train_text_encoder", is_alike and bool(learning - {"embedding"}))
    job.put("flags.train_embedding", is_alike and "embedding" in learning)
    job.put("flags.cached_latents", caches)
    job.put("flags.unload_text_encoder", caches and len(running) < len(encoders))
    for name in () if is_alike else encoders:
        device = ACCELERATOR if name in running or not caches else HOST
        state = {"device": device, "training": name in running, "trainable": selectors[name]}
        job.put(f"phases.train.{name}", state)
    if "embedding" in learning:
        job.put(f"phases.train.{denoiser}.training", True)
        job.assumed.append("all token embeddings have gradients, though only the new ones learn")
    elif any(_has_embedding(config, name) for name in encoders):
        job.unaccounted.append("additional_embeddings (the backward pass through the encoders)")
    checkpoints = config.checkpoints(denoiser)
    job.put("workload.gradient_checkpointing", checkpoints)
    for name in running:
        if config.checkpoints(name) != checkpoints:
            job.unaccounted.append(f"{name}.gradient_checkpointing (the {denoiser}'s is counted)")


def _selector(config: Config, encoder: str) -> str:
    if config.learns(encoder):
        return "lora" if config.method == "LORA" else "all"
    if config.method == "EMBEDDING" and _has_embedding(config, encoder):
        return "embedding"
    return "none"


def _read_dtypes(job: Job, config: Config) -> None:
    """What is not a linear layer of a quantised part is stored in `train_dtype`."""
    model_type, encoders = config.model_type, config.encoders(job.facts)
    compute = config.plain_dtype("train_dtype", "FLOAT_16")
    if compute == "fp16" and (config.is_fused or _streams_learners(config)):
        compute = "bf16"  # The same bytes. OneTrainer's scaler can step early, and torch's cannot.
    job.put("workload.autocast", None if compute == "fp32" else compute)
    dtypes, methods = {}, {}
    for part in (model_type.denoiser, *encoders, "vae"):
        weight_type = config.weight_type(part)
        dtypes[part] = PLAIN_DTYPES.get(weight_type, compute)
        is_large_encoder = part in encoders[model_type.clips :]
        if dtypes[part] == "fp16" and (is_large_encoder or compute == "bf16"):
            dtypes[part] = "bf16"  # In fp16, part of T5 would be counted in fp32.
        job.put(f"dtypes.{part}", dtypes[part])
        if part != "vae" and weight_type not in PLAIN_DTYPES:
            methods[part] = _quantisation(job, config, part)
    for part in (model_type.denoiser, *encoders) if methods else ():
        job.put(f"workload.quantize.{part}", methods.get(part, NONE))
    if model_type.denoiser in methods:
        job.list_unaccounted({"quantization.layer_filter": "every linear layer is quantised"})
    learners = [part for part in dtypes if part != "vae" and config.learns(part)]
    if config.method == "LORA":
        job.put("dtypes.trainable", config.plain_dtype("lora_weight_dtype", "FLOAT_32"))
        return
    first, *others = learners or encoders or [model_type.denoiser]
    job.put("dtypes.trainable", dtypes[first])
    for part in others:
        if (dtypes[part] == "fp32") != (dtypes[first] == "fp32"):
            key = config.key(part, "weight_dtype")
            job.unaccounted.append(f"{key} (all that learns is counted in {dtypes[first]})")


def _quantisation(job: Job, config: Config, part: str) -> str:
    weight_type, key = config.weight_type(part), config.key(part, "weight_dtype")
    if config.method == "FINE_TUNE" and config.learns(part):
        raise job.settings.find(key)[1].error(
            f"{key} is {weight_type}, and quantised weights cannot learn. Use BFLOAT_16, or set "
            f"{config.key(part, 'train')} to false."
        )
    method = {"NFLOAT_4": NF4, "INT_8": INT8}.get(weight_type, FP8)
    if weight_type.startswith("GGUF"):
        file = models.file_name(job.settings.text(config.key(part, "model_name")))
        method = NF4 if re.search(r"q[1-4][_.]", file.lower()) else FP8
    if weight_type.startswith("GGUF") or weight_type.endswith("COMPRESSED"):
        job.unaccounted.append(f"{key} ({weight_type} is counted as {method})")
    return method


def _read_lora(job: Job, config: Config) -> None:
    settings = job.settings
    is_old = settings.has("lora_layers") or settings.has("lora_layer_preset")
    keys = (
        ("lora_layers", "lora_layer_preset") if is_old else ("layer_filter", "layer_filter_preset")
    )
    is_filtered = settings.is_on(keys[0]) or settings.text(keys[1], "full") not in (
        "full",
        "custom",
    )
    if is_filtered and config.method == "FINE_TUNE" and not is_old:
        job.unaccounted.append(f"{keys[0]} (every layer is counted as learning)")
    if config.method != "LORA":
        return
    job.put("workload.lora_rank", settings.count("lora_rank", 16))
    job.put("workload.lora_dropout", settings.get("dropout_probability", Probability()) or None)
    job.put("workload.lora_targets", "all-linear")
    if is_filtered:
        job.unaccounted.append(f"{keys[0]} (every linear layer is counted with a LoRA)")
    elif config.model_type.denoiser == "unet":
        job.unaccounted.append("the LoRA on convolutions")
    if (kind := settings.text("peft_type", "LORA")).upper() != "LORA":
        job.unaccounted.append(f"peft_type ({quote(kind)} is counted as a plain LoRA)")
    job.list_unaccounted({"lora_decompose": "DoRA is counted as a plain LoRA"})


def _streams_learners(config: Config) -> list[str]:
    parts = config.model_type.offloadable if config.method == "FINE_TUNE" else []
    return [part for part in parts if config.learns(part) and config.offload_fraction(part)]


def _read_optimizer(job: Job, config: Config) -> None:
    settings = job.settings
    job.set_optimizer(config.optimizer_key("optimizer"), config.optimizer)
    optimizer = job.data["workload"]["optimizer"]
    moment = {"sgd": "momentum", "adafactor": "beta1"}.get(optimizer)
    for option in (*_STATE_OPTIONS, *([moment] if moment else [])):
        job.list_unaccounted({config.optimizer_option(option): "its effect on the state's size"})
    if (batches := settings.count("gradient_accumulation_steps", 1)) > 1:
        job.put("workload.gradient_accumulation", batches)
    keys = config.optimizer_keys("fused_back_pass")
    if config.is_fused and optimizer == "prodigy":
        job.unaccounted.append(f"{keys[0]} (this optimizer is counted with all its gradients)")
    elif config.is_fused:
        job.put("phases.train.optimizer.step_in_backward", True)
    written = [key for key in keys if settings.find(key)[0] is not None]
    if config.method == "FINE_TUNE" and len(set(map(settings.is_on, written))) > 1:
        job.assumed.append(f"{keys[0]} holds. OneTrainer's window takes optimizer_defaults instead")
    job.put("workload.ema", config.choice("ema", ("OFF", "GPU", "CPU"), "OFF") != "OFF")


def _listed(
    job: Job, key: str, file_key: str, usual_file: str
) -> tuple[Settings, list[str]] | None:
    """The concepts or the samples that are switched on. They are in the file, or in another."""
    settings: Settings | None = job.settings
    if not job.settings.has(key):
        settings, key = job.other_file(file_key, usual_file), ""
    if settings is None:
        return None
    return settings, [
        item for item in settings.items(key) if settings.flag(f"{item}.enabled", True)
    ]


def _sizes_at(settings: Settings, key: str) -> list[list[int]]:
    """Heights and widths, from `512`, `512,768` or `1024x768`."""
    text, at = settings.text(key, "512"), settings.find(key)[1]
    sizes = [Resolution().parse(item.strip(), at) for item in text.split(",")]
    return [size if isinstance(size, list) else [size, size] for size in sizes]


def _rounded(config: Config, *sides: int) -> list[int]:
    step = config.model_type.side_step
    return [max(1, round(side / step)) * step for side in sides]


def _read_sizes(job: Job, config: Config) -> None:
    settings = job.settings
    batch = settings.count("batch_size", 1)
    job.put("workload.batch_size", batch)
    if batch > 1:
        job.assumed.append(
            "caching takes a batch at once. OneTrainer encodes images singly, in less"
        )
    listed = _listed(job, "concepts", "concept_file_name", "training_concepts/concepts.json")
    source, concepts = listed or (settings, [])
    own = [c for c in concepts if source.flag(f"{c}.image.enable_resolution_override")]
    sizes = [size for c in own for size in _sizes_at(source, f"{c}.image.resolution_override")]
    if not own or len(own) < len(concepts):
        sizes += _sizes_at(settings, "resolution")
    height, width = _rounded(config, *max(sizes, key=math.prod))
    frames = settings.count("frames", 25) if config.type_name == "HUNYUAN_VIDEO" else 1
    job.set_size(height, width, frames)
    if config.type_name == "HUNYUAN_VIDEO":
        job.tile_vae("model_type")
    if config.type_name in _CAPTION_LENGTHS:
        key, usual = _CAPTION_LENGTHS[config.type_name]
        is_null = settings.data.get(key, usual) is None
        job.put("workload.text_tokens", 512 if is_null else settings.count(key, usual))
    elif config.type_name.startswith("STABLE_DIFFUSION_3"):
        job.put("workload.text_tokens", 77)
    elif config.type_name in ("CHROMA_1", "QWEN", "KREA_2", "Z_IMAGE"):
        job.assumed.append("captions of 512 tokens. OneTrainer needs less for shorter ones")


def _read_offloading(job: Job, config: Config) -> None:
    """The share that it keeps on the card includes the blocks that are on their way."""
    settings, model_type = job.settings, config.model_type
    learners = _streams_learners(config)
    if learners and not config.is_fused:
        key = config.offload_key(learners[0])
        raise settings.find(key)[1].error(
            f"OneTrainer cannot fine-tune with {key} unless the optimizer has fused_back_pass, as "
            "ADAFACTOR can, and gradient_accumulation_steps is 1."
        )
    for part in (model_type.denoiser, *config.encoders(job.facts)):
        fraction, key = config.offload_fraction(part), config.offload_key(part)
        if part not in model_type.offloadable:
            if fraction and config.offloads_by_part:
                job.unaccounted.append(f"{key} (OneTrainer ignores it for this part)")
            continue
        if (fraction or config.offloads_activations(part)) and config.learns(part):
            _require_checkpointing(config, part)
        if part == model_type.denoiser and config.offloads_activations(part):
            job.put(f"phases.train.{part}.offload_activations", True)
        if fraction and config.is_loaded(part):
            blocks = job.facts.blocks.get(part, 0)
            loaded = max(_FEWEST_LOADED_BLOCKS, math.floor(round(blocks * (1 - fraction), 6)))
            counts = {part: blocks - loaded + BUFFERS} if blocks else {}
            job.stream(key, counts, with_learners=part in learners)
            if part != model_type.denoiser and settings.count("dataloader_threads", 2) > 1:
                job.assumed.append(f"dataloader_threads is 1, or OneTrainer cannot offload {part}")
    if learners and job.data["workload"]["optimizer"] != "adafactor":
        job.unaccounted.append(
            "the optimizer's state for offloaded blocks, which stays on the card"
        )


def _require_checkpointing(config: Config, part: str) -> None:
    if not config.checkpoints(part):
        key = f"{part}.gradient_checkpointing"
        raise config.settings.find(key)[1].error(
            f"OneTrainer offloads only what it checkpoints. Set {key} to true."
        )


def _read_sampling(job: Job, config: Config) -> None:
    listed = None
    if job.settings.text("sample_after_unit", "MINUTE").upper() == "NEVER":
        listed = job.settings, []
    listed = listed or _listed(
        job, "samples", "sample_definition_file_name", "training_samples/samples.json"
    )
    if listed and not listed[1]:
        job.never_samples()
        return
    job.sample_in_turn("text_encoder", "unet", "vae")
    side = config.model_type.sample_side
    sizes = [[side, side, 1]]
    if listed:
        source, samples = listed
        usual = {"height": side, "width": side, "frames": 1}
        sizes = [[source.count(f"{s}.{key}", n) for key, n in usual.items()] for s in samples]
    *sides, frames = max(sizes, key=math.prod)
    height, width = _rounded(config, *sides)
    job.set_sample_size(height, width, frames if config.type_name == "HUNYUAN_VIDEO" else 1)


def _read_what_stays(job: Job, config: Config) -> None:
    """Sampling moves neither the optimizer's state nor the EMA. An omitted encoder never loads."""
    for phase in ("sample", "denoise", "decode"):
        job.put(f"phases.{phase}.optimizer.device", ACCELERATOR)
    if job.data["workload"]["ema"]:
        device = ACCELERATOR if job.settings.text("ema").upper() == "GPU" else HOST
        for phase in ("train", "cache_latents", "cache_text", "sample", "denoise", "decode"):
            job.put(f"phases.{phase}.ema.device", device)
    encoders = config.encoders(job.facts)
    if all(map(config.is_loaded, encoders)):
        return
    flags = job.data["flags"]
    in_training = HOST if flags["unload_text_encoder"] else ACCELERATOR
    usual = {"train": in_training, "cache_text": ACCELERATOR, "sample": ON_DEMAND}
    for phase, device in usual.items():
        states = job.data["phases"].get(phase) or {}
        for name in encoders:
            own = states.get(name, {}).get("device", device)
            job.put(f"phases.{phase}.{name}.device", own if config.is_loaded(name) else RELEASED)


TRAINER = Trainer("OneTrainer", _claims, _read)
