"""Random sequences of everything a trainer does, against a plain model of the state."""

import contextlib
import copy

import pytest
import simdev
import torch
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import (
    RuleBasedStateMachine,
    invariant,
    precondition,
    rule,
    run_state_machine_as_test,
)
from support import holds, plan, same_bits

from placement import Placer

NAMES = ("unet", "vae", "text_encoder")
THERE = {
    "train": {"unet"},
    "cache_text": {"text_encoder"},
    "sample": set(NAMES),
    "decode": {"vae"},
    "unload": set(),
}
phases, names = st.sampled_from(list(THERE)), st.sampled_from(NAMES)


def make():
    blocks = [torch.nn.Sequential(torch.nn.Linear(4, 4), torch.nn.Tanh()) for _ in range(3)]
    return torch.nn.Sequential(torch.nn.Linear(4, 4), torch.nn.Sequential(*blocks))


class Trainer(RuleBasedStateMachine):
    """`twins` are ordinary CPU modules that get the same steps and writes."""

    streams = 0

    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.twins = {name: make() for name in NAMES}
        saved = copy.deepcopy(self.twins["text_encoder"].state_dict())
        train = {"unet": {"trainable": ["0.*"], "stream_blocks": self.streams}}
        train["text_encoder"] = {"device": "released" if self.streams else "cpu"}
        flags = {"train_unet": True, "cached_latents": True}
        chosen = plan("sim", flags, phases={"train": train})
        self.placer = Placer(
            copy.deepcopy(self.twins), chosen, loaders={"text_encoder": lambda: saved}
        )
        self.placer.apply("train")
        self.phase, self.saved, self.open = "train", [], []
        learners = (self.placer.trainable_parameters(), self.twins["unet"][0].parameters())
        self.optimizers = [torch.optim.AdamW(parameters, foreach=False) for parameters in learners]
        self.placer.attach(self.optimizers[0])

    def is_released(self, name):
        return self.streams and name == "text_encoder" and name not in THERE[self.phase]

    @rule(phase=phases, fault=st.none() | st.integers(1, 25))
    def apply(self, phase, fault):
        failing = simdev.fail_allocation(fault) if fault else contextlib.nullcontext()
        with failing, contextlib.suppress(torch.OutOfMemoryError):
            self.placer.apply(phase)
            self.phase = phase

    @rule(phase=phases)
    def enter(self, phase):
        context = self.placer.phase(phase)
        context.__enter__()
        self.open.append((context, self.phase))
        self.phase = phase

    @precondition(lambda self: self.open)
    @rule()
    def leave(self):
        context, self.phase = self.open.pop()
        context.__exit__(None, None, None)

    @rule()
    def save(self):
        self.saved.append((self.placer.save(), self.phase))

    @precondition(lambda self: self.saved)
    @rule(data=st.data())
    def restore(self, data):
        saved, self.phase = self.saved[data.draw(st.integers(0, len(self.saved) - 1))]
        self.placer.restore(saved)

    @precondition(lambda self: "unet" in THERE[self.phase])
    @rule()
    def step(self):
        models = ((self.placer.components["unet"], "sim"), (self.twins["unet"], "cpu"))
        for (model, device), optimizer in zip(models, self.optimizers, strict=True):
            optimizer.zero_grad()
            with torch.enable_grad():
                model(torch.ones(2, 4, device=device)).sum().backward()
            optimizer.step()

    @rule(name=names, index=st.integers(0, 7))
    def write(self, name, index):
        for model in (
            () if self.is_released(name) else (self.placer.components[name], self.twins[name])
        ):
            list(model.parameters())[index].data.mul_(-0.5)

    @rule()
    def replace(self):
        self.twins["vae"] = make().eval().requires_grad_(False)
        self.placer.components["vae"] = copy.deepcopy(self.twins["vae"])
        self.placer.apply(self.phase)

    @invariant()
    def matches_the_model(self):
        for name, module in self.placer.components.items():
            assert {m.training for m in module.modules()} == {
                (self.phase, name) == ("train", "unet")
            }
            twins = self.twins[name].parameters()
            for (key, p), twin in zip(module.named_parameters(), twins, strict=True):
                learns = name == "unet" and key.startswith("0.")
                streamed = self.streams and name == "unet" and not learns
                assert p.is_sim == (name in THERE[self.phase] and not streamed)
                assert p.requires_grad == learns
                if holds(p) or not self.is_released(name):
                    assert same_bits(p.detach().cpu(), twin.detach())
        assert self.placer.check() == []

    def teardown(self):
        while self.open:
            self.leave()


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:.*parked on the host")
@pytest.mark.parametrize("streams", [0, 3], ids=["parked", "streamed and released"])
@pytest.mark.parametrize("copies", [contextlib.nullcontext, simdev.deferred_copies])
def test_random_sequences(sim, copies, streams):
    machine = type("Machine", (Trainer,), {"streams": streams})
    with copies():
        run_state_machine_as_test(
            machine, settings=settings(max_examples=15, stateful_step_count=25)
        )
