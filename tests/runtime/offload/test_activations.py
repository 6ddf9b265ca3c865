"""Offloaded activations travel beside the compute, with a bound on the bytes in flight."""

import pytest
import simdev
import torch
from support import allocated, late_copies, plan, same_bits, streamed
from torch import nn

from placement import Placer

LAYERS, SIZE = 64, 4096


class Chain(nn.Module):
    """Each layer saves one tensor of `SIZE` bytes. `watch` sees every output."""

    def __init__(self, watch=lambda x: None):
        super().__init__()
        self.scale, self.watch = nn.Parameter(torch.ones(())), watch

    def forward(self, x):
        x = x + self.scale
        for _ in range(LAYERS):
            x = x.tanh()
            self.watch(x)
        return x


def gradient(model, device):
    model.zero_grad()
    model(torch.linspace(-1, 1, SIZE // 4).to(device)).sum().backward()
    return model.scale.grad.cpu()


def test_a_sixteenth_of_the_activations_is_in_flight_each_way(sim):
    down, up = [], []

    def watch(x):
        down.append(torch.accelerator.memory_allocated())
        x.register_hook(lambda _: up.append(torch.accelerator.memory_allocated()))

    expected, model = gradient(Chain().to(sim), sim), Chain(watch)
    with late_copies(sim):
        streamed(model, sim, 0, trainable="all", offload_activations=True)
        gradient(model, sim)
        idle, down[:], up[:] = allocated(), [], []
        with simdev.traffic() as seen:
            assert same_bits(gradient(model, sim), expected)
    # Beside those four, forward has its newest output alive, and backward one gradient.
    for sizes in (down, up):
        assert sizes[LAYERS // 2] == max(sizes) and round((max(sizes) - idle) / SIZE) == 4 + 1
    assert seen.h2d_pinned_bytes == seen.d2h_pinned_bytes == LAYERS * SIZE
    assert allocated() == idle


def test_two_experts_park_their_activations_in_the_same_memory(sim):
    experts = {"transformer": Chain(), "transformer_2": Chain()}
    state = {"trainable": "all", "offload_activations": True}
    expected, pinned = gradient(Chain().to(sim), sim), []
    with late_copies(sim):
        Placer(experts, plan(sim, phases={"train": dict.fromkeys(experts, state)})).apply("train")
        for expert in [*experts.values()] * 2:
            assert same_bits(gradient(expert, sim), expected)
            pinned.append(simdev.pinned_bytes())
    assert pinned[0] >= LAYERS * SIZE and len(set(pinned)) == 1


def test_a_write_to_a_tensor_on_its_way_down_is_the_error_that_autograd_gives(device):
    model = Chain(lambda x: x.mul_(2))
    streamed(model, device, 0, trainable="all", offload_activations=True)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        gradient(model, device)


def test_what_was_fetched_ahead_for_a_branch_that_backward_skips_is_freed(device):
    branches = []
    model = Chain(lambda x: branches.append(x.exp().sum()))
    streamed(model, device, 0, trainable="all", offload_activations=True)
    idle = allocated()
    gradient(model, device)
    assert allocated() - idle < (LAYERS + 2) * 512
