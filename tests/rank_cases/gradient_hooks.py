"""A script's hooks on gradients do what they do in one process that has all the batches in one."""

import contextlib
import copy

import pytest
import torch
import torch.distributed as dist
from torch import nn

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
    whole,
)


def clip(weight):
    nn.utils.clip_grad_norm_(weight, 0.05)


def clamp_and_mask(gradient):
    mask = torch.ones(len(gradient), device=card())
    mask[0] = 0
    return (gradient.clamp(-0.01, 0.01).t() * mask).t()


def step_by_hand(weight):
    """As the trainers that fuse their optimizer into backward do."""
    weight.sub_(weight.grad.tanh(), alpha=0.1)
    weight.grad = None


HOOKS = {
    "clip": lambda weight: weight.register_post_accumulate_grad_hook(clip),
    "step": lambda weight: weight.register_post_accumulate_grad_hook(step_by_hand),
    "clamp": lambda weight: weight.register_hook(clamp_and_mask),
}


def train(parts, own, loss=stack_loss):
    """Each step accumulates two backwards."""
    optimizer = OPTIMIZERS["sgd"](parts.parameters())
    for number in range(6):
        some = batches(number)[0 if own else 1]
        (sum(loss(parts, batch) for batch in some) / len(some)).backward()
        if number % 2:
            optimizer.step()
            optimizer.zero_grad()
    return learners(parts)


@both
def hooks_see_the_averaged_gradient(way, _):
    for state in ({}, LEARNERS_STREAMED):
        for kinds in (["clip"], ["step"], ["clamp", "clip"]):
            parts = stacks("transformer")
            twins = copy.deepcopy(parts)
            with contextlib.closing(Placer(dict(parts), plan_for(way, False, state))) as placer:
                placer.apply("train")
                twins.to(card())
                for name, _ in twins.named_parameters():
                    is_shard = way == "shard" and "blocks" in name
                    for kind in set(kinds) - {"clamp" if is_shard else None}:
                        for each in (parts, twins):
                            HOOKS[kind](each.get_parameter(name))
                assert_close(train(parts, own=True), train(twins, own=False))


@case("replicate")
def a_hook_runs_where_only_another_ranks_batch_has_reached(way, _):
    def loss(parts, batch):
        return stack_loss(parts, batch, "transformer_2" if batch in (1, 2, 7) else "transformer")

    parts = stacks("transformer", "transformer_2")
    twins = copy.deepcopy(parts).to(card())
    for weight in (*parts.parameters(), *twins.parameters()):
        HOOKS["clamp"](weight)
        HOOKS["clip"](weight)
    with contextlib.closing(Placer(dict(parts), plan_for(way, False))) as placer:
        placer.apply("train")
        assert_close(train(parts, True, loss), train(twins, False, loss))


@both
def one_rank_alone_logs_from_a_hook_and_removes_it(way, _):
    parts, seen = stacks("transformer"), []
    twins = copy.deepcopy(parts).to(card())
    weight = parts.transformer.first.weight
    with contextlib.closing(Placer(dict(parts), plan_for(way, False))) as placer:
        placer.apply("train")
        handle = weight.register_hook(lambda g: seen.append(whole(g))) if RANK == 0 else None
        own, every = batches(0)
        stack_loss(parts, own[0]).backward()
        (sum(stack_loss(twins, batch) for batch in every) / len(every)).backward()
        assert_close(seen, [] if RANK else [whole(twins.transformer.first.weight.grad)])
        for batch in range(3):
            (stack_loss(parts, RANK + batch) * (-7) ** batch).backward()
        everyones = [None] * SIZE
        dist.all_gather_object(everyones, whole(weight.grad))
        assert_close(everyones[0], everyones[-1], tolerance=0)
        if handle:
            handle.remove()
        stack_loss(parts, RANK).backward()
        assert len(seen) == (0 if RANK else 4)


@case("replicate")
def a_hook_runs_at_once_where_nothing_is_averaged(way, _):
    parts = stacks("transformer")
    twins = copy.deepcopy(parts).to(card())
    weights = [each.transformer.first.weight for each in (parts, twins)]
    with contextlib.closing(Placer(dict(parts), plan_for(way, False))) as placer:
        for weight in weights:
            HOOKS["clamp"](weight)
        placer.apply("train")
        losses = [stack_loss(each, RANK) for each in (parts, twins)]
        assert_close(*(whole(*torch.autograd.grad(*p)) for p in zip(losses, weights, strict=True)))
    for each in (parts, twins):
        stack_loss(each, RANK).backward()
    assert_close(*(whole(weight.grad) for weight in weights))


@case("replicate")
def a_weight_that_begins_to_learn_with_a_hook(way, _):
    parts = stacks("transformer")
    twins = copy.deepcopy(parts).to(card())
    plan = plan_for(way, False, {"trainable": "blocks.*"})
    with contextlib.closing(Placer(dict(parts), plan)) as placer:
        placer.apply("train")
        for each in (parts, twins):
            HOOKS["clamp"](each.transformer.first.requires_grad_().weight)
        assert_close(train(parts, own=True), train(twins, own=False))


@case("replicate")
def a_hook_that_comes_too_late_to_wait_is_refused(way, _):
    parts = stacks("transformer")
    with contextlib.closing(Placer(dict(parts), plan_for(way, False))) as placer:
        placer.apply("train")
        loss = stack_loss(parts, RANK)
        for weight in parts.parameters():
            HOOKS["clamp"](weight)
        with pytest.raises(StateError, match="Register it before the forward"):
            loss.backward()
        assert all(weight.grad is None for weight in parts.parameters())


@case("shard")
def a_hook_that_a_shard_would_never_call_is_refused(way, _):
    for kind in ("clip", "clamp"):
        parts = stacks("transformer")
        with contextlib.closing(Placer(dict(parts), plan_for(way, False))) as placer:
            with (
                HOOKS[kind](parts.transformer.blocks[1].layer.weight),
                pytest.raises(StateError, match="has a hook on its gradient"),
            ):
                placer.apply("train")
            placer.apply("train")
            with pytest.raises(StateError, match="FSDP2 would never call"):
                HOOKS["clamp"](parts.transformer.blocks[1].layer.weight)
