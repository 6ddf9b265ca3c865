"""What is refused, and ranks that do not agree."""

import contextlib
import gc

import pytest
import tiny
import torch
import torch.distributed as dist
from support import hooks_on, quantise
from torch import nn
from torch.distributed.optim import ZeroRedundancyOptimizer
from torch.nn.parallel import DistributedDataParallel as DDP

import placement
from placement import Placer, Plan, PlanError, StateError
from rank_cases.common import (
    OPTIMIZERS,
    RANK,
    SIZE,
    STREAMED,
    assert_close,
    both,
    card,
    case,
    learners,
    plan_for,
    stack_loss,
    stacks,
    start,
    step,
)


@case("replicate")
def a_checkpoint_that_the_ranks_share_is_not_overwritten(way, folder):
    placer, model, _ = start(folder, plan_for(way, True, STREAMED))
    placer.apply("train")
    with pytest.raises(StateError, match="the other ranks read 'transformer'"):
        model.save_pretrained(folder / "model")
    placer.close()


@case("replicate")
def a_second_ddp_is_refused(way, _):
    parts = stacks("transformer")
    with contextlib.closing(Placer(dict(parts), plan_for(way, False))) as placer:
        placer.apply("train")
        with pytest.raises(StateError, match="wrapped in DDP"):
            nn.parallel.DistributedDataParallel(parts.transformer)
        around = nn.parallel.DistributedDataParallel(nn.Sequential(parts.transformer))
        with pytest.raises(StateError, match="wrapped in DDP"):
            around(torch.ones(2, 4, device=card()))
    nn.parallel.DistributedDataParallel(parts.transformer)
    assert hooks_on(parts) == 0


@case("shard")
def what_shards_rule_out_is_refused(way, folder):

    model = tiny.build(tiny.flux)[0]
    early = OPTIMIZERS["sgd"](model.parameters())
    with contextlib.closing(Placer({"transformer": model}, plan_for(way, False))) as placer:
        placer.apply("train")
        for use in (early.step, lambda: placer.attach(early)):
            with pytest.raises(StateError, match="before the model was sharded"):
                use()
        with pytest.raises(PlanError, match=r"shard.*couples"):
            placer.attach(torch.optim.LBFGS(placer.trainable_parameters()))
        for change in (model.half, model.fuse_qkv_projections):
            with pytest.raises(StateError, match="is sharded"):
                change()
    packed = quantise(tiny.build(tiny.flux)[0], "quanto-int8")
    with pytest.raises(StateError, match="FSDP2 can shard only"):
        Placer({"transformer": packed}, Plan.from_dict({"parallel": way}))


@both
def a_step_on_a_ranks_own_gradient_or_loss_is_refused(way, _):
    parts = stacks("transformer")
    with contextlib.closing(Placer(dict(parts), plan_for(way, False))) as placer:
        placer.apply("train")
        weight, before = parts.transformer.first.weight, learners(parts)
        searching = torch.optim.LBFGS([weight], line_search_fn="strong_wolfe")
        with pytest.raises(StateError, match="a line search follows each rank's own loss"):
            searching.step(lambda: stack_loss(parts, RANK))
        optimizer = OPTIMIZERS["sgd"]([weight])
        node = torch.autograd.graph.get_gradient_edge(weight).node
        node.register_hook(lambda *_: optimizer.step())
        with pytest.raises(StateError, match="uses a gradient before the ranks have averaged"):
            stack_loss(parts, RANK).backward()
        parts.zero_grad()
        assert_close(learners(parts), before, tolerance=0)


