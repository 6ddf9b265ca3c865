import copy
import gc
from collections import deque

import pytest
import tiny
import torch
from diffusers.training_utils import EMAModel
from support import allocated, late_copies, needs, plan, same_bits, step, trio, values_of

from placement import Placer, PlanError


class Nested(torch.optim.Optimizer):
    """Keeps its state in containers, and a tensor in its group."""

    def __init__(self, parameters):
        super().__init__(parameters, {"lr": 0.1})

    @torch.no_grad()
    def step(self):
        for group in self.param_groups:
            group.setdefault("scale", torch.ones(1, device=group["params"][0].device))
            for p in group["params"]:
                state = self.state[p].setdefault("inner", {"moments": [torch.zeros_like(p)]})
                p.sub_(state["moments"][0].add_(p.grad) * group["scale"] * group["lr"])


def eight_bit(parameters):
    needs("bitsandbytes", 0, 50)  # Before that, only a GPU has its kernels.
    import bitsandbytes as bnb

    return bnb.optim.AdamW8bit(parameters, min_8bit_size=16)


OPTIMIZERS = {
    "adamw": torch.optim.AdamW,
    "fused": lambda parameters: torch.optim.AdamW(parameters, fused=True),
    "nadam": torch.optim.NAdam,
    "asgd": torch.optim.ASGD,
    "adafactor": torch.optim.Adafactor,
    "8bit": eight_bit,
    "nested": Nested,
}


def training(device, make=torch.optim.AdamW, **keys):
    parts, forward = trio()
    placer = Placer(parts, plan(device, **keys))
    placer.apply("train")
    optimizer = make(placer.trainable_parameters())
    placer.attach(optimizer)
    return placer, parts, optimizer, lambda: step(parts["unet"], forward, device, optimizer)


@pytest.mark.parametrize("kind", OPTIMIZERS)
def test_state_follows_its_parameters(device, kind):
    _, parts, optimizer, train = training(device, OPTIMIZERS[kind])
    for _ in range(3):
        train()
    expected = values_of(parts)
    del _, parts, optimizer, train
    empty = allocated()
    placer, parts, _optimizer, train = training(device, OPTIMIZERS[kind])
    with late_copies(device):
        for _ in range(3):
            train()
            placer.apply("unload")
            assert allocated() == empty
            placer.apply("train")
    assert same_bits(values_of(parts), expected)


def test_a_phase_can_park_the_optimizer_alone_and_reloading_its_state_works(device):
    phases = {"denoise": {"optimizer": {"device": "cpu"}}}
    placer, _, optimizer, train = training(device, phases=phases)
    train()
    optimizer.load_state_dict(copy.deepcopy(optimizer.state_dict()))

    def places():
        return {(k, v.device.type) for state in optimizer.state.values() for k, v in state.items()}

    home = {("step", "cpu"), ("exp_avg", device.type), ("exp_avg_sq", device.type)}
    with placer.phase("denoise"):
        assert {place for _, place in places()} == {"cpu"}
        assert placer.trainable_parameters()[0].device == device
    assert places() == home
    placer.apply("denoise")
    placer.apply("sample")
    assert places() == home


def test_a_discarded_optimizer_frees_its_state(device):
    _placer, _parts, optimizer, train = training(device)
    train()
    before = allocated()
    del optimizer, train
    gc.collect()
    assert allocated() < before


def test_an_ema_follows_too(device):
    placer, *_ = training(device, phases={"sample": {"ema": {"device": "cpu"}}})
    ema = EMAModel(parameters := placer.trainable_parameters())
    with pytest.raises(PlanError, match=r"attach\(ema, parameters\)"):
        placer.attach(ema)
    placer.attach(ema, parameters)
    for phase, place in (("decode", "cpu"), ("sample", "cpu"), ("denoise", device.type)):
        with placer.phase(phase):
            assert {shadow.device.type for shadow in ema.shadow_params} == {place}
    ema.step(parameters)


