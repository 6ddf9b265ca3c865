import re
import sys
from pathlib import Path

import launching
import pytest
import tiny
import torch
from diffusers import FluxTransformer2DModel

BLOCKS = 96


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="needs the proportional set size")
def test_two_replicas_that_stream_take_little_more_ram_than_one(sim, tmp_path):
    small = tiny.build(tiny.flux)[0]
    small.save_pretrained(tmp_path / "small")
    sizes = {"num_layers": 0, "num_single_layers": BLOCKS, "num_attention_heads": 28}
    with torch.device("meta"):
        large = FluxTransformer2DModel.from_config(small.config, **sizes)
    large.to_empty(device="cpu").requires_grad_(False)
    for weight in large.parameters():
        weight.fill_(0.001)
    large.save_pretrained(tmp_path / "large")
    weights = sum(weight.nbytes for weight in large.parameters())
    del large

    def added(ranks):
        script = Path(__file__).with_name("streaming_replica.py")
        done = launching.torchrun(
            ranks, script, tmp_path / "small", tmp_path / "large", str(BLOCKS)
        )
        assert done.returncode == 0, done.stderr[-4000:]
        return sum(map(int, re.findall(r"added (-?\d+)", done.stdout)))

    one, two = added(1), added(2)
    print(f"In MiB: weights {weights >> 20}, one replica {one >> 20}, two {two >> 20}")
    # The system's cache of the file is in no process's set, so it is added here in full.
    assert two + weights < 1.2 * one
    assert 1 << 30 < weights < one < 1.1 * weights  # What `prepare` was given has been freed.
