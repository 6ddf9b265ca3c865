"""Steps of full-size models on a real card, beside the time and the peak that are predicted.

The report runs this. A model that the card cannot hold whole is left out, as it is built there.
"""

import argparse
import tempfile
from pathlib import Path

import harness  # isort: skip
import full_size
import torch
from full_size import GIB
from planning import estimate

from placement.estimate import cards
from placement.estimate.dry_run import Budgets
from placement.estimate.result import largest_needs

ONLY_TRAIN = dict.fromkeys(("sample", "denoise", "decode", "cache_latents", "cache_text"))
# Each has a preset, whether it is checkpointed, and the denoiser's state. A preset's first is the
# resident one, which the others are compared with.
RUNS = [
    ("flux-lora", True, {}),
    ("flux-lora", True, {"stream_blocks": 43}),
    ("flux-lora", True, {"stream_blocks": 57}),
    ("flux-lora", False, {}),
    ("flux-lora", False, {"stream_blocks": 43, "offload_activations": True}),
    ("flux-full", True, {}),
    ("flux-full", True, {"stream_blocks": 54, "stream_trainable": True}),
    ("sdxl-lora", True, {}),
    ("sdxl-lora", True, {"stream_blocks": 60}),
    ("sdxl-lora", False, {}),
    ("sdxl-lora", False, {"offload_activations": True}),
    ("wan-lora", True, {}),
    ("wan-lora", True, {"stream_blocks": 20}),
    ("flux2-klein-4b-lora", True, {}),
    ("flux2-klein-4b-lora", True, {"stream_blocks": 25}),
    ("sd15-lora", True, {}),
]
HEADERS = ["Preset", "Checkpointing", "State", "Seconds", "Against the first", "Predicted"]
HEADERS += ["Bound by", "Peak, GiB", "Predicted"]


class RandomRun(full_size.Run):
    """A run whose denoiser has random weights, as a card multiplies zeros faster."""

    def _set_up(self, name, module, state):
        if name in full_size.DENOISERS:
            for key, weight in module.named_parameters():
                if weight.ndim > 1:
                    weight.normal_(std=0.5 * weight[0].numel() ** -0.5)
                elif key.endswith("weight"):  # A norm's.
                    weight.fill_(1)
        super()._set_up(name, module, state)


def measure(plan):
    """The median seconds of five steps, after three to warm up, and the most that they allocate."""
    with tempfile.TemporaryDirectory() as folder:
        run = RandomRun(plan, Path(folder))
        run.train()

        def step():
            run.optimizer.zero_grad()
            run.step()

        torch.cuda.reset_peak_memory_stats()
        (seconds,) = harness.seconds(step, repeats=5)
        peak = torch.cuda.max_memory_allocated()
        run.placer.close()
    return seconds, peak


def rows(runs, card):
    first_seconds = {}
    for preset, checkpointing, state in runs:
        workload = {"gradient_checkpointing": checkpointing}
        phases = ONLY_TRAIN | {"train": {"unet": state}}
        plan = full_size.plan_for(preset, workload=workload, phases=phases)
        result = estimate(plan, Budgets(card=card))
        train = result["phases"]["train"]
        weights = sum(each["weight_bytes"] for each in train["components"].values())
        settings = ", ".join(f"{key}: {value}" for key, value in state.items()) or "resident"
        cells = [f"`{preset}`", "on" if checkpointing else "off", settings]
        full_size.flush()
        if max(weights + GIB, largest_needs(result)[0]) > torch.cuda.mem_get_info()[0]:
            yield [*cells, "too large for this card", *[""] * 5]
            continue
        seconds, peak = measure(plan)
        against_first = seconds / first_seconds.setdefault(preset, seconds)
        cells += [f"{seconds:.2f}", f"{against_first:.2f}x"]
        cells += [f"{train['cost']['seconds']['expected']:.2f}", train["cost"]["bound_by"]]
        yield [*cells, f"{peak / GIB:.2f}", f"{train['memory']['peak'] / GIB:.2f}"]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("presets", nargs="*", help="run only these")
    parser.add_argument("--card", help="the nearest listed card, if this one is not listed")
    parser.add_argument("--quick", action="store_true", help="leave out FLUX.1")
    args = parser.parse_args()
    if not torch.cuda.is_available():
        return print("There is no CUDA device, so no step was timed.")
    name = torch.cuda.get_device_name()
    card = cards.find_card(args.card, "--card") if args.card else cards.installed_card(name)
    if card is None:
        return print(f"The {name} is not listed. Run benchmarks/timed_steps.py with --card.")
    runs = [run for run in RUNS if not (args.quick and run[0].startswith("flux-"))]
    runs = [run for run in runs if run[0] in args.presets or not args.presets]
    link = harness.pinned_bandwidth(torch.device("cuda")) / 1e9
    print(f"The link carried {link:.1f} GB/s, and is taken to carry {card.link / 1e9:.1f}.")
    harness.table(f"A training step on the {name}", HEADERS, rows(runs, card))


if __name__ == "__main__":
    main()
