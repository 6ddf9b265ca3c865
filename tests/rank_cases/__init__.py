"""One rank's side of tests/runtime/parallel/test_training.py: torchrun -m rank_cases FOLDER."""


def every_case():
    """Importing their modules registers them."""
    from rank_cases import common, loops, mistakes, plans, same_model, saving, shard_tensors  # noqa: F401

    return common.CASES
