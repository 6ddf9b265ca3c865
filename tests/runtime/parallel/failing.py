"""One rank's side of test_failures.py: a loop in which one rank fails as the command says."""

import os
import signal
import sys
import time

import torch
import torch.distributed as dist
from torch import nn

from placement import Placer, Plan

way, failure = sys.argv[1:]
is_the_one = os.environ["RANK"] == "1"
model = nn.Sequential(*(nn.Sequential(nn.Linear(4, 4), nn.Tanh()) for _ in range(3)))
plan = Plan.from_dict({"device": "cpu", "parallel": way, "flags": {"train_unet": True}})
placer = Placer({"unet": model}, plan)
placer.apply("train")
optimizer = torch.optim.SGD(placer.trainable_parameters(), lr=0.1)


def fail(*_):
    print(f"failing at {time.time()}", flush=True)
    if failure == "raises":
        raise ValueError("a bad image")
    os.kill(os.getpid(), signal.SIGKILL)


for step in range(4):
    if step == 2 and failure == "skips a phase":
        if not is_the_one:
            with placer.phase("sample"):
                model(torch.ones(4))
        dist.barrier()
    elif step == 2 and is_the_one and failure == "is killed in a collective":
        model[1][0].register_forward_hook(fail)
    elif step == 2 and is_the_one and failure != "none":
        fail()
    model(torch.full((4,), float(dist.get_rank()))).sum().backward()
    optimizer.step()
    optimizer.zero_grad()
print(f"ends with {model[0][0].weight.sum().item()}", flush=True)
