"""Loops that forget a call, or do what a step in parts cannot follow."""

import pytest
import tiny
import torch
from fine_tuning import phases_for, seeded
from support import plan, same_bits

from placement import Placer, StateError


def test_a_grad_scaler_is_refused_before_a_block_is_stepped(device):
    run = seeded(device, "B")
    before = run.values()
    with pytest.raises(StateError, match="GradScaler"):
        (scaler := torch.amp.GradScaler(device.type)).scale(run.loss()).backward()
    assert same_bits(run.values(), before) and scaler.is_enabled()


@pytest.mark.parametrize("way", ["B", "SHB"])
def test_a_loss_that_is_not_finite_steps_nothing_even_if_the_loop_goes_on(device, way):
    run = seeded(device, way)
    before = run.train(1)
    (run.loss() * float("nan")).backward()
    run.optimizer.step()
    assert same_bits(run.values(), before)


def test_a_hook_that_would_see_partial_gradients_is_refused(device):
    run = seeded(device, "S")
    run.model.blocks[2].layer.weight.register_post_accumulate_grad_hook(lambda _: None)
    run.step()
    with pytest.raises(StateError, match="hook on its gradient"):
        (run.loss() + run.loss()).backward()


@pytest.mark.parametrize("is_attached", [True, False])
def test_an_optimizer_in_a_hook_of_a_streamed_weight_must_be_attached(device, is_attached):
    def hooked(run):
        weight = run.model.blocks[2].layer.weight
        optimizer = torch.optim.AdamW([weight], lr=0.1)
        if is_attached and run.placer:
            run.placer.attach(optimizer)
        weight.register_post_accumulate_grad_hook(lambda _: optimizer.step())
        return run

    expected = hooked(seeded(device, None)).train(3)
    run = hooked(seeded(device, "S"))
    before = run.values()
    if is_attached:
        run.train(2)
        run.placer.apply("train")  # That sends the optimizer's state to RAM.
        assert same_bits(run.train(1), expected)
    else:
        with pytest.raises(StateError, match="first step inside backward"):
            run.step()
        assert same_bits(run.values(), before)


def test_the_other_rows_stay_when_attach_is_forgotten(device):
    encoder, forward = tiny.build(tiny.clip)
    chosen = plan(device, {"train_embedding": True})
    placer = Placer({"text_encoder": encoder}, chosen, token_ids={"text_encoder": [7]})
    placer.apply("train")
    table = encoder.get_input_embeddings().weight
    before = table.detach().clone()
    forward(encoder, device)[..., 0].sum().backward()
    torch.optim.AdamW(placer.trainable_parameters(), lr=0.1).step()
    assert (table != before).any(1).nonzero().tolist() == [[7]]


@pytest.mark.parametrize("training", [False, True])
def test_stepping_with_no_phase_is_refused_only_in_eval_mode(device, training):
    run = seeded(device, None)
    placer = Placer({"unet": run.model.train(training)}, plan(device, {"train_unet": True}))
    before = run.values()
    if training:
        assert not torch.equal(run.train(1)["first.weight"], before["first.weight"])
    else:
        with pytest.raises(StateError, match=r"apply\('train'\)"):
            run.step()
        assert same_bits(run.values(), before)
    placer.close()


@pytest.mark.parametrize("count", [None, 2], ids=["stepper comes last", "streamer comes last"])
def test_a_penalty_on_a_weight_that_is_stepped_while_streamed_is_refused(sim, count):
    run = seeded(sim, "SB")
    if count:
        run.placer.apply(phases_for("SB", count)["train"])
    weight = next(block.layer.weight for block in run.model.blocks if block.layer.weight.is_cpu)
    with pytest.raises(StateError, match="reads a streamed weight"):
        (run.loss() + weight.square().sum()).backward()


@pytest.mark.parametrize("count", [None, 2], ids=["stepper comes last", "streamer comes last"])
def test_streamed_blocks_are_stepped_before_backward_ends(sim, count):
    run = seeded(sim, "SB")
    if count:
        run.placer.apply(phases_for("SB", count)["train"])
    run.loss().backward()
    assert all(block.layer.weight in run.optimizer.state for block in run.model.blocks)
