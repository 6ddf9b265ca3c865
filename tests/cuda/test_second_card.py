"""A run on `cuda:1` leaves `cuda:0` without a context, which would cost it hundreds of MiB."""

import os
import subprocess
import sys

SCRIPT = """
import atexit, gc, sys
import nullcuda

def check(when):
    print(when, nullcuda.state.contexts, flush=True)

atexit.register(check, "exit")

import torch
from placement import Placer, Plan
from placement.runtime.memory.host import HostMemory
from placement.runtime.memory.transfers import SideStream, StagedUploads

class Block(torch.nn.Module):
    def __init__(self, *sizes):
        super().__init__()
        self.linear = torch.nn.Linear(*sizes)

    def forward(self, x):
        return self.linear(x).relu()

class Model(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.blocks = torch.nn.ModuleList(Block(256, 256) for _ in range(6))

    def forward(self, x):
        for block in self.blocks:
            x = block(x)
        return x

device = torch.device("cuda:1")
train = {
    "unet": {"stream_blocks": 6, "stream_trainable": True, "offload_activations": True},
    "optimizer": {"device": "cpu", "step_in_backward": True},
}
plan = {"device": "cuda:1", "flags": {"train_unet": True}, "phases": {"train": train}}
model = Model()
placer = Placer({"unet": model}, Plan.from_dict(plan), log=sys.argv[1])
placer.apply("train")
check("apply")
placer.attach(optimizer := torch.optim.SGD(placer.trainable_parameters(), momentum=0.9))
for _ in range(2):
    model(torch.ones(2048, 256, device=device)).sum().backward()
    optimizer.step()
    optimizer.zero_grad()
check("steps")
placer.apply("unload")
check("unload")

staged = StagedUploads(device, 1024, HostMemory())
staged.upload(torch.empty(4096, device=device), torch.ones(4096))
check("staged")
streams = [SideStream(device), SideStream(device)]
for stream in streams:
    stream.upload("block", 4, [(0, torch.ones(4, dtype=torch.uint8).pin_memory())])
streams[0].cycle = streams[0]
del streams[0]
del staged, placer, model, optimizer
gc.collect()
check("collected")
"""


def test_nothing_makes_a_context_on_the_first_card(null, tmp_path):
    done = subprocess.run(
        [sys.executable, "-c", SCRIPT, tmp_path / "memory.jsonl"],
        env=os.environ | {"NULLCUDA_DEVICES": "2"},
        capture_output=True,
        text=True,
        timeout=120,
    )
    assert done.returncode == 0 and "Exception ignored" not in done.stderr, done.stderr
    moments = ("apply", "steps", "unload", "staged", "collected", "exit")
    assert done.stdout.splitlines() == [f"{moment} {0b10}" for moment in moments]
