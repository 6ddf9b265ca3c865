"""Each way of fine-tuning ends with the bits of plain PyTorch, whatever else the trainer does."""

import contextlib
import copy
import functools
import signal

import pytest
import torch
from accelerate import Accelerator
from accelerate.state import AcceleratorState
from diffusers.training_utils import EMAModel
from fine_tuning import OPTIMIZERS, WAYS, Run, Stack, clip_in_one_order, model_of, phases_for, stack
from support import (
    add_lora,
    devices_of,
    hooks_on,
    late_copies,
    loss_of,
    needs,
    python,
    same_bits,
    values_of,
)
from torch import nn

from placement import Placer
from placement.runtime.offload.streamer import Streamer

SLOW = pytest.mark.slow


def close(left, right):
    torch.testing.assert_close(left, right, rtol=1e-5, atol=1e-8)
    return True


def agree(device, ways, train, make=lambda: model_of("flux"), compare=same_bits, **options):
    """`train` takes a run, and returns what must not depend on the way."""
    model, forward = make()

    def result(way):
        torch.manual_seed(3)
        with late_copies(device):
            return train(Run((copy.deepcopy(model), forward), device, way, **options))

    expected = result(None)
    for way in ways:
        assert compare(result(way), expected), way


@pytest.fixture
def device(sim):
    """A real accelerator rounds otherwise than the host, which steps under `step_on_cpu`."""
    return sim


@pytest.mark.parametrize("optimizer", OPTIMIZERS)
@pytest.mark.parametrize("name", ["flux", *(pytest.param(n, marks=SLOW) for n in ("sdxl", "wan"))])
def test_each_switch_and_each_combination(device, name, optimizer):
    agree(device, WAYS, lambda run: run.train(2), lambda: model_of(name), optimizer=optimizer)


def test_eight_bit_adamw(device):
    needs("bitsandbytes", 0, 50)
    import bitsandbytes as bnb

    make = functools.partial(bnb.optim.AdamW8bit, lr=0.01, min_8bit_size=256)
    on_the_device = [way for way in WAYS if "C" not in way]
    agree(device, on_the_device, lambda run: run.train(2), stack, optimizer=make)
    # bitsandbytes has another kernel for the host, which rounds otherwise.
    agree(device, ["SC"], lambda run: run.train(2), stack, optimizer=make, compare=close)


def test_fused_adamw_whose_counters_are_on_the_device(device):
    agree(device, WAYS, Run.train, stack, optimizer=lambda p: torch.optim.AdamW(p, fused=True))


@pytest.mark.sweep
@pytest.mark.parametrize("forwards", [1, 2])
@pytest.mark.parametrize("reentrant", [None, False, True])
def test_checkpoints_dropout_and_two_forwards(device, reentrant, forwards):
    def train(run):
        for _ in range(3):
            run.loss()  # A graph that is dropped is not waited for.
            sum(run.loss() for _ in range(forwards)).backward()
            run.optimizer.step()
            run.optimizer.zero_grad()
        return run.values()

    for blocks in (4, 2):
        agree(device, WAYS, train, lambda: stack(reentrant), blocks=blocks)


@pytest.mark.parametrize("checkpointing", [False, True])
def test_autocast_offloaded_activations_and_some_resident_blocks(device, checkpointing):
    def train(run):
        if checkpointing:
            run.model.enable_gradient_checkpointing()
        for _ in range(2):
            with torch.autocast(device.type, torch.bfloat16):
                loss = run.loss()
            loss.backward()
            run.optimizer.step()
            run.optimizer.zero_grad(set_to_none=False)
        return run.values()

    agree(device, ["S", "SHB"], train, blocks=3, offload_activations=True)


@pytest.mark.parametrize("selector", ["*.attn.to_q.*", "lora"])
def test_a_globs_part_or_a_lora(device, selector):
    def make():
        model, forward = model_of("flux")
        if selector == "lora":
            return add_lora(model), forward
        for name, parameter in model.named_parameters():
            parameter.requires_grad_(".attn.to_q." in name)
        return model, forward

    agree(device, ["S", "SHB"], lambda run: run.train(2), make, trainable=[selector])


