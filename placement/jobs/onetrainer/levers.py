"""The settings of a OneTrainer job that `fit` may advise changing, cheapest first."""

from __future__ import annotations

from placement.jobs.job import Job
from placement.jobs.onetrainer.config import PLAIN_DTYPES, Config
from placement.search.levers import Price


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
    if not config.offloads_activations(denoiser):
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
    if fine_tunes and config.can_fuse and not config.asks_to_fuse:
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


def _offer_optimizer(job: Job, config: Config) -> None:
    """No 8-bit Adam can step in backward, which a large fine-tune needs."""
    key = config.optimizer_key("optimizer")
    if config.method != "FINE_TUNE":
        if config.optimizer in ("ADAM", "ADAMW"):
            edits = {key: f"{config.optimizer}_8BIT"}
            job.offer("Store the optimizer's state in 8 bits", edits, price=Price.RESULTS)
    elif config.optimizer != "ADAFACTOR":
        # Left over from another optimizer, or null, these would change Adafactor's learning rate.
        options: dict[str, object] = {"relative_step": False, "scale_parameter": False}
        options["fused_back_pass"] = True
        beta1_keys = (config.optimizer_key("beta1"), "optimizer_defaults.adafactor.beta1")
        if any(map(job.settings.is_on, beta1_keys)):  # With it, Adafactor keeps a full moment.
            options["beta1"] = None
        switch = {key: "ADAFACTOR", **config.to_set_options("ADAFACTOR", options)}
        job.offer("Use Adafactor, which keeps almost no state", switch, price=Price.RESULTS)
