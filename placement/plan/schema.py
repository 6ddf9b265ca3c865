"""The preset format: every key, its kind and its meaning, and how documents merge."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from placement.formats.position import Position
from placement.plan import quantization
from placement.plan.roles import KNOWN_NAMES, MEMBERS, MODULE_ROLES
from placement.plan.state import SELECTORS, Parallel
from placement.plan.values import (
    Boolean,
    Choice,
    Device,
    Integer,
    Named,
    Names,
    PerComponent,
    PinnedMemory,
    Probability,
    Resolution,
    Section,
    Text,
    as_mapping,
)
from placement.units import DTYPE_NAMES

VERSION = 1
PHASE_NAMES = ("train", "cache_latents", "cache_text", "sample", "denoise", "decode", "unload")
OPTIMIZERS = ("adamw", "adamw8bit", "adamw_bf16", "lion", "adafactor", "prodigy", "sgd")

_DTYPE_ALIASES = {long: short for short, long in DTYPE_NAMES.items()}
_OFF = dict.fromkeys(("none", "no", "false"))
DTYPE = Choice("dtype", tuple(DTYPE_NAMES), {**_DTYPE_ALIASES, "float": "fp32", "half": "fp16"})
_AUTOCAST = Choice(
    "autocast dtype", ("bf16", "fp16"), {"bfloat16": "bf16", "float16": "fp16", **_OFF}
)
_QUANTIZER = Choice(
    "quantisation", (*quantization.LIBRARIES, quantization.NONE), {"float8": quantization.FP8}
)
_PARALLEL = Choice(
    "way to use several cards",
    tuple(way.value for way in Parallel),
    {"ddp": "replicate", "fsdp": "shard", "fsdp2": "shard", **_OFF},
)
_ROLE = Choice(
    "role",
    MODULE_ROLES,
    {"transformer": "unet", "controlnet": "adapter", "refiner": "refiner_unet"},
)

FLAGS = Section(
    "flag",
    {
        "train_unet": (Boolean(), "The UNet or transformer learns."),
        "train_text_encoder": (Boolean(), "The text encoders learn."),
        "cached_latents": (Boolean(), "Images are encoded once, so training needs no VAE."),
        "train_lora": (Boolean(), "Where a flag says to train, only LoRA learns."),
        "train_adapter": (Boolean(), "A ControlNet or other adapter learns."),
        "train_embedding": (Boolean(), "Token embeddings learn."),
        "train_refiner": (Boolean(), "The refiner learns."),
        "unload_text_encoder": (Boolean(), "Captions are encoded once, before training."),
    },
)

WORKLOAD = Section(
    "key",
    {
        "apply": (Boolean(), "The Placer quantises, checkpoints and tiles as is said here."),
        "resolution": (Resolution(), "Pixels: one number, [height, width] or WIDTHxHEIGHT."),
        "frames": (Integer(1, 4096), "Frames per clip, for video models."),
        "control_images": (Integer(0, 64), "Reference images per sample, for edit models."),
        "sample_resolution": (Resolution(), "The size of samples, if not that of training."),
        "sample_frames": (Integer(1, 4096), "Frames per sampled clip, if not as in training."),
        "batch_size": (Integer(1, 4096), "Samples per step on one device."),
        "text_tokens": (Integer(1, 32768), "Tokens per caption."),
        "lora_rank": (Integer(1, 4096), "The rank of the LoRA."),
        "lora_targets": (
            Names("target", ("attention", "all-linear")),
            "The layers that get LoRA: attention, all-linear or endings of layer names.",
        ),
        "lora_dropout": (Probability(), "Above 0, each LoRA layer keeps a mask for backward."),
        "optimizer": (Choice("optimizer", OPTIMIZERS, {"adam": "adamw"}), "The optimizer."),
        "ema": (Boolean(), "A moving average of what learns is kept."),
        "gradient_accumulation": (Integer(1, 65536), "Backward passes per optimizer step."),
        "gradient_checkpointing": (Boolean(), "Blocks are recomputed in backward."),
        "vae_tiling": (Boolean(), "The VAE works on a large image tile by tile."),
        "autocast": (_AUTOCAST, "The dtype of the trainer's autocast."),
        "quantize": (PerComponent(_QUANTIZER), "Components whose linear layers are quantised."),
        "processes": (Integer(1, 65536), "The ranks of the run, each with a card of its own."),
        "processes_per_machine": (Integer(1, 65536), "The ranks that share a machine's RAM."),
        "steps": (Integer(1, 10**12), "The optimizer's steps in the whole run, for its hours."),
    },
)

_PLACES = ("accelerator", "on_demand", "released", "external")
_WAITS = Choice("place to wait", ("cpu", "released"))
_STATE = Section(
    "key",
    {
        "device": (Device(_PLACES), "Where the component lives."),
        "waits": (_WAITS, "Where it is whenever it is off the card."),
        "training": (Boolean(), "Train mode, or eval mode."),
        "trainable": (Names("selector", SELECTORS), "The exact set of parameters that learn."),
        "requires_grad": (Boolean(), "Whether the base weights learn. PEFT adapters stay."),
        "stream_blocks": (Integer(0, 10_000), "Blocks that visit the device only as they run."),
        "disk_blocks": (Integer(0, 10_000), "Streamed blocks that stay in their checkpoint."),
        "stream_trainable": (Boolean(), "Streamed blocks include the weights that learn."),
        "offload_activations": (Boolean(), "What backward needs waits on the host."),
    },
)
_ATTACHED_DEVICE = Device(
    ("accelerator", "external"),
    {"on_demand": "Only a module is called. Remove it to let the state follow, or write cpu."},
)
_EMA_STATE = Section("key", {"device": (_ATTACHED_DEVICE, "Where the state lives in this phase.")})
_OPTIMIZER_STATE = Section(
    "key",
    {
        **_EMA_STATE.fields,
        "step_in_backward": (Boolean(), "Each block is stepped as soon as it has its gradients."),
        "step_on_cpu": (
            Boolean(),
            "The CPU steps streamed weights, so they do not visit the card.",
        ),
    },
)
PHASE = PerComponent(_STATE, {"optimizer": _OPTIMIZER_STATE, "ema": _EMA_STATE})

DOCUMENT = Section(
    "key",
    {
        "version": (Integer(1, VERSION), "The version of this format."),
        "extends": (Text(), "A shipped preset, or a path relative to this file."),
        "description": (Text(may_be_empty=True), "One line about the run."),
        "model": (Text(), "A shipped architecture, a checkpoint, a diffusers folder or a hub id."),
        "model_hint": (Text(), "The architecture of a checkpoint whose shapes fit several."),
        "files": (PerComponent(Text()), "Checkpoints that replace the model's own weights."),
        "device": (Device(("auto",)), "The device that `accelerator` stands for."),
        "parallel": (_PARALLEL, "How several ranks train: replicate, shard or auto."),
        "pinned_memory": (PinnedMemory(), "The most RAM that is pinned: auto, a size or false."),
        "roles": (Named(_ROLE, KNOWN_NAMES), "The role of each component with a name of its own."),
        "flags": (FLAGS, "What is trained and cached. They give the seven standard phases."),
        "dtypes": (
            PerComponent(DTYPE, {"frozen": DTYPE, "trainable": DTYPE}),
            "Casts made once. A component's name or role overrides `frozen`.",
        ),
        "stochastic_rounding": (
            Boolean(),
            "For weights that learn in 16 bits. If omitted, for those that the plan casts.",
        ),
        "workload": (WORKLOAD, "Describes the run, for estimates and for `apply`."),
        "phases": (Named(PHASE, PHASE_NAMES), "States laid over what the flags give."),
    },
)


def parse_phase(value: Any, at: Position) -> dict[str, Any]:
    """Check and clean one phase or preset dict."""
    phase = PHASE.parse(value, at)
    _refuse_two_trainabilities(phase, at)
    return phase


def parse_document(value: Any, at: Position) -> dict[str, Any]:
    """Check and clean one layer of a plan."""
    # The version comes first, since a newer file's keys would only mislead.
    value = {key: item for key, item in as_mapping(value, at).items() if key != "$schema"}
    if (version := value.get("version")) is not None:
        version = Integer(1, 10**9).parse(version, at / "version")
        if version > VERSION:
            cause = f"version {version} is newer than this release, which reads {VERSION}"
            raise (at / "version").error(f"{cause}. Upgrade diffusion-placement.")
    document = DOCUMENT.parse(value, at)
    for name, phase in (document.get("phases") or {}).items():
        _refuse_two_trainabilities(phase or {}, at / "phases" / name)
    for name, role in (document.get("roles") or {}).items():
        if name.lower() in MEMBERS and role not in (None, name):
            raise (at / "roles" / name).error(
                f"{name!r} is a role itself, and cannot be given another. Rename the component."
            )
    return document


def _refuse_two_trainabilities(phase: Mapping[str, Any], at: Position) -> None:
    for key, state in phase.items():
        if state and None not in (state.get("trainable"), state.get("requires_grad")):
            here = at / key
            raise here.error(f"{here.name} has both 'trainable' and 'requires_grad'. Keep one.")


_RIVAL = {"trainable": "requires_grad", "requires_grad": "trainable"}


def merge(
    under: Mapping[str, Any], over: Mapping[str, Any], path: tuple[str, ...] = ()
) -> dict[str, Any]:
    """Mappings merge, lists replace, and null removes. A removed standard phase stays null."""
    merged = dict(under)
    for key, value in over.items():
        if isinstance(value, Mapping):
            merged[key] = merge(merged.get(key) or {}, value, (*path, key))
        elif value is not None or (path == ("phases",) and key in PHASE_NAMES):
            merged[key] = value
            if key in _RIVAL:
                merged.pop(_RIVAL[key], None)
        else:
            merged.pop(key, None)
    return merged
