"""What CUDA is asked to do in FLUX's transitions at full size, and what stays pinned.

It counts calls, so it needs the null device: `tests/nullcuda/run python benchmarks/launches.py`.
"""

import tempfile
from pathlib import Path

import harness  # isort: skip
import full_size
import nullcuda
from full_size import GIB

TRIPS = (("flux-lora", "decode"), ("flux-lora", "unload"), ("flux-lora-24gb", "cache_text"))


def row(preset, phase):
    full_size.flush()
    plan = full_size.plan_for(preset)
    said = full_size.predicted(plan)
    with tempfile.TemporaryDirectory() as folder:
        run = full_size.Run(plan, Path(folder))
        run.step()
        for _ in range(2):
            with nullcuda.counting() as seen, run.placer.phase(phase):
                there = nullcuda.state.pinned_bytes
        back = nullcuda.state.pinned_bytes
    pinned = [f"{there / said[phase]['host'] - 1:+.1%}", f"{back / said['train']['host'] - 1:+.1%}"]
    moved = [f"{size / GIB:.2f}" for size in (seen.h2d_bytes, seen.d2h_bytes)]
    return [f"`{preset}`", f"`{phase}`", f"{seen.kernels:,}", seen.syncs, *moved, *pinned]


if __name__ == "__main__":
    headers = ["Preset", "Trip", "Kernel launches", "Host waits", "Up, GiB", "Down, GiB"]
    headers += ["Pinned there, against `host`", "Pinned back in `train`"]
    harness.table(
        "The second trip from `train` and back (null device)", headers, [row(*t) for t in TRIPS]
    )
