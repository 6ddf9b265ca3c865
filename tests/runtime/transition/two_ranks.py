"""One of two processes joined over gloo. Each scenario asserts for itself."""

import os
import sys
from importlib.util import find_spec

import simdev
import torch
import torch.distributed as dist

DEVICE = simdev.register()

from support import loss_of, plan, quantised_flux, same_bits, trio  # noqa: E402

from placement import Placer, StateError  # noqa: E402

RANK = int(os.environ["RANK"])


def on_both_ranks(parameters):
    own = torch.cat([p.detach().flatten() for p in parameters]).cpu()
    both = [torch.empty_like(own) for _ in range(2)]
    dist.all_gather(both, own)
    assert same_bits(*both)
    return own


def ddp(phases, **state):
    parts, _ = trio()
    parts["unet"], forward = quantised_flux("plain")
    placer = Placer(parts, plan(DEVICE, phases={"train": {"unet": state}}))
    placer.apply("train")
    model = placer.components["unet"] = torch.nn.parallel.DistributedDataParallel(parts["unet"])
    optimizer = torch.optim.AdamW(placer.trainable_parameters())
    placer.attach(optimizer)
    for _ in range(3):
        loss_of(forward(model, DEVICE) * (RANK + 1)).backward()
        optimizer.step()
        optimizer.zero_grad()
        for phase in phases if RANK == 0 else ():
            with placer.phase(phase):
                assert parts["unet"].proj_out.weight.is_cpu and placer.check() == []
                assert all(p.device == DEVICE for p in placer.trainable_parameters())
    return on_both_ranks(placer.trainable_parameters())


def rank_zero_samples_alone():
    expected = ddp([])
    assert same_bits(ddp(["decode"]), expected)
    assert same_bits(ddp(["decode"], stream_blocks=4), expected)
    assert same_bits(ddp(["decode"], device="on_demand", stream_blocks=4), expected)


def what_the_plan_quantised_or_rounds_stays_in_sync():
    fp8 = {"workload": {"apply": True, "quantize": {"unet": "fp8"}}}
    for keys in ({"dtypes": {"trainable": "bf16"}}, *[fp8] * bool(find_spec("torchao"))):
        inner, forward = quantised_flux("plain")
        placer = Placer({"unet": inner}, plan(DEVICE, **keys))
        placer.apply("train")
        model = torch.nn.parallel.DistributedDataParallel(inner)
        optimizer = torch.optim.SGD(placer.trainable_parameters(), lr=0.1)
        before = on_both_ranks(placer.trainable_parameters())
        for _ in range(3):
            loss_of(forward(model, DEVICE) * (RANK + 1)).backward()
            optimizer.step()
            optimizer.zero_grad()
        assert not torch.equal(on_both_ranks(placer.trainable_parameters()), before)


def with_accelerate(folder):
    from accelerate import Accelerator

    # accelerate runs gloo only for what it takes to be CPU ranks.
    os.environ["ACCELERATE_TORCH_DEVICE"] = str(DEVICE)
    accelerator = Accelerator(mixed_precision="bf16", cpu=True)
    assert accelerator.device == DEVICE
    parts, forward = trio()
    placer = Placer(parts, plan(accelerator.device, dtypes={"frozen": "bf16", "trainable": "fp32"}))
    placer.apply("train")
    inner = torch.optim.AdamW(placer.trainable_parameters())
    model, optimizer = accelerator.prepare(parts["unet"], inner, device_placement=[False, True])
    assert isinstance(model, torch.nn.parallel.DistributedDataParallel)
    placer.attach(optimizer)

    def train():
        accelerator.backward(loss_of(forward(model, accelerator.device) * (RANK + 1)))
        optimizer.step()
        optimizer.zero_grad()
        with placer.phase({"unet": {"device": "cpu"}, "optimizer": {"device": "cpu"}}):
            assert all(state["exp_avg"].is_cpu for state in inner.state.values())
        return on_both_ranks(placer.trainable_parameters())

    train()
    accelerator.save_state(folder)
    accelerator.wait_for_everyone()
    expected = train()
    accelerator.load_state(folder)
    assert same_bits(train(), expected)


def fsdp_is_external():
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.fsdp import fully_shard

    parts, forward = trio(lora=False)
    fully_shard(parts["unet"], mesh=init_device_mesh("cpu", (2,)))
    flags = {"train_unet": True, "cached_latents": True}
    try:
        Placer(parts, plan(DEVICE, flags))
    except StateError as error:
        assert "'unet' is placed by FSDP" in str(error)
    else:
        raise AssertionError("FSDP went unnoticed")
    placer = Placer(parts, plan(DEVICE, flags, phases={"train": {"unet": {"device": "external"}}}))
    placer.apply("train")
    optimizer = torch.optim.AdamW(placer.trainable_parameters())
    placer.attach(optimizer)
    losses = []
    for _ in range(3):
        losses.append(loss_of(forward(parts["unet"], "cpu")))
        losses[-1].backward()
        optimizer.step()
        optimizer.zero_grad()
        with placer.phase("sample"):
            assert parts["vae"].device == DEVICE and forward(parts["unet"], "cpu").isfinite().all()
    assert losses[-1] < losses[0] and placer.check() == []
    forward(parts["unet"], "cpu")
    placer.apply({"unet": {"trainable": "none"}})
    assert not forward(parts["unet"], "cpu").requires_grad


if __name__ == "__main__":
    dist.init_process_group("gloo")
    for scenario in (
        rank_zero_samples_alone,
        what_the_plan_quantised_or_rounds_stays_in_sync,
        lambda: with_accelerate(sys.argv[1]),
        fsdp_is_external,
    ):
        scenario()
        print("passed", flush=True)
    dist.destroy_process_group()
