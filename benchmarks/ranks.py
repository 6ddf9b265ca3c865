"""One rank of FLUX and of Qwen-Image at full size: its peak in `train`, and the plans from `fit`.

    tests/nullcuda/run python benchmarks/ranks.py

The other ranks are torch's fake process group, so there are none of NCCL's buffers, and no time.
"""

import tempfile

import harness  # isort: skip
import full_size_ranks as ranks
import torch
from full_size import GIB
from planning import estimate

from placement.estimate.result import largest_needs

WAYS = ("shard", "replicate")
STREAMED = 40
CARDS = [("auto", 2, 12, 64), ("auto", 2, 12, 128), ("auto", 8, 24, 64)]
"""What `parallel` says, the ranks, and the GiB of each card and of the RAM."""


def cell(plan):
    try:
        with tempfile.TemporaryDirectory() as folder:
            said, measured = ranks.peaks_in_train(plan, folder)
    except torch.OutOfMemoryError:
        return "over its allowance"
    return f"{measured / GIB:.2f} ({said / measured - 1:+.1%})"


def peak_rows():
    for way in WAYS:
        for name in ranks.RUNS:
            cells = [cell(ranks.plan_of(name, way, count)) for count in (2, 4, 8)]
            yield [name, f"`{way}`", *cells, cell(ranks.plan_of(name, way, 2, STREAMED))]


def fitted_rows():
    for way, count, gib, ram in CARDS:
        plan = ranks.fitted_plan("FLUX full", way, count, gib, ram)
        result = estimate(plan)
        said = max(phase["memory"]["peak"] for phase in result["phases"].values())
        with tempfile.TemporaryDirectory() as folder:
            measured = ranks.on_cards(plan, folder, gib)
        streamed = result["phases"]["train"]["components"]["transformer"]["stream_blocks"]
        sizes = [f"{size / GIB:.2f}" for size in (*largest_needs(result), said, measured)]
        yield [f"{count} of {gib} GB", f"{ram} GB", f"`{plan.parallel}`", streamed, *sizes]


if __name__ == "__main__":
    headers = ["Run", "`parallel`", "2 ranks", "4 ranks", "8 ranks"]
    headers.append(f"2 ranks, {STREAMED} blocks streamed")
    harness.table("One rank's peak in GiB, and the estimate's error", headers, peak_rows())
    headers = ["Cards", "RAM", "Chosen", "Blocks streamed", "Card needed", "RAM needed"]
    headers += ["Predicted peak", "Peak"]
    harness.table("`flux-full` with `parallel: auto`, in GiB", headers, fitted_rows())
