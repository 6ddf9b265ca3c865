"""Every rank trains rank 0's model, whatever it drew or loaded."""

import contextlib
import copy
import gc

import accelerate
import pytest
import tiny
import torch
from torch import nn

from placement import Placer, StateError
from rank_cases.common import (
    NF4,
    OPTIMIZERS,
    RANK,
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
    saved_flux,
    stack_loss,
    stacks,
    step,
    whole,
)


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
        parts.text_encoder.register_buffer("noise", torch.tensor(RANK + 1.0), persistent=False)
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
            assert parts.text_encoder.noise == 1 and len(parts.text_encoder.cache) == RANK + 1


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


@both
def what_rank_0_loads_reaches_ranks_that_have_read_nothing(way, folder):
    path, twin = saved_flux(folder), drawn_with(0).transformer
    weights = {k.replace(".base_layer", ""): v for k, v in twin.state_dict().items()}

    def prepare(model):
        if RANK == 0:
            model.load_state_dict(weights, strict=False)
        add_lora(model)

    expected = predict(copy.deepcopy(twin).to(card()), 0).cpu()
    for state in (STREAMED, {"device": "on_demand"}):
        plan = plan_for(way, True, state)
        placer = Placer.from_pretrained(path, plan, prepare={"transformer": prepare})
        for phase in ("train", "unload", "train"):
            placer.apply(phase)
        assert_close(predict(placer.components["transformer"], 0).cpu(), expected, 1e-4)
        placer.close()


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


def discriminator(seed):
    """It has a frozen backbone, and buffers both beside its weights and in a layer with none."""
    torch.manual_seed(seed)
    head = nn.utils.parametrizations.spectral_norm(nn.Linear(4, 2))
    return nn.Sequential(nn.Linear(16, 4).requires_grad_(False), Centred(), head).to(card())


@both
def a_module_that_is_no_component_goes_as_under_ddp(way, _):
    parts = stacks("transformer")
    with contextlib.closing(Placer(dict(parts), plan_for(way, False))) as placer:
        placer.apply("train")
        ours, twin = discriminator(RANK), discriminator(RANK)
        trainer = nn.ModuleList([parts, ours, nn.Linear(2, 2), nn.Module()])
        trainer.register_buffer("own_data", torch.tensor(RANK))
        trainer[3].register_buffer("own_data", torch.tensor(RANK))
        nn.init.constant_(trainer[2].requires_grad_(False).weight, RANK)
        evaluator = nn.Sequential(ours, nn.BatchNorm1d(2)) if RANK == 0 else None
        wrapped = nn.parallel.DistributedDataParallel(twin)
        optimizers = [OPTIMIZERS["sgd"](each[2].parameters()) for each in (ours, twin)]
        ours.requires_grad_(False)  # As during the generator's step.
        placer.attach(optimizers[0])
        assert_close(*({k: whole(v) for k, v in m.state_dict().items()} for m in (ours, twin)), 0)
        ours[2].requires_grad_()

        def judged(model, batch):
            with torch.no_grad():
                fake = parts.transformer(torch.full((2, 4), batch / 2, device=card()))
            return model(fake).square().mean()

        for number in range(3):
            for model, optimizer in zip((ours, wrapped), optimizers, strict=True):
                step(model, optimizer, batches(number)[0], loss=judged)
        assert_close(learners(ours), learners(twin))
        assert trainer.own_data == trainer[3].own_data == RANK and not trainer[2].weight.any()
        del evaluator


@case("replicate")
def a_module_that_is_no_component_is_found_however_it_is_held(way, _):
    def with_a_metric_on_one_rank(module):
        if RANK == 0:
            module.metric = nn.L1Loss()

    def with_an_offloaded_part(module):
        module.encoder = accelerate.cpu_offload(nn.Linear(2, 2).requires_grad_(False), card())

    def with_a_part_for_inference(module):
        with torch.inference_mode():
            module.scale = nn.Parameter(torch.ones(1), requires_grad=False)

    def frozen_by_gc(_):
        gc.freeze()

    changes = (with_a_metric_on_one_rank, with_an_offloaded_part, with_a_part_for_inference)
    parts = stacks("transformer")
    with contextlib.closing(Placer(dict(parts), plan_for(way, False))) as placer:
        placer.apply("train")
        for change in (*changes, frozen_by_gc):
            change(ours := discriminator(RANK))
            placer.attach(OPTIMIZERS["sgd"]([*ours[2].parameters(), *ours.parameters(False)]))
            gc.unfreeze()
            assert_close(whole(ours[0].weight), whole(discriminator(0)[0].weight), tolerance=0)


@case("replicate")
def modules_around_one_head_are_not_mixed_up(way, _):
    parts = stacks("transformer")
    with contextlib.closing(Placer(dict(parts), plan_for(way, False))) as placer:
        placer.apply("train")
        head, backbones = nn.Linear(4, 1), [discriminator(seed)[0] for seed in range(64)]
        holders = [nn.Sequential(each, head) for each in backbones[:: -1 if RANK else 1]]
        placer.attach(OPTIMIZERS["sgd"](head.parameters()))
        for seed, backbone in enumerate(backbones):
            assert_close(whole(backbone.weight), whole(discriminator(seed)[0].weight), tolerance=0)
        del holders


@both
def a_frozen_weight_of_another_size_is_named(way, _):
    parts = stacks("transformer")
    parts.transformer.register_buffer("table", torch.ones(2 + (RANK == 1)))
    with (
        contextlib.closing(Placer(dict(parts), plan_for(way, False))) as placer,
        pytest.raises(StateError, match=r"'transformer\.table' has 12 bytes on rank 1, and 8"),
    ):
        placer.apply("train")
