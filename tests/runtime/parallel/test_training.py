"""Two and three ranks train as one process does that sees all their batches.

The cases are in tests/rank_cases, which each rank runs.
"""

import re

import launching
import pytest
from rank_cases import every_case

# Three ranks cut most weights unevenly. That bears on these.
UNEVEN = (
    "streamed LoRA|in full (and streamed|with)|frozen_weights"
    "|shard: (a_rank_reads|what_is_saved|a_checkpoint|a_number|a_write|a_grad_scaler)"
)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("ranks", "wanted"),
    [(2, "^shard"), (2, "^(?!shard)"), (3, UNEVEN)],
    ids=["2 shards", "2 replicas", "3 ranks"],
)
def test_every_case(device, tmp_path, ranks, wanted):
    own = [name for name in every_case() if re.search(wanted, name)]
    found = launching.outcomes("rank_cases", ranks, tmp_path, own)
    assert not any(found.values()), "\n".join(f"{k}: {v}" for k, v in found.items() if v)
