"""Streaming a FLUX-shaped LoRA step, beside the resident model and diffusers' group offloading."""

import copy
import functools
import gc

import harness
import tiny
import torch
from support import add_lora, late_copies, loss_of

from placement import Placer


def placed(**state):
    def start(model, device):
        state_of_unet = {"device": str(device), "trainable": "lora", **state}
        Placer({"unet": model}).apply({"unet": state_of_unet})

    return start


def grouped(**options):
    return lambda model, device: model.enable_group_offload(
        device, num_blocks_per_group=1, **options
    )


WAYS = {
    "resident": placed(),
    "28 of 57 streamed": placed(stream_blocks=28),
    "all streamed": placed(stream_blocks=57),
    "all streamed, activations offloaded": placed(stream_blocks=57, offload_activations=True),
    "group offload": grouped(),
    "group offload, `use_stream`": grouped(use_stream=True),
}


def forward(model, device):
    noise, tokens = functools.partial(tiny.noise, device=device), 4096 if harness.REAL else 32
    return model(
        hidden_states=noise(1, tokens, 64),
        encoder_hidden_states=noise(1, 16, model.config.joint_attention_dim),
        pooled_projections=noise(1, 64),
        timestep=noise(1),
        guidance=noise(1),
        img_ids=noise(tokens, 3),
        txt_ids=noise(16, 3),
    ).sample


def step(model, device):
    model.zero_grad()
    loss_of(forward(model, device)).backward()


def measure(model, start, device):
    with late_copies(device):
        start(model, device)
        step(model, device)
        torch.accelerator.reset_peak_memory_stats()
        step(model, device)
        peak = torch.accelerator.max_memory_allocated()
        with harness.Meter() as meter:
            step(model, device)
        gradients = [p.grad.cpu() for p in model.parameters() if p.grad is not None]
    elapsed = harness.seconds(lambda: step(model, device), repeats=3)[0] if harness.REAL else None
    return peak, meter, gradients, elapsed


def compare(base, device, checkpointing, bandwidth):
    expected = compute = None
    for name, start in WAYS.items():
        model = copy.deepcopy(base).train()
        if checkpointing:
            model.enable_gradient_checkpointing()
        gc.collect()
        row = ["on" if checkpointing else "off", name]
        try:
            peak, meter, gradients, elapsed = measure(model, start, device)
        except (RuntimeError, ValueError) as error:
            if not name.startswith("group offload"):  # A peer's failure is a result. Ours is not.
                raise
            yield [*row, "", "", "", f"raises {type(error).__name__}", *["", ""] * harness.REAL]
            continue
        expected, compute = expected or gradients, compute or elapsed
        same = len(gradients) == len(expected) and all(map(torch.equal, gradients, expected))
        row += [*map(harness.mib, (peak, meter.up, meter.down)), "identical" if same else "differ"]
        if harness.REAL:
            floor = max(compute, (meter.up + meter.down) / bandwidth)
            row += [f"{1000 * elapsed:.0f}", f"{elapsed / floor:.2f}x"]
        yield row


if __name__ == "__main__":
    found = harness.accelerator()
    torch.use_deterministic_algorithms(harness.REAL, warn_only=True)
    flux = add_lora(harness.shaped("flux1-dev", 18 if harness.REAL else 3)["transformer"])
    speed = harness.REAL and harness.pinned_bandwidth(found)
    rows = [row for on in (False, True) for row in compare(flux, found, on, speed)]
    headers = ["Checkpointing", "Way", "Peak", "Up", "Down", "Gradients"]
    headers += ["ms", "Against the larger of compute and transfer"] * harness.REAL
    size = harness.mib(sum(p.nbytes for p in flux.parameters()))
    harness.table(
        f"One step of a {size} MiB model, in MiB ({harness.describe(found)})", headers, rows
    )
