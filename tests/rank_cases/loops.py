"""Loops that DDP alone could not average."""

import contextlib
import copy
import functools
import gc
import weakref

import narrow
import pytest
import torch
import torch.distributed as dist
from support import allocated, needs
from torch import nn
from torch.utils.checkpoint import checkpoint

from placement import Placer, StateError
from rank_cases.common import (
    LEARNERS_STREAMED,
    OPTIMIZERS,
    RANK,
    SIZE,
    assert_close,
    batches,
    both,
    card,
    case,
    learners,
    plan_for,
    stack_loss,
    stacks,
    trains_like_a_twin,
    whole,
)


@case("replicate")
def each_rank_draws_its_own_expert(way, _):
    def loss(parts, batch):
        return stack_loss(parts, batch, "transformer_2" if batch in (1, 4, 5) else "transformer")

    trains_like_a_twin(stacks("transformer", "transformer_2"), plan_for(way, False), loss)


@both
def two_forwards_with_checkpoints(way, _):
    def loss(parts, batch):
        return stack_loss(parts, batch) + stack_loss(parts, batch + 3)

    for reentrant in (True, False):
        trains_like_a_twin(stacks("transformer", reentrant=reentrant), plan_for(way, False), loss)


@both
def gradients_outlast_a_phase_that_parks_them(way, _):
    parts = stacks("transformer")
    twins = copy.deepcopy(parts)
    with contextlib.closing(Placer(dict(parts), plan_for(way, False))) as placer:
        placer.apply("train")
        for number in range(2):
            stack_loss(parts, batches(number)[0][0]).backward()
            with placer.phase("unload"):
                pass
    twins.to(card())
    (sum(stack_loss(twins, batch) for batch in range(2 * SIZE)) / SIZE).backward()
    found = ([whole(p.grad) for p in m.parameters() if p.grad is not None] for m in (parts, twins))
    assert_close(*found)


@case("replicate")
def a_first_sample_alone_and_a_placer_that_is_dropped(way, _):
    parts = stacks("transformer")
    twins = copy.deepcopy(parts)
    placer = Placer(dict(parts), plan_for(way, False, LEARNERS_STREAMED))
    if RANK == 0:
        with placer.phase("sample"):
            stack_loss(parts, 0)
    dist.barrier()
    placer.apply("train")
    del placer
    gc.collect()
    stack_loss(parts, RANK).backward()
    (sum(stack_loss(twins.to(card()), batch) for batch in range(SIZE)) / SIZE).backward()
    assert_close(*(whole(each.transformer.first.weight.grad) for each in (parts, twins)))


@case("replicate")
def one_rank_samples_alone_and_the_script_casts(way, _):
    def between(placer, number):
        if RANK == 1 and number == 1:
            with placer.phase("unload"):
                pass
        if number == 2:
            placer.components["transformer"].double().float()

    trains_like_a_twin(stacks("transformer"), plan_for(way, False), stack_loss, between=between)


@case("replicate")
def ddp_averages_what_stays_on_the_card(way, _):
    parts = stacks("transformer")
    parts.transformer.first = nn.Linear(4, 512)
    for block in parts.transformer.blocks:
        block.layer = nn.Linear(512, 512)
    with contextlib.closing(Placer(dict(parts), plan_for(way, False))) as placer:
        placer.apply("train")
        before = allocated()
        torch.accelerator.reset_peak_memory_stats()
        with torch.profiler.profile() as profile:
            stack_loss(parts, RANK).backward()
    # The buckets and no more, but for one layer's gradient on its way there.
    assert torch.accelerator.max_memory_allocated() - before < 1.5 * 4 * 512 * 512 * 4
    assert any("DistributedDataParallel" in event.name for event in profile.events())
    gradient = parts.transformer.blocks[2].layer.weight.grad
    assert gradient.untyped_storage().nbytes() > gradient.nbytes  # It is a view of a bucket.


@case("replicate")
def a_gradient_that_the_script_keeps_is_not_written_over(way, _):
    parts = stacks("transformer")
    weight = parts.transformer.blocks[1].layer.weight

    def bucket_after(batch):
        parts.zero_grad()
        stack_loss(parts, batch).backward()
        return weakref.ref(weight.grad.untyped_storage())

    with contextlib.closing(Placer(dict(parts), plan_for(way, False))) as placer:
        placer.apply("train")
        first = bucket_after(RANK)
        assert bucket_after(RANK + 1)() is first()  # With none kept, DDP is not built again.
        kept, expected = weight.grad.detach() if RANK == 0 else None, whole(weight.grad)
        bucket_after(RANK + 5)
        assert not torch.equal(whole(weight.grad), expected)
        assert RANK or torch.equal(whole(kept), expected)


@case("replicate")
def gradients_that_the_script_reads_or_sets_are_those_of_one_process(way, _):
    def history(parts, own, sets):
        weight, kept = parts.transformer.blocks[1].layer.weight, []
        for number in range(3):
            if sets and number:
                kept.append(torch.zeros_like(weight))
                weight.grad = kept[-1]
            for half in range(2):
                some = batches(2 * number + half)[0 if own else 1]
                (sum(stack_loss(parts, batch) for batch in some) / len(some)).backward()
                if not sets:
                    kept.append(weight.grad)
            parts.zero_grad()
        return list(map(whole, kept))

    for sets in (False, True):
        parts = stacks("transformer")
        expected = history(copy.deepcopy(parts).to(card()), False, sets)
        with contextlib.closing(Placer(dict(parts), plan_for(way, False))) as placer:
            placer.apply("train")
            assert_close(history(parts, True, sets), expected)


