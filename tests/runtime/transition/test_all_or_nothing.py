import itertools

import pytest
import simdev
import torch
from support import (
    allocated,
    interrupt_at,
    late_copies,
    on,
    plan,
    same_bits,
    state_of,
    step,
    values_of,
)

from placement import Placer


class Block(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.layer = torch.nn.Linear(8, 8, bias=False)

    def forward(self, x):
        return self.layer(x).tanh()


def run(model, device):
    return model(torch.ones(8, device=device))


def setting(device, phases=None):
    """A run in mid-training, with gradients, optimizer state, aliases and kept host copies."""
    torch.manual_seed(0)
    parts = {
        "unet": torch.nn.Sequential(torch.nn.Linear(8, 8), torch.nn.Sequential(Block(), Block())),
        "vae": torch.nn.Linear(8, 8),
        "text_encoder": torch.nn.Linear(8, 8, bias=False),
    }
    parts["vae"].alias = parts["vae"].weight.data
    weights = {"weight": parts["text_encoder"].weight.detach().clone()}
    train = {"unet": {"trainable": ["0.bias"]}, **(phases or {})}
    flags = {"train_unet": True, "cached_latents": True}
    chosen = plan(device, flags, phases={"train": {**train}})
    placer = Placer(parts, chosen, loaders={"text_encoder": lambda: weights})
    placer.apply("train")
    optimizer = torch.optim.SGD(placer.trainable_parameters(), lr=0.1, momentum=0.9)
    placer.attach(optimizer)
    step(parts["unet"], run, device, optimizer, zero=False)
    with placer.phase("decode"):
        pass
    return placer, parts, optimizer


def observe(parts, optimizer):
    moments = [state["momentum_buffer"] for state in optimizer.state.values()]
    tied = parts["vae"].alias.data_ptr() == parts["vae"].weight.data_ptr()
    hooks = [len(m._forward_pre_hooks) for part in parts.values() for m in part.modules()]
    values = values_of(parts), [m.cpu().clone() for m in moments]
    return (state_of(parts), [m.device for m in moments], tied, hooks, allocated()), values


STREAMED = {"unet": {"trainable": ["0.bias"], "stream_blocks": 2}}
RELEASED = {"text_encoder": {"device": "released"}}
JOURNEYS = {
    "park": (None, "decode"),
    "release": (None, {"unet": {"device": "cpu"}, "vae": {"device": "accelerator"}, **RELEASED}),
    "refill": (RELEASED, "cache_text"),
    "unstream": (STREAMED, {"unet": {"stream_blocks": 0}, "vae": {"device": "accelerator"}}),
}


@pytest.mark.parametrize("journey", JOURNEYS)
def test_out_of_memory_at_every_allocation(sim, journey):
    phases, destination = JOURNEYS[journey]
    failures = 0
    for nth in itertools.count(1):
        placer, parts, optimizer = setting(sim, phases)
        before = observe(parts, optimizer)
        with simdev.deferred_copies(), simdev.fail_allocation(nth) as fault:
            try:
                placer.apply(destination)
            except torch.OutOfMemoryError as error:
                failures += 1
                assert error.__notes__[0].startswith("Out of memory")
            else:
                before = None  # It was only the scratch, which has a way round.
        if before:
            after = observe(parts, optimizer)
            assert after[0] == before[0] and same_bits(after[1], before[1])
        assert {finding.kind for finding in placer.check()} <= {"workload"}
        if not fault.fired:
            break
    assert failures


@pytest.mark.slow
@pytest.mark.parametrize("journey", JOURNEYS)
def test_an_interrupt_at_every_line_of_the_mover(device, journey):
    phases, destination = JOURNEYS[journey]
    placer, parts, optimizer = setting(device, phases)
    before = observe(parts, optimizer)
    where = ("mover.py", "transfers.py", "transition.py", "block_hooks.py", "modules/hooks.py")
    with late_copies(device):
        for nth in itertools.count(1):
            if not interrupt_at(nth, lambda: placer.apply(destination), where):
                break
            after = observe(parts, optimizer)
            assert after[0] == before[0] and same_bits(after[1], before[1]), nth
    assert nth > 100 and observe(parts, optimizer)[0] != before[0]


def test_the_restore_works_when_the_body_has_filled_the_device(sim):
    def hog():
        held = []
        while True:
            held.append(torch.ones(128, device=sim))

    placer, parts, optimizer = setting(sim)
    before = observe(parts, optimizer)
    with simdev.capacity(allocated()), pytest.raises(torch.OutOfMemoryError) as caught:  # noqa: SIM117
        with placer.phase("decode"):
            hog()
    assert observe(parts, optimizer)[0] == before[0] and len(caught.value.__notes__) == 1


def test_when_the_way_back_fails_too_nothing_is_lost_and_the_next_transition_mends_it(sim):
    placer, parts, optimizer = setting(sim)
    before = observe(parts, optimizer)
    with simdev.capacity(0), pytest.raises(torch.OutOfMemoryError) as caught:
        placer.apply("decode")
    assert "Misplaced: 5 tensors of 'unet', such as 0.weight" in caught.value.__notes__[-1]
    assert same_bits(observe(parts, optimizer)[1], before[1])
    placer.apply({"vae": on("cpu")})
    assert observe(parts, optimizer)[0] == before[0]
