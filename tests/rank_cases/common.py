"""What the cases share. Every rank also trains a plain twin on all the batches."""

import copy
import functools
import os

import narrow
import tiny
import torch
import torch.distributed as dist
from diffusers import FluxTransformer2DModel
from fine_tuning import Stack
from peft import LoraConfig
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
NF4 = {"workload": {"apply": True, "quantize": {"transformer": "nf4"}}}
STATE_IN_RAM = {"optimizer": {"device": "cpu"}}


def case(*ways):
    """Register a function once for each way, with the plan's `parallel` as its first argument."""

    def register(function):
        for way in ways:
            CASES[f"{way}: {function.__name__}"] = functools.partial(function, way)

    return register


both = case("replicate", "shard")


def card():
    """The one that the first Placer is to take. A case may ask before that."""
    kind = torch.accelerator.current_accelerator().type
    return torch.device(kind, RANK % torch.accelerator.device_count())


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


def trains_like_a_twin(parts, plan, loss, make=OPTIMIZERS["sgd"], between=lambda placer, n: None):
    twins = copy.deepcopy(parts)
    placer = Placer(dict(parts), plan)
    placer.apply("train")
    twins.to(card()).train()
    ours, plain = make(placer.trainable_parameters()), make(list(twins.parameters()))
    placer.attach(ours)
    for number in range(4):
        own, every = batches(number)
        step(parts, ours, own, loss=loss)
        step(twins, plain, every, loss=loss)
        between(placer, number)
    assert_close(learners(parts), learners(twins))
    placer.close()


def stacks(*names, reentrant=None):
    torch.manual_seed(0)
    parts = nn.ModuleDict({name: Stack(reentrant) for name in names})
    for module in parts.modules():
        if isinstance(module, nn.Dropout):
            module.p = 0
    return parts


def stack_loss(parts, batch, name="transformer"):
    return parts[name](torch.full((2, 4), batch / 8, device=card())).square().mean()
