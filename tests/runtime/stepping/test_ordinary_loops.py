"""Other libraries' optimizers and wrappers, and loops that forget a call."""

import functools

import pytest
import simdev
import tiny
import torch
from accelerate import Accelerator
from accelerate.state import AcceleratorState
from fine_tuning import Run, Stack, stack
from support import allocated, loss_of, needs, plan, same_bits
from torch import nn

from placement import PlacementError, Placer, StateError


def seeded(device, way, *options, **more):
    torch.manual_seed(0)
    run = Run(stack(), device, way, *options, **more)
    torch.manual_seed(1)
    return run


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


def test_two_cards_step_in_backward_on_two_threads(sim):
    def train(is_placed):
        torch.manual_seed(0)
        models = {"unet": Stack().eval(), "text_encoder": Stack().eval()}
        places = {"unet": "sim:0", "text_encoder": "sim:1"}
        for name, model in models.items():
            model.blocks = nn.ModuleList(
                nn.Sequential(nn.Linear(16, 768), nn.Linear(768, 16)) for _ in range(10)
            )
            model.to(places[name])
        weights = [p for model in models.values() for p in model.parameters()]
        optimizer = torch.optim.AdamW(weights, foreach=False)
        if is_placed:
            placer = Placer(models)
            placer.apply({"optimizer": {"step_in_backward": True}})
            placer.attach(optimizer)
        for _ in range(10):
            outputs = [m(torch.ones(2, 4, device=places[name])) for name, m in models.items()]
            sum(loss_of(output).cpu() for output in outputs).backward()
            optimizer.step()
            optimizer.zero_grad()
        assert len(optimizer.param_groups[0]["params"]) == len(weights)
        return [weight.detach().cpu() for weight in weights]

    assert same_bits(train(True), train(False))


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
