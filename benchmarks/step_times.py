"""The model of a step's time beside the times that others have published. It needs no card.

It fits the clock's first three constants to the rows of grades A and B: once to all of them, and
once without each family, whose rows are then predicted.
"""

import argparse
import math
import statistics

import harness
from published_times import ROWS, PublishedRun, is_well_described, kind_of

from placement.estimate.time.clock import FITTED, HIGH, LOW

NAMES = ("operator_seconds", "product_share", "attention_flops")


def error(runs, constants):
    """Beyond a fifth, an error counts linearly, as some rows are of runs that went wrong."""
    logs = [math.log(run.predicted(constants)["expected"] / run.seconds) for run in runs]
    return sum(math.hypot(log, 0.2) for log in logs)


def fit(runs):
    """Move one constant at a time, in ever smaller steps, from values that no row chose."""
    best = FITTED._replace(operator_seconds=50e-6, product_share=0.5, attention_flops=500e12)
    least = error(runs, best)
    for factor in (1.25, 1.1, 1.03):
        last = None
        while last is not best:
            last = best
            for name, step in [(name, step) for name in NAMES for step in (factor, 1 / factor)]:
                other = best._replace(**{name: getattr(best, name) * step})
                if (found := error(runs, other)) < least:
                    best, least = other, found
    return best


def summary(label, ratios):
    errors = [abs(ratio - 1) for ratio in ratios]
    inside = sum(LOW <= 1 / ratio <= HIGH for ratio in ratios)
    spread = f"{min(ratios):.2f} to {max(ratios):.2f}"
    return [label, len(ratios), f"{statistics.median(errors):.0%}", spread, inside]


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", action="store_true", help="list each row too")
    lists_rows = parser.parse_args().rows
    runs = [PublishedRun(row) for row in ROWS]
    fitted = [run for run in runs if is_well_described(run.row)]
    without = {
        family: fit([run for run in fitted if run.row["family"] != family])
        for family in {run.row["family"] for run in runs}
    }
    groups, listed = {}, []
    for run in runs:
        expected = run.predicted(without[run.row["family"]])["expected"]
        grades = "A and B" if is_well_described(run.row) else "C and Q"
        groups.setdefault(f"{grades}, {kind_of(run.row)}", []).append(expected / run.seconds)
        keys = ("grade", "card", "family", "width", "precision", "offload", "trainer", "seconds")
        listed.append([*map(run.row.get, keys), f"{expected:.2f}"])
    headers = ["Grades and kind", "Rows", "Median error", "Ours over theirs", "Inside our range"]
    title = "Published times, each predicted without its family in the fit"
    harness.table(title, headers, [summary(*group) for group in sorted(groups.items())])
    best = fit(fitted)
    rows = [[f"`{n}`", f"{getattr(best, n):.2g}", f"{getattr(FITTED, n):.2g}"] for n in NAMES]
    harness.table("The constants", ["Constant", "Fitted to all of A and B", "Shipped"], rows)
    if lists_rows:
        harness.table("Each row", [*keys, "ours"], listed)
