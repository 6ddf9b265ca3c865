"""Training flags, and the named rules that turn them into a preset dict."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import attrs

from placement.plan.state import Place

PhaseDict = dict[str, dict[str, Any]]
"""One phase as plain data. The manual calls it a preset dict."""


@attrs.frozen(kw_only=True)
class Flags:
    """What a run trains and caches."""

    train_unet: bool = False
    train_text_encoder: bool = False
    cached_latents: bool = False
    train_lora: bool = False
    train_adapter: bool = False
    train_embedding: bool = False
    train_refiner: bool = False
    unload_text_encoder: bool = False


@attrs.frozen
class Rule:
    """Settings that apply when every flag in `when` is set and none in `unless` is."""

    name: str
    when: tuple[str, ...]
    sets: Mapping[str, Mapping[str, Any]]
    unless: tuple[str, ...] = ()


_THERE = {"device": Place.ACCELERATOR.value}
_PARKED = {"device": Place.HOST.value}
_LEARNS = {"training": True, "requires_grad": True, **_THERE}
_FROZEN = {"requires_grad": False}
_IDLE = {"training": False, **_FROZEN}
# Train mode with frozen weights is deliberate: transformers checkpoints only in train mode.
_CARRIES = {"training": True, **_THERE}

# A later rule overrides an earlier one.
RULES = (
    Rule("runs every step", (), {"unet": _THERE, "text_encoder": _THERE}),
    Rule("latents are not cached", (), {"vae": _THERE}, unless=("cached_latents",)),
    Rule("cached_latents", ("cached_latents",), {"vae": _PARKED}),
    Rule("the refiner replaces the UNet", ("train_refiner",), {"unet": _PARKED}),
    Rule("train_refiner", ("train_refiner",), {"refiner_unet": _LEARNS}),
    Rule(
        "train_embedding",
        ("train_embedding",),
        {"text_encoder": _LEARNS, "unet": {"training": True}},
    ),
    Rule("train_text_encoder", ("train_text_encoder",), {"text_encoder": _LEARNS}),
    Rule("train_unet", ("train_unet",), {"unet": _LEARNS}),
    Rule("train_lora", ("train_lora",), {"unet": _FROZEN, "refiner_unet": _FROZEN}),
    Rule("train_adapter", ("train_adapter",), {"adapter": _LEARNS}),
    Rule("an adapter freezes the UNet", ("train_adapter",), {"unet": _CARRIES | _FROZEN}),
    Rule(
        "a decorator freezes the rest",
        ("train_decorator",),
        {"unet": _CARRIES | _FROZEN, "text_encoder": _IDLE},
    ),
    Rule(
        "unload_text_encoder",
        ("unload_text_encoder",),
        {"text_encoder": {**_IDLE, **_PARKED}},
    ),
    Rule(
        "require_grads is off",
        (),
        dict.fromkeys(("unet", "text_encoder", "adapter", "refiner_unet"), _FROZEN),
        unless=("require_grads",),
    ),
)


def _empty() -> PhaseDict:
    phase: PhaseDict = {"vae": {"training": False, **_PARKED}}
    for role in ("unet", "text_encoder", "adapter", "refiner_unet"):
        phase[role] = {**_IDLE, **_PARKED}
    return phase


empty_preset = _empty()


def decide(device: Any, flags: Mapping[str, bool]) -> tuple[PhaseDict, dict[str, dict[str, str]]]:
    """Return the preset dict, and for each of its values the rule that decided it."""
    phase = _empty()
    reasons = {role: dict.fromkeys(state, "default") for role, state in phase.items()}
    for rule in RULES:
        if all(map(flags.get, rule.when)) and not any(map(flags.get, rule.unless)):
            for role, settings in rule.sets.items():
                for key, value in settings.items():
                    phase[role][key] = device if value == Place.ACCELERATOR else value
                    reasons[role][key] = rule.name
    return phase, reasons


def get_train_sd_device_state_preset(
    device: Any,
    train_unet: bool = False,
    train_text_encoder: bool = False,
    cached_latents: bool = False,
    train_lora: bool = False,
    train_adapter: bool = False,
    train_embedding: bool = False,
    train_refiner: bool = False,
    *,
    train_decorator: bool = False,
    unload_text_encoder: bool = False,
    require_grads: bool = True,
) -> PhaseDict:
    """Turn training flags into a preset dict, for `Placer.apply` or `Placer.phase`.

    The result equals that of ai-toolkit's function of the same name for every combination of
    flags. Nothing is checked here, and flags that contradict each other are settled as there.

    Args:
        device: Where whatever runs goes. It is put in the dict as it is given.
        train_unet: The denoiser is in train mode, and learns.
        train_text_encoder: The text encoder is in train mode, and learns.
        cached_latents: The VAE stays on the CPU.
        train_lora: The denoiser's and the refiner's own weights are frozen, whatever their mode.
        train_adapter: The adapter learns. The denoiser is on the device, frozen, in train mode.
        train_embedding: The text encoder learns, and both it and the denoiser are in train mode.
        train_refiner: The refiner learns on the device. The denoiser goes to the CPU, unless
            `train_unet`, `train_adapter` or `train_decorator` is set too.
        train_decorator: The denoiser is on the device, frozen, in train mode. The text encoder is
            frozen, in eval mode.
        unload_text_encoder: The text encoder is on the CPU, frozen, in eval mode.
        require_grads: If false, nothing learns, and devices and modes are as the other flags say.

    Returns:
        A new dict with the `training`, `requires_grad` and `device` of `unet`, `text_encoder`,
        `adapter` and `refiner_unet`, and the `training` and `device` of `vae`.
    """
    flags = {
        "train_unet": train_unet,
        "train_text_encoder": train_text_encoder,
        "cached_latents": cached_latents,
        "train_lora": train_lora,
        "train_adapter": train_adapter,
        "train_embedding": train_embedding,
        "train_refiner": train_refiner,
        "train_decorator": train_decorator,
        "unload_text_encoder": unload_text_encoder,
        "require_grads": require_grads,
    }
    return decide(device, flags)[0]
