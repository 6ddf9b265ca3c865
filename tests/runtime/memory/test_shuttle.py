"""Each of a shuttle's own waits, with copies that land as late as is legal."""

import pytest
import simdev
import torch

from placement.runtime.memory.host import HostMemory
from placement.runtime.memory.shuttle import Shuttle
from placement.runtime.memory.transfers import SideStream


@pytest.fixture
def shuttle(sim):
    with simdev.deferred_copies():
        yield Shuttle(sim, HostMemory())


def test_cargo_that_is_brought_back_at_once_waits_for_its_download(sim, shuttle):
    tensor = torch.tensor([1.0, 2.0], device=sim)
    shuttle.send_back("block", {"slot": tensor})
    shuttle.bring("block", {"slot": tensor})
    assert tensor.device == sim and tensor.tolist() == [1, 2]


def test_another_upload_can_follow_the_download_of_a_blocks_new_weights(sim, shuttle):
    home, uploads = torch.zeros(2, dtype=torch.uint8).pin_memory(), SideStream(sim)
    shuttle.send_back("block", {}, [(home, torch.tensor([5, 6], dtype=torch.uint8, device=sim))])
    shuttle.finish_download("block")
    uploads.upload("block", 2, [(0, home)])
    uploads.wait("block")
    assert uploads.memory("block").tolist() == [5, 6]


def test_after_a_drain_the_host_may_write_what_was_on_its_way_up(sim, shuttle):
    tensor = torch.tensor([1.0, 2.0]).pin_memory()
    on_host = tensor.data
    shuttle.bring("block", {"slot": tensor})
    shuttle.drain()
    on_host.zero_()
    assert tensor.tolist() == [1, 2]
