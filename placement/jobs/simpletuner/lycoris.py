"""The adapter in the file that a SimpleTuner job's `lycoris_config` names."""

from __future__ import annotations

from collections.abc import Mapping

from placement.errors import quote
from placement.jobs.job import Job
from placement.jobs.settings import Settings, plain_key
from placement.models.adapters import FULL, HUGE_RANK, LOHA, LOKR, LORA, Adapter
from placement.plan.values import Integer

_KINDS = {"lora": LORA, "locon": LORA, "loha": LOHA, "lokr": LOKR, "full": FULL}
# The layers inside the classes of diffusers that a preset usually targets.
_LAYERS = {"Attention": r"attn\d?\.|attention\.", "FeedForward": r"\.net\.|feed_forward\."}
_OVERRIDES = ("apply_preset.module_algo_map", "apply_preset.name_algo_map")
_RANK, _FACTOR = Integer(1, HUGE_RANK), Integer(-1, 10**6)


def read_lycoris(job: Job) -> None:
    file = job.other_file("lycoris_config", "config/lycoris_config.json")
    if file is None:
        job.cannot_size("the adapter is described by lycoris_config, which was not found")
        return
    algo = file.text("algo", "lora").lower()
    overrides = _overrides(file)
    if algo not in _KINDS:
        job.cannot_size(f"LyCORIS' algo {quote(algo)} is not one that is sized")
    elif file.is_on("weight_decompose") or file.is_on("dora_wd"):
        job.cannot_size("lycoris_config makes a DoRA, which is not sized")
    elif any(file.text(f"{each}.algo", algo).lower() != algo for each in overrides):
        job.cannot_size("lycoris_config gives some layers an algo of their own")
    else:
        job.set_adapter(_adapter(job, file, _KINDS[algo], overrides))


def _overrides(file: Settings) -> list[str]:
    """The paths of the options that only some layers have."""
    paths = []
    for key in _OVERRIDES:
        section = file.find(key)[0]
        if isinstance(section, Mapping):
            paths += [f"{key}.{plain_key(name)}" for name in section]
    return paths


def _adapter(job: Job, file: Settings, kind: str, overrides: list[str]) -> Adapter:
    """Where the layers differ, each is counted with the options that make it largest."""
    rank, factor = file.get("linear_dim", _RANK, 4), file.get("factor", _FACTOR, -1)
    ranks = {rank, *(file.get(f"{each}.dim", _RANK, rank) for each in overrides)}
    factors = {factor, *(file.get(f"{each}.factor", _FACTOR, factor) for each in overrides)}
    if len(ranks) > 1 or len(factors) > 1:
        job.assumed.append("every layer has the largest adapter that lycoris_config gives to any")
    is_whole = any(file.flag(f"{each}.full_matrix".lstrip(".")) for each in ("", *overrides))
    rank = HUGE_RANK if kind == LOKR and is_whole else max(ranks)
    return Adapter(
        kind=kind,
        rank=rank,
        conv_rank=rank,
        factor=min((each for each in factors if each > 0), default=-1),
        within=_targeted(file),
        builds_weights=not file.flag("bypass_mode"),
    )


def _targeted(file: Settings) -> str:
    """A pattern for the layers' names. A class that is not known may hold any of them."""
    classes = [file.text(item) for item in file.items("apply_preset.target_module")]
    if file.is_on("apply_preset.target_name") or not set(classes) <= set(_LAYERS):
        return ""
    return "|".join(_LAYERS[name] for name in classes)
