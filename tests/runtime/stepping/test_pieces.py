"""Streamed weights visit the card for `step()`, piece by piece, and return to the same memory."""

import copy
import functools
import itertools
import logging

import narrow
import pytest
import simdev
import torch
from fine_tuning import OPTIMIZERS, Run, clip_in_one_order, phases_for, seeded, stack
from hypothesis import given
from hypothesis import strategies as st
from planning import estimate
from support import allocated, interrupt_at, loss_of, needs, plan, same_bits
from torch import nn

from placement import Placer, Plan, PlanError, fit
from placement.plan import stepping
from placement.runtime.libraries.torch_private import as_stored


@pytest.fixture
def small_pieces(sim, monkeypatch):
    """Each weight is then a piece of its own, and a missing wait shows."""
    monkeypatch.setattr(stepping, "VISITING_AT_ONCE", 1)
    with simdev.deferred_copies():
        yield


def noting_places(optimizer_class, places):
    """That class, but its step adds the device of each weight that it steps to `places`."""

    class Noting(optimizer_class):
        def step(self, closure=None):
            weights = [p for group in self.param_groups for p in group["params"]]
            with as_stored():
                places.update(p.device.type for p in weights if p.grad is not None)
            return super().step(closure)

    return Noting


def gradients(run):
    return [p.grad.cpu().clone() for p in run.learners if p.grad is not None]


@given(st.lists(st.integers(1, 3 * stepping.VISITING_AT_ONCE), min_size=1))
def test_pieces_take_each_weight_once_and_are_bounded(sizes):
    pieces = stepping.cut_into_pieces(sizes)
    assert [index for piece in pieces for index in piece] == list(range(len(sizes)))
    for piece in pieces:
        own = [sizes[index] for index in piece]
        assert 0 < sum(own) < 1.04 * max(stepping.VISITING_AT_ONCE, *own)


def test_flux_fitted_to_8_gb_has_the_resident_bits_with_accumulation_and_clipping(sim):
    resident = Plan.load("flux-full", workload={"gradient_accumulation": 2})
    fitted = fit(resident, "8GB", "64GB")
    train = estimate(fitted)["phases"]["train"]
    assert train["components"]["transformer"]["stream_blocks"] > 40 and not train["step_on_cpu"]

    def train_under(chosen):
        model, forward = narrow.denoiser("flux1-dev", num_layers=2, num_single_layers=3)
        phase = chosen.to_dict().get("phases", {}).get("train", {})
        phase = {name: phase[name] for name in phase.keys() & {"transformer", "optimizer"}}
        if "stream_blocks" in phase.get("transformer", {}):  # This model has only five.
            phase["transformer"]["stream_blocks"] = 4
        own = plan(sim, {"train_unet": True}, dtypes=dict(chosen.dtypes), phases={"train": phase})
        placer, places = Placer({"transformer": model}, own), set()
        placer.apply("train")
        adafactor = OPTIMIZERS["adafactor"]
        weights = list(model.parameters())
        optimizer = noting_places(adafactor.func, places)(weights, **adafactor.keywords)
        for _ in range(2):
            for share in (0.3, 0.7):
                with torch.autocast(sim.type, torch.bfloat16):
                    loss = loss_of(forward(model, sim))
                (loss * share).backward()
            clip_in_one_order(weights, 0.01)
            places.clear()
            optimizer.step()
            optimizer.zero_grad()
        assert places == {"sim"} and weights[-1].dtype == torch.bfloat16
        return [weight.detach().cpu() for weight in weights]

    with simdev.deferred_copies():
        assert same_bits(train_under(fitted), train_under(resident))


@pytest.mark.parametrize(("way", "expected"), [("S", {"sim"}), ("SC", {"sim", "cpu"})])
def test_the_card_steps_every_weight_unless_the_plan_says_otherwise(
    sim, small_pieces, way, expected
):
    places = set()
    run = seeded(sim, way)
    run.optimizer = noting_places(torch.optim.AdamW, places)(run.learners, 0.01)  # Never attached.
    assert same_bits(run.train(), seeded(sim, None).train()) and places == expected