@pytest.mark.parametrize("clip", [False, True])
def test_accumulation_and_global_clipping(device, clip):
    def train(run):
        for _ in range(2):
            for share in (0.2, 0.3, 0.5):
                (run.loss() * share).backward()
            if clip:
                clip_in_one_order(run.learners, 0.01)
            run.optimizer.step()
            run.optimizer.zero_grad()
        return run.values()

    agree(device, ["S", "H", "SH"], train, blocks=3)


def test_a_scheduler_an_ema_step_hooks_and_phases_between_the_steps(device):
    def train(run):
        scheduler = torch.optim.lr_scheduler.LambdaLR(run.optimizer, lambda step: step / 2)
        ema, calls, samples = EMAModel(run.learners, decay=0.5), [], []
        run.optimizer.register_step_pre_hook(lambda *_: calls.append(1))
        run.optimizer.register_step_post_hook(lambda *_: calls.append(2))
        if run.placer:
            run.placer.attach(ema, run.learners)
        for _ in range(3):
            run.step()
            scheduler.step()
            ema.step(run.learners)
            with run.placer.phase("sample") if run.placer else torch.no_grad():
                samples.append(run.forward(run.model, device).cpu())
            with run.placer.phase("decode") if run.placer else contextlib.nullcontext():
                assert not run.placer or devices_of(run.model) == {"cpu"}
        assert not run.placer or run.placer.check() == []
        return run.values(), [shadow.cpu() for shadow in ema.shadow_params], calls, samples

    agree(device, ["S", "H", "SHB"], train)


def test_a_closure_and_a_step_hook_that_reads_the_gradients(device):
    def train(run):
        seen = []

        def closure():
            run.optimizer.zero_grad()
            (loss := run.loss()).backward()
            return loss

        losses = [run.optimizer.step(closure).item(), run.optimizer.step(closure=closure).item()]
        for register in (
            run.optimizer.register_step_pre_hook,
            run.optimizer.register_step_post_hook,
        ):
            register(lambda *_: seen.append(run.learners[0].grad.cpu().clone()))
        run.optimizer.zero_grad()
        run.step()
        return run.values(), losses, seen

    agree(device, WAYS, train, stack)


@pytest.mark.parametrize("accumulation", [1, 2])
def test_accelerate_in_one_process(device, tmp_path, accumulation):
    def train(run):
        AcceleratorState._reset_state(True)
        accelerator = Accelerator(gradient_accumulation_steps=accumulation, mixed_precision="no")
        model, optimizer = accelerator.prepare(
            run.model, run.optimizer, device_placement=[False] * 2
        )
        if run.placer:
            run.placer.attach(optimizer)
        for number in range(4):
            with accelerator.accumulate(model):
                accelerator.backward(run.loss())
                optimizer.step()
                optimizer.zero_grad()
            if number == 1:
                accelerator.load_state(accelerator.save_state(tmp_path))
        AcceleratorState._reset_state(True)
        return run.values()

    agree(device, WAYS if accumulation == 1 else ["S", "H"], train, stack)


KILLED = """
import os, signal, sys, torch, simdev
device = simdev.register()
from fine_tuning import Run, model_of

with simdev.deferred_copies():
    for way in sys.argv[2:]:
        run = Run(model_of("flux"), device, way)
        run.train(2)
        run.model.save_pretrained(f"{sys.argv[1]}/{way}")
        torch.save(run.optimizer.state_dict(), f"{sys.argv[1]}/{way}/optimizer.pt")
    run.learners[0].register_hook(lambda _: os.kill(os.getpid(), signal.SIGKILL))
    run.step()
"""


def resume(folder, device, way):
    model, forward = model_of("flux")
    run = Run((type(model).from_pretrained(folder), forward), device, way)
    before = torch.accelerator.memory_allocated()
    torch.accelerator.reset_peak_memory_stats()
    run.optimizer.load_state_dict(torch.load(folder / "optimizer.pt", "cpu"))
    assert "H" not in way or torch.accelerator.max_memory_allocated() == before
    return run


