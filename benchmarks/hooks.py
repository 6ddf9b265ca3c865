"""What streaming costs the host in a LoRA step of Wan 1.3B: the bytes it uploads, and CPU time.

The null device computes nothing, so all of a step's time is the host's:
`tests/nullcuda/run python benchmarks/hooks.py`.
"""

import argparse
import statistics
import tempfile
import time
from pathlib import Path

import harness  # isort: skip
import full_size
import nullcuda
from full_size import GIB

WAYS = {
    "Resident": {},
    "20 of 30 blocks streamed": {"stream_blocks": 20},
    "Activations offloaded": {"offload_activations": True},
}


def started(state, checkpointing, folder):
    """A run that knows the order of its blocks, and has its optimizer's state."""
    workload = {"gradient_checkpointing": checkpointing}
    plan = full_size.plan_for(
        "wan-lora", phases={"train": {"transformer": state}}, workload=workload
    )
    run = full_size.Run(plan, folder)
    run.train()
    return run


def cpu_seconds(run):
    """Of all the process's threads, since backward has one of its own."""
    start = time.process_time()
    run.optimizer.zero_grad()
    run.step()
    return time.process_time() - start


def rows(runs, rounds):
    """The runs take turns, and each step is compared with the resident one of its round."""
    times = {name: [] for name in runs}
    for _ in range(rounds):
        for name, run in runs.items():
            times[name].append(cpu_seconds(run))
    for name, run in runs.items():
        with nullcuda.counting() as seen:
            cpu_seconds(run)
        ratios = [own / base for own, base in zip(times[name], times["Resident"], strict=True)]
        low, median, high = statistics.quantiles(ratios)
        up, milliseconds = seen.h2d_bytes / GIB, 1000 * statistics.median(times[name])
        yield [
            name,
            f"{up:.3f}",
            f"{milliseconds:.0f}",
            f"{median:.2f}",
            f"{low:.2f} to {high:.2f}",
        ]


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=61, help="the steps that each way is timed")
    parser.add_argument("--no-checkpointing", dest="checkpointing", action="store_false")
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as temporary, full_size.any_size():
        ways = {name: started(WAYS[name], args.checkpointing, Path(temporary)) for name in WAYS}
        headers = ["Way", "Up, GiB", "CPU time, ms", "Against resident", "Quartiles"]
        title = f"A step of `wan-lora`, the median of {args.rounds}"
        harness.table(title, headers, list(rows(ways, args.rounds)))
