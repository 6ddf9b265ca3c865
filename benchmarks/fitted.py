"""The plans that `placement.fit` returns for four cards, each run at full size on its card.

It needs a card that holds all of a model's weights, or the null device: `tests/nullcuda/run`.
"""

import itertools
import tempfile
from pathlib import Path

import harness  # isort: skip
import full_size
import torch
from full_size import GIB
from planning import estimate

CASES = [
    *itertools.product(("sdxl-lora", "flux-lora", "qwen-image-lora"), (8, 12, 16, 24)),
    *itertools.product(("sdxl-full", "flux-full"), (8, 12, 24)),
]


def row(preset, gib):
    full_size.flush()
    plan = full_size.fitted_plan(preset, gib)
    phases = estimate(plan)["phases"]
    sampling, train = phases["sample"]["components"], phases["train"]["components"]
    offloads = any(state["offload_activations"] for state in train.values())
    activations = ["checkpointed"] * plan.workload.gradient_checkpointing + ["offloaded"] * offloads
    streamed = [
        f"{state['stream_blocks']} of {state['blocks']} in `{name}`"
        for name, state in sampling.items()
        if state["stream_blocks"]
    ]
    with tempfile.TemporaryDirectory() as folder:
        peak = full_size.Run(plan, Path(folder)).on_a_card(gib)
    said = [max(phase["memory"][key] for phase in phases.values()) for key in ("peak", "host")]
    return [
        f"`{preset}`",
        f"{gib} GB",
        "on demand" if sampling["vae"]["device"] == "on_demand" else "resident",
        ", ".join(activations) or "kept",
        ", ".join(streamed) or "none",
        *(f"{size / GIB:.2f}" for size in (said[0], peak, said[1])),
    ]


if __name__ == "__main__":
    headers = ["Preset", "Card", "Sampling", "Activations", "Streamed blocks"]
    headers += ["Predicted peak", "Peak", "`host`"]
    title = f"Fitted plans, in GiB ({torch.cuda.get_device_name()}, torch {torch.__version__})"
    harness.table(title, headers, (row(*case) for case in CASES))
