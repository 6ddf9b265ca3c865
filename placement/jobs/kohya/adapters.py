"""What `network_module` and `network_args` train: a LoRA, or one of its relatives."""

from __future__ import annotations

import re
from collections.abc import Mapping

from placement.errors import quote
from placement.jobs.job import Job
from placement.jobs.kohya import common
from placement.models.adapters import FULL, HUGE_RANK, LOHA, LOKR, LORA, Adapter
from placement.plan.values import Integer, Probability

_PLAIN_LORA = r"networks\.(dy)?lora(_\w+)?"
_OWN_KINDS = {"networks.loha": LOHA, "networks.lokr": LOKR}
_LYCORIS_KINDS = {
    **dict.fromkeys(("lora", "locon", "dylora"), LORA),
    **{kind: kind for kind in (LOHA, LOKR, FULL)},
}
# In a UNet, the layers that each of LyCORIS' presets takes, and whether wide convolutions too.
_TRANSFORMERS = r"attentions\."
_PRESETS = {
    "full": ("", True),
    "full-lin": ("", False),
    "attn-mlp": (_TRANSFORMERS, False),
    "unet-transformer-only": (_TRANSFORMERS, False),
    "attn-only": (r"attn\d?\.", False),
}
_OF_NO_WEIGHT = r"loraplus_|verbose|train_t5xxl|.*dropout$|.*alphas?$|.*_lrs?(_|$)"
_READ = ("algo", "preset", "factor", "conv_dim", "full_matrix", "bypass_mode")


def read(job: Job) -> None:
    settings = job.settings
    module = settings.text("network_module").removeprefix("musubi_tuner.")
    options = common.arguments(settings, "network_args")
    job.put("workload.lora_targets", "all-linear")
    job.adopt(drops_inputs=False)
    if dropout := settings.get("network_dropout", Probability()):
        job.put("workload.lora_dropout", dropout)
    if module.startswith("lycoris."):
        _read_lycoris(job, options)
    elif module in _OWN_KINDS:
        job.set_adapter(_adapter(job, _OWN_KINDS[module], options))
    elif not re.fullmatch(_PLAIN_LORA, module):
        job.cannot_size(f"the adapter of network_module {quote(module)} is not one that is sized")
    elif conv_rank := _number(job, options, "conv_dim", 0):
        job.set_adapter(_adapter(job, LORA, options, conv_rank=conv_rank, builds_weights=False))
    else:
        job.put("workload.lora_rank", settings.get("network_dim", common.POSITIVE, 4))
        job.unaccounted.append("which layers get LoRA (every linear one is counted)")
    if names := [n for n in options if n not in _READ and not re.match(_OF_NO_WEIGHT, n)]:
        job.unaccounted.append(f"network_args ({', '.join(names)})")


def _read_lycoris(job: Job, options: Mapping[str, str]) -> None:
    algo, preset = options.get("algo", "lora").lower(), options.get("preset", "full")
    if algo not in _LYCORIS_KINDS:
        job.cannot_size(f"LyCORIS' algo {quote(algo)} is not one that is sized")
        return
    if preset.lower().endswith(".toml"):
        job.cannot_size(
            f"LyCORIS' preset {quote(preset)} may give each layer an adapter of its own"
        )
        return
    if preset not in _PRESETS:
        job.unaccounted.append(f"network_args (the preset {quote(preset)} is counted as full)")
    within, has_convolutions = _PRESETS.get(preset, _PRESETS["full"])
    conv_rank = _number(job, options, "conv_dim", 0) or _rank(job)
    adapter = _adapter(
        job,
        _LYCORIS_KINDS[algo],
        options,
        conv_rank=conv_rank if has_convolutions else 0,
        within=within,
        builds_weights=not _is_true(options, "bypass_mode") or _is_true(options, "dora_wd"),
    )
    job.set_adapter(adapter)


def _adapter(
    job: Job,
    kind: str,
    options: Mapping[str, str],
    conv_rank: int = 0,
    within: str = "",
    builds_weights: bool = True,
) -> Adapter:
    rank = _rank(job)
    if kind == LOKR and _is_true(options, "full_matrix"):
        rank, conv_rank = HUGE_RANK, conv_rank and HUGE_RANK
    return Adapter(
        kind=kind,
        rank=rank,
        conv_rank=conv_rank,
        factor=_number(job, options, "factor", -1),
        within=within,
        builds_weights=builds_weights,
    )


def _rank(job: Job) -> int:
    return int(job.settings.get("network_dim", Integer(1, HUGE_RANK), 4))


def _number(job: Job, options: Mapping[str, str], name: str, default: int) -> int:
    text = options.get(name) or str(default)
    if not re.fullmatch(r"-1|[0-9]{1,12}", text):
        raise common.refuse(
            job, "network_args", f"needs a whole number as {name}, not {quote(text)}"
        )
    return int(text)


def _is_true(options: Mapping[str, str], name: str) -> bool:
    return options.get(name, "false").lower() != "false"
