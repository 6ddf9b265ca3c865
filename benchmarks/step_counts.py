"""The operators and bytes that the model of a step uses, beside those that a real step has.

It counts calls, so it needs the null device: `tests/nullcuda/run python benchmarks/step_counts.py`.
"""

import tempfile
from pathlib import Path

import harness  # isort: skip
import full_size
from full_size import GIB, fitted_plan, plan_for
from planning import estimate

ON_DISK = {"train": {"transformer": {"stream_blocks": 20, "disk_blocks": 12}}}
RUNS = {
    "`sdxl-lora`, fitted to 12 GB": lambda: fitted_plan("sdxl-lora", 12),
    "`flux-lora-12gb`": lambda: plan_for("flux-lora-12gb"),
    "`flux-lora` in nf4": lambda: plan_for("flux-lora", "nf4"),
    "`flux-lora` in fp8": lambda: plan_for("flux-lora", "fp8"),
    "`sdxl-full-12gb`": lambda: plan_for("sdxl-full-12gb"),
    "`flux-full`, fitted to 8 GB": lambda: fitted_plan("flux-full", 8),
    "`flux-full-24gb`": lambda: plan_for("flux-full-24gb"),
    "`wan-lora`, 12 blocks on disk": lambda: plan_for("wan-lora", phases=ON_DISK),
}


def row(name, plan):
    full_size.flush()
    said = estimate(plan)["phases"]["train"]["cost"]
    with tempfile.TemporaryDirectory() as folder:
        run = full_size.Run(plan, Path(folder))
        run.step()
        counted = full_size.counts_of_step(run)
        run.placer.apply("unload")
    operators = counted.pop("operators")
    cells = [f"{said[key] / GIB:.2f} / {size / GIB:.2f}" for key, size in counted.items()]
    error = said["operators"] / operators - 1
    return [name, f"{said['operators']:,} / {operators:,} ({error:+.1%})", *cells]


if __name__ == "__main__":
    headers = ["Run", "Operators", "Up, GiB", "Down, GiB", "From disk, GiB"]
    rows = (row(name, plan()) for name, plan in RUNS.items())
    harness.table("One step, as modelled / as counted (null device)", headers, rows)
