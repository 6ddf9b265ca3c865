"""Only the given rows of an embedding table change, whatever happens to a step."""

import contextlib
import gc
import itertools

import pytest
import simdev
import tiny
import torch
from support import hooks_on, interrupt_at, loss_of, on, same_bits, step

from placement import Placer


def inversion(device, ids=(5,), clip=None, optimizer=None):
    clip, forward = clip or tiny.build(tiny.clip)
    placer = Placer({"text_encoder": clip}, token_ids={"text_encoder": ids})
    placer.apply({"text_encoder": on(device, trainable="embedding")})
    optimizer = optimizer or torch.optim.AdamW(placer.trainable_parameters(), lr=0.1)
    placer.attach(optimizer)
    return placer, (clip, forward), optimizer


def table_of(clip):
    return clip[0].get_input_embeddings().weight.detach().cpu().clone()


def changed_rows(clip, before):
    return (table_of(clip) != before).any(1).nonzero().flatten().tolist()


NEXT = {
    "step": lambda placer, clip, optimizer, device: optimizer.step(),
    "forward": lambda placer, clip, optimizer, device: clip[1](clip[0], device),
    "saving": lambda placer, clip, optimizer, device: clip[0].state_dict(),
    "transition": lambda placer, clip, optimizer, device: placer.apply({}),
}


@pytest.mark.parametrize("then", NEXT)
def test_out_of_memory_at_any_allocation_of_a_step(sim, then):
    placer, clip, optimizer = inversion(sim)
    before = table_of(clip)
    step(*clip, sim, optimizer, zero=False)
    for nth in itertools.count(1):
        with simdev.fail_allocation(nth) as fault, contextlib.suppress(torch.OutOfMemoryError):
            optimizer.step()
        NEXT[then](placer, clip, optimizer, sim)
        assert changed_rows(clip, before) == [5], nth
        if not fault.fired:
            break
    assert nth > 3 and hooks_on(clip[0]) == 0


def test_ctrl_c_at_any_line_of_a_step(device):
    placer, clip, optimizer = inversion(device)
    before = table_of(clip)
    step(*clip, device, optimizer, zero=False)
    for nth in itertools.count(1):
        if not interrupt_at(nth, optimizer.step, ("optim/adam", "step_guard.py")):
            break
        placer.apply({})
        assert changed_rows(clip, before) == [5], nth
    assert nth > 50


class Decaying(torch.optim.AdamW):
    def step(self, closure=None):
        super().step(closure)
        self.param_groups[0]["params"][0].data.mul_(0.9)


@pytest.mark.parametrize("kind", [torch.optim.AdamW, Decaying])
def test_a_step_with_a_closure_and_a_step_that_calls_its_parents(device, kind):
    placer, clip, _ = inversion(device)
    placer.attach(optimizer := kind(placer.trainable_parameters(), lr=0.1))
    before = table_of(clip)
    for _ in range(2):
        optimizer.step(lambda: loss_of(clip[1](clip[0], device)).backward())
        assert changed_rows(clip, before) == [5] and hooks_on(clip[0]) == 0


def test_a_model_that_is_pickled_after_a_failed_step_has_its_rows_back(sim, tmp_path):
    _, clip, optimizer = inversion(sim)
    before = table_of(clip)
    step(*clip, sim, optimizer, zero=False)
    with simdev.fail_allocation(3), pytest.raises(torch.OutOfMemoryError):
        optimizer.step()
    torch.save(clip[0].get_input_embeddings(), tmp_path / "table.pt")
    saved = torch.load(tmp_path / "table.pt", "cpu", weights_only=False)
    assert (saved.weight != before).any(1).nonzero().flatten().tolist() == [5]


def fail(*_):
    raise KeyboardInterrupt


def test_a_checkpoint_loaded_after_a_failed_step_is_not_overwritten(device):
    placer, clip, optimizer = inversion(device)
    saved = {key: value + 1 for key, value in clip[0].state_dict().items()}
    with optimizer.register_step_pre_hook(fail), pytest.raises(KeyboardInterrupt):
        step(*clip, device, optimizer)
    clip[0].load_state_dict(saved)
    placer.apply({})
    assert same_bits(dict(clip[0].state_dict()), saved)


@pytest.mark.parametrize("zeroed", [False, True])
def test_a_frozen_parameters_gradient_survives_a_failed_step_unless_it_was_zeroed(device, zeroed):
    layer = torch.nn.Linear(2, 2)
    placer, optimizer = Placer({"unet": layer}), torch.optim.SGD(layer.parameters())
    placer.attach(optimizer)
    loss_of(layer(torch.ones(2))).backward()
    placer.apply({"unet": on(device, trainable=["weight"])})
    with optimizer.register_step_pre_hook(fail), pytest.raises(KeyboardInterrupt):
        optimizer.step()
    if zeroed:
        optimizer.zero_grad()
    placer.apply({"unet": on("cpu")})
    assert layer.bias.grad is None if zeroed else layer.bias.grad.is_cpu


def test_the_placer_that_attached_an_optimizer_last_says_which_rows_learn(device):
    first, clip, optimizer = inversion(device)
    before = table_of(clip)
    second, _, _ = inversion(device, [5, 7], clip, optimizer)
    assert [finding.kind for finding in first.check()] == ["optimizer"] and second.check() == []
    first.close()
    del second
    gc.collect()
    step(*clip, device, optimizer)
    assert changed_rows(clip, before) == [5, 7]