def test_a_weight_that_two_layers_share_or_that_is_added_later_visits_too(sim, small_pieces):
    def train(way):
        torch.manual_seed(0)
        model, forward = stack()
        block, places = model.blocks[1], set()
        block.layer = nn.Sequential(block.layer, nn.Linear(16, 16))
        block.layer[1].weight = block.layer[0].weight
        run = Run(
            (model, forward), sim, way, lambda p: noting_places(torch.optim.SGD, places)(p[:4])
        )
        run.optimizer.add_param_group({"params": run.learners[4:]})
        return run.train(), places == {"sim"}

    assert same_bits(train("S"), train(None))


def test_weights_that_overlap_both_keep_their_step(sim, small_pieces):
    def train(way):
        torch.manual_seed(0)
        model, forward = stack()
        model.to(sim)
        layer = model.blocks[1].layer
        layer.bias.data = layer.weight.data[3]
        return Run((model, forward), sim, way, "sgd").train()

    assert same_bits(train("S"), train(None))


def test_aliases_see_the_step_and_nothing_stays_on_the_card(sim, small_pieces):
    run = seeded(sim, "S")
    run.step()
    weights, state = run.model.state_dict(), run.optimizer.state_dict()["state"]
    before, pinned = allocated(), simdev.pinned_bytes()
    found = run.train(2)
    assert same_bits(weights["blocks.2.layer.weight"].cpu(), found["blocks.2.layer.weight"])
    assert same_bits(state[6]["exp_avg"].cpu(), found[6, "exp_avg"])
    assert (allocated(), simdev.pinned_bytes()) == (before, pinned) and run.placer.check() == []


class Rewriting(torch.optim.SGD):
    """It changes its gradients and its weights in ways that no version counter sees."""

    def step(self):
        for weight in self.param_groups[0]["params"]:
            if weight.grad is not None:
                weight.grad.data.mul_(0.5)
                weight.data = weight.data - weight.grad


class Replacing(torch.optim.SGD):
    def step(self):
        for weight in self.param_groups[0]["params"]:
            if weight.grad is not None:
                weight.data.sub_(weight.grad)
                weight.grad = weight.grad * 0.5 if weight.ndim > 1 else None


NESTEROV = functools.partial(torch.optim.SGD, momentum=0.9, nesterov=True, foreach=True)


@pytest.mark.parametrize("optimizer", [NESTEROV, Rewriting, Replacing])
def test_what_a_step_does_to_its_gradients_comes_down(sim, small_pieces, optimizer):
    def train(way):
        run = seeded(sim, way, optimizer)
        for _ in range(2):
            run.loss().backward()
            run.optimizer.step()
        return run.values(), gradients(run)

    assert same_bits(train("S"), train(None))


@pytest.mark.parametrize("fused", [False, True])
def test_gradients_that_are_only_read_do_not_come_down(sim, fused):
    run = seeded(sim, "S", functools.partial(torch.optim.SGD, fused=fused))
    run.loss().backward()
    size = sum(p.nbytes for p in run.model.blocks.parameters() if p.grad is not None)
    with simdev.traffic() as seen:
        run.optimizer.step()
    assert (seen.h2d_pinned_bytes, seen.d2h_pinned_bytes) == (2 * size, size)


def eight_bit(weights):
    needs("bitsandbytes", 0, 50)
    return pytest.importorskip("bitsandbytes").optim.AdamW8bit(weights, 0.01, min_8bit_size=256)


