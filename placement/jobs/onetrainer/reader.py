"""Reading a OneTrainer preset or saved config as a plan."""

from __future__ import annotations

import math
import re
from collections.abc import Mapping, Sequence

from placement.estimate.habits import Swapping, Travel
from placement.jobs import models
from placement.jobs.choosing import choose_model
from placement.jobs.job import Job, Trainer
from placement.jobs.onetrainer.config import MODEL_TYPES, PLAIN_DTYPES, VERSION, Config
from placement.jobs.onetrainer.levers import offer_levers
from placement.jobs.onetrainer.lora import read_lora
from placement.jobs.settings import Settings
from placement.plan.quantization import FP8, INT8, NF4, NONE
from placement.plan.state import Place
from placement.plan.streaming import BUFFERS
from placement.plan.values import Resolution

_FEWEST_LOADED_BLOCKS = 2
_MOST_SPARE_BLOCKS = 2
_SPARE_SHARE = 0.1
_CAPTION_LENGTHS = {
    "FLUX_DEV_1": ("text_encoder_2_sequence_length", 77),
    "FLUX_FILL_DEV_1": ("text_encoder_2_sequence_length", 77),
    "FLUX_2": ("text_encoder_sequence_length", 512),
}
# Each option that changes the size of the state, and the optimizers that read it. A saved config
# has them all, whichever optimizer it uses.
_STATE_OPTIONS = {
    "amsgrad": r"ADAMW?|LAMB(_8BIT)?|ADABELIEF",
    "beta1": r"ADAFACTOR",
    "factored": r"PRODIGY_PLUS_SCHEDULE_FREE",
    "is_paged": r"(ADAMW?|LION)_8BIT|ADEMAMIX(_8BIT)?",
    "momentum": r"SGD",
    "nnmf_factor": r".*_ADV",
    "use_ademamix": r"(ADAMW|ADOPT|PRODIGY)_ADV",
}
_UNACCOUNTED = {
    "compile": "compiled layers may keep less",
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
    config.check()
    _read_model(job, config)
    _read_version(job, config)
    _read_learning(job, config)
    _read_dtypes(job, config)
    read_lora(job, config)
    _read_cards(job, config)
    _read_optimizer(job, config)
    _read_sizes(job, config)
    _read_offloading(job, config)
    _read_sampling(job, config)
    _read_what_stays(job, config)
    job.list_unaccounted(_UNACCOUNTED)
    offer_levers(job, config)


def _read_model(job: Job, config: Config) -> None:
    """A transformer may have a file of its own. Only one in GGUF is not cast to `weight_dtype`."""
    key, part = config.key("transformer", "model_name"), config.model_type.denoiser
    own = job.settings.text(key)
    job.checkpoint("base_model_name")
    job.read_weights(key if own and part == "transformer" else "base_model_name")
    choose_model(job, "base_model_name", config.model_type.families, models.file_name(own))
    if not job.weights.is_gguf:
        job.check_plain(job.weights, job.storage)
    elif not config.weight_type(part).startswith("GGUF"):
        job.cannot_load(job.weights, f"needs GGUF as {config.key(part, 'weight_dtype')} for this")


def _read_version(job: Job, config: Config) -> None:
    if config.version > VERSION:
        job.assumed.append(f"version {config.version} has the settings of version {VERSION}")
    if config.offloads_by_part:
        why = "OneTrainer reads it only in a file with an older __version"
        job.list_unaccounted({"layer_offload_fraction": why})
        if job.settings.find("gradient_checkpointing")[0] is not None:
            job.unaccounted.append(f"gradient_checkpointing ({why})")


def _read_learning(job: Job, config: Config) -> None:
    denoiser, encoders = config.model_type.denoiser, config.encoders(job.facts)
    selectors = {name: _selector(config, name) for name in encoders}
    with_backward = [name for name in encoders if config.learns(name) or config.has_embedding(name)]
    job.put("flags.train_unet", config.learns(denoiser))
    job.put("flags.train_lora", config.method == "LORA")
    _place_encoders(job, selectors, with_backward)
    if not with_backward and not config.learns(denoiser):
        job.unaccounted.append("a backward pass, since no weights of the model are set to learn")
    if "embedding" in selectors.values():
        job.put(f"phases.train.{denoiser}.training", True)
        job.assumed.append("all token embeddings have gradients, though only the new ones learn")
    elif any(map(config.has_embedding, encoders)):
        job.unaccounted.append("additional_embeddings (the backward pass through the encoders)")
    checkpoints = config.checkpoints(denoiser)
    job.put("workload.gradient_checkpointing", checkpoints)
    for name in with_backward:
        if config.checkpoints(name) != checkpoints:
            job.unaccounted.append(f"{name}.gradient_checkpointing (the {denoiser}'s is counted)")


def _place_encoders(job: Job, selectors: Mapping[str, str], with_backward: list[str]) -> None:
    """One switch caches the latents, and the output of each encoder that has no backward pass."""
    caches = job.settings.flag("latent_caching", True)
    job.put("flags.cached_latents", caches)
    job.put("flags.unload_text_encoder", caches and len(with_backward) < len(selectors))
    # A flag speaks for every encoder, so encoders that differ each need a state of their own.
    kinds = {(selector, name in with_backward) for name, selector in selectors.items()}
    shared = next(iter(selectors.values())) if len(kinds) == 1 else None
    job.put("flags.train_text_encoder", shared in ("lora", "all"))
    job.put("flags.train_embedding", shared == "embedding")
    if shared:
        return
    for name, selector in selectors.items():
        trains = name in with_backward
        device = Place.ACCELERATOR if trains or not caches else Place.HOST
        job.put(
            f"phases.train.{name}", {"device": device, "training": trains, "trainable": selector}
        )


def _selector(config: Config, encoder: str) -> str:
    if config.learns(encoder):
        return "lora" if config.method == "LORA" else "all"
    if config.method == "EMBEDDING" and config.has_embedding(encoder):
        return "embedding"
    return "none"


def _read_dtypes(job: Job, config: Config) -> None:
    model_type, encoders = config.model_type, config.encoders(job.facts)
    compute = config.plain_dtype("train_dtype", "FLOAT_16")
    if compute == "fp16" and config.is_fused:
        compute = "bf16"  # The same bytes. OneTrainer's scaler can step early, and torch's cannot.
    job.put("workload.autocast", None if compute == "fp32" else compute)
    dtypes, methods = {}, {}
    for part in (model_type.denoiser, *encoders, "vae"):
        weight_type = config.weight_type(part)
        # What is not a linear layer of a quantised part is stored in `train_dtype`.
        dtypes[part] = PLAIN_DTYPES.get(weight_type, compute)
        if dtypes[part] == "fp16" and (part in model_type.large_encoders or compute == "bf16"):
            dtypes[part] = "bf16"  # In fp16, part of T5 would be counted in fp32.
        job.put(f"dtypes.{part}", dtypes[part])
        if part != "vae" and weight_type not in PLAIN_DTYPES:
            methods[part] = _quantization(job, config, part)
    if methods:
        for part in (model_type.denoiser, *encoders):
            job.put(f"workload.quantize.{part}", methods.get(part, NONE))
    if model_type.denoiser in methods:
        job.list_unaccounted({"quantization.layer_filter": "every linear layer is quantised"})
    job.cast_8_bits()
    job.adopt(unties_token_table=model_type.unties_token_table)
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


def _quantization(job: Job, config: Config, part: str) -> str:
    weight_type, key = config.weight_type(part), config.key(part, "weight_dtype")
    if config.method == "FINE_TUNE" and config.learns(part):
        raise config.error(
            key,
            f"{key} is {weight_type}, and quantised weights cannot learn. Use BFLOAT_16, or set "
            f"{config.key(part, 'train')} to false.",
        )
    method = {"NFLOAT_4": NF4, "INT_8": INT8}.get(weight_type, FP8)
    if weight_type.startswith("GGUF") and part == job.facts.denoiser and job.storage:
        if job.weights.is_gguf:
            job.keep_packed()
        return NONE
    if weight_type.startswith("GGUF"):
        file = models.file_name(job.settings.text(config.key(part, "model_name")))
        method = NF4 if re.search(r"q[1-4][_.]", file.lower()) else FP8
    if weight_type.startswith("GGUF") or weight_type.endswith("COMPRESSED"):
        job.unaccounted.append(f"{key} ({weight_type} is counted as {method})")
    return method


def _read_cards(job: Job, config: Config) -> None:
    if config.cards is None:
        job.cannot_size("multi_gpu takes every card, since device_indexes names none")
    elif config.cards > 1 and config.is_fused:
        job.cannot_size("fused_back_pass on several cards (multi_gpu) cannot be sized")
    elif config.cards > 1:
        job.put("workload.processes", config.cards)


def _read_optimizer(job: Job, config: Config) -> None:
    # For ADAM_8BIT, OneTrainer builds bitsandbytes' Adam with its default of 32 bits.
    name = "ADAM" if config.optimizer == "ADAM_8BIT" else config.optimizer
    job.set_optimizer(config.optimizer_key("optimizer"), name)
    for option, readers in _STATE_OPTIONS.items():
        if re.fullmatch(readers, config.optimizer):
            job.list_unaccounted(
                {config.optimizer_option(option): "its effect on the state's size"}
            )
    if config.accumulates:
        job.put("workload.gradient_accumulation", job.settings.count("gradient_accumulation_steps"))
    key = config.optimizer_option("fused_back_pass")
    if config.is_fused and job.data["workload"]["optimizer"] == "prodigy":
        job.unaccounted.append(f"{key} (this optimizer is counted with all its gradients)")
    elif config.is_fused:
        job.put("phases.train.optimizer.step_in_backward", True)
    elif config.method != "FINE_TUNE" and config.asks_to_fuse:
        job.unaccounted.append(f"{key} (the few gradients that it frees are counted)")
    if config.method == "FINE_TUNE" and not config.window_agrees_on("fused_back_pass"):
        job.assumed.append(f"{key} holds. OneTrainer's window takes optimizer_defaults instead")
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


def _rounded(sides: Sequence[int], step: int) -> list[int]:
    return [max(1, round(side / step)) * step for side in sides]


def _read_sizes(job: Job, config: Config) -> None:
    settings = job.settings
    job.put("workload.batch_size", settings.count("batch_size", 1))
    job.cache_images(at_once=1)
    listed = _listed(job, "concepts", "concept_file_name", "training_concepts/concepts.json")
    source, concepts = listed or (settings, [])
    own = [c for c in concepts if source.flag(f"{c}.image.enable_resolution_override")]
    sizes = [size for c in own for size in _sizes_at(source, f"{c}.image.resolution_override")]
    if not own or len(own) < len(concepts):
        sizes += _sizes_at(settings, "resolution")
    height, width = _rounded(max(sizes, key=math.prod), config.model_type.side_step)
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
        job.assume_short_captions()


def _read_offloading(job: Job, config: Config) -> None:
    denoiser, offloadable = config.model_type.denoiser, config.model_type.offloadable
    if denoiser in offloadable and config.offloads_activations(denoiser):
        if config.model_type.holds_single_blocks_inputs:
            job.unaccounted.append("activation offloading (it frees only the double blocks' share)")
        else:
            job.put(f"phases.train.{denoiser}.offload_activations", True)
    for part in (denoiser, *config.encoders(job.facts)):
        if not config.offload_fraction(part) or not config.is_loaded(part):
            continue
        if part in offloadable:
            _offload(job, config, part)
        elif config.offloads_by_part:
            key = config.offload_key(part)
            job.unaccounted.append(f"{key} (OneTrainer ignores it for this part)")


def _offload(job: Job, config: Config, part: str) -> None:
    key, learns = config.offload_key(part), part in config.offloaded_learners
    if learns and job.data["workload"]["optimizer"] != "adafactor":
        # A streamed block would take its state along, and that is as large as its weights or more.
        job.unaccounted.append(
            f"{key} (all of {part} is counted on the card. OneTrainer moves that share of its "
            "weights, but none of the optimizer's state)"
        )
        return
    blocks = job.facts.blocks.get(part, 0)
    on_card = _ring_blocks(blocks, config.offload_fraction(part))
    if part != config.model_type.denoiser:
        # Each block is on the card once more while the ring fills. A denoiser's step takes more.
        on_card += 1
    counts = {part: max(0, blocks - on_card) + BUFFERS} if blocks else {}
    job.stream(key, counts, with_learners=learns)
    job.adopt(swapping={**job.habits.swapping, part: Swapping(travel=Travel.EXCHANGE)})


def _ring_blocks(blocks: int, fraction: float) -> int:
    """The size of the ring buffer through which all of a part's blocks pass on the card.

    It is in pieces, each with spare room for the largest tensor, which is about a fifth of a block.
    There are enough pieces for that room to be a tenth of the ring, but never more than ten.
    """
    share = round(blocks * (1 - fraction), 6)
    loaded = max(_FEWEST_LOADED_BLOCKS, math.floor(share))
    return loaded + min(_MOST_SPARE_BLOCKS, round(loaded * _SPARE_SHARE))


def _read_sampling(job: Job, config: Config) -> None:
    is_never = job.settings.text("sample_after_unit", "MINUTE").upper() == "NEVER"
    sizes = [] if is_never else _sample_sizes(job, config)
    if not sizes:
        job.never_samples()
        return
    job.sample_in_turn("text_encoder", "unet", "vae")
    *sides, frames = max(sizes, key=math.prod)
    height, width = _rounded(sides, config.model_type.sample_step or config.model_type.side_step)
    job.set_sample_size(height, width, frames if config.type_name == "HUNYUAN_VIDEO" else 1)


def _sample_sizes(job: Job, config: Config) -> list[list[int]]:
    """The height, width and frames of each sample."""
    height, width = config.model_type.sample_size
    listed = _listed(job, "samples", "sample_definition_file_name", "training_samples/samples.json")
    if not listed:
        return [[height, width, 1]]
    source, samples = listed
    if source is job.settings:  # OneTrainer reads these without regard to the model.
        height = width = 512
    defaults = {"height": height, "width": width, "frames": 1}
    return [
        [source.count(f"{sample}.{key}", default) for key, default in defaults.items()]
        for sample in samples
    ]


def _read_what_stays(job: Job, config: Config) -> None:
    """Sampling moves neither the optimizer's state nor the EMA. An omitted encoder never loads."""
    for phase in ("sample", "denoise", "decode"):
        job.put(f"phases.{phase}.optimizer.device", Place.ACCELERATOR)
    if job.data["workload"]["ema"]:
        device = Place.ACCELERATOR if job.settings.text("ema").upper() == "GPU" else Place.HOST
        for phase in ("train", "cache_latents", "cache_text", "sample", "denoise", "decode"):
            job.put(f"phases.{phase}.ema.device", device)
    encoders = config.encoders(job.facts)
    if all(map(config.is_loaded, encoders)):
        return
    flags = job.data["flags"]
    in_training = Place.HOST if flags["unload_text_encoder"] else Place.ACCELERATOR
    usual = {"train": in_training, "cache_text": Place.ACCELERATOR, "sample": Place.ON_DEMAND}
    for phase, device in usual.items():
        states = job.data["phases"].get(phase) or {}
        for name in encoders:
            own = states.get(name, {}).get("device", device)
            job.put(
                f"phases.{phase}.{name}.device", own if config.is_loaded(name) else Place.RELEASED
            )


TRAINER = Trainer("OneTrainer", _claims, _read)
