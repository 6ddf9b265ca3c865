"""One rank's side of test_training.py. Every rank also trains a plain twin on all the batches."""

import copy
import datetime
import functools
import os

import pytest
import simdev
import torch
import torch.distributed as dist

if __name__ == "__main__" and not torch.accelerator.is_available():
    simdev.register()

import launching
import narrow
import tiny
from diffusers import FluxTransformer2DModel
from diffusers.training_utils import EMAModel
from peft import LoraConfig
from support import late_copies
from torch import nn
from torch.distributed.tensor import DTensor
from transformers import Adafactor

from placement import Placer, Plan

RANK, SIZE = int(os.environ.get("RANK", 0)), int(os.environ.get("WORLD_SIZE", 1))
CASES = {}
OPTIMIZERS = {
    # A wrong scale of the gradients shows under SGD, and with this `eps` under AdamW too.
    "adamw": functools.partial(torch.optim.AdamW, lr=0.01, eps=1e-3),
    "fused": functools.partial(torch.optim.AdamW, lr=0.01, eps=1e-3, fused=True),
    "sgd": functools.partial(torch.optim.SGD, lr=0.1, momentum=0.9, weight_decay=0.1),
    "adafactor": functools.partial(Adafactor, lr=0.01, relative_step=False, eps=(1e-6, 1e-3)),
}
STREAMED, LEARNERS_STREAMED = {"stream_blocks": 3}, {"stream_blocks": 3, "stream_trainable": True}
STATE_IN_RAM = {"optimizer": {"device": "cpu"}}


def case(*ways):
    """Register a function once for each way, with the plan's `parallel` as its first argument."""

    def register(function):
        for way in ways:
            CASES[f"{way}: {function.__name__}"] = functools.partial(function, way)

    return register


both = case("replicate", "shard")


def card():
    kind = torch.accelerator.current_accelerator().type
    return torch.device(kind, torch.accelerator.current_device_index())


def whole(tensor):
    tensor = tensor.detach()
    return (tensor.full_tensor() if isinstance(tensor, DTensor) else tensor).cpu().clone()


def learners(model):
    return {name: whole(p) for name, p in model.named_parameters() if p.requires_grad}


def assert_close(found, expected, tolerance=2e-5):
    torch.testing.assert_close(found, expected, rtol=tolerance * 10, atol=tolerance)


def predict(model, batch, dtype=torch.float32):
    generator = torch.Generator().manual_seed(batch)

    def noise(*shape):
        return torch.randn(*shape, generator=generator).to(card(), dtype)

    inputs = (noise(2, 16, 4), noise(2, 5, 16), noise(2, 16), noise(2), noise(16, 3), noise(5, 3))
    return model(*inputs).sample.float()


def loss(model, batch, dtype=torch.float32):
    return (predict(model, batch, dtype) - 1).square().mean()


def add_lora(model, seed=RANK):
    """Each rank draws its own, and all must go on with rank 0's."""
    torch.manual_seed(seed)
    model.add_adapter(LoraConfig(r=2, target_modules=["to_q", "to_v"], init_lora_weights=False))


def plan_for(way, lora, state=(), train=(), **keys):
    flags = {"train_unet": True, "train_lora": lora, "cached_latents": True}
    phases = {"train": {"transformer": dict(state), **dict(train)}, **keys.pop("phases", {})}
    return Plan.from_dict({"parallel": way, "flags": flags, "phases": phases, **keys})


def saved_flux(folder, dtype=torch.float32):
    if RANK == 0:
        tiny.build(tiny.flux)[0].to(dtype).save_pretrained(folder / "model")
    dist.barrier()
    return folder / "model"


def start(folder, plan, lazy=True):
    """A Placer, its denoiser, and the twin of that with rank 0's values."""
    lora, quantised = plan.flags.train_lora, bool(plan.workload.quantize)
    twin = FluxTransformer2DModel.from_pretrained(path := saved_flux(folder)).train()
    if lazy:
        prepare = {"transformer": add_lora} if lora else {}
        placer = Placer.from_pretrained(path, plan, prepare=prepare)
    else:
        model = copy.deepcopy(twin)
        add_lora(model) if lora else None
        with torch.no_grad():
            for weight in model.parameters() if not lora else ():
                weight.add_(RANK)
        placer = Placer({"transformer": model}, plan)
    if quantised:  # The layers that the Placer leaves plain are read off its model.
        for path, layer in list(twin.named_modules()):
            ours = placer.components["transformer"].get_submodule(path)
            if "4bit" in type(getattr(ours, "base_layer", ours)).__name__:
                holder = nn.Sequential(
                    layer.to(card()) if lazy and card().type == "cuda" else layer
                )
                narrow.quantise(holder, "nf4")
                twin.set_submodule(path, holder[0])
                twin.is_loaded_in_4bit = True
        assert twin.is_loaded_in_4bit
    if lora:
        add_lora(twin, seed=0)
    return placer, placer.components["transformer"], twin.to(card())