@pytest.mark.parametrize(
    "optimizer",
    [
        functools.partial(torch.optim.AdamW, fused=True),
        lambda weights: torch.optim.AdamW(weights, torch.tensor(0.01, device="sim"), fused=True),
        torch.optim.Adagrad,
        eight_bit,
    ],
    ids=["fused", "tensor lr", "state from the start", "8 bits"],
)
def test_a_resumed_run_has_the_resident_bits(sim, small_pieces, optimizer):
    def train(way):
        first = seeded(sim, way, optimizer)
        first.train(2)
        second = seeded(sim, way, optimizer)
        second.model.load_state_dict(first.model.state_dict())
        second.optimizer.load_state_dict(copy.deepcopy(first.optimizer.state_dict()))
        return second.train(2)

    assert same_bits(train("S"), train(None))


def test_the_cpu_steps_what_cannot_be_stepped_in_pieces_and_the_log_says_why(sim, caplog):
    class Scaled(torch.optim.SGD):
        def step(self, closure=None, scale=1.0):
            for weight in self.param_groups[0]["params"]:
                if weight.grad is not None:
                    weight.data.sub_(weight.grad, alpha=scale)

    def train(way):
        run = seeded(sim, way, Scaled)
        run.loss().backward()
        run.optimizer.step(scale=0.5)
        return run.values()

    with caplog.at_level(logging.INFO, "placement"):
        assert same_bits(train("S"), train(None))
    assert "CPU steps the streamed weights, since Scaled was given arguments" in caplog.text


def test_an_optimizer_that_is_stepped_whole_calls_its_own_closure(sim):
    run, losses = seeded(sim, "S"), []
    optimizer = torch.optim.LBFGS(run.model.blocks.parameters(), 0.1, max_iter=3)

    def closure():
        optimizer.zero_grad()
        losses.append(run.loss())
        losses[-1].backward()
        return losses[-1]

    optimizer.step(closure)
    assert len(losses) == 3


def test_ctrl_c_in_a_visit_leaves_each_weight_whole_on_the_host(sim, small_pieces):
    expected = seeded(sim, None, "sgd")
    old = expected.train(1)
    expected.loss().backward()
    wanted = gradients(expected)
    expected.optimizer.step()
    new = expected.values()
    for nth in itertools.count(1, 67):
        run = seeded(sim, "S", "sgd")
        run.step()
        run.loss().backward()
        if not interrupt_at(nth, run.optimizer.step, ("pieces.py", "block_optimizer", "shuttle")):
            break
        with as_stored():
            assert all(weight.is_cpu for weight in run.model.blocks.parameters()), nth
        for key, value in run.values().items():
            assert torch.equal(value, old[key]) or torch.equal(value, new[key]), (nth, key)
        assert same_bits(gradients(run), wanted), nth
    assert nth > 500


def test_after_a_failed_step_a_streamed_weight_still_counts_as_on_the_card(sim):
    run = seeded(sim, "S")
    run.loss().backward()
    with simdev.fail_allocation(1), pytest.raises(torch.OutOfMemoryError):
        run.optimizer.step()
    weight = run.model.blocks[1].layer.weight
    assert (weight @ torch.ones(16, device=sim)).device == sim


def test_other_phases_take_step_on_cpu_from_train_unless_they_step_in_backward():
    phases = phases_for("SC", 4) | {
        "again": {"unet": {"trainable": "all"}},
        "early": {"unet": {"trainable": "all"}, "optimizer": {"step_in_backward": True}},
    }
    found = estimate(Plan.load("sdxl-full", phases=phases))["phases"]
    assert {name for name in found if found[name]["step_on_cpu"]} == {"train", "again"}
    with pytest.raises(PlanError, match=r"step_on_cpu has the CPU step .* Set one of the two"):
        estimate(Plan.load("sdxl-full", phases=phases_for("SBC", 4)))


def test_a_post_hook_clears_the_gradients_of_an_optimizer_that_was_never_attached(sim):
    def trained(way):
        run = seeded(sim, way)
        run.optimizer = torch.optim.AdamW(run.learners, lr=0.01)
        run.optimizer.register_step_post_hook(lambda optimizer, *_: optimizer.zero_grad())
        for _ in range(3):
            run.loss().backward()
            run.optimizer.step()
        return run.values()

    assert same_bits(trained("S"), trained(None))