def test_only_the_given_token_changes_even_with_weight_decay(device):
    clip, forward = tiny.build(tiny.clip)
    chosen = plan(device, {"train_embedding": True})
    placer = Placer({"text_encoder": clip}, chosen, token_ids={"text_encoder": [7]})
    placer.apply("train")
    assert [(f.kind, "attach" in f.message) for f in placer.check()] == [("optimizer", True)]
    (table,) = placer.trainable_parameters()
    before = table.detach().clone()
    optimizer = torch.optim.AdamW([table], weight_decay=0.5)
    placer.attach(optimizer)
    for _ in range(3):
        step(clip, forward, device, optimizer)
    assert (table != before).any(1).cpu().nonzero().tolist() == [[7]] and placer.check() == []
    with pytest.raises(PlanError, match="past the 50 rows"):
        Placer({"text_encoder": clip}, chosen, token_ids={"text_encoder": [50]})


def test_a_frozen_parameter_with_a_leftover_gradient_does_not_change(device):
    placer, _, optimizer, _ = training(device)
    parameter = placer.trainable_parameters()[0]
    parameter.grad, before = torch.ones_like(parameter), parameter.detach().clone()
    placer.apply({"unet": {"trainable": "none"}})
    optimizer.step()
    assert same_bits(parameter.data, before) and parameter.grad is not None


def test_the_state_of_a_scalar_parameter_follows_it(device):
    gate = torch.nn.ParameterList([torch.tensor(1.0)])
    optimizer = torch.optim.AdamW(gate.parameters())
    gate[0].backward()
    optimizer.step()
    placer = Placer({"adapter": gate})
    placer.attach(optimizer)
    placer.apply({"adapter": {"device": device}})
    state = optimizer.state[gate[0]]
    assert state["exp_avg"].device == device and state["step"].is_cpu


class Boxed:
    def __init__(self, tensor):
        self.values, self.itself = tensor, self


class Slotted:
    __slots__ = ("values",)

    def __init__(self, tensor):
        self.values = tensor


class Hoarding(torch.optim.Optimizer):
    """Keeps its momentum in objects of its own, in attributes, and under a key that is text."""

    def __init__(self, parameters, model):
        super().__init__(parameters, {})
        self.model, self.by_parameter, self.history = model, {}, deque(maxlen=2)
        self.on_the_host = torch.zeros(2)

    @torch.no_grad()
    def step(self):
        for p in self.param_groups[0]["params"]:
            boxed = self.state[p].setdefault("boxed", Boxed(torch.zeros_like(p)))
            slotted = self.by_parameter.setdefault(p, Slotted(torch.zeros_like(p)))
            total = self.state.setdefault("total", torch.zeros(1, device=p.device))
            self.history.append(total.add_(p.grad.sum()).clone())
            p.sub_(boxed.values.add_(p.grad) + slotted.values.add_(p.grad) + self.history[0])


class Wrapping:
    def __init__(self, optimizer):
        self.optimizer = optimizer
        self.slow = [p.detach().clone() for p in optimizer.param_groups[0]["params"]]


def test_whatever_an_attached_object_holds_leaves_the_device_and_comes_back(device):
    def run(unloads):
        parts, forward = trio()
        placer, empty = Placer(parts, plan(device)), allocated()
        placer.apply("train")
        optimizer = Hoarding(placer.trainable_parameters(), parts["unet"])
        wrapper, ema = Wrapping(optimizer), EMAModel(placer.trainable_parameters())
        ema.backup = [p.detach().clone() for p in placer.trainable_parameters()]
        placer.attach(wrapper)
        placer.attach(ema, placer.trainable_parameters())
        for _ in range(2):
            step(parts["unet"], forward, device, optimizer)
            if unloads:
                with placer.phase("unload"):
                    assert allocated() == empty and placer.check() == []
        assert optimizer.on_the_host.is_cpu and wrapper.slow[0].device == device
        return values_of(parts)

    run(False)
    assert same_bits(run(True), run(False))


def test_with_one_of_two_components_parked_each_tensor_is_where_it_is_needed(device):
    parts = {"text_encoder": torch.nn.Linear(2, 2), "unet": torch.nn.Linear(2, 2)}
    placer = Placer(parts)
    placer.apply({name: {"device": str(device), "trainable": "all"} for name in parts})
    parameters = placer.trainable_parameters()
    optimizer, ema = Nested(parameters), EMAModel(parameters)
    placer.attach(optimizer)
    placer.attach(ema, parameters)
    optimizer.param_groups[0]["scale"] = torch.ones(1, device=device)
    placer.apply({"text_encoder": {"device": "cpu"}})
    assert [shadow.device for shadow in ema.shadow_params] == [p.device for p in parameters]
    assert optimizer.param_groups[0]["scale"].device == device
