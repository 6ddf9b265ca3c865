"""The plans that `fit` gives for a 16 GB card with 16 GB of RAM, through every phase.

Each runs in a fresh process, from sparse files:

    tests/nullcuda/run python benchmarks/little_ram.py

Name presets to run only those. The weights in RAM are real, so it needs about 14 GiB.
"""

import json
import subprocess
import sys
import tempfile
from pathlib import Path

import harness  # isort: skip
import full_size
import nullcuda
import torch
from full_size import GIB
from planning import estimate

from placement import fit
from placement.estimate.result import largest_needs

PRESETS = ("flux-lora", "qwen-image-lora", "wan22-t2v-lora", "flux2-lora")
CARD = RAM = 16


def row(preset):
    plan = fit(full_size.plan_for(preset), CARD * GIB, RAM * GIB)
    said = estimate(plan)
    with tempfile.TemporaryDirectory() as folder, full_size.watching_ram() as ram:
        run = full_size.RunFromFiles(plan, Path(folder))
        read = run.through_every_phase(CARD)
    train = said["phases"]["train"]
    blocks = train["components"]["transformer"]
    sizes = [
        max(phase["memory"]["peak"] for phase in said["phases"].values()),
        torch.cuda.max_memory_allocated(),
        max(phase["memory"]["host"] for phase in said["phases"].values()),
        largest_needs(said)[1],
        max(ram),
        nullcuda.state.pinned_peak,
        train["cost"]["disk_bytes"],
        read / len(run.placer.components.keys() & full_size.DENOISERS),  # Each expert had a pass.
    ]
    counts = f"{blocks['stream_blocks']} / {blocks['disk_blocks']}"
    return [f"`{preset}`", counts, *(f"{size / GIB:.2f}" for size in sizes)]


def main(presets):
    rows = []
    for preset in presets:
        command = [sys.executable, __file__, "--child", preset]
        done = subprocess.run(command, stdout=subprocess.PIPE, text=True, check=True)
        rows.append(json.loads(done.stdout.splitlines()[-1]))
    headers = ["Preset", "Streamed / on disk", "Peak, said", "Peak", "`host`, said"]
    headers += ["With its allowance", "The process's RAM", "Pinned", "Read in a step, said", "Read"]
    harness.table(f"A {CARD} GB card with {RAM} GB of RAM, in GiB (null device)", headers, rows)


if __name__ == "__main__":
    if sys.argv[1:2] == ["--child"]:
        print(json.dumps(row(sys.argv[2])))
    else:
        main(sys.argv[1:] or PRESETS)
