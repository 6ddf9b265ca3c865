"""How an ai-toolkit job stores its weights: which are quantised, and which stay in RAM."""

from __future__ import annotations

import re

from placement.errors import quote
from placement.estimate.habits import Swapping, Travel, Unpacker
from placement.jobs.job import Job
from placement.jobs.settings import Settings
from placement.plan.quantization import FP8, NF4
from placement.plan.state import Place
from placement.plan.streaming import choose_blocks
from placement.plan.values import FRACTION
from placement.search.levers import Price

# Each architecture loads itself, so what a setting does depends on it. These are their prefixes.
_NEVER_QUANTIZED = ("sd1", "sd2", "sdxl", "ssd", "vega", "pixart", "auraflow")
_NEVER_OFFLOADED = (*_NEVER_QUANTIZED, "sd3", "flux_kontext", "chroma", "flex", "lumina2")
TILED_BY_LOW_VRAM = ("wan", "qwen_image", "krea2")
_TIED_HEADS = ("zimage", "flux2_klein_4b", "krea2")
_ENCODER_PINNED_FIRST = ("zimage", "qwen_image")
# The one encoder that these quantise. They use `qtype` for it, whatever `qtype_te` says.
_LARGE_ENCODER = {
    "sd3": "text_encoder_3",
    "flux": "text_encoder_2",
    "flux_kontext": "text_encoder_2",
    "flux2": "text_encoder",
    "chroma": "text_encoder",
    **dict.fromkeys(("wan21", "wan22_14b", "wan22_14b_i2v", "wan22_5b"), "text_encoder"),
}
_EXACT_QTYPES = ("qfloat8", "float8", "qint8", "int8")


def read_quantization(job: Job, arch: str) -> None:
    settings = job.settings
    if arch.startswith(_NEVER_QUANTIZED):
        job.list_unaccounted({"model.quantize": "ai-toolkit does not quantise this model"})
        return
    # optimum-quanto casts a layer, and then scales that copy.
    job.adopt(
        unpacked_copies=2, unpacker=Unpacker.CAST, adds_language_head=arch.startswith(_TIED_HEADS)
    )
    if quantize := settings.flag("model.quantize"):
        job.put("workload.quantize.unet", _method(job, "model.qtype"))
    if quantize if arch == "sd3" else settings.flag("model.quantize_te", quantize):
        key = "model.qtype" if arch in _LARGE_ENCODER else "model.qtype_te"
        job.put(f"workload.quantize.{_LARGE_ENCODER.get(arch, 'text_encoder')}", _method(job, key))


def _method(job: Job, key: str) -> str:
    qtype, _, adapter = job.settings.text(key, "qfloat8").lower().partition("|")
    # Every 8-bit type here is a wrapper subclass, which allocates as fp8 does.
    method = NF4 if re.search(r"(?<![\dm])[1-4]$|bitnet", qtype) else FP8
    if qtype not in _EXACT_QTYPES:
        job.unaccounted.append(f"{key} ({quote(qtype)} is counted as {method})")
    if adapter:
        job.unaccounted.append(f"{key} (the accuracy recovery adapter, a small LoRA)")
    return method


def _can_offload(arch: str) -> bool:
    return arch != "flux" and not arch.startswith(_NEVER_OFFLOADED)


def _offloads(settings: Settings) -> bool:
    return settings.flag("model.layer_offloading", settings.flag("model.auto_memory"))


def read_offloading(job: Job, arch: str) -> None:
    """It picks that share of the layers at random. The same share of the blocks weighs as much."""
    settings, flags = job.settings, job.data["flags"]
    if arch.startswith("wan22_14b") and settings.flag("model.low_vram"):
        job.put("phases.train.unet.device", Place.ON_DEMAND)
    if not _offloads(settings):
        return
    if not _can_offload(arch):
        job.unaccounted.append("model.layer_offloading (ai-toolkit ignores it for this model)")
        return
    for role, part in (("unet", "transformer"), ("text_encoder", "text_encoder")):
        share = settings.get(f"model.layer_offloading_{part}_percent", FRACTION, 1.0)
        names = [name for name in job.facts.members(role) if name.startswith(part)]
        pins_first = role == "text_encoder" and arch.startswith(_ENCODER_PINNED_FIRST)
        ways = {
            name: Swapping(
                blocks=_spread(name, share, job.facts.blocks[name]),
                travel=Travel.BY_LAYER,
                is_random=True,
                pinned_from="load",
                pins_unquantized=pins_first,
            )
            for name in names
        }
        learns = flags[f"train_{role}"] and not flags["train_lora"]
        job.swap("model.layer_offloading", ways, with_learners=learns)


def _spread(name: str, share: float, blocks: int) -> tuple[int, ...]:
    return tuple(choose_blocks(name, round(share * blocks), [1] * blocks)) if blocks else ()


def offer_savings(job: Job, arch: str) -> None:
    flags = job.data["flags"]
    if arch.startswith(TILED_BY_LOW_VRAM):
        what = "Keep less on the card, and decode samples in tiles"
        job.offer(what, {"model.low_vram": True})
    elif arch not in ("flux_kontext", "chroma") and not arch.startswith(_NEVER_QUANTIZED):
        job.offer("Keep less on the card while the model loads", {"model.low_vram": True})
    if _can_offload(arch):
        _offer_offloading(job)
    if not arch.startswith(_NEVER_QUANTIZED):
        if arch != "sd3" and not (flags["train_text_encoder"] or flags["train_embedding"]):
            edits = {"model.quantize_te": True}
            job.offer("Store the text encoder in 8 bits", edits, price=Price.RESULTS)
        if flags["train_lora"]:
            for bits, more in (("8", {}), ("4", {"model.qtype": "uint4"})):
                both = " and any quantised text encoder" if more and arch in _LARGE_ENCODER else ""
                job.offer(
                    f"Store the model{both} in {bits} bits",
                    {"model.quantize": True, **more},
                    price=Price.RESULTS,
                    quantizes_denoiser=True,
                )


def _offer_offloading(job: Job) -> None:
    """The encoder goes first, as cached captions need it only once. Each share is 1 unless set."""
    settings = job.settings
    for part, noun in (("text_encoder", "text encoder"), ("transformer", "model")):
        key = f"model.layer_offloading_{part}_percent"
        edits: dict[str, object] = {"model.layer_offloading": True}
        if _offloads(settings):
            now = settings.get(key, FRACTION, 1.0)
        else:
            now, edits["model.layer_offloading_transformer_percent"] = 0, 0
        shares = [percent / 100 for percent in range(5, 101, 5) if percent / 100 > now]
        job.offer(f"Keep part of the {noun} in RAM", *({**edits, key: share} for share in shares))
