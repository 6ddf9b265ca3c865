"""Each shipped preset at full size under CUDA's allocator: its peaks, and the capacity it needs.

    python benchmarks/allowance.py [CASE ...]

It needs a card that holds all of a model's weights, or the null device: `tests/nullcuda/run`.
A miss is a peak that is off by over 3% and 0.15 GiB, or a phase that its allowance cannot hold.
"""

import sys
import tempfile
from pathlib import Path

import harness  # isort: skip
import full_size
import torch
from full_size import GIB


def row(case):
    """The phase with the largest error, and those that need most and are allowed most too much."""
    plan = full_size.plan_for(*full_size.CASES[case])
    said, errors, extras, spares = full_size.predicted(plan), {}, {}, {}
    misses = []
    with tempfile.TemporaryDirectory() as folder, full_size.any_size():
        run = full_size.Run(plan, Path(folder))
        for phase in plan.phases:
            with run.entered(phase):
                peak = run.peak(phase)
                if not full_size.is_within_tolerance(said[phase]["peak"], peak):
                    misses.append(f"peak of `{phase}`")
                if not run.runs_in(phase, full_size.allowed(said[phase])):
                    misses.append(f"allowance of `{phase}`")
                need = run.need(phase, peak)
            errors[phase] = (said[phase]["peak"] - peak) / GIB
            extras[phase] = (need - said[phase]["peak"]) / GIB
            spares[phase] = (full_size.allowed(said[phase]) - need) / GIB
            if phase == "train":
                measured = peak
    worst, neediest = max(errors, key=lambda p: abs(errors[p])), max(extras, key=extras.get)
    return [
        f"`{case}`",
        f"{measured / GIB:.2f}",
        f"{said['train']['peak'] / measured - 1:+.1%}",
        f"{errors[worst]:+.2f} (`{worst}`)",
        f"{extras[neediest]:.2f} (`{neediest}`)",
        f"{min(spares.values()):.2f} to {max(spares.values()):.2f}",
        ", ".join(misses) or "none",
    ]


def rows(cases):
    for case in cases:
        full_size.flush()
        yield row(case)


if __name__ == "__main__":
    headers = ["Preset", "Peak in `train`", "Error", "Largest error of any phase"]
    headers += ["Most needed above a peak", "Allowed beyond the need", "Misses"]
    title = f"Full-size runs, in GiB ({torch.cuda.get_device_name()}, torch {torch.__version__})"
    harness.table(title, headers, rows(sys.argv[1:] or full_size.CASES))
