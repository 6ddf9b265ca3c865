"""How a SimpleTuner job stores its weights: which are quantised, and which stay in RAM."""

from __future__ import annotations

import math
import re

from placement.errors import quote
from placement.policy.jobs.job import Job
from placement.policy.jobs.levers import Price
from placement.policy.jobs.settings import Edits, Settings
from placement.policy.quantization import FP8, NF4, NONE

BASE = "base_model_precision"
_SWAP = "musubi_blocks_to_swap"
_QUANTISED_AS_LOADED = ("nf4-bnb", "int4-torchao")
_FOUR_BITS = {"quanto": "int4-quanto", "sdnq": "uint4-sdnq"}
# Block swap takes the last blocks. These end in single blocks, which are lighter than the double
# ones before them: how many of each there are, and how many singles a double weighs.
_UNEVEN_BLOCKS = {
    "flux1-dev": (38, 19, 2.4),
    "flux1-kontext": (38, 19, 2.4),
    "chroma": (38, 19, 2),
    "flux2-dev": (48, 8, 2),
    "flux2-klein-4b": (20, 5, 2),
    "flux2-klein-9b": (24, 8, 2),
}
_Z_IMAGE_LAYERS = 30


def precision(settings: Settings, key: str = BASE) -> str:
    """A quantisation, spelt as TYPE-LIBRARY, or "" for none."""
    name = settings.text(key).lower() if settings.is_on(key) else ""
    if name in ("", "no_change"):
        is_implied = key == BASE and settings.says("mixed_precision", "fp8")
        return "fp8-torchao" if is_implied else ""
    if not re.fullmatch(r"[a-z]+[0-9]{1,2}[a-z]*(-int4)?-[a-z]+", name):
        raise settings.find(key)[1].error(
            f"{key} is {quote(name)}. Use no_change, or a type and a library, as in int8-quanto."
        )
    return name


def can_move_gradients(job: Job) -> bool:
    """A plan cannot take gradients off the card under a GradScaler, or under DDP."""
    workload = job.data["workload"]
    return workload.get("autocast") != "fp16" and workload["processes"] == 1


def _learns_whole(job: Job) -> bool:
    flags = job.data["flags"]
    return bool(flags["train_unet"] and not flags["train_lora"])


def _encoder_keys(job: Job) -> dict[str, str]:
    """The setting for each text encoder, which SimpleTuner numbers from 1."""
    names = [name for name in job.facts.blocks if name.startswith("text_encoder")]
    numbered = enumerate(names or ["text_encoder"], start=1)
    return {name: f"text_encoder_{number}_precision" for number, name in numbered}


def _method(job: Job, key: str) -> str:
    name = precision(job.settings, key)
    bits = min(map(int, re.findall(r"[0-9]+", name)), default=16)
    if bits > 8:
        return NONE
    # Every 8-bit type here is a wrapper subclass, which allocates as fp8 does.
    method = NF4 if bits <= 4 else FP8
    if bits != 8 and name != "nf4-bnb":
        job.unaccounted.append(f"{key} ({quote(name)} is counted as {method})")
    return method


def read_quantisation(job: Job) -> None:
    settings, base = job.settings, precision(job.settings)
    if base and _learns_whole(job):
        job.unaccounted.append(f"{BASE} (weights that learn are counted unquantised)")
    elif (method := _method(job, BASE)) != NONE:
        job.put("workload.quantize.unet", method)
        on_card = settings.text("quantize_via", "accelerator") == "accelerator"
        if on_card and base not in _QUANTISED_AS_LOADED:
            job.unaccounted.append(
                "quantize_via (the whole model is first put on the card unquantised. Set it to "
                "cpu if that is more than the card holds)"
            )
    methods = {}
    for name, key in _encoder_keys(job).items():
        own = precision(settings, key)
        if own and base == "nf4-bnb" and own not in _QUANTISED_AS_LOADED:
            job.unaccounted.append(f"{key} (SimpleTuner skips it beside {base})")
        else:
            methods[name] = _method(job, key)
    if set(methods.values()) - {NONE}:
        # `text_encoder` is a role too, so the others have to be named.
        for name in job.facts.members("text_encoder") or methods:
            job.put(f"workload.quantize.{name}", methods.get(name, NONE))


def _percent(settings: Settings, part: str) -> int:
    if not settings.flag("ramtorch"):
        return 0
    if part == "text_encoder" and not settings.flag("ramtorch_text_encoder"):
        return 0
    return min(100, settings.count(f"ramtorch_{part}_percent", 100))


def _swapped(job: Job, family: str | None, count: int) -> int:
    """How many blocks, spread evenly as a plan's are, weigh what the last `count` do."""
    blocks = job.facts.blocks["transformer"]
    count = min(count, _most_swapped(job, family))
    if family not in _UNEVEN_BLOCKS:
        return count
    singles, doubles, ratio = _UNEVEN_BLOCKS[family]
    weight = min(count, singles) + ratio * max(0, count - singles)
    return math.floor(blocks * weight / (singles + ratio * doubles))


