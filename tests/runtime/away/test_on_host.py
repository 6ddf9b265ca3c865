"""Weights in RAM that count as on the card. tests/habits.py has the everyday uses."""

import pytest
import simdev
import tiny
import torch
from diffusers.training_utils import EMAModel
from fine_tuning import Block, Run, stack
from support import (
    allocated,
    gradients_of,
    loss_of,
    needs,
    plan,
    quantised_flux,
    same_bits,
    streamed,
)

from placement import Placer, StateError


def seeded(device, way, **options):
    torch.manual_seed(0)
    run = Run(stack(), device, way, **options)
    torch.manual_seed(1)
    return run


@pytest.mark.parametrize("kind", ["plain", "nf4", "int8", "torchao-fp8"])
def test_moving_a_streamed_model_to_its_device_moves_nothing(sim, kind):
    model, forward = quantised_flux(kind)
    placer = streamed(model, sim, 4)
    expected = gradients_of(model, forward, sim)
    model.zero_grad()
    before = allocated()
    with simdev.traffic() as seen:
        model.to(sim)
        model.transformer_blocks[0].to(sim)
    assert (seen.h2d_bytes, allocated()) == (0, before) and placer.check() == []
    assert same_bits(gradients_of(model, forward, sim), expected)


def test_moving_it_to_another_card_is_refused(sim):
    run = seeded(sim, "S")
    with pytest.raises(StateError, match="cannot be moved to sim:1"):
        run.model.blocks.to("sim:1")


def test_an_ema_that_is_moved_to_the_card_leaves_the_streamed_averages_in_ram(sim):
    run = seeded(sim, "S")
    before = allocated()
    ema = EMAModel(run.model.blocks.parameters())
    ema.to(sim)
    assert allocated() == before and run.model.blocks[1].layer.weight.to(sim).device == sim


@pytest.mark.parametrize("foreach", [False, True])
@pytest.mark.parametrize(
    "phases", [{"ema": {"device": "cpu"}}, {"unet": {"stream_blocks": 3, "stream_trainable": True}}]
)
def test_an_attached_ema_in_ram_is_loaded_and_stepped(sim, phases, foreach):
    def averages(is_placed):
        run = seeded(sim, None)
        ema = EMAModel(run.learners, foreach=foreach)
        saved = ema.state_dict() | {"shadow_params": [p.to(sim) + 1 for p in ema.shadow_params]}
        if is_placed:
            placer = Placer(
                {"unet": run.model}, plan(sim, {"train_unet": True}, phases={"train": phases})
            )
            placer.apply("train")
            placer.attach(ema, run.learners)
            saved["shadow_params"] = [p.cpu() for p in saved["shadow_params"]]
        ema.load_state_dict(saved)
        for _ in range(3):
            run.step()
            ema.step(run.learners)
        assert ema.shadow_params[-1].is_cpu == is_placed
        return [average.cpu() for average in ema.shadow_params]

    assert same_bits(averages(True), averages(False))


def test_gradients_are_zeroed_in_place_after_a_backward_that_ran_out_of_memory(sim):
    def train(way, nth):
        run = seeded(sim, way)
        run.step()
        loss = run.loss()
        with simdev.deferred_copies():
            with pytest.raises(torch.OutOfMemoryError), simdev.fail_allocation(nth):
                loss.backward()
            run.optimizer.zero_grad(set_to_none=False)
            return run.train(1)

    expected = train(None, 1)
    assert all(same_bits(train("S", nth), expected) for nth in range(1, 30, 4))


def test_a_block_that_writes_through_data_while_it_runs(device):
    class Clamping(Block):
        def forward(self, x):
            self.layer.weight.data.clamp_(-0.1, 0.1)
            return super().forward(x)

    def train(way):
        torch.manual_seed(0)
        model, forward = stack()
        model.blocks = torch.nn.ModuleList(Clamping() for _ in range(4))
        return Run((model, forward), device, way, "sgd").train()

    assert same_bits(train("S"), train(None))


@pytest.mark.parametrize("checkpointing", [False, True])
def test_layerwise_casting_downloads_nothing(sim, checkpointing):
    needs("diffusers", 0, 36)

    def cast():
        model, forward = tiny.build(tiny.flux, lora=True, checkpointing=checkpointing)
        options = {"skip_modules_pattern": ("norm", "lora_")}
        model.enable_layerwise_casting(torch.float8_e4m3fn, torch.float32, **options)
        return model, forward

    plain, forward = cast()
    expected = gradients_of(plain.to(sim), forward, sim)
    streamed(model := cast()[0], sim, 4)
    with simdev.traffic() as seen:
        loss_of(forward(model, sim)).backward()
    assert seen.d2h_bytes == 0 and same_bits(gradients_of(model, forward, sim), expected)
    assert model.transformer_blocks[1].ff.net[2].weight.dtype == torch.float8_e4m3fn


def test_torch_func_runs_through_streamed_blocks(device):
    def outputs(way):
        model = seeded(device, way).model.eval().requires_grad_(False)
        x = torch.ones(2, 4, device=device)
        gradient = torch.func.grad(lambda x: model(x).sum())(x)
        return torch.func.jvp(model, (x,), (x,))[0].cpu(), gradient.cpu()

    assert same_bits(outputs("S"), outputs(None))


def test_merging_into_quantised_weights_is_refused_until_the_model_is_parked(device):
    model, _ = quantised_flux("nf4")
    placer = streamed(model, device, 4)
    layer = model.transformer_blocks[1].attn.to_q
    with pytest.raises(StateError, match="cannot be merged"):
        layer.merge()
    with placer.phase("unload"), pytest.warns(UserWarning, match="4-bit"):
        layer.merge()
    assert layer.merged
