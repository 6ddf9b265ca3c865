"""A script reads and writes sharded weights as it does on one card."""

import contextlib
import copy
import io
import pickle
import types

import pytest
import torch
from safetensors.torch import save_file
from torch import nn

from placement import Placer, StateError
from rank_cases.common import (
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
    start,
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
    "a format": lambda found: float(f"{nn.utils.get_total_norm(found):.8f}"),
    "a list": lambda found: torch.tensor([each.norm() for each in found]).tolist(),
    "an array": lambda found: found[-1].cpu().numpy(),
    "a whole copy": lambda found: torch.zeros(16, 16).copy_(found[-1].cpu()).numpy(),
    "a list of vector norms": lambda found: torch.tensor(
        [torch.linalg.vector_norm(each) for each in found]
    ).tolist(),
    "a list of values": lambda found: torch.tensor([each[3, 3] for each in found]).tolist(),
    "flattened": lambda found: torch.cat([each.flatten().cpu() for each in found]).norm().item(),
    "a distance": lambda found: nn.functional.mse_loss(found[0], found[1]).item(),
    "by a mask": lambda found: found[0][found[0] > 0].sum().item(),
    "on the card": lambda found: torch.ones(16, 16, device=card()).lerp_(found[0], 0.5).tolist()[5],
    "beside a whole one": lambda found: (
        torch.stack([found[0].norm(), found[1].std(), torch.ones((), device=card())]).sum().item()
    ),
    "for inference": torch.inference_mode()(lambda found: found[-1].norm().item()),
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
            with pytest.raises(StateError, match="rank 0 is to compute with a sharded weight"):
                weight.grad.norm() if RANK == 0 else stack_loss(parts, RANK)
        assert_the_same_readings(parts, twins)


WRITES = {
    "a row": lambda weight: weight.__setitem__(-1, 0),
    "rows of its data": lambda weight: weight.data.__setitem__(slice(3), 1),
    "by a mask": lambda weight: weight.__setitem__(weight.abs() < 0.1, 0),
    "columns": lambda weight: weight[:, 2:4].mul_(3),
    "rows of its transpose": lambda weight: weight.T.__setitem__(5, 0.5),
    "by its own norm": lambda weight: weight.div_(weight.norm()),
    "its data": lambda weight: setattr(weight, "data", weight.data.clamp(-0.1, 0.1)),
    "whole data": lambda weight: setattr(weight, "data", torch.eye(16, device=weight.device) / 2),
    "an identity": nn.init.eye_,
    "by index": lambda weight: weight.index_add_(
        0, torch.tensor([1, 14], device=card()), torch.ones(2, 16, device=card())
    ),
    "by a number on the card": lambda weight: weight.mul_(torch.tensor(0.5, device=card())),
}


@contextlib.contextmanager
def sharded_stack(way, state=()):
    parts = stacks("transformer")
    twins = copy.deepcopy(parts).to(card())
    with contextlib.closing(Placer(dict(parts), plan_for(way, False, state))) as placer:
        placer.apply("train")
        yield placer, parts, twins


@case("shard")
def a_write_to_a_shard_is_what_the_model_runs_with(way, _):
    for state in ({}, {"stream_blocks": 4, "stream_trainable": True}):
        with sharded_stack(way, state) as (placer, parts, twins), torch.no_grad():
            weights = [each.transformer.blocks[1].layer.weight for each in (parts, twins)]
            for name, write in WRITES.items():
                parts.transformer.blocks[1].layer.to(card())
                for weight in weights:
                    write(weight)
                assert_close(*map(whole, weights))
                expected = stack_loss(twins, 1).item()
                assert stack_loss(parts, 1).item() == pytest.approx(expected, rel=1e-5), name
            for phase in ("unload", "train"):
                placer.apply(phase)
            assert_close(learners(parts), learners(twins))


@both
def a_loop_that_assigns_to_data_trains_as_in_one_process(way, _):
    def train(parts, own):
        weights = list(parts.parameters())
        optimizer, averages = OPTIMIZERS["sgd"](weights), [w.detach().clone() for w in weights]
        for number in range(3):
            some = batches(number)[0 if own else 1]
            (sum(stack_loss(parts, batch) for batch in some) / len(some)).backward()
            for weight in weights:
                if weight.grad is not None:
                    weight.grad.data = weight.grad.data.clamp(-0.01, 0.01)
                    if number == 1:
                        weight.grad = whole(weight.grad).to(card()) / 2
            optimizer.step()
            optimizer.zero_grad()
            kept = [weight.data for weight in weights]
            for average, weight in zip(averages, weights, strict=True):
                average.data = (average.data + weight.data) / 2
                weight.data = average.data
            with torch.no_grad():
                sample = stack_loss(parts, 9).cpu()
            for values, weight in zip(kept, weights, strict=True):
                weight.data = values
        return sample, list(map(whole, weights + averages))

    with sharded_stack(way) as (_, parts, twins):
        assert_close(train(parts, own=True), train(twins, own=False))


@case("shard")
def what_a_shard_cannot_do_is_refused(way, folder):
    with sharded_stack(way) as (placer, parts, twins):
        weight = parts.transformer.blocks[1].layer.weight
        for write in (lambda: weight.data[:3].zero_(), lambda: nn.init.normal_(weight[0].data)):
            with pytest.raises(StateError, match="a write to them would be lost"):
                write()
        with pytest.raises(StateError, match="another shape or dtype"):
            weight.data = weight.data.half()
        with pytest.raises(StateError, match="a cast would replace"):
            parts.transformer.blocks[1].layer.half()
        assert_close(learners(parts), learners(twins))
        with pytest.raises(StateError, match="the loss reads a sharded weight"):
            (stack_loss(parts, RANK) + weight.square().sum()).backward()
        placer.attach(optimizer := OPTIMIZERS["sgd"](parts.parameters()))
        step(parts, optimizer, [RANK], loss=stack_loss)
        optimizer.load_state_dict(optimizer.state_dict())
        halves = {key: value.cpu().half() for key, value in parts.state_dict().items()}
        torch.save({"step": 7, "whole": parts.transformer.first.weight}, old := folder / f"{RANK}")
        inside = types.SimpleNamespace(best=[halves])
        for state in (parts.state_dict(), inside, optimizer.state_dict(), weight, parts):
            for target in (old, str(old), io.BytesIO())[: 2 if state is parts else 3]:
                with pytest.raises(StateError, match="only this rank's rows"):
                    torch.save(state, target)
        with pytest.raises(StateError, match="would write to several shards"):
            torch.sort(weight.detach(), out=(weight.detach().clone(), weight.detach().long()))
        with pytest.raises(StateError, match="no rank has the whole"):
            save_file(halves, old)
    with pytest.raises(StateError, match="only this rank's rows"):
        torch.save(parts.state_dict(), f=old, _use_new_zipfile_serialization=False)
    assert torch.load(old, "cpu")["step"] == 7
    assert pickle.loads(pickle.dumps(torch.save)) is torch.save  # As a process pool sends it.


@case("shard")
def state_that_is_loaded_into_ram_is_not_saved_in_part(way, folder):
    parts = stacks("transformer")
    plan = plan_for(way, False, train={"optimizer": {"device": "cpu"}})
    with contextlib.closing(Placer(dict(parts), plan)) as placer:
        placer.apply("train")
        placer.attach(optimizer := OPTIMIZERS["adamw"](parts.parameters()))
        step(parts, optimizer, [RANK], loss=stack_loss)
        optimizer.load_state_dict(optimizer.state_dict())
        with pytest.raises(StateError, match="only this rank's rows"):
            torch.save(optimizer.state_dict(), folder / f"{RANK}.pt")


@case("shard")
def a_sharded_models_class_builds_plain_models(way, folder):
    placer, model, twin = start(folder, plan_for(way, False))
    placer.apply("train")
    assert type(type(model).from_config(model.config)) is type(twin)
    placer.close()