def _most_swapped(job: Job, family: str | None) -> int:
    """The first block always stays."""
    if family in _UNEVEN_BLOCKS:
        singles, doubles, _ = _UNEVEN_BLOCKS[family]
        return singles + doubles - 1
    return (_Z_IMAGE_LAYERS if family == "z-image" else job.facts.blocks["transformer"]) - 1


def read_offloading(job: Job, family: str | None) -> None:
    settings, blocks = job.settings, job.facts.blocks
    in_use = [key for key in ("ramtorch", "enable_group_offload") if settings.flag(key)]
    in_use += [_SWAP] if settings.count(_SWAP) else []
    if not in_use:
        return
    key = in_use[0]
    if key == "ramtorch" and len(in_use) > 1:
        raise settings.find(in_use[1])[1].error(
            f"SimpleTuner refuses {in_use[1]} beside ramtorch. Keep one."
        )
    if "transformer" not in blocks:
        job.unaccounted.append(f"{key} (only a known transformer's blocks can be counted in RAM)")
    elif _learns_whole(job) and (key == _SWAP or not can_move_gradients(job)):
        job.unaccounted.append(f"{key} (weights that learn are counted on the card)")
    else:
        count = blocks["transformer"]
        if key == _SWAP:
            count = _swapped(job, family, settings.count(_SWAP))
        elif key == "ramtorch":
            count = count * _percent(settings, "transformer") // 100
        job.stream(key, {"transformer": count}, with_learners=_learns_whole(job))
    if percent := _percent(settings, "text_encoder"):
        names = [name for name in _encoder_keys(job) if name in blocks]
        job.stream("ramtorch_text_encoder", {name: blocks[name] * percent // 100 for name in names})


def _quantised_off_card(job: Job) -> Edits:
    """By default the whole model goes to the card to be quantised."""
    via = job.settings.text("quantize_via", "accelerator")
    return {"quantize_via": "cpu"} if via == "accelerator" else {}


def offer_offloading(job: Job, family: str | None) -> None:
    """SimpleTuner takes one way at a time. The job's own comes first, and then RamTorch."""
    settings, base = job.settings, precision(job.settings)
    if "transformer" not in job.facts.blocks or settings.flag("enable_group_offload"):
        return
    swapped, uses_ramtorch = settings.count(_SWAP), settings.flag("ramtorch")
    via = _quantised_off_card(job) if base and base not in _QUANTISED_AS_LOADED else {}
    what = "Keep part of the model in RAM"
    if swapped and not _learns_whole(job):
        counts = range(swapped + 1, _most_swapped(job, family) + 1)
        job.offer(what, *({_SWAP: count, **via} for count in counts))
    if base in _QUANTISED_AS_LOADED and not uses_ramtorch:
        # RamTorch replaces linear layers, which these have replaced already.
        if not swapped:
            job.offer("Keep the model in RAM", {"enable_group_offload": True})
        return
    turned_on = {"ramtorch": True, **({_SWAP: 0} if swapped else {}), **via}
    now = _percent(settings, "transformer")
    if _percent(settings, "text_encoder") < 100:
        edits = {**turned_on, "ramtorch_text_encoder": True, "ramtorch_transformer_percent": now}
        if settings.has("ramtorch_text_encoder_percent"):
            edits["ramtorch_text_encoder_percent"] = 100
        job.offer("Keep the text encoder in RAM", edits)
    percents = [percent for percent in range(5, 101, 5) if percent > now]
    job.offer(what, *({**turned_on, "ramtorch_transformer_percent": p} for p in percents))


def offer_quantisation(job: Job) -> None:
    settings, base = job.settings, precision(job.settings)
    if settings.is_on("quantization_config") or base in _QUANTISED_AS_LOADED:
        return
    encoders, via = list(_encoder_keys(job).values()), _quantised_off_card(job)
    # One job cannot mix libraries.
    in_use = " ".join(precision(settings, key) for key in (BASE, *encoders))
    library = next((name for name in ("torchao", "sdnq") if name in in_use), "quanto")
    if base and library not in base:
        return
    if not precision(settings, encoders[-1]):
        edits = {encoders[-1]: f"int8-{library}", **via}
        job.offer("Store the text encoder in 8 bits", edits, price=Price.RESULTS)
    if not job.data["flags"]["train_lora"]:
        return
    smaller = {} if base else {8: f"int8-{library}"}
    if library in _FOUR_BITS and job.data["workload"].get("quantize", {}).get("unet") != NF4:
        smaller[4] = _FOUR_BITS[library]
    for bits, name in smaller.items():
        what = f"Store the model in {bits} bits"
        job.offer(what, {BASE: name, **via}, price=Price.RESULTS, quantises_denoiser=True)
