"""Every rank has one model, and reads the same numbers from it."""

import contextlib
import copy

import pytest
import tiny
import torch
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import DTensor, Partial

from placement import Placer, StateError
from rank_cases.common import (
    NF4,
    OPTIMIZERS,
    RANK,
    SIZE,
    STREAMED,
    add_lora,
    assert_close,
    batches,
    both,
    card,
    case,
    learners,
    plan_for,
    predict,
    stack_loss,
    stacks,
    step,
    whole,
)

READINGS = {
    "a norm": lambda found: found[-1].norm().item(),
    "a sum": lambda found: float(found[-1].sum()),
    "a count": lambda found: int((found[-1] > 0).sum()),
    "the largest": lambda found: found[-1].abs().max().cpu().item(),
    "a test": lambda found: bool((found[-1] == found[-1].max()).any()),
    "one value": lambda found: found[-1][-1, -1].item(),
    "a sum of sums": lambda found: sum(each.square().sum() for each in found).item(),
    "a sum of norms": lambda found: torch.stack([each.norm() for each in found]).sum().item(),
    "a mean of norms": lambda found: torch.stack([each.norm() for each in found]).mean().item(),
    "norms of columns": lambda found: found[-1].norm(dim=0).sum(0).item(),
    "the total norm": lambda found: nn.utils.get_total_norm(found, torch.inf).item(),
}


def assert_the_same_readings(parts, twins):
    for take in (lambda weight: weight.detach(), lambda weight: weight.grad):
        both = [[take(b.layer.weight) for b in each.transformer.blocks] for each in (parts, twins)]
        for name, read in READINGS.items():
            assert read(both[0]) == pytest.approx(read(both[1]), rel=1e-4), name


@case("shard")
def a_number_read_from_shards_is_the_whole_weights(way, _):
    for state in ({}, {"stream_blocks": 4, "stream_trainable": True}):
        parts = stacks("transformer")
        twins = copy.deepcopy(parts)
        with contextlib.closing(Placer(dict(parts), plan_for(way, False, state))) as placer:
            placer.apply("train")
            stack_loss(parts, RANK).backward()
            (sum(stack_loss(twins.to(card()), batch) for batch in range(SIZE)) / SIZE).backward()
            assert_the_same_readings(parts, twins)
            weight = parts.transformer.blocks[1].layer.weight
            norm = weight.grad.norm()
            with pytest.raises(StateError, match="rank 0 is to read a number from shards"):
                norm.item() if RANK == 0 else stack_loss(parts, RANK)
        assert_the_same_readings(parts, twins)


@case("shard")
def a_dtensor_of_the_scripts_own_is_left_to_torch(way, _):
    parts = stacks("transformer")
    with contextlib.closing(Placer(dict(parts), plan_for(way, False))) as placer:
        placer.apply("train")
        mesh = init_device_mesh("cpu", (SIZE,))
        own = DTensor.from_local(torch.tensor(RANK + 1.0), mesh, [Partial()])
        assert RANK or own.item() == 1


def drawn_with(seed):
    """A frozen model with a LoRA, a frozen component beside it, and a buffer in each."""
    model = tiny.build(tiny.flux)[0]
    torch.manual_seed(seed)
    helper = nn.Linear(4, 4)
    for module in (model.transformer_blocks[1], helper):
        module.register_buffer("frequencies", torch.randn(4))
    for weight in model.parameters():
        weight.data.add_(torch.randn_like(weight), alpha=0.01)
    add_lora(model, seed)
    return nn.ModuleDict({"transformer": model, "text_encoder": helper})


@both
def frozen_weights_and_buffers_are_rank_0s(way, _):
    on_the_card = {"text_encoder": {"device": "accelerator"}}
    for state in ({}, STREAMED, {"device": "on_demand"}):
        parts, twins = drawn_with(RANK), drawn_with(0)
        parts.text_encoder.register_buffer("cache", torch.ones(RANK + 1), persistent=False)
        plan = plan_for(way, True, state, on_the_card)
        with contextlib.closing(Placer(dict(parts), plan)) as placer:
            with placer.phase("sample"):  # Its copies in RAM must not come back.
                predict(parts.transformer, 0)
            for phase in ("train", "unload", "train"):
                placer.apply(phase)
            found = [predict(each.transformer, 0).cpu() for each in (parts, twins.to(card()))]
            assert_close(*found, 1e-4)
            found = [{k: whole(v) for k, v in each.state_dict().items()} for each in (parts, twins)]
            assert_close(*found, tolerance=0)


@both
def quantised_weights_are_rank_0s(way, _):
    outputs = []
    for seed in (RANK, 0):
        model = drawn_with(seed).transformer
        plan = plan_for(way, True, STREAMED, **NF4)
        with contextlib.closing(Placer({"transformer": model}, plan)) as placer:
            placer.apply("train")
            outputs.append(predict(model, 0).cpu())
    assert_close(*outputs, tolerance=0)


class Centred(nn.Module):
    """Its output depends on a running mean, as a codebook's does."""

    def __init__(self):
        super().__init__()
        self.register_buffer("mean", torch.zeros(4))

    def forward(self, x):
        self.mean.data.lerp_(x.detach().mean(0), 0.5)
        return x - self.mean


@both
def a_running_mean_goes_as_under_ddp(way, _):
    parts = stacks("transformer")
    parts.transformer.first = nn.Sequential(Centred(), parts.transformer.first)
    twin = copy.deepcopy(parts.transformer).to(card())
    wrapped = {
        "transformer": nn.parallel.DistributedDataParallel(twin, find_unused_parameters=True)
    }
    with contextlib.closing(Placer(dict(parts), plan_for(way, False))) as placer:
        placer.apply("train")
        ours, plain = (OPTIMIZERS["sgd"](each.parameters()) for each in (parts, twin))
        placer.attach(ours)
        for number in range(3):
            step(parts, ours, batches(number)[0], loss=stack_loss)
            step(wrapped, plain, batches(number)[0], loss=stack_loss)
        assert_close(learners(parts.transformer), learners(twin))


@both
def a_frozen_weight_of_another_size_is_named(way, _):
    parts = stacks("transformer")
    parts.transformer.register_buffer("table", torch.ones(2 + (RANK == 1)))
    with (
        contextlib.closing(Placer(dict(parts), plan_for(way, False))) as placer,
        pytest.raises(StateError, match=r"'transformer\.table' has 12 bytes on rank 1, and 8"),
    ):
        placer.apply("train")
