"""How a SimpleTuner job stores its weights: which are quantised, and which stay in RAM."""

from __future__ import annotations

import math
import re
from typing import NamedTuple, NoReturn

from placement.errors import quote
from placement.jobs.job import Job
from placement.jobs.settings import Edits, Settings
from placement.jobs.simpletuner.sizes import family_of
from placement.plan.quantization import FP8, NF4, NONE
from placement.search.levers import Price

BASE = "base_model_precision"
_SWAP = "musubi_blocks_to_swap"
_QUANTIZED_AS_LOADED = ("nf4-bnb", "int4-torchao")
# By default the whole model goes to the card to be quantised.
_OFF_CARD: Edits = {"quantize_via": "cpu"}
_PRECISION = r"(u?int|fp|nf)[0-9]{1,2}[a-z]*(-int4)?-[a-z]+"
# The libraries that diffusers can apply as it loads, which SimpleTuner calls `pipeline`.
_PIPELINE_LIBRARIES = ("quanto", "torchao", "bnb")
_LIBRARIES = (*_PIPELINE_LIBRARIES, "sdnq", "native", "transformerengine")
_FOUR_BITS = {"quanto": "int4-quanto", "sdnq": "uint4-sdnq"}
# What SimpleTuner has quanto skip in these families. It is a third of the weights or more.
_SKIPPED_BY_QUANTO = {"wan": "the feed-forward layers", "sd3": "the modulation layers"}


class _Stack(NamedTuple):
    """A transformer of double blocks, and then lighter single ones."""

    doubles: int
    singles: int
    double_weight: float
    """In single blocks."""
    linears_per_double: int
    linears_per_single: int

    def share(self, doubles: float, singles: float) -> float:
        """The part of the whole weight that so many blocks have."""
        whole = self.doubles * self.double_weight + self.singles
        return (doubles * self.double_weight + singles) / whole


_STACKS = {
    "flux1-dev": _Stack(19, 38, 2.4, 14, 6),
    "flux1-kontext": _Stack(19, 38, 2.4, 14, 6),
    "chroma": _Stack(19, 38, 2, 12, 5),
    "flux2-dev": _Stack(8, 48, 2, 12, 2),
    "flux2-klein-4b": _Stack(5, 20, 2, 12, 2),
    "flux2-klein-9b": _Stack(8, 24, 2, 12, 2),
}
# A plan counts further blocks in these, which block swap does not reach.
_MAIN_BLOCKS = {"z-image": 30, "krea2": 28}


def precision(settings: Settings, key: str = BASE) -> str:
    """A quantisation, spelt as TYPE-LIBRARY, or "" for none."""
    if not settings.is_on(key) or settings.says(key, "no_change"):
        return ""
    name = settings.text(key).lower()
    if not re.fullmatch(_PRECISION, name) or _library(name) not in _LIBRARIES:
        raise settings.find(key)[1].error(
            f"{key} is {quote(name)}. Use no_change, or a type and a library, as in int8-quanto."
        )
    return name


def _library(name: str) -> str:
    return name.rpartition("-")[2]


def can_move_gradients(job: Job) -> bool:
    """A plan cannot take gradients off the card under a GradScaler, or under DDP."""
    workload = job.data["workload"]
    return bool(workload.get("autocast") != "fp16" and workload["processes"] == 1)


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
    # Transformer Engine multiplies in fp8, and keeps the weights as they were.
    if bits > 8 or _library(name) == "transformerengine":
        return NONE
    if key == BASE and (skipped := _skipped_by_quanto(job.settings)):
        job.unaccounted.append(
            f"{key} (quanto skips {skipped} of this model, so it is counted at "
            f"{8 if bits <= 4 else 16} bits)"
        )
        return FP8 if bits <= 4 else NONE
    # Every 8-bit type here is a wrapper subclass, which allocates as fp8 does.
    method = NF4 if bits <= 4 else FP8
    if bits != 8 and name != "nf4-bnb":
        job.unaccounted.append(f"{key} ({quote(name)} is counted as {method})")
    return method


def _skipped_by_quanto(settings: Settings) -> str:
    if _library(precision(settings)) != "quanto" or settings.says("quantize_via", "pipeline"):
        return ""
    return _SKIPPED_BY_QUANTO.get(family_of(settings), "")


def read_quantization(job: Job) -> None:
    _refuse_clashes(job)
    _quantize_denoiser(job)
    _quantize_encoders(job)


