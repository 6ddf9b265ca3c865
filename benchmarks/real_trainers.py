"""Predictions for jobs, beside the peaks that their own trainers reached on the null device."""

import statistics
import tempfile
from pathlib import Path

import harness
from measured_runs import TABLE, compare

if __name__ == "__main__":
    rows = []
    with tempfile.TemporaryDirectory() as folder:
        for trainer, runs in TABLE["runs"].items():
            found = [compare(run, Path(folder)) for run in runs]
            errors = [each.error for each in found]
            spread = (min(errors), statistics.median(errors), max(errors))
            counts = (sum(each.is_too_low for each in found), sum(each.is_near for each in found))
            rows.append([trainer, len(found), *(f"{error:+.1%}" for error in spread), *counts])
    headers = ["Trainer", "Runs", "Lowest error", "Median", "Highest", "Too low", "Near"]
    harness.table("The highest peak of a job", headers, rows)
