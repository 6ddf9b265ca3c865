from pathlib import Path

import pytest
from support import python


@pytest.mark.slow
def test_ddp_accelerate_and_fsdp_in_two_processes(sim, tmp_path):
    launcher = ["-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1"]
    script = Path(__file__).with_name("two_ranks.py")
    result = python(*launcher, "--nproc-per-node=2", script, tmp_path, timeout=400)
    assert result.returncode == 0, result.stderr[-6000:]
    assert result.stdout.count("passed") == 8
