"""One rank of a full-size run, on torch's fake process group, whose collectives move nothing."""

import contextlib
from pathlib import Path
from unittest import mock

import full_size
import torch
import torch.distributed as dist
from full_size import GIB, plan_for
from torch.testing._internal.distributed.fake_pg import FakeStore

from placement import Placer, fit
from placement.estimate.memory.allowance import NCCL

RUNS = {
    "FLUX LoRA": ("flux-lora", "flux1-dev"),
    "FLUX full": ("flux-full", "flux1-dev"),
    "Qwen-Image LoRA": ("qwen-image-lora", "qwen-image"),
    "Qwen-Image full": ("flux-full", "qwen-image"),
}


def start(plan, folder):
    """The model is sharded while it is on the card, as whatever the host writes takes real RAM."""

    def placer(*args, **options):
        made = Placer(*args, **options)
        made.apply("train")
        return made

    with full_size.any_size(), mock.patch.object(full_size, "Placer", placer):
        return full_size.Run(plan, Path(folder))


@contextlib.contextmanager
def first_of(ranks):
    full_size.flush()
    dist.init_process_group("fake", store=FakeStore(), rank=0, world_size=ranks)
    try:
        yield
    finally:
        dist.destroy_process_group()


def plan_of(name, way, ranks, streamed=0, **workload):
    """`streamed` blocks of the denoiser are in RAM."""
    preset, model = RUNS[name]
    denoiser = {"stream_blocks": streamed, "stream_trainable": "full" in name} if streamed else {}
    phases = {"train": {"transformer": denoiser, "text_encoder": {"device": "released"}}}
    workload["processes"] = ranks
    return plan_for(preset, model=model, parallel=way, workload=workload, phases=phases)


def fitted_plan(name, way, ranks, gib, ram_gib):
    preset, model = RUNS[name]
    plan = plan_for(preset, model=model, parallel=way, workload={"processes": ranks})
    return fit(plan, gib * GIB, ram_gib * GIB)


def peaks_in_train(plan, folder):
    """The predicted peak, and that of two steps in no more memory than the estimate allows.

    The fake group has none of NCCL's buffers, so the run does not get their share.
    """
    said = full_size.predicted(plan)["train"]
    with first_of(plan.workload.processes):
        run = start(plan, folder)
        full_size.flush()
        with full_size.capacity(full_size.allowed(said) - NCCL):
            for _ in range(2):
                run.optimizer.zero_grad()
                run.step()
        measured = torch.cuda.max_memory_allocated()
        run.placer.close()
    return said["peak"], measured


def on_cards(plan, folder, gib):
    """The peak of going through every phase, on cards of this size."""
    with first_of(plan.workload.processes):
        run = start(plan, folder)
        peak = run.on_a_card(gib - NCCL / GIB)
        run.placer.close()
    return peak
