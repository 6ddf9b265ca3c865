import json
import os
import subprocess
import sys

import psutil
import pytest
import torch.distributed as dist

from placement import StateError
from placement.runtime.parallel import roll_call


@pytest.mark.parametrize(
    ("is_alive", "said"), [(True, "rank 1 is still away"), (False, "rank 1 has stopped answering")]
)
def test_a_silent_rank_is_not_taken_for_dead_while_its_process_runs(monkeypatch, is_alive, said):
    """A long call into C, such as a tokenizer's, holds the GIL and so stops the pulse."""
    monkeypatch.setattr(roll_call, "_BEAT", 0.01)
    monkeypatch.setattr(roll_call, "_SILENT_AFTER", 0.02)
    with subprocess.Popen([sys.executable, "-S", "-c", ""]) as ended:
        pid = os.getpid() if is_alive else ended.pid
        began = psutil.Process(pid).create_time()
    store = dist.HashStore()
    store.set("1/1", json.dumps([0, "", None]))
    store.set("pulse/1", json.dumps([1, 0, None, [pid, began]]))
    rank_0 = roll_call.RollCall(store, 0, 2, lambda: 0, patience=0.3 if is_alive else 60)
    with pytest.raises(StateError, match=said):
        rank_0.meet("step")