def _refuse_clashes(job: Job) -> None:
    """Refuse what SimpleTuner does. That also keeps `fit` from advising it."""
    settings, base = job.settings, precision(job.settings)

    def refuse(key: str, beside: str) -> NoReturn:
        raise settings.find(key)[1].error(
            f"SimpleTuner refuses {key} {quote(precision(settings, key))} beside {beside}. "
            "Change one."
        )

    is_excused = settings.is_on("controlnet") or settings.is_on("i_know_what_i_am_doing")
    if base and _learns_whole(job) and not is_excused:
        refuse(BASE, "model_type 'full'")
    if base not in ("", "fp8-torchao") and settings.says("mixed_precision", "fp8"):
        refuse(BASE, "mixed_precision 'fp8'")
    earlier: dict[str, str] = {}
    for key in (BASE, *_encoder_keys(job).values()):
        name = precision(settings, key)
        library = _library(name)
        if name and library not in _PIPELINE_LIBRARIES:
            if settings.says("quantize_via", "pipeline"):
                refuse(key, "quantize_via 'pipeline'")
            if _library(base) in _PIPELINE_LIBRARIES:
                refuse(key, quote(base))
        rival = {"quanto": "torchao", "torchao": "quanto"}.get(library, "")
        if rival in earlier:
            refuse(key, quote(earlier[rival]))
        if name and not (key == BASE and name in _QUANTIZED_AS_LOADED):
            earlier[library] = name


def _quantize_denoiser(job: Job) -> None:
    settings, base = job.settings, precision(job.settings)
    if settings.text("pretrained_model_name_or_path").endswith(".gguf"):
        job.unaccounted.append("pretrained_model_name_or_path (the GGUF file's own quantisation)")
    if not base:
        return
    if _learns_whole(job):
        job.unaccounted.append(f"{BASE} (weights that learn are counted unquantised)")
    elif (method := _method(job, BASE)) != NONE:
        job.put("workload.quantize.unet", method)
        on_card = settings.text("quantize_via", "accelerator") == "accelerator"
        if on_card and base not in _QUANTIZED_AS_LOADED:
            job.unaccounted.append(
                "quantize_via (the whole model is first put on the card unquantised. Set it to "
                "cpu if that is more than the card holds)"
            )


def _quantize_encoders(job: Job) -> None:
    methods = {}
    for name, key in _encoder_keys(job).items():
        if cause := _why_skipped(job.settings, key):
            job.unaccounted.append(f"{key} (SimpleTuner skips it beside {cause})")
        else:
            methods[name] = _method(job, key)
    if set(methods.values()) - {NONE}:
        # `text_encoder` is a role too, so the others have to be named.
        for name in job.facts.members("text_encoder") or methods:
            job.put(f"workload.quantize.{name}", methods.get(name, NONE))


def _why_skipped(settings: Settings, key: str) -> str:
    """The setting that keeps a text encoder from being quantised after it is loaded, if any."""
    name, base = precision(settings, key), precision(settings)
    if not name or name in _QUANTIZED_AS_LOADED or settings.says("quantize_via", "pipeline"):
        return ""
    if base in _QUANTIZED_AS_LOADED:
        return base
    return "ramtorch_text_encoder" if _percent(settings, "text_encoder") else ""


def _percent(settings: Settings, part: str) -> int:
    if not settings.flag("ramtorch"):
        return 0
    if part == "text_encoder" and not settings.flag("ramtorch_text_encoder"):
        return 0
    return min(100, settings.count(f"ramtorch_{part}_percent", 100))


# A plan's blocks are spread evenly, so these two give the count that weighs as much as the job's.


def _swapped(job: Job, family: str | None) -> int:
    """Block swap takes the last blocks."""
    count = min(job.settings.count(_SWAP), _most_swapped(job, family))
    if family not in _STACKS:
        return count
    stack = _STACKS[family]
    singles = min(count, stack.singles)
    return math.floor(job.facts.blocks["transformer"] * stack.share(count - singles, singles))


def _in_ramtorch(job: Job, family: str | None) -> int:
    """RamTorch takes the first linear layers, by their number and not by their size."""
    blocks, percent = job.facts.blocks["transformer"], _percent(job.settings, "transformer")
    if family not in _STACKS:
        return blocks * percent // 100
    stack = _STACKS[family]
    in_doubles = stack.doubles * stack.linears_per_double
    in_singles = stack.singles * stack.linears_per_single
    taken = (in_doubles + in_singles) * percent / 100
    doubles = min(taken, in_doubles) / stack.linears_per_double
    singles = max(0, taken - in_doubles) / stack.linears_per_single
    return math.floor(blocks * stack.share(doubles, singles))


