import logging
from collections import Counter

import pytest
import simdev
import torch
from support import loss_of, nbytes, on, plan, quantised_flux, trio
from torch.profiler import ProfilerActivity, profile

from placement import Placer


def ranges(call):
    with profile(activities=[ProfilerActivity.CPU]) as recorded:
        call()
    names = (event.name for event in recorded.events())
    return Counter(n.removeprefix("placement.") for n in names if n.startswith("placement."))


def lines(caplog, level):
    return [r.getMessage() for r in caplog.records if (r.name, r.levelno) == ("placement", level)]


def test_each_transition_logs_what_it_moved(device, caplog):
    vae = torch.nn.Linear(1024, 512, bias=False)
    placer = Placer({"vae": vae}, plan(device, {"cached_latents": True}))
    caplog.set_level(logging.DEBUG, "placement")
    with placer.phase("decode"):
        placer.apply("decode")
    assert nbytes(vae) == 2 * 2**20
    assert [line.rpartition(", in ")[0] for line in lines(caplog, logging.INFO)] == [
        "decode: 2.0 MiB uploaded",
        "decode: nothing moved",
        "back to start: 2.0 MiB downloaded",
    ]
    assert lines(caplog, logging.DEBUG)[:2] == [
        f"'vae': 2.0 MiB go from cpu to {device}",
        "'vae': 1 modules go into eval mode",
    ]


def test_a_rollback_is_logged(sim, caplog):
    placer = Placer(trio()[0], plan(sim))
    placer.apply("train")
    caplog.set_level(logging.INFO, "placement")
    with simdev.fail_allocation(5), pytest.raises(torch.OutOfMemoryError):
        placer.apply("sample")
    (line,) = lines(caplog, logging.INFO)
    assert line.startswith("roll back to 'train' after OutOfMemoryError: ")


def test_a_transition_has_ranges_for_itself_its_copies_and_its_wait(device):
    placer = Placer(trio()[0], plan(device))
    placer.apply("train")
    found = ranges(lambda: placer.apply("decode"))
    assert found == dict.fromkeys(
        ("transition decode", "download", "upload", "wait on the host"), 1
    )


def test_a_streamed_step_has_a_range_for_each_upload_and_wait(device):
    model, forward = quantised_flux("plain")
    Placer({"unet": model}).apply({"unet": on(device, trainable="lora", stream_blocks=4)})
    loss_of(forward(model, device)).backward()
    found = ranges(lambda: loss_of(forward(model, device)).backward())
    first, last = "unet.transformer_blocks", "unet.single_transformer_blocks"
    # Backward begins with the two blocks that forward left on the device, and the reverse.
    uploads = {f"{first}.0": 1, f"{first}.1": 1, f"{last}.0": 1, f"{last}.1": 1}
    assert {name: found[f"upload {name}"] for name in uploads} == uploads
    assert all(found[f"wait {name}"] >= 2 for name in uploads) and found["wait on the host"] == 1


def test_offloaded_activations_have_a_range_for_each_copy(device):
    model = torch.nn.Sequential(*(torch.nn.Linear(8, 8) for _ in range(3)))
    Placer({"unet": model}).apply({"unet": on(device, offload_activations=True)})
    found = ranges(lambda: model(torch.ones(2, 8, device=device)).sum().backward())
    # Each layer saves its input.
    assert found == {"download activations": 3, "upload activations": 3, "wait activations": 6}
