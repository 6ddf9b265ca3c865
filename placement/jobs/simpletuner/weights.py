"""How a SimpleTuner job stores its weights: which are quantised, and which stay in RAM."""

from __future__ import annotations

import itertools
import re
from typing import NoReturn

from placement.errors import quote
from placement.estimate.habits import Form, Moment, Swapping, Travel, Unpacker
from placement.jobs.job import Job
from placement.jobs.settings import Edits, Settings
from placement.jobs.simpletuner.sizes import family_of
from placement.plan.quantization import FP8, NF4, NONE
from placement.search.levers import Price

BASE = "base_model_precision"
_SWAP = "musubi_blocks_to_swap"
_HAS_LANGUAGE_HEAD = ("z_image", "qwen_image", "flux2")
_CANNOT_SWAP = ("z_image", "chroma", "sd3")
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
# The linear layers in a double block and in a single one.
_LINEARS = {"flux": (14, 6), "chroma": (12, 5), "flux2": (12, 2)}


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
    job.cast_8_bits()
    if precision(job.settings) == "fp8-torchao":
        job.adopt(unpacker=Unpacker.FP8_PRODUCTS)
    job.adopt(adds_language_head=family_of(job.settings) == "z_image")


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
    if _keeps_gguf(job):
        job.keep_packed()
        if base:
            job.unaccounted.append(f"{BASE} (SimpleTuner ignores it for a GGUF file)")
        return
    if settings.text("pretrained_model_name_or_path").endswith(".gguf"):
        job.unaccounted.append("pretrained_model_name_or_path (the GGUF file's own quantisation)")
    if not base:
        return
    if _learns_whole(job):
        job.unaccounted.append(f"{BASE} (weights that learn are counted unquantised)")
    elif (method := _method(job, BASE)) != NONE:
        job.put("workload.quantize.unet", method)
        if _quantizes_on_card(settings):
            job.adopt(loading=(Moment(on_card=(("unet", Form.WHOLE),)),))
        else:
            job.adopt(loading=(Moment(in_ram=(("unet", Form.QUANTIZED),)),))


def _keeps_gguf(job: Job) -> bool:
    return job.weights.is_gguf and job.storage is not None


def _quantizes_on_card(settings: Settings) -> bool:
    is_default = settings.text("quantize_via", "accelerator") == "accelerator"
    return is_default and precision(settings) not in ("", *_QUANTIZED_AS_LOADED)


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


def _ramtorch(job: Job) -> Swapping:
    """After each layer it fetches the next one of a forward pass, even in backward.

    That strands one layer for each of FLUX's blocks, and three for each of Z-Image's, which is the
    most that has been seen. It pins only weights that are not quantised.
    """
    blocks = _in_ramtorch(job)
    return Swapping(
        travel=Travel.BY_LAYER,
        is_pageable=bool(precision(job.settings)),
        blocks=blocks,
        buffers=blocks[:1],
        stale_share=1 / 5 if family_of(job.settings) == "flux" else 1 / 3,
        pinned_from=None if precision(job.settings) else "train",
    )


def _in_ramtorch(job: Job) -> tuple[int, ...]:
    """RamTorch takes the first linear layers, by their number and not by their size."""
    double, single = _LINEARS.get(family_of(job.settings), (1, 1))
    singles = job.facts.block_lists["transformer"].get("single_transformer_blocks", ())
    blocks = range(job.facts.blocks["transformer"])
    linears = [single if block in singles else double for block in blocks]
    taken = sum(linears) * _percent(job.settings, "transformer") / 100
    so_far = itertools.accumulate(linears)
    return tuple(block for block, total in zip(blocks, so_far, strict=True) if total <= taken)


