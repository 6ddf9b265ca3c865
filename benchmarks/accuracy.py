"""Predicted peaks beside measured ones. `--full` adds SD 1.5 at its real width."""

import gc
import sys
import tempfile
from pathlib import Path

import harness
import narrow
import published
import torch
from support import LORA

from placement import Plan
from placement.estimate import catalog, dry_run

PHASES = ("train", "cache_latents", "cache_text", "sample", "denoise", "decode")


def errors(found, device, workload, dtypes):
    with tempfile.TemporaryDirectory() as folder:
        keys = {"device": str(device), "flags": LORA, "workload": workload, "dtypes": dtypes}
        plan = Plan.from_dict({"model": narrow.write_configs(Path(folder), found), **keys})
        result = dry_run.estimate(plan, catalog.find_model(plan))
    gc.collect()
    before = torch.accelerator.memory_allocated()
    peaks = narrow.Workout(narrow.make_placer(plan, found), plan, device).peaks()
    cells = [
        f"{result['phases'][phase]['memory']['peak'] / (peaks[phase] - before) - 1:+.1%}"
        for phase in PHASES
    ]
    return [harness.mib(peaks["train"] - before), *cells]


def main(full):
    device = harness.accelerator()
    # bf16 convolutions are very slow on a CPU, so the simulated device takes a small fp32 run.
    dtypes = {"frozen": "bf16", "trainable": "fp32"} if harness.REAL else {}
    workload = {"text_tokens": 40, "lora_rank": 8, "batch_size": 1, "gradient_checkpointing": True}
    workload |= (
        {"resolution": [512, 768], "autocast": "bf16"}
        if harness.REAL
        else {"resolution": [128, 192]}
    )
    rows = []
    for family in narrow.FAMILIES:
        own = workload | ({"frames": 9} if family.startswith("wan") else {})
        rows.append([f"{family}, narrowed", *errors(narrow.specs(family), device, own, dtypes)])
        if len(rows) == 1 and harness.REAL:  # Again, now that the libraries have their workspaces.
            rows[0][1:] = errors(narrow.specs(family), device, own, dtypes)
    if full or harness.REAL:
        rows.append(
            ["sd15, full width", *errors(narrow.specs("sd15", {}), device, workload, dtypes)]
        )
    title = f"Error of the predicted peak in a LoRA run ({harness.describe(device)})"
    harness.table(title, ["Model", "Measured in train, MiB", *PHASES], rows)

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
    main("--full" in sys.argv)
