"""What a step of a full fine-tune holds and moves, and that each of its waits is needed."""

import gc
import sys

import narrow
import pytest
import simdev
import torch
from fine_tuning import Run, stack
from support import allocated, nbytes, same_bits

from placement.runtime.memory.transfers import SideStream


def deep_flux():
    model, forward = narrow.denoiser("flux1-dev", num_layers=8, num_single_layers=16)
    model.enable_gradient_checkpointing()
    return model, forward


def second_step(sim, way, optimizer):
    """Its peak and its bytes each way, in units of the model's size."""
    others, run = allocated(), Run(deep_flux(), sim, way, optimizer)
    run.step()
    torch.accelerator.reset_peak_memory_stats()
    pinned = simdev.pinned_bytes()
    with simdev.traffic() as seen:
        run.step()
    assert simdev.pinned_bytes() == pinned and seen.d2h_pinned_bytes == seen.d2h_bytes
    size = nbytes(run.model)
    peak = torch.accelerator.max_memory_allocated() - others
    return peak / size, seen.h2d_bytes / size, seen.d2h_bytes / size


@pytest.mark.parametrize(
    ("optimizer", "state"), [("adamw", 2), pytest.param("adafactor", 0, marks=pytest.mark.slow)]
)
def test_24_streamed_blocks_need_a_quarter_of_the_memory(sim, optimizer, state):
    resident = second_step(sim, None, optimizer)[0]
    # In `step()`, weights, gradients and state go up, and weights and state come down.
    for way, step_up, step_down in (
        ("S", 2 + state, 1 + state),
        ("SC", 0, 0),
        ("SB", state, state),
    ):
        peak, up, down = second_step(sim, way, optimizer)
        assert peak < resident / 4, way
        assert 1.5 < up - step_up <= 2 and 0.85 < down - step_down <= 1.05, way


@pytest.mark.slow
@pytest.mark.parametrize(("way", "held", "moved"), [("H", 2, 2), ("B", 3, 0), ("HB", 1, 2)])
def test_resident_blocks_hold_only_what_their_switches_leave(sim, way, held, moved):
    peak, up, down = second_step(sim, way, "adamw")
    assert held < peak < held + 0.6
    assert up == pytest.approx(moved, abs=0.01) and down == pytest.approx(moved, abs=0.01)


def test_autocasts_copies_of_streamed_weights_are_not_kept(sim):
    def held_for_backward(way):
        others, run = allocated(), Run(narrow.denoiser("flux1-dev"), sim, way)
        weights = allocated() - others
        with torch.autocast(sim.type, torch.bfloat16):
            loss = run.loss()
            buffers = run.placer.measure("")["accounted"] - weights if run.placer else 0
            return allocated() - others - weights - buffers, loss.item()

    (resident, expected), (streamed, found) = held_for_backward(None), held_for_backward("S")
    assert streamed < resident / 3 and found == expected


def without(wait, caller):
    """This wait, but it does nothing while `caller` is on the stack."""

    def is_called_from_there():
        frame = sys._getframe()
        while frame and not frame.f_code.co_qualname.endswith(caller):
            frame = frame.f_back
        return frame is not None

    return lambda *args: None if is_called_from_there() else wait(*args)


@pytest.mark.parametrize(
    ("way", "method", "caller"),
    [
        ("S", "wait", "Streamer._bind"),
        ("S", "wait", "Shuttle.bring"),
        ("S", "drain", "StreamedLearners.end_pass"),
        ("S", "wait", "Shuttle.send_back"),
        ("S", "wait", "Parking.fetch"),
        ("S", "wait", "Parking._finish_downloads"),
        ("S", "wait", "BlockOptimizer.step"),
        ("S", "drain", "BlockOptimizer.drain"),
        ("H", "wait", "Shuttle.bring"),
        ("H", "drain", "BlockOptimizer.drain"),
    ],
)
def test_without_any_one_wait_the_result_is_wrong(sim, monkeypatch, way, method, caller):
    def train(way):
        torch.manual_seed(0)
        run = Run(stack(), sim, way, offload_activations="Parking" in caller)
        for _ in range(2):
            (run.loss() + run.loss()).backward()
            run.optimizer.step()
            run.optimizer.zero_grad()
        return run.values()

    with simdev.deferred_copies():
        expected = train(None)
        assert same_bits(train(way), expected)
        monkeypatch.setattr(SideStream, method, without(getattr(SideStream, method), caller))
        with pytest.raises(AssertionError):
            same_bits(train(way), expected)


@pytest.mark.parametrize("way", ["HB", "SB", "SHB"])
def test_the_blocks_state_is_home_when_backward_returns(sim, way):
    def block_state(way):
        torch.manual_seed(0)
        run = Run(stack(), sim, way)
        run.step()
        run.loss().backward()
        if way is None:
            run.optimizer.step()
        weights = [block.layer.weight for block in run.model.blocks]
        return [run.optimizer.state[weight]["exp_avg"].cpu().clone() for weight in weights]

    with simdev.deferred_copies():
        assert all(map(torch.equal, block_state(way), block_state(None)))


def test_a_gradient_that_the_trainer_keeps_is_not_overwritten(sim):
    run = Run(stack(), sim, "S")
    run.loss().backward()
    kept = run.model.blocks[1].layer.weight.grad
    before = kept.clone()
    run.optimizer.zero_grad()
    run.step()
    assert kept.is_cpu and same_bits(kept, before)


@pytest.mark.parametrize("way", ["S", "SHB"])
def test_a_run_that_is_dropped_is_freed_without_the_collector(sim, way):
    Run(stack(), sim, None).step()  # Autograd's thread then holds no earlier test's hooks.
    before, pinned = allocated(), simdev.pinned_bytes()
    gc.disable()
    try:
        run = Run(stack(), sim, way)
        with torch.autograd.set_multithreading_enabled(False):  # Its thread lets go later.
            run.step()
        del run.placer.components["unet"], run
        assert (torch.accelerator.memory_allocated(), simdev.pinned_bytes()) == (before, pinned)
    finally:
        gc.enable()
