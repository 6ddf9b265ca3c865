"""Steps of full-size models on a real card, beside the time that is predicted for them.

The report runs this. A model that the card cannot hold whole is left out, as it is built there.
"""

import argparse
import tempfile
from pathlib import Path

import harness  # isort: skip
import full_size
import torch
from planning import estimate

from placement.estimate import cards
from placement.estimate.dry_run import Budgets
from placement.estimate.result import largest_needs

ONLY_TRAIN = dict.fromkeys(("sample", "denoise", "decode", "cache_latents", "cache_text"))
# Each has a preset, whether it is checkpointed, and the denoiser's state.
RUNS = [
    ("sd15-lora", True, {}),
    ("sdxl-lora", True, {}),
    ("sdxl-lora", True, {"stream_blocks": 60}),
    ("sdxl-lora", False, {}),
    ("sdxl-lora", False, {"offload_activations": True}),
    ("wan-lora", True, {}),
    ("wan-lora", True, {"stream_blocks": 20}),
    ("flux2-klein-4b-lora", True, {}),
    ("flux2-klein-4b-lora", True, {"stream_blocks": 25}),
    ("flux-lora", True, {}),
    ("flux-lora", True, {"stream_blocks": 43}),
]


def row(preset, checkpointing, state, card):
    workload = {"gradient_checkpointing": checkpointing}
    phases = ONLY_TRAIN | {"train": {"unet": state}}
    plan = full_size.plan_for(preset, workload=workload, phases=phases)
    result = estimate(plan, Budgets(card=card))
    train = result["phases"]["train"]
    weights = sum(each["weight_bytes"] for each in train["components"].values())
    settings = ", ".join(f"{key}: {value}" for key, value in state.items()) or "resident"
    cells = [f"`{preset}`", "on" if checkpointing else "off", settings]
    full_size.flush()
    if max(weights + full_size.GIB, largest_needs(result)[0]) > torch.cuda.mem_get_info()[0]:
        return [*cells, "too large for this card", "", "", ""]
    with tempfile.TemporaryDirectory() as folder:
        run = full_size.Run(plan, Path(folder))
        run.train()
        (measured,) = harness.seconds(run.step, repeats=5)
        run.placer.close()
    low, expected, high = train["cost"]["seconds"].values()
    predicted = f"{expected:.2f} ({low:.2f} to {high:.2f})"
    ratio = f"{expected / measured:.2f}"
    return [*cells, f"{measured:.2f}", predicted, ratio, train["cost"]["bound_by"]]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--card", help="the nearest listed card, if this one is not listed")
    parser.add_argument("--quick", action="store_true", help="leave out FLUX.1")
    args = parser.parse_args()
    if not torch.cuda.is_available():
        return print("There is no CUDA device, so no step was timed.")
    name = torch.cuda.get_device_name()
    card = cards.find_card(args.card, "--card") if args.card else cards.installed_card(name)
    if card is None:
        return print(f"The {name} is not listed. Run benchmarks/timed_steps.py with --card.")
    runs = [run for run in RUNS if not (args.quick and run[0] == "flux-lora")]
    headers = ["Preset", "Checkpointing", "State", "Measured", "Predicted", "Ratio", "Bound by"]
    link = harness.pinned_bandwidth(torch.device("cuda")) / 1e9
    title = f"Seconds per step on the {name}, with weights of zeros"
    harness.table(title, headers, (row(*run, card) for run in runs))
    print(f"\nThe link carried {link:.1f} GB/s, and is taken to carry {card.link / 1e9:.1f}.")


if __name__ == "__main__":
    main()