@both
def a_failed_backward_and_a_gradient_that_is_only_asked_for(way, _):
    def fail(_):
        raise ZeroDivisionError

    def fail_behind(layer, inputs, output):
        inputs[0].register_hook(fail)

    def loss(parts, batch):
        if parts is ours:
            hook = ours.transformer.blocks[1].layer.register_forward_hook(fail_behind)
            with hook, pytest.raises(ZeroDivisionError):
                stack_loss(parts, batch).backward()
            with (
                parts.transformer.first.weight.register_hook(fail),
                pytest.raises(ZeroDivisionError),
            ):
                stack_loss(parts, batch).backward()
            parts.zero_grad()
            if RANK == 0 and way == "replicate":
                torch.autograd.grad(stack_loss(parts, batch), parts.transformer.first.weight)
        return stack_loss(parts, batch)

    trains_like_a_twin(ours := stacks("transformer"), plan_for(way, False), loss)


@both
def a_component_is_called_while_a_block_is_gathered(way, _):
    """From inside that block, after a forward that failed in it, and in a recomputation."""

    def fail(*_):
        raise ZeroDivisionError

    def loss(parts, batch):
        def call_the_other(layer, inputs, output):
            return output + parts.transformer_2(output[:, :4])

        layer, inputs = parts.transformer.blocks[1].layer, torch.ones(2, 4, device=card()) * batch
        with layer.register_forward_hook(fail), pytest.raises(ZeroDivisionError):
            parts.transformer(inputs)
        with layer.register_forward_hook(call_the_other):
            hidden = parts.transformer(inputs / 8)
        return checkpoint(parts.transformer_2, hidden[:, :4], use_reentrant=False).square().mean()

    trains_like_a_twin(stacks("transformer", "transformer_2"), plan_for(way, False), loss)


@both
def a_weight_of_the_scripts_own(way, _):
    parts, scale = stacks("transformer"), nn.Parameter(torch.tensor(1.0 + RANK, device=card()))
    with contextlib.closing(Placer(dict(parts), plan_for(way, False))) as placer:
        placer.apply("train")
        optimizer = OPTIMIZERS["sgd"]([*placer.trainable_parameters(), scale])
        (stack_loss(parts, RANK) * scale).backward()
        with pytest.raises(StateError, match="were not averaged"):
            optimizer.step()
        optimizer.zero_grad()
        placer.attach(optimizer)
        losses = [stack_loss(parts, batch).item() for batch in range(SIZE)]
        (stack_loss(parts, RANK) * scale).backward()
        assert scale.item() == 1 and scale.grad.item() == pytest.approx(sum(losses) / SIZE)


@case("shard")
def other_families(way, _):
    needs("diffusers", 0, 36)
    for family in ("sdxl", "qwen-image", "wan21-t2v-1.3b"):
        model, forward = narrow.denoiser(family)

        def loss(parts, batch, forward=forward):
            torch.manual_seed(batch)
            return forward(parts["transformer"], card()).square().mean()

        trains_like_a_twin(nn.ModuleDict({"transformer": model}), plan_for(way, False), loss)


@case("shard")
def eight_bit_adamw(way, _):
    needs("bitsandbytes", 0, 50)
    from bitsandbytes.optim import AdamW8bit

    make = functools.partial(AdamW8bit, lr=0.001, eps=1e-3, min_8bit_size=256)
    trains_like_a_twin(stacks("transformer"), plan_for(way, False), stack_loss, make)


@both
def a_grad_scaler_skips_a_step_on_every_rank(way, _):
    """One step overflows in one rank's batch, and the next in one rank's rows of a shard."""

    def train(parts, optimizer, own, dtype):
        scaler = torch.amp.GradScaler(card().type, init_scale=16)
        for number in range(4):
            some = batches(number)[0 if own else 1]
            for batch in some:
                with torch.autocast(card().type, dtype, enabled=dtype is not None):
                    error = stack_loss(parts, batch).float()
                scaler.scale(error * (torch.inf if batch == 1 else 1 / len(some))).backward()
            if number == 1:
                parts.transformer.blocks[3].layer.weight.grad[-1] = float("inf")
            if number == 2:
                scaler.unscale_(optimizer)
                nn.utils.clip_grad_norm_(parts.parameters(), 0.5)
            scaler.step(optimizer)
            scaler.update()
            optimizer.zero_grad()
        assert scaler.get_scale() == 4
        return learners(parts)

    for state, kind, dtype in (
        ({}, "sgd", None),
        ({}, "sgd", torch.half),
        ({}, "fused", None),
        ({}, "adafactor", None),
        (LEARNERS_STREAMED, "sgd", None),
    ):
        parts = stacks("transformer")
        twins = copy.deepcopy(parts).to(card())
        with contextlib.closing(Placer(dict(parts), plan_for(way, False, state))) as placer:
            placer.apply("train")
            ours, plain = (OPTIMIZERS[kind](each.parameters()) for each in (parts, twins))
            placer.attach(ours)
            found, expected = train(parts, ours, True, dtype), train(twins, plain, False, dtype)
            assert_close(found, expected, tolerance=5e-4 if dtype else 2e-5)