@SLOW
def test_a_run_that_is_saved_killed_and_resumed(device, tmp_path):
    result = python("-c", KILLED, tmp_path, *WAYS)
    assert result.returncode == -signal.SIGKILL, result.stderr
    expected = Run(model_of("flux"), device, None).train(4)
    with late_copies(device):
        for way in WAYS:
            assert same_bits(resume(tmp_path / way, device, way).train(2), expected), way


def test_a_run_that_was_saved_resident_is_resumed_in_another_way(device, tmp_path):
    first = Run(model_of("flux"), device, None)
    first.train(1)
    first.model.save_pretrained(tmp_path)
    torch.save(first.optimizer.state_dict(), tmp_path / "optimizer.pt")
    expected = first.train(2)
    with late_copies(device):
        for way in ("S", "H", "SHB"):
            assert same_bits(resume(tmp_path, device, way).train(2), expected), way


def test_on_demand_sampling_and_another_count_with_gradients_in_place(device):
    def train(run):
        for _ in range(2):
            run.loss().backward()
            for state in (
                ({"device": "on_demand"}, {"stream_blocks": 1, "stream_trainable": True})
                if run.placer
                else ()
            ):
                with run.placer.phase({"unet": state | {"training": False}}):
                    run.forward(run.model, device)
            run.optimizer.step()
            run.optimizer.zero_grad()
        return run.values()

    agree(device, WAYS, train, stack)


def test_steps_follow_each_change_in_which_blocks_stream(device, monkeypatch):
    # In a set, a streamer that has been closed then comes before the one that replaces it.
    monkeypatch.setattr(Streamer, "__hash__", lambda _: 0)

    def train(run):
        for count in (3, 4, 1, 3, 0, 4):
            if run.placer:
                run.placer.apply(phases_for("SB", count)["train"])
            run.step()
        return run.values()

    agree(device, ["SB"], train, stack)


def test_a_hook_that_clips_each_gradient_runs_before_its_step(device):
    def clip(parameter):
        parameter.grad.clamp_(-1e-4, 1e-4)

    def train(run):
        for parameter in run.learners:
            parameter.register_post_accumulate_grad_hook(clip)
        return run.train(2)

    agree(device, ["B", "SB"], train, optimizer="sgd", blocks=3)


def test_a_gradient_of_the_input_is_no_backward_of_the_step(device):
    def train(run):
        for _ in range(2):
            x = torch.ones(2, 4, device=device, requires_grad=True)
            loss = run.model(x).square().mean()
            (slope,) = torch.autograd.grad(loss, x, retain_graph=True)
            (loss / slope.norm()).backward()
            run.optimizer.step()
            run.optimizer.zero_grad()
        return run.values()

    agree(device, ["S", "B", "SB"], train, stack)


def test_a_compiled_step(device):
    def train(run):
        step = torch.compile(run.optimizer.step, backend="eager") if run.placer else None
        with torch.compiler.set_stance("default"):
            for _ in range(2):
                run.loss().backward()
                (step or run.optimizer.step)()
                run.optimizer.zero_grad()
        return run.values()

    agree(device, ["H"], train, stack)


def test_close_leaves_an_ordinary_model_and_optimizer(device):
    expected = Run(model_of("flux"), device, None).train(2)
    run = Run(model_of("flux"), device, "SHB")
    run.step()
    before = values_of({"unet": run.model})
    run.placer.close()
    assert hooks_on(run.model) == 0 and same_bits(values_of({"unet": run.model}), before)
    assert not any(p._backward_hooks or p._post_accumulate_grad_hooks for p in run.learners)
    assert not any(hooks for key, hooks in vars(run.optimizer).items() if key.endswith("hooks"))
    run.model.to(device)
    run.optimizer.load_state_dict(run.optimizer.state_dict())
    assert same_bits(run.train(1), expected)


def test_two_cards_step_in_backward_on_two_threads(device):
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
