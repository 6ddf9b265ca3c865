"""One rank's side of test_shared_ram.py. It prints what a streamed step has added to its RAM."""

import ctypes
import sys

import psutil
import simdev
import torch

DEVICE = simdev.register()

from diffusers import FluxTransformer2DModel  # noqa: E402, F401  Its import is no weight.
from peft import LoraConfig  # noqa: E402

from placement import Placer, Plan  # noqa: E402


def add_lora(model):
    model.add_adapter(LoraConfig(r=2, target_modules=["to_q"]))


def load(folder, blocks):
    flags = {"train_unet": True, "train_lora": True, "cached_latents": True}
    phases = {"train": {"transformer": {"stream_blocks": blocks}}}
    plan = Plan.from_dict({"parallel": "replicate", "flags": flags, "phases": phases})
    placer = Placer.from_pretrained(folder, plan, prepare={"transformer": add_lora})
    placer.apply("train")
    return placer


def step(placer):
    shapes = ((1, 4, 4), (1, 2, 16), (1, 16), (1,), (4, 3), (2, 3))
    for _ in range(2):
        inputs = [torch.ones(shape, device=DEVICE.type) for shape in shapes]
        placer.components["transformer"](*inputs).sample.sum().backward()
    ctypes.CDLL(None).malloc_trim(0)  # The simulated card's buffers leave holes in the heap.


def proportional_set_size():
    if torch.distributed.is_initialized():
        torch.distributed.barrier()
    on_the_card = torch.accelerator.memory_reserved()  # The simulated one is RAM too.
    return psutil.Process().memory_full_info().pss - on_the_card


step(placer := load(sys.argv[1], 4))  # A tiny model, so that every library has been read.
placer.close()
before = proportional_set_size()
placer = load(sys.argv[2], int(sys.argv[3]))
loaded = proportional_set_size()
step(placer)
print(f"added {max(loaded, proportional_set_size()) - before} bytes", flush=True)
proportional_set_size()