def read_offloading(job: Job) -> None:
    settings, blocks = job.settings, job.facts.blocks
    if settings.flag("ramtorch"):
        _refuse_beside_ramtorch(settings)
    if settings.count(_SWAP):
        job.unaccounted.append(f"{_SWAP} ({_why_swapping_fails(settings)}. Use ramtorch)")
    key = "ramtorch" if settings.flag("ramtorch") else "enable_group_offload"
    if not settings.flag(key):
        return
    if "transformer" not in blocks:
        job.unaccounted.append(f"{key} (only a known transformer's blocks can be counted in RAM)")
    elif _learns_whole(job) and not can_move_gradients(job):
        job.unaccounted.append(f"{key} (weights that learn are counted on the card)")
    elif key == "ramtorch":
        job.swap(key, {"transformer": _ramtorch(job)}, with_learners=_learns_whole(job))
    else:
        job.stream(key, {"transformer": blocks["transformer"]}, with_learners=_learns_whole(job))
    if encoders_in_ramtorch(settings):
        names = [name for name in _encoder_keys(job) if name in blocks]
        job.swap("ramtorch_text_encoder", {name: _encoder_ramtorch(job, name) for name in names})


def encoders_in_ramtorch(settings: Settings) -> bool:
    return _percent(settings, "text_encoder") > 0


def _encoder_ramtorch(job: Job, name: str) -> Swapping:
    """A head is the last layer. It is fetched twice, widened to fp32, and narrowed again."""
    percent = _percent(job.settings, "text_encoder")
    moves_head = percent == 100 and family_of(job.settings) in _HAS_LANGUAGE_HEAD
    return Swapping(
        travel=Travel.BY_LAYER,
        blocks=tuple(range(job.facts.blocks[name] * percent // 100)),
        head_copies=5 if moves_head else 0,
        pinned_from="load",
    )


def _refuse_beside_ramtorch(settings: Settings) -> None:
    for key in ("enable_group_offload", _SWAP):
        if settings.is_on(key):
            message = f"SimpleTuner refuses {key} beside ramtorch. Keep one."
            raise settings.find(key)[1].error(message)


def _why_swapping_fails(settings: Settings) -> str:
    if family_of(settings) in _CANNOT_SWAP:
        return "SimpleTuner never fetches this model's swapped blocks, and crashes"
    return "it takes RAM and saves nothing, as backward leaves every block on the card"


def offer_offloading(job: Job) -> None:
    """SimpleTuner takes one way at a time."""
    settings, base = job.settings, precision(job.settings)
    if "transformer" not in job.facts.blocks or settings.flag("enable_group_offload"):
        return
    swapped, uses_ramtorch = settings.count(_SWAP), settings.flag("ramtorch")
    # Even an encoder's precision sends the whole denoiser to where the quantising is done.
    precisions = {precision(settings, key) for key in (BASE, *_encoder_keys(job).values())}
    via = _OFF_CARD if precisions - {"", *_QUANTIZED_AS_LOADED} else {}
    if base in _QUANTIZED_AS_LOADED and not uses_ramtorch:
        # RamTorch replaces linear layers, which these have replaced already. Group offloading
        # leaves their scales behind in RAM, and crashes.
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
    steps = [{**turned_on, "ramtorch_transformer_percent": percent} for percent in percents]
    job.offer("Keep part of the model in RAM", *steps)


def offer_quantization(job: Job) -> None:
    settings, base = job.settings, precision(job.settings)
    if settings.is_on("quantization_config") or base in _QUANTIZED_AS_LOADED:
        return
    if _quantizes_on_card(settings):
        job.offer("Quantise the model before it comes to the card", _OFF_CARD)
    library = _library_to_offer(job)
    largest_encoder = list(_encoder_keys(job).values())[-1]
    if not precision(settings, largest_encoder):
        edits = {largest_encoder: f"int8-{library}", **_OFF_CARD}
        job.offer("Store the text encoder in 8 bits", edits, price=Price.RESULTS)
    if not job.data["flags"]["train_lora"] or _keeps_gguf(job):
        return
    method = job.data["workload"].get("quantize", {}).get("unet")
    smaller = {}
    if method is None:
        smaller[8] = "fp8-torchao" if settings.says("mixed_precision", "fp8") else f"int8-{library}"
    if method != NF4 and library in _FOUR_BITS:
        smaller[4] = _FOUR_BITS[library]
    for bits, name in smaller.items():
        what = f"Store the model in {bits} bits"
        if name == "int4-quanto":
            what += " (quanto compiles its kernels, so this needs the CUDA toolkit)"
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
