"""The process group in which our collectives run."""

import pytest
from support import python

# It has a process of its own, since a failure is a crash.
MANY_GATHERS = """
import torch
import torch.distributed as dist
from placement.runtime.parallel.ranks import Ranks

dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
group = Ranks(takes_a_card=False).group
# Two workers crash below almost always, but only sometimes on a busy machine.
assert group._get_backend(torch.device("cpu")).options._threads == 1
of_dtensor, rows = torch.ops._c10d_functional, torch.arange(4.0)
for _ in range(4000):
    started = [of_dtensor.all_gather_into_tensor(rows, 1, group.group_name) for _ in range(64)]
    gathered = [of_dtensor.wait_tensor(each) for each in started]
    assert torch.equal(torch.stack(gathered), rows.expand(64, 4))
dist.destroy_process_group()
"""


@pytest.mark.slow
@pytest.mark.parametrize("debug", ["OFF", "DETAIL"])
def test_gathers_that_end_together_leave_the_heap_whole(debug):
    done = python("-c", MANY_GATHERS, env={"TORCH_DISTRIBUTED_DEBUG": debug}, timeout=500)
    assert done.returncode == 0, done.stderr
