"""One rank's side of tests/runtime/parallel/test_training.py: torchrun -m rank_cases FOLDER."""

import importlib

MODULES = ("gradient_hooks", "loops", "mistakes", "plans", "same_model", "saving", "shard_tensors")


def every_case():
    """Importing their modules registers them."""
    for name in MODULES:
        importlib.import_module(f"rank_cases.{name}")
    return importlib.import_module("rank_cases.common").CASES