def _most_swapped(job: Job, family: str | None) -> int:
    """The first block always stays."""
    if family in _STACKS:
        return _STACKS[family].doubles + _STACKS[family].singles - 1
    return _MAIN_BLOCKS.get(family or "", job.facts.blocks["transformer"]) - 1


def read_offloading(job: Job, family: str | None) -> None:
    settings, blocks = job.settings, job.facts.blocks
    in_use = [key for key in ("ramtorch", "enable_group_offload") if settings.flag(key)]
    if settings.count(_SWAP):
        in_use.append(_SWAP)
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
            count = _swapped(job, family)
        elif key == "ramtorch":
            count = _in_ramtorch(job, family)
        job.stream(key, {"transformer": count}, with_learners=_learns_whole(job))
    if percent := _percent(settings, "text_encoder"):
        names = [name for name in _encoder_keys(job) if name in blocks]
        job.stream("ramtorch_text_encoder", {name: blocks[name] * percent // 100 for name in names})


def offer_offloading(job: Job, family: str | None) -> None:
    """SimpleTuner takes one way at a time. The job's own comes first, and then RamTorch."""
    settings, base = job.settings, precision(job.settings)
    if "transformer" not in job.facts.blocks or settings.flag("enable_group_offload"):
        return
    swapped, uses_ramtorch = settings.count(_SWAP), settings.flag("ramtorch")
    via = _OFF_CARD if base and base not in _QUANTIZED_AS_LOADED else {}
    what = "Keep part of the model in RAM"
    if swapped and not _learns_whole(job):
        counts = range(swapped + 1, _most_swapped(job, family) + 1)
        job.offer(what, *({_SWAP: count, **via} for count in counts))
    if base in _QUANTIZED_AS_LOADED and not uses_ramtorch:
        # RamTorch replaces linear layers, which these have replaced already.
        if not swapped:
            job.offer("Keep the model in RAM", {"enable_group_offload": True})
        return
    turned_on = {"ramtorch": True, **via}
    if swapped:
        turned_on[_SWAP] = 0
    now = _percent(settings, "transformer")
    if _percent(settings, "text_encoder") < 100:
        edits = {**turned_on, "ramtorch_text_encoder": True, "ramtorch_transformer_percent": now}
        if settings.has("ramtorch_text_encoder_percent"):
            edits["ramtorch_text_encoder_percent"] = 100
        job.offer("Keep the text encoder in RAM", edits)
    percents = [percent for percent in range(5, 101, 5) if percent > now]
    job.offer(what, *({**turned_on, "ramtorch_transformer_percent": p} for p in percents))


def offer_quantization(job: Job) -> None:
    settings, base = job.settings, precision(job.settings)
    if settings.is_on("quantization_config") or base in _QUANTIZED_AS_LOADED:
        return
    library = _library_to_offer(job)
    largest_encoder = list(_encoder_keys(job).values())[-1]
    if not precision(settings, largest_encoder):
        edits = {largest_encoder: f"int8-{library}", **_OFF_CARD}
        job.offer("Store the text encoder in 8 bits", edits, price=Price.RESULTS)
    if not job.data["flags"]["train_lora"]:
        return
    method = job.data["workload"].get("quantize", {}).get("unet")
    smaller = {}
    if method is None:
        smaller[8] = "fp8-torchao" if settings.says("mixed_precision", "fp8") else f"int8-{library}"
    if method != NF4 and library in _FOUR_BITS:
        smaller[4] = _FOUR_BITS[library]
    for bits, name in smaller.items():
        what = f"Store the model in {bits} bits"
        job.offer(what, {BASE: name, **_OFF_CARD}, price=Price.RESULTS, quantizes_denoiser=True)


def _library_to_offer(job: Job) -> str:
    """The job's own if it can be, since most do not mix."""
    settings = job.settings
    in_use = {_library(precision(settings, key)) for key in (BASE, *_encoder_keys(job).values())}
    for library in ("sdnq", "torchao"):
        if library in in_use:
            return library
    if family_of(settings) in _SKIPPED_BY_QUANTO or settings.says("mixed_precision", "fp8"):
        return "torchao"
    return "quanto"