@both
def a_model_that_every_rank_trains_and_nobody_averages_is_refused(way, _):
    sgd = OPTIMIZERS["sgd"]

    def train(model, optimizer, scale=RANK + 1):
        model(torch.full((2,), float(scale), device=card())).sum().backward()
        optimizer.step()
        optimizer.zero_grad()

    def layer():
        return nn.Linear(2, 2, bias=False, device=card())

    def with_optimizer(model):
        return model, sgd(model.parameters())

    def gated(gates):
        """Each gate's gradient has one value, and a stride of 2."""
        return lambda x: torch.stack(list(gates), -1) * x, sgd(gates.parameters())

    parts = stacks("transformer")
    with contextlib.closing(Placer(dict(parts), plan_for(way, False))) as placer:
        placer.apply("train")
        placer.attach(ours := sgd(placer.trainable_parameters()))
        wrapped, pair = DDP(layer()), DDP(nn.Sequential(layer(), layer()))
        latents = torch.zeros(2, device=card(), requires_grad=True)
        right = [
            with_optimizer(wrapped),
            (pair, ZeroRedundancyOptimizer(pair.parameters(), torch.optim.SGD, lr=0.1)),
            (latents.mul, sgd([latents])),
        ]
        if RANK == 0:
            right.append(gated(nn.ParameterList([torch.ones(1), torch.ones(1)]).to(card())))
        for _ in range(4):
            for model, optimizer in [*right, *[with_optimizer(layer())] * 2]:
                train(model, optimizer)
            step(parts, ours, [RANK], loss=stack_loss)
        forgotten, beside_it = with_optimizer(layer()), with_optimizer(wrapped)
        with pytest.raises(StateError, match=r"SGD of 1 weights with 4 values.*placer\.attach"):
            for scale in (0, 0, RANK, RANK):
                train(*forgotten, scale)
                train(*beside_it)
                step(parts, ours, [RANK], loss=stack_loss)


@both
def a_weight_that_is_no_longer_averaged_is_refused(way, _):
    def loss(parts, batch):
        return stack_loss(parts, batch) + stack_loss(parts, batch, "second")

    for has_own_placer in (True, False):
        parts = stacks("transformer", "second").to(card())
        models = parts.values() if has_own_placer else [parts.transformer]
        placers = [Placer({"transformer": each}, plan_for(way, False)) for each in models]
        with contextlib.ExitStack() as stack:
            for placer in placers:
                stack.enter_context(contextlib.closing(placer)).apply("train")
            optimizer = OPTIMIZERS["sgd"](parts.parameters())
            for placer in placers:
                placer.attach(optimizer)
            step(parts, optimizer, [RANK], loss=loss)
            if has_own_placer:
                placers[1].close()
            else:
                optimizer = OPTIMIZERS["sgd"](parts.parameters())
                gc.collect()
            with pytest.raises(StateError, match=r"not averaged.*placer\.attach"):
                step(parts, optimizer, [RANK], loss=loss)


@both
def two_placers_of_like_models_are_not_taken_for_each_other(way, _):
    experts = stacks("high", "low")
    with contextlib.ExitStack() as stack:
        placers = [Placer({"transformer": each}, plan_for(way, False)) for each in experts.values()]
        for placer in placers:
            stack.enter_context(contextlib.closing(placer)).apply("train")
            placer.attach(OPTIMIZERS["sgd"](placer.trainable_parameters()))
        with pytest.raises(StateError, match="rank 1 is at another Placer than rank 0"):
            stack_loss(experts, RANK, "low" if RANK == 1 else "high").backward()


@both
def a_rank_that_is_out_of_step_is_named(way, _):
    parts = stacks("transformer")
    with pytest.raises(StateError, match="rank 1 has another plan"):
        Placer(dict(parts), plan_for(way, False, {"stream_blocks": int(RANK == 1)}))
    with contextlib.closing(Placer(dict(parts), plan_for(way, False))) as placer:
        placer.apply("train")
        placer.attach(optimizer := OPTIMIZERS["sgd"](placer.trainable_parameters()))
        if way == "shard":
            with pytest.raises(StateError, match="rank 1 is to call 'transformer' with grad"):
                stack_loss(parts, 0) if RANK == 1 else placer.apply("sample")
        stack_loss(parts, RANK).backward()
        with pytest.raises(StateError, match=r"rank 1 is to [^;]* after 0 steps"):
            if RANK != 1:
                optimizer.step()
            stack_loss(parts, RANK).backward()


@case("auto")
def ranks_with_different_cards_get_one_plan(way, _):
    plan = Plan.load("flux-lora", parallel=way)
    own = placement.fit(plan, "12GB" if RANK == 1 else "80GB", "256GB", "4090" if RANK else "H200")
    plans = [None] * SIZE
    dist.all_gather_object(plans, own.to_dict())
    assert plans == [plans[0]] * SIZE and own.workload.processes == SIZE
    assert (
        own.parallel == "replicate"
        and plans[0]["phases"]["train"]["transformer"]["stream_blocks"] > 20
    )
