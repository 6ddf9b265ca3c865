"""Two and three ranks train as one process does that sees all their batches.

The cases are in training_cases.py, which each rank runs.
"""

import importlib.util
from pathlib import Path

import launching
import pytest

SCRIPT = Path(__file__).with_name("training_cases.py")


def names():
    spec = importlib.util.spec_from_file_location("training_cases", SCRIPT)
    spec.loader.exec_module(module := importlib.util.module_from_spec(spec))
    return list(module.CASES)


@pytest.mark.slow
@pytest.mark.sweep
@pytest.mark.parametrize("way", ["replicate", "shard", "auto"])
@pytest.mark.parametrize("ranks", [2, 3])
def test_every_case(device, tmp_path, ranks, way):
    own = [name for name in names() if name.startswith(way)]
    found = launching.outcomes(SCRIPT, ranks, tmp_path, own)
    assert not any(found.values()), "\n".join(f"{k}: {v}" for k, v in found.items() if v)
