"""One step of a FLUX-shaped full fine-tune under each switch, beside the resident run."""

import copy
import gc

import harness
import torch
from fine_tuning import WAYS, Run
from streaming import forward
from support import late_copies
from torch.profiler import ProfilerActivity, profile

SWITCHES = {"S": "streamed", "H": "state on the host", "B": "in backward", "C": "on the CPU"}


def host_waits(step):
    with profile(activities=[ProfilerActivity.CPU]) as profiler:
        step()
    return sum(event.name == "placement.wait on the host" for event in profiler.events())


def measure(base, device, way, optimizer):
    """The third step's peak and the fourth's traffic. The fifth's waits, and then the time."""
    gc.collect()
    with late_copies(device):
        run = Run((copy.deepcopy(base), forward), device, way, optimizer)
        run.train(2)
        torch.accelerator.reset_peak_memory_stats()
        run.step()
        peak = torch.accelerator.max_memory_allocated()
        with harness.Meter() as meter:
            run.step()
        waits = host_waits(run.step)
        weights = torch.cat([p.detach().cpu().flatten() for p in run.learners])
    elapsed = harness.seconds(run.step, repeats=3)[0] if harness.REAL else None
    return (peak, meter.up, meter.down), waits, weights, elapsed


def compare(base, device, optimizer):
    size, expected, resident = sum(p.nbytes for p in base.parameters()), None, None
    for way in (None, *WAYS):
        sizes, waits, weights, elapsed = measure(base, device, way, optimizer)
        if way is None:
            expected, resident = weights, elapsed
        error = (weights - expected).abs().max().item()
        yield [
            optimizer,
            ", ".join(SWITCHES[letter] for letter in way or "") or "resident",
            *(f"{each / size:.2f}" for each in sizes),
            waits,
            f"up to {error:.1e} off" if error else "identical",
            *([f"{1000 * elapsed:.0f}", f"{elapsed / resident:.2f}x"] if harness.REAL else []),
        ]


if __name__ == "__main__":
    found = harness.accelerator()
    torch.use_deterministic_algorithms(harness.REAL, warn_only=True)
    flux = harness.shaped("flux1-dev", 9 if harness.REAL else 3)["transformer"]
    flux.enable_gradient_checkpointing()
    headers = ["Optimizer", "Way", "Peak", "Up", "Down", "Host waits", "Weights"]
    headers += ["ms", "Against the resident run"] * harness.REAL
    mib = harness.mib(sum(p.nbytes for p in flux.parameters()))
    title = f"One step, in units of the model's {mib} MiB ({harness.describe(found)})"
    rows = (row for name in ("adamw", "adafactor") for row in compare(flux, found, name))
    harness.table(title, headers, rows)
