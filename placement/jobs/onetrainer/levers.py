"""The settings of a OneTrainer job that `fit` may advise changing, cheapest first."""

from __future__ import annotations

from placement.jobs.job import Job
from placement.jobs.onetrainer.config import PLAIN_DTYPES, Config
from placement.search.levers import Price

# Adafactor reads these too. With Adam's beta1 it keeps a full moment, Adam's eps is far too large
# for it, and it refuses warmup_init without relative_step.
_LEFT_OVER = {"beta1": None, "eps": 1e-30, "warmup_init": False}


def offer_levers(job: Job, config: Config) -> None:
    _offer_slower_ways(job, config)
    _offer_smaller_numbers(job, config)


def _offer_slower_ways(job: Job, config: Config) -> None:
    denoiser = config.model_type.denoiser
    if not job.data["flags"]["cached_latents"]:
        job.offer("Encode the images and captions once, before training", {"latent_caching": True})
    if not config.checkpoints(denoiser):
        job.offer("Recompute instead of remembering", config.to_checkpoint(denoiser))
    if job.settings.says("ema", "GPU"):
        job.offer("Keep the moving average in RAM", {"ema": "CPU"})
    if not config.can_offload:
        return
    parts = config.model_type.offloadable if config.offloads_by_part else [denoiser]
    for part in filter(config.is_loaded, reversed(parts)):
        shares = [n / 100 for n in range(5, 101, 5) if n / 100 > config.offload_fraction(part)]
        noun = "model" if part == denoiser else "text encoder"
        job.offer(f"Keep part of the {noun} in RAM", *(config.to_offload(part, s) for s in shares))
    is_of_use = not config.model_type.holds_single_blocks_inputs
    if is_of_use and not config.offloads_activations(denoiser):
        job.offer("Keep what backward needs in RAM", config.to_offload_activations(denoiser))


def _offer_smaller_numbers(job: Job, config: Config) -> None:
    model_type, fine_tunes = config.model_type, config.method == "FINE_TUNE"
    denoiser = model_type.denoiser
    parts = [part for part in (denoiser, *config.encoders(job.facts)) if config.is_loaded(part)]

    def offer_type(what: str, names: list[str], weight_type: str) -> None:
        if edits := {config.key(name, "weight_dtype"): weight_type for name in names}:
            quantizes = denoiser in names and weight_type not in PLAIN_DTYPES
            job.offer(what, edits, price=Price.RESULTS, quantizes_denoiser=quantizes)

    wide = [part for part in parts if PLAIN_DTYPES.get(config.weight_type(part)) == "fp32"]
    is_fp16 = config.plain_dtype("train_dtype", "FLOAT_16") == "fp16" and not fine_tunes
    offer_type("Store the weights in 16 bits", wide, "FLOAT_16" if is_fp16 else "BFLOAT_16")
    if fine_tunes and config.can_fuse and not config.asks_to_fuse and _may_fuse(config):
        options = {"fused_back_pass": True, **dict.fromkeys(config.rivals_of_fusing, False)}
        edits = config.to_set_options(config.optimizer, options)
        what = "Update each layer as soon as it has its gradients (Fused Back Pass)"
        job.offer(what, edits, price=Price.RESULTS)  # Each tensor is then clipped by itself.
    frozen = [part for part in parts if not (fine_tunes and config.learns(part))]
    plain = [part for part in frozen if config.weight_type(part) in PLAIN_DTYPES]
    large = [name for name in model_type.large_encoders if name in plain]
    offer_type("Store the text encoder in 8 bits", large, "FLOAT_8")
    if denoiser in plain:
        offer_type("Store the model in 8 bits", [denoiser], "FLOAT_8")
    if denoiser in frozen and not config.weight_type(denoiser).startswith(("NFLOAT_4", "GGUF")):
        offer_type("Store the model in 4 bits", [denoiser], "NFLOAT_4")
    _offer_optimizer(job, config)
    if job.data["phases"]["sample"] is not None:
        job.offer("Make no samples", {"sample_after_unit": "NEVER"}, price=Price.SAMPLES)


def _may_fuse(config: Config) -> bool:
    """On several cards it cannot be sized, and OneTrainer may refuse it."""
    return config.cards == 1 and not config.reduces_after_backward


def _offer_optimizer(job: Job, config: Config) -> None:
    """No 8-bit Adam can step in backward, which a large fine-tune needs."""
    options: dict[str, object]
    if config.method != "FINE_TUNE" and config.optimizer in ("ADAM", "ADAMW", "ADAM_8BIT"):
        what, optimizer = "Store the optimizer's state in 8 bits", "ADAMW_8BIT"
        options = {"block_wise": True}  # The command line has it off, and bf16 then fails.
        has_decay = job.settings.is_on(config.optimizer_option("weight_decay"))
        if config.optimizer != "ADAMW" and not has_decay:
            options["weight_decay"] = 0.0  # AdamW's own default is 0.01.
    elif config.method == "FINE_TUNE" and config.optimizer != "ADAFACTOR":
        what, optimizer = "Use Adafactor, which keeps almost no state", "ADAFACTOR"
        options = _adafactor_options(job, config)
    else:
        return
    edits = {config.optimizer_key("optimizer"): optimizer}
    job.offer(what, {**edits, **config.to_set_options(optimizer, options)}, price=Price.RESULTS)


def _adafactor_options(job: Job, config: Config) -> dict[str, object]:
    # Left over from another optimizer, or null, these would change Adafactor's learning rate.
    options: dict[str, object] = {"relative_step": False, "scale_parameter": False}
    options["fused_back_pass"] = _may_fuse(config)
    for name, value in _LEFT_OVER.items():
        keys = (config.optimizer_key(name), f"optimizer_defaults.adafactor.{name}")
        if any(map(job.settings.is_on, keys)):
            options[name] = value
    return options
