"""With deferred copies, the simulated device shows a missing wait as NaN or 127."""

import simdev
import torch
from support import allocated

from placement.runtime.memory.transfers import CopyBatch, SideStream


def pinned(*values):
    return torch.tensor(values, dtype=torch.uint8).pin_memory()


def test_an_upload_can_be_read_after_its_wait_and_not_before(sim):
    stream = SideStream(sim)
    with simdev.deferred_copies():
        stream.upload("block", 4, [(0, pinned(1, 2)), (2, pinned(3, 4))])
        too_early = stream.memory("block").clone()
        stream.wait("block")
        in_time = stream.memory("block").clone()
    assert too_early.tolist() != [1, 2, 3, 4] and in_time.tolist() == [1, 2, 3, 4]


def test_after_a_drain_the_host_may_write_and_the_device_is_free(sim):
    stream, host, before = SideStream(sim), pinned(1, 2), allocated()
    with simdev.deferred_copies():
        stream.upload("block", 2, [(0, host)])
        memory = stream.memory("block")
        stream.drain()
        host.zero_()
        assert memory.tolist() == [1, 2]
    del memory
    assert allocated() == before and "block" not in stream


def test_a_download_has_landed_after_a_drain(sim):
    stream, host = SideStream(sim), pinned(0, 0)
    with simdev.deferred_copies():
        stream.download("saved", [(host, torch.tensor([5, 6], dtype=torch.uint8, device=sim))])
        assert host.tolist() == [127, 127]
        stream.drain()
        assert host.tolist() == [5, 6]


def test_an_upload_that_nothing_read_cannot_land_in_its_memorys_next_owner(sim):
    stream = SideStream(sim)
    with simdev.deferred_copies():
        stream.upload("block", 2, [(0, pinned(1, 2))])
        memory = stream.memory("block")
        stream.free("block")
        memory.fill_(5)
    assert memory.tolist() == [5, 5]


def test_an_upload_follows_the_download_of_its_bytes_once_that_is_freed(sim):
    down, up, host = SideStream(sim), SideStream(sim), pinned(0, 0)
    with simdev.deferred_copies():
        down.download("saved", [(host, torch.tensor([5, 6], dtype=torch.uint8, device=sim))])
        down.free("saved")
        up.upload("saved", 2, [(0, host)])
        memory = up.memory("saved")
        up.drain()
        assert memory.tolist() == [5, 6]


def test_a_batch_of_copies_has_landed_after_its_wait(sim):
    batch, host = CopyBatch(), pinned(0, 0)
    with simdev.deferred_copies():
        batch.copy(host, torch.tensor([5, 6], dtype=torch.uint8, device=sim))
        assert host.tolist() == [127, 127]
        batch.wait()
        assert host.tolist() == [5, 6]


def test_a_side_stream_is_entered_with_its_own_device_current(sim, monkeypatch):
    """Leaving a stream's context sets the device that it found, which gives that one a context."""
    found = []

    class Watched(torch.Stream):
        def __enter__(self):
            found.append(torch.accelerator.current_device_index())
            return super().__enter__()

    monkeypatch.setattr(torch, "Stream", Watched)
    SideStream(torch.device("sim:1")).upload("block", 1, [(0, pinned(1))])
    assert found == [1] and torch.accelerator.current_device_index() == 0
