"""Predicted peaks beside measured ones. `--full` adds SD 1.5 at its real width."""

import contextlib
import sys
import tempfile
from pathlib import Path

import harness
import narrow
import published
import workout
from planning import estimate
from support import LORA

from placement import Plan

PHASES = ("train", "cache_latents", "cache_text", "sample", "denoise", "decode")


def error(predicted, measured):
    return f"{predicted / measured - 1:+.1%}"


def family_row(family, found, device, workload, dtypes):
    with tempfile.TemporaryDirectory() as folder:
        keys = {"device": str(device), "flags": LORA, "workload": workload, "dtypes": dtypes}
        plan = Plan.from_dict({"model": narrow.write_configs(Path(folder), found), **keys})
        result = estimate(plan)
    said = {name: phase["memory"] for name, phase in result["phases"].items()}
    measured = workout.Workout(family, found, plan, device).run()
    cells = [error(said[phase]["peak"], measured.peaks[phase]) for phase in PHASES]
    cells += [error(said["train"]["host"], size) for size in measured.host["train"]]
    return [harness.mib(measured.peaks["train"]), *cells]


def families(device, full):
    workload = {"text_tokens": narrow.TOKENS, "lora_rank": 8, "gradient_checkpointing": True}
    # bf16 convolutions are very slow on a CPU, so the simulated device takes a small fp32 run.
    workload |= {"batch_size": 1, "resolution": [128, 192]}
    dtypes = {}
    if harness.REAL:
        workload |= {"resolution": [512, 768], "autocast": "bf16"}
        dtypes = {"frozen": "bf16", "trainable": "fp32"}
        # The first run also pays for the libraries' workspaces.
        family_row("sd15", narrow.specs("sd15"), device, workload, dtypes)
    rows = []
    for family in narrow.WORKED_OUT:
        own = workload | ({"frames": 9} if family.startswith("wan") else {})
        cells = family_row(family, narrow.specs(family), device, own, dtypes)
        rows.append([f"{family}, narrowed", *cells])
    if full or harness.REAL:
        cells = family_row("sd15", narrow.specs("sd15", {}), device, workload, dtypes)
        rows.append(["sd15, full width", *cells])
    headers = ["Model", "Measured in train, MiB", *PHASES, "host, used", "host, taken"]
    title = f"Error of the prediction for a real pipeline ({harness.describe(device)})"
    harness.table(title, headers, rows)


def examples(device):
    rows = []
    for name in workout.EXAMPLES:
        with tempfile.TemporaryDirectory() as folder, contextlib.redirect_stdout(sys.stderr):
            plan, peaks = workout.run_example(name, Path(folder), device)
            said = workout.predicted_for_example(estimate(plan))
        rows.append([name, *(error(said[p], peaks[p]) if p in peaks else "" for p in PHASES)])
    title = f"Error of the predicted peak in the examples ({harness.describe(device)})"
    harness.table(title, ["Example", *PHASES], rows)


def others_gpus():
    rows = []
    for model, settings, checkpointing, gib in published.PEAKS:
        found = [published.predicted_gib(model, settings, checkpointing, p) for p in (0.1, 0)]
        cells = [f"{found[0]:.2f}", *(f"{value / gib - 1:+.1%}" for value in found)]
        rows.append([model, "on" if checkpointing else "off", gib, *cells])
    headers = [
        "Model",
        "Checkpointing",
        "Published",
        "Predicted",
        "Error",
        "Without `lora_dropout`",
    ]
    harness.table("Peaks that SimpleTuner measured on an H100, in GiB", headers, rows)


if __name__ == "__main__":
    accelerator = harness.accelerator()
    families(accelerator, full="--full" in sys.argv)
    examples(accelerator)
    others_gpus()
