"""Weights that the plan makes learn in 16 bits learn as fp32 ones do."""

import copy
import functools

import pytest
import torch
from fine_tuning import OPTIMIZERS, WAYS, phases_for, stack
from support import late_copies, loss_of, needs, plan, same_bits
from torch import nn

from placement import Placer
from placement.runtime.stepping.rounding import round_into

FULL = {"train_unet": True}


class Run:
    def __init__(self, device, optimizer, way="", dtype="bf16", cast=None, attach=True, **keys):
        torch.manual_seed(0)
        self.model, self.device = stack()[0].bfloat16().to(cast or torch.float32), device
        if way is None:
            self.model.to(device)
        else:
            chosen = plan(
                device, FULL, dtypes={"trainable": dtype}, phases=phases_for(way, 3), **keys
            )
            self.placer = Placer({"unet": self.model}, chosen)
            self.placer.apply("train")
        self.optimizer = OPTIMIZERS.get(optimizer, optimizer)(list(self.model.parameters()))
        if way is not None and attach:
            self.placer.attach(self.optimizer)

    def train(self, steps):
        x = torch.ones(2, 4, device=self.device, dtype=self.model.first.weight.dtype)
        for _ in range(steps):
            loss_of(self.model(x)).backward()
            self.optimizer.step()
            self.optimizer.zero_grad()
        return torch.cat([p.detach().cpu().float().flatten() for p in self.model.parameters()])


class Coupled(torch.optim.SGD):
    """It divides by the norm of all gradients, so it cannot be stepped in parts."""

    def step(self):
        gradients = [p.grad for p in self.param_groups[0]["params"] if p.grad is not None]
        norm = sum(gradient.square().sum() for gradient in gradients).sqrt()
        for gradient in gradients:
            gradient.div_(norm / 20)
        super().step()


def eight_bit(weights):
    needs("bitsandbytes", 0, 50)
    return pytest.importorskip("bitsandbytes").optim.AdamW8bit(weights, 2e-5, min_8bit_size=256)


SMALL_STEPS = {
    "adamw": functools.partial(torch.optim.AdamW, lr=2e-5),
    "adafactor": lambda p: OPTIMIZERS["adafactor"](p, lr=2e-5, scale_parameter=False),
    "sgd": functools.partial(torch.optim.SGD, lr=3e-4),
    "adamw8bit": eight_bit,
    "coupled": functools.partial(Coupled, lr=2e-5),
}


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_rounding_is_right_on_average_and_keeps_what_is_exact(device, dtype):
    step = torch.finfo(dtype).eps
    wide = torch.tensor([1 + step / 4, -1 - step / 2, 1, 0, float("inf"), float("nan")]).repeat(
        40_000, 1
    )
    round_into(rounded := torch.empty_like(wide, dtype=dtype, device=device), wide.to(device), 0)
    rounded = rounded.cpu().double()
    assert set(rounded[:, 0].tolist()) == {1, 1 + step}
    torch.testing.assert_close(
        rounded.mean(0), wide[0].double(), atol=step / 100, rtol=0, equal_nan=True
    )
    assert rounded[:, 2].eq(1).all() and rounded[:, 5].isnan().all()


@pytest.mark.parametrize("optimizer", SMALL_STEPS)
def test_small_updates_add_up_as_in_fp32(device, optimizer):
    def moved(**options):
        run = Run(device, SMALL_STEPS[optimizer], **options)
        start = run.train(0)
        return run.train(60) - start

    wanted = moved(way=None)
    share = [
        m @ wanted / (wanted @ wanted)
        for m in (moved(attach=False), moved(way=None, cast=torch.bfloat16))
    ]
    assert 0.85 < share[0] < 1.15 and share[1] < 0.5


@pytest.mark.parametrize("optimizer", ["adamw", "adafactor"])
def test_every_way_has_the_same_bits_and_so_has_a_resumed_run(sim, optimizer):
    expected = Run(sim, optimizer).train(4)
    for way in ["", *WAYS]:
        with late_copies(sim):
            first = Run(sim, optimizer, way)
            first.train(2)
            saved = copy.deepcopy((first.model.state_dict(), first.optimizer.state_dict()))
            draws = torch.sim.get_rng_state()
            second = Run(sim, optimizer, way)
            second.model.load_state_dict(saved[0])
            second.optimizer.load_state_dict(saved[1])
            torch.sim.set_rng_state(draws)
            assert same_bits(second.train(2), expected), way


def test_no_other_draw_changes_and_the_state_stays_in_16_bits(device):
    def next_draws(**options):
        (run := Run(device, "adamw", **options)).train(2)
        assert run.optimizer.state[run.model.first.weight]["exp_avg"].dtype == torch.bfloat16
        return torch.rand(4), torch.rand(4, device=device).cpu()

    assert same_bits(next_draws(), next_draws(way=None, cast=torch.bfloat16))


@pytest.mark.parametrize(
    ("options", "is_plain"),
    [
        ({"stochastic_rounding": False}, True),
        ({"cast": torch.bfloat16}, True),
        ({"cast": torch.bfloat16, "stochastic_rounding": True}, False),
    ],
)
def test_what_the_user_cast_or_turned_off_is_stepped_plainly(device, options, is_plain):
    plain = Run(device, "adamw", None, cast=torch.bfloat16).train(3)
    assert torch.equal(Run(device, "adamw", **options).train(3), plain) == is_plain


@pytest.mark.parametrize("way", ["", "S", "H", "B", "SHB"])
def test_optimi_keeps_its_own_compensation(sim, way):
    optimizer = functools.partial(pytest.importorskip("optimi").AdamW, lr=1e-4)
    expected = Run(sim, optimizer, None, cast=torch.bfloat16).train(4)
    assert same_bits(Run(sim, optimizer, way).train(4), expected)


def test_a_step_that_fails_leaves_16_bit_weights(device):
    class Failing(torch.optim.SGD):
        def step(self):
            if self.param_groups[0]["params"][0].shape == (16, 4):
                raise KeyboardInterrupt
            super().step()

    run = Run(device, lambda weights: Failing(weights, 0.1))
    with pytest.raises(KeyboardInterrupt):
        run.train(1)
    assert {(type(p), p.dtype) for p in run.model.parameters()} == {(nn.Parameter, torch.bfloat16)}


class Scaled(torch.optim.SGD):
    def step(self, closure=None, scale=1.0):
        for weight in self.param_groups[0]["params"]:
            if weight.grad is not None:
                weight.data.sub_(weight.grad, alpha=scale)


def test_the_arguments_of_a_step_reach_the_optimizer(device):
    run = Run(device, Scaled)
    before = run.train(0)
    loss_of(run.model(torch.ones(2, 4, device=device).bfloat16())).backward()
    run.optimizer.step(scale=0.0)
    assert same_bits(run.train(0), before)


def test_an_optimizer_that_takes_only_bf16_is_left_alone(device):
    class OnlyBf16(Scaled):
        def step(self):
            assert all(p.dtype == torch.bfloat16 for p in self.param_groups[0]["params"])
            super().step(scale=0.01)

    expected = Run(device, OnlyBf16, None, cast=torch.bfloat16).train(2)
    assert same_bits(Run(device, OnlyBf16).train(2), expected)


def test_a_coupled_step_that_fails_saves_16_bit_weights(device):
    run = Run(device, SMALL_STEPS["coupled"])
    run.train(1)
    run.optimizer.param_groups[0]["lr"] = None
    with pytest.raises(TypeError):
        run.train(1)
    assert {value.dtype for value in run.model.state_dict().values()} == {torch.bfloat16}
