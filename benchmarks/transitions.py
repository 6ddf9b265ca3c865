"""Transitions, beside the usual way, diffusers' `offload_models` and accelerate's hooks."""

import contextlib
import copy
import functools
import gc

import harness
import torch
from accelerate import cpu_offload_with_hook
from accelerate.hooks import remove_hook_from_module
from diffusers.training_utils import offload_models
from support import LORA, add_lora

from placement import Placer, Plan, get_train_sd_device_state_preset

TRIPS = {"sample": ("unet", "transformer", "text_encoder", "vae"), "decode": ("vae",)}


def is_denoiser(name):
    return name in ("unet", "transformer")


def usual(parts, device, wanted, flush, training=False):
    for name, module in parts.items():
        module.train(training and is_denoiser(name))
        module.to(device if name.startswith(wanted) else "cpu")
        if not is_denoiser(name) or not hasattr(module, "peft_config"):
            module.requires_grad_(False)
    if flush:
        if device.type != "cpu":
            torch.accelerator.empty_cache()
        gc.collect()


def with_placement(parts, device, phase):
    placer = Placer(parts, Plan.from_flags(device, **LORA))
    placer.apply("train")

    def trip():
        with placer.phase(phase):
            pass

    return trip


def by_hand(flush):
    def start(parts, device, phase):
        def back():
            usual(parts, device, ("unet", "transformer"), flush, training=True)

        back()
        return lambda: (usual(parts, device, TRIPS[phase], flush), back())

    return start


def with_offload_models(parts, device, phase):
    usual(parts, device, ("unet", "transformer"), False)
    (denoiser,) = (module for name, module in parts.items() if is_denoiser(name))
    visitors = [
        m for name, m in parts.items() if name.startswith(TRIPS[phase]) and m is not denoiser
    ]

    def trip():
        with contextlib.ExitStack() as stack:
            if phase == "decode":
                stack.enter_context(offload_models(denoiser, device="cpu"))
            stack.enter_context(offload_models(*visitors, device=device))

    return trip


def with_accelerate(parts, device, phase):
    """Each hook brings its model up before forward, and puts the one before it down."""
    hooks = {name: cpu_offload_with_hook(module, device)[1] for name, module in parts.items()}
    (denoiser,) = filter(is_denoiser, parts)
    order = sorted(parts, key=lambda name: (name == "vae", is_denoiser(name)))
    visits = [name for name in order if name.startswith(TRIPS[phase])]
    hooks[denoiser].hook.pre_forward(parts[denoiser])

    def trip():
        for before, name in zip([denoiser, *visits], [*visits, denoiser], strict=True):
            hooks[name].hook.prev_module_hook = hooks[before]
            hooks[name].hook.pre_forward(parts[name])

    return trip


WAYS = {
    "placement": with_placement,
    "usual way": by_hand(True),
    "usual way, no flush": by_hand(False),
    "`offload_models`": with_offload_models,
    "accelerate's hooks": with_accelerate,
}


def measure(start, parts, device, phase, bandwidth):
    gc.collect()
    for module in parts.values():
        module.to(device)
    with harness.Meter() as meter:
        trip = start(parts, device, phase)
        trip()
        meter.reset()
        trip()
    sizes = (meter.up, meter.down, torch.accelerator.max_memory_allocated(), meter.host_peak)
    row = list(map(harness.mib, sizes))
    if harness.REAL:
        (time,) = harness.seconds(trip, repeats=3)
        row += [f"{1000 * time:.0f}", f"{(meter.up + meter.down) / time / bandwidth:.0%}"]
    return row


def round_trips(device):
    bandwidth = harness.REAL and harness.pinned_bandwidth(device)
    headers = ["Model", "Trip", "Way", "Up", "Down", "Device peak", "Host peak"]
    rows = []
    for family in ("sdxl", "flux1-dev"):
        parts = harness.shaped(family, 16 if harness.REAL else 3)
        add_lora(parts.get("unet") or parts["transformer"])
        for phase in TRIPS:
            for name, start in WAYS.items():
                rows.append([family, phase, name, *measure(start, parts, device, phase, bandwidth)])
                for module in parts.values():
                    remove_hook_from_module(module)
        del parts, module
    title = f"The second trip from `train` and back, in MiB ({harness.describe(device)})"
    harness.table(title, headers + ["ms", "Share of pinned bandwidth"] * harness.REAL, rows)


def nothing_to_do(device):
    rows, base = [], None
    unet = harness.shaped("sdxl", 1)["unet"]
    preset = get_train_sd_device_state_preset(device)
    for copies in (1, 10):
        parts = {"unet": torch.nn.ModuleList(copy.deepcopy(unet) for _ in range(copies))}
        placer = Placer(parts)
        placer.apply(preset)
        ours, plain, flushed = harness.seconds(
            functools.partial(placer.apply, preset),
            functools.partial(usual, parts, device, ("unet",), False),
            functools.partial(usual, parts, device, ("unet",), True),
        )
        base = base or ours
        times = [f"{1000 * time:.1f}" for time in (ours, plain, flushed)]
        count = len(list(parts["unet"].parameters()))
        ratios = (plain / ours, flushed / ours, ours / base)
        rows.append([count, *times, *(f"{ratio:.1f}x" for ratio in ratios)])
    headers = ["Tensors", "placement", "Usual, no flush", "Usual"]
    headers += ["Faster than no flush", "Faster than usual", "Growth"]
    harness.table(f"A state that already holds, in ms ({harness.describe(device)})", headers, rows)


if __name__ == "__main__":
    found = harness.accelerator()
    nothing_to_do(found if harness.REAL else torch.device("cpu"))
    round_trips(found)
