"""Two and three ranks train as one process does that sees all their batches.

The cases are in training_cases.py, which each rank runs.
"""

import importlib.util
import re
from pathlib import Path

import launching
import pytest

SCRIPT = Path(__file__).with_name("training_cases.py")
# Three ranks cut most weights unevenly. That bears on these.
UNEVEN = "streamed LoRA|in full and streamed|in full with|shard: (a_rank_reads|what_is_saved)"


def names():
    spec = importlib.util.spec_from_file_location("training_cases", SCRIPT)
    spec.loader.exec_module(module := importlib.util.module_from_spec(spec))
    return list(module.CASES)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("ranks", "wanted"),
    [(2, "^shard"), (2, "^(?!shard)"), (3, UNEVEN)],
    ids=["2 shards", "2 replicas", "3 ranks"],
)
def test_every_case(device, tmp_path, ranks, wanted):
    own = [name for name in names() if re.search(wanted, name)]
    found = launching.outcomes(SCRIPT, ranks, tmp_path, own)
    assert not any(found.values()), "\n".join(f"{k}: {v}" for k, v in found.items() if v)
