"""Other libraries' optimizers, and wrappers around them."""

import copy
import functools

import pytest
import simdev
import torch
from accelerate import Accelerator
from accelerate.state import AcceleratorState
from fine_tuning import Run, seeded, stack
from support import allocated, loss_of, needs, plan, same_bits

from placement import PlacementError, Placer


@pytest.fixture
def accelerator():
    yield Accelerator()
    AcceleratorState._reset_state(True)


@pytest.fixture
def bnb():
    needs("bitsandbytes", 0, 50)
    library = pytest.importorskip("bitsandbytes")
    yield library
    library.optim.GlobalOptimManager.get_instance().initialize()


@pytest.mark.parametrize("way", ["H", "B"])
def test_bitsandbytes_override_for_a_module_is_refused(device, bnb, way):
    torch.manual_seed(0)
    made = stack()
    manager = bnb.optim.GlobalOptimManager.get_instance()
    manager.register_module_override(made[0].blocks[1].layer, "weight", {"optim_bits": 32})
    with pytest.raises(PlacementError, match="bitsandbytes looks up by a parameter's position"):
        Run(made, device, way, bnb.optim.AdamW8bit)


def test_8_bit_adam_steps_in_backward_when_only_some_blocks_stream(sim, bnb):
    optimizer = functools.partial(bnb.optim.AdamW8bit, min_8bit_size=256)
    with simdev.deferred_copies():
        assert same_bits(
            seeded(sim, "SB", optimizer, 3).train(), seeded(sim, None, optimizer).train()
        )


def test_accelerate_loads_8_bit_state_onto_the_host(sim, bnb, accelerator, tmp_path):
    run = seeded(sim, "H", functools.partial(bnb.optim.AdamW8bit, min_8bit_size=256))
    _, run.optimizer = accelerator.prepare(run.model, run.optimizer)
    run.placer.attach(run.optimizer)
    run.train(2)
    accelerator.save_state(tmp_path)
    draws, expected, before = torch.sim.get_rng_state(), run.train(2), allocated()
    accelerator.load_state(tmp_path)
    assert allocated() == before
    torch.sim.set_rng_state(draws)
    assert same_bits(run.train(2), expected)


def test_torchaos_adamw_steps_streamed_weights_under_accelerate(sim, accelerator):
    optimizers = pytest.importorskip("torchao.optim")

    def train(way):
        torch.manual_seed(0)
        model, forward = stack()
        optimizer = functools.partial(optimizers._AdamW, lr=0.01, bf16_stochastic_round=True)
        run = Run((model, forward), sim, way, optimizer)
        _, run.optimizer = accelerator.prepare(model, run.optimizer, device_placement=[False, True])
        return run.train()

    assert same_bits(train("S"), train(None))


def test_a_wrapper_keeps_its_own_state_beside_the_weights(device):
    class Lookahead:
        def __init__(self, optimizer):
            self.optimizer, self.zero_grad = optimizer, optimizer.zero_grad
            weights = optimizer.param_groups[0]["params"]
            self.state = {p: {"slow": p.detach().clone()} for p in weights}

        def step(self):
            self.optimizer.step()
            for weight, state in self.state.items():
                weight.data.copy_(state["slow"].lerp_(weight.data, 0.5))

    def train(way):
        return seeded(device, way, lambda weights: Lookahead(torch.optim.SGD(weights, 0.1))).train()

    assert same_bits(train("H"), train(None)) and same_bits(train("S"), train(None))


def test_the_state_of_an_external_optimizer_still_follows_weights_that_are_streamed(device):
    def train(model, forward, where, before_second_step):
        optimizer = torch.optim.AdamW(model.parameters())
        for before in (lambda optimizer: None, before_second_step):
            before(optimizer)
            torch.manual_seed(0)
            loss_of(forward(model, where)).backward()
            optimizer.step()
            optimizer.zero_grad()
        return [parameter.detach().cpu() for parameter in model.parameters()]

    def stream(optimizer):
        placer.attach(optimizer)
        placer.apply("small")

    model, forward = stack()
    expected = train(copy.deepcopy(model), forward, "cpu", lambda optimizer: None)
    streamed = {"stream_blocks": len(model.blocks), "stream_trainable": True}
    phases = {"train": {"optimizer": {"device": "external"}}, "small": {"unet": streamed}}
    placer = Placer({"unet": model}, plan(device, {"train_unet": True}, phases=phases))
    placer.apply("train")
    torch.testing.assert_close(train(model, forward, device, stream), expected)
