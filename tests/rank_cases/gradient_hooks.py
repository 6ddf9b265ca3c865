"""A script's hooks on gradients do what they do in one process that has all the batches."""

import contextlib
import copy

import pytest
import torch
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


def clamp_and_mask(gradient, row=0):
    mask = torch.ones(len(gradient), device=card())
    mask[row] = 0
    return (gradient.clamp(-0.01, 0.01).t() * mask).t()


def step_by_hand(weight):
    """As the trainers that fuse their optimizer into backward do."""
    weight.sub_(weight.grad.tanh(), alpha=0.1)
    weight.grad = None


def give_an_optimizer(weight):
    optimizer = OPTIMIZERS["adamw"]([weight])

    def step(_):
        optimizer.step()
        optimizer.zero_grad()

    weight.register_post_accumulate_grad_hook(step)
    return optimizer


HOOKS = {
    "optimizer": give_an_optimizer,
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
        for kind in ("clip", "step", "optimizer"):
            parts = stacks("transformer")
            twins = copy.deepcopy(parts)
            with contextlib.closing(Placer(dict(parts), plan_for(way, False, state))) as placer:
                placer.apply("train")
                for weight in twins.to(card()).parameters():
                    HOOKS[kind](weight)
                made = [HOOKS[kind](weight) for weight in parts.parameters()]
                for optimizer in made if kind == "optimizer" else ():
                    placer.attach(optimizer)
                assert_close(train(parts, own=True), train(twins, own=False))


@both
def an_optimizer_in_a_hook_that_was_not_attached_is_refused(way, _):
    parts = stacks("transformer")
    with contextlib.closing(Placer(dict(parts), plan_for(way, False, LEARNERS_STREAMED))) as placer:
        placer.apply("train")
        before = learners(parts)
        give_an_optimizer(parts.transformer.blocks[1].layer.weight)
        with pytest.raises(StateError, match="first step inside backward"):
            stack_loss(parts, RANK).backward()
    assert_close(learners(parts), before, tolerance=0)


@case("replicate")
def a_hook_runs_where_only_another_ranks_batch_has_reached(way, _):
    def loss(parts, batch):
        return stack_loss(parts, batch, "transformer_2" if batch in (1, 2, 7) else "transformer")

    parts = stacks("transformer", "transformer_2")
    twins = copy.deepcopy(parts).to(card())
    for weight in (*parts.parameters(), *twins.parameters()):
        HOOKS["clip"](weight)
    with contextlib.closing(Placer(dict(parts), plan_for(way, False))) as placer:
        placer.apply("train")
        assert_close(train(parts, True, loss), train(twins, False, loss))


@both
def register_hook_gets_each_batchs_gradient(way, _):
    """As in one process that runs them in turn. So it may depend on the batch."""

    def backward(parts, batch):
        with parts.transformer.first.weight.register_hook(lambda g: clamp_and_mask(g, batch % 4)):
            stack_loss(parts, batch).backward()

    parts = stacks("transformer")
    twins = copy.deepcopy(parts).to(card())
    with contextlib.closing(Placer(dict(parts), plan_for(way, False))) as placer:
        placer.apply("train")
        for model, some in zip((parts, twins), batches(0, accumulation=3), strict=True):
            for batch in some:
                backward(model, batch)
        ours, plain = (whole(each.transformer.first.weight.grad) for each in (parts, twins))
        assert_close(ours, plain / SIZE)


@both
def one_rank_alone_logs_from_a_hook_and_removes_it(way, _):
    parts, seen = stacks("transformer"), []
    twins = copy.deepcopy(parts).to(card())
    weight = parts.transformer.first.weight
    with contextlib.closing(Placer(dict(parts), plan_for(way, False))) as placer:
        placer.apply("train")
        own, every = batches(0)
        loss = stack_loss(parts, own[0])
        with contextlib.ExitStack() as hooks:
            if RANK == 0:
                log = weight.register_post_accumulate_grad_hook(
                    lambda w: seen.append(whole(w.grad))
                )
                hooks.enter_context(log)
            loss.backward()
        stack_loss(parts, RANK).backward()
        (sum(stack_loss(twins, batch) for batch in every) / len(every)).backward()
        assert_close(seen, [] if RANK else [whole(twins.transformer.first.weight.grad)])


@both
def a_hook_that_steps_at_random_gives_rank_0s_weights(way, _):
    def step_at_random(weight):
        weight.grad.mul_(torch.rand(weight.shape).to(weight.device))
        step_by_hand(weight)

    for state in ({}, LEARNERS_STREAMED):
        parts, found = stacks("transformer"), []
        twins = copy.deepcopy(parts).to(card())
        name = "transformer.first.weight" if way == "shard" else "transformer.blocks.3.layer.weight"
        with contextlib.closing(Placer(dict(parts), plan_for(way, False, state))) as placer:
            placer.apply("train")
            for model, seed in ((parts, RANK), (twins, 0)):
                model.get_parameter(name).register_post_accumulate_grad_hook(step_at_random)
                torch.manual_seed(seed)
                found.append(train(model, own=model is parts))
            assert_close(*found)


@both
def hooks_run_under_two_placers_with_one_optimizer(way, _):
    def loss(parts, batch):
        return stack_loss(parts, batch) + stack_loss(parts, batch, "second")

    parts = stacks("transformer", "second")
    twins = copy.deepcopy(parts)
    with contextlib.ExitStack() as stack:
        placers = [Placer({"transformer": each}, plan_for(way, False)) for each in parts.values()]
        for placer in placers:
            stack.enter_context(contextlib.closing(placer)).apply("train")
        twins.to(card())
        ours, plain = (OPTIMIZERS["sgd"](each.parameters()) for each in (parts, twins))
        for placer in placers:
            placer.attach(ours)
        for each in (*parts.values(), *twins.values()):
            HOOKS["clip"](each.first.weight)
        for number in range(3):
            runs = zip((parts, twins), (ours, plain), batches(number), strict=True)
            for model, optimizer, some in runs:
                (sum(loss(model, batch) for batch in some) / len(some)).backward()
                optimizer.step()
                optimizer.zero_grad()
            if way == "replicate" and RANK == 0:
                with placers[0].phase("sample"):
                    pass
        assert_close(learners(parts), learners(twins))


@case("replicate")
def a_hook_runs_at_once_after_close(way, _):
    parts = stacks("transformer")
    twins = copy.deepcopy(parts).to(card())
    weights = [each.transformer.first.weight for each in (parts, twins)]
    with contextlib.closing(Placer(dict(parts), plan_for(way, False))) as placer:
        for weight in weights:
            HOOKS["clip"](weight)
        placer.apply("train")
        stack_loss(parts, RANK).backward()
        parts.zero_grad()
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
            HOOKS["clip"](each.transformer.first.requires_grad_().weight)
        assert_close(train(parts, own=True), train(twins, own=False))


@case("replicate")
def a_hook_that_would_let_the_replicas_drift_is_refused(way, _):
    def by_rank(model):
        def scale(weight):
            weight.grad.mul_(RANK + 1)

        model.blocks[1].layer.weight.register_post_accumulate_grad_hook(scale)

    def from_another_weights_hook(model):
        last = model.blocks[-1].layer.weight
        model.blocks[0].layer.weight.register_hook(lambda _: step_by_hand(last))

    def on_a_weight_never_seen_to_learn(model):
        HOOKS["step"](model.first.requires_grad_().weight)

    for register, cause in (
        (by_rank, "has left other gradients on one rank"),
        (from_another_weights_hook, "before the ranks have averaged"),
        (on_a_weight_never_seen_to_learn, "before the ranks have averaged"),
    ):
        parts = stacks("transformer")
        plan = plan_for(way, False, {"trainable": "blocks.*"})
        with contextlib.closing(Placer(dict(parts), plan)) as placer:
            placer.apply("train")
            register(parts.transformer)
            with pytest.raises(StateError, match=cause):
                parts.transformer.forward(torch.ones(2, 4, device=card())).sum().backward()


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