def step(model, optimizer, batches, clip=None, loss=loss):
    for batch in batches:
        (loss(model, batch) / len(batches)).backward()
    weights = [p for group in optimizer.param_groups for p in group["params"]]
    norm = nn.utils.clip_grad_norm_(weights, clip).item() if clip else 0
    optimizer.step()
    optimizer.zero_grad()
    return norm


def batches(number, accumulation=1):
    """This rank's, and all of them."""
    every = range(number * SIZE * accumulation, (number + 1) * SIZE * accumulation)
    return every[RANK::SIZE], every


def matches_one_process(folder, plan, optimizer="adamw", lazy=True, accumulation=1, clip=None):
    placer, model, twin = start(folder, plan, lazy)
    with placer.phase("sample"):
        predict(model, 99)
    placer.apply("train")
    ours = OPTIMIZERS[optimizer](weights := placer.trainable_parameters())
    plain = OPTIMIZERS[optimizer](twins := [p for p in twin.parameters() if p.requires_grad])
    averages = EMAModel(weights, decay=0.5), EMAModel(twins, decay=0.5)
    placer.attach(ours)
    placer.attach(averages[0], weights)
    for number in range(4):
        own, every = batches(number, accumulation)
        with late_copies(card()):
            norm = step(model, ours, own, clip)
        assert norm == pytest.approx(step(twin, plain, every, clip), rel=1e-4)
        assert not clip or norm > clip
        averages[0].step(weights)
        averages[1].step(twins)
        if number == 1:
            with placer.phase("sample"):
                assert_close(predict(model, 99).cpu(), predict(twin, 99).cpu(), 1e-4)
            with placer.phase("unload"):
                assert all(weight.is_cpu for weight in model.parameters())
            model.to(card())
    assert_close(learners(model), learners(twin))
    assert_close(*(list(map(whole, each.shadow_params)) for each in averages))
    is_sharded = any(isinstance(weight, DTensor) for weight in model.parameters())
    assert is_sharded == (plan.parallel == "shard")
    assert not (found := [each for each in placer.check() if each.kind != "workload"]), found
    placer.close()


def matching(name, lora, state=(), train=(), keys=(), ways=("replicate", "shard"), **options):
    def run(way, folder):
        matches_one_process(folder, plan_for(way, lora, state, train, **dict(keys)), **options)

    run.__name__ = name
    case(*ways)(run)


NF4 = {"workload": {"apply": True, "quantize": {"transformer": "nf4"}}}
CHECKPOINTED = {"workload": {"apply": True, "gradient_checkpointing": True}}
VISITING = {"phases": {"sample": {"transformer": {"device": "on_demand"}}}}
matching("a LoRA", True)
matching("a LoRA on given modules", True, lazy=False, accumulation=2, clip=1e-3)
matching("a streamed LoRA", True, STREAMED, keys=CHECKPOINTED | VISITING)
matching("a LoRA on nf4", True, keys=NF4)
matching("a streamed LoRA on given nf4", True, STREAMED, keys=NF4, lazy=False)
matching("a LoRA on demand", True, {"device": "on_demand", "offload_activations": True})
matching("in full", False, keys=CHECKPOINTED, accumulation=2, clip=0.01)
matching("in full on given modules", False, keys=VISITING, lazy=False, optimizer="sgd")
matching("in full with Adafactor", False, optimizer="adafactor")
matching("in full with its state in RAM", False, train=STATE_IN_RAM, optimizer="fused")
matching("in full and streamed", False, LEARNERS_STREAMED, accumulation=2, clip=0.01)
matching("streamed with Adafactor", False, LEARNERS_STREAMED, optimizer="adafactor")
matching("stepped on the CPU", False, LEARNERS_STREAMED, {"optimizer": {"step_on_cpu": True}})
matching("offloaded activations", False, {"offload_activations": True})
matching(
    "a step in backward", False, train={"optimizer": {"step_in_backward": True}}, ways=["shard"]
)

if __name__ == "__main__":
    torch.backends.cuda.matmul.allow_tf32 = False
    dist.init_process_group("gloo", timeout=datetime.timedelta(seconds=40))
    launching.run_cases(CASES)
