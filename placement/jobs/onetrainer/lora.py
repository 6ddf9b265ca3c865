"""The adapter that a OneTrainer job trains, and the layers that it is on."""

from __future__ import annotations

import re

from placement.errors import quote
from placement.jobs.job import Job
from placement.jobs.onetrainer.config import Config
from placement.models.adapters import HUGE_RANK, LOKR, LORA, Adapter
from placement.plan.values import Integer, Probability

_EVERY_LINEAR = "all-linear"
_DORA_KEYS = {"LORA": "lora_decompose", "LOKR": "lokr_weight_decompose"}


def read_lora(job: Job, config: Config) -> None:
    settings = job.settings
    filter_key, preset_key = config.layer_filter_keys
    has_preset = settings.text(preset_key, "full") not in ("full", "custom")
    if config.method == "FINE_TUNE" and (has_preset or settings.is_on(filter_key)):
        job.unaccounted.append(f"{filter_key} (every layer is counted as learning)")
    if config.method != "LORA":
        return
    job.put("workload.lora_rank", settings.count("lora_rank", 16))
    job.put("workload.lora_dropout", settings.get("dropout_probability", Probability()) or None)
    job.put("workload.lora_targets", _targets(job, config))
    job.adopt(lora_traced_as=(_EVERY_LINEAR,), drops_inputs=False)
    if has_preset and not settings.is_on(filter_key):
        job.unaccounted.append(f"{preset_key} (only OneTrainer's window makes a filter of it)")
    kind = settings.text("peft_type", "LORA").upper()
    if kind not in _DORA_KEYS:
        job.cannot_size(f"peft_type {quote(kind)} is not an adapter that is sized")
    elif settings.flag(key := _DORA_KEYS[kind]):
        job.cannot_size(f"{key} makes a DoRA, which is not sized")
    elif kind == "LOKR":
        job.set_adapter(_lokr(job, config))
    elif config.model_type.denoiser == "unet":  # A plan's LoRA leaves out the convolutions.
        job.set_adapter(_lora_with_convolutions(job, config))


def _lora_with_convolutions(job: Job, config: Config) -> Adapter:
    rank, within = job.settings.count("lora_rank", 16), _layer_pattern(job, config)
    return Adapter(kind=LORA, rank=rank, conv_rank=rank, within=within, builds_weights=False)


def _lokr(job: Job, config: Config) -> Adapter:
    settings = job.settings
    rank = HUGE_RANK if settings.flag("lokr_full_matrix") else settings.count("lokr_dim", 16)
    return Adapter(
        kind=LOKR,
        rank=rank,
        conv_rank=rank,
        factor=settings.get("lokr_decompose_factor", Integer(-1, 10**6), -1),
        within=_layer_pattern(job, config),
    )


def _targets(job: Job, config: Config) -> str | list[str]:
    """A plan names layers by how their names end, which may take in a few more than the filter."""
    linears = job.facts.linears.get(config.model_type.denoiser, ())
    pattern = _layer_pattern(job, config)
    chosen = [name for name in linears if re.search(pattern, name)]
    # An encoder's LoRA is on all of its layers, and a plan has one list for every component.
    encoder_learns = any(map(config.learns, config.encoders(job.facts)))
    if encoder_learns or len(chosen) in (0, len(linears)):
        return _EVERY_LINEAR
    return _endings(chosen)


def _layer_pattern(job: Job, config: Config) -> str:
    """The filter's items as one regular expression."""
    key = config.layer_filter_keys[0]
    items = [item.strip() for item in job.settings.text(key).split(",")]
    if not job.settings.flag(config.layer_filter_regex_key):
        items = [re.escape(item) for item in items]
    try:
        return re.compile("|".join(items)).pattern
    except re.error as error:
        message = f"{key} has a regular expression that cannot be read: {error.msg}."
        raise config.error(key, message) from None


def _endings(layers: list[str]) -> list[str]:
    """`blocks.3.attn.to_q` ends in `to_q`, and `blocks.3.attn.to_out.0` in `to_out.0`."""
    endings = set()
    for layer in layers:
        parts = layer.split(".")
        endings.add(".".join(parts[-2:]) if parts[-1].isdigit() else parts[-1])
    return sorted(endings)
