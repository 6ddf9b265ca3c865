"""What cannot be stepped in parts is refused by name, and an error midway loses nothing."""

import contextlib
import itertools
import time

import pytest
import simdev
import torch
from accelerate import Accelerator
from accelerate.state import AcceleratorState
from fine_tuning import Run, phases_for, stack
from support import allocated, interrupt_at, late_copies, plan, same_bits

from placement import Placer, PlanError, StateError


class Custom(torch.optim.Optimizer):
    """Momentum, with a counter in its group. It may clip by the norm of all gradients."""

    def __init__(self, parameters, lr, max_norm=None):
        super().__init__(parameters, {"lr": lr, "count": 0})
        self.max_norm = max_norm

    @torch.no_grad()
    def step(self):
        learners = [p for group in self.param_groups for p in group["params"] if p.grad is not None]
        if self.max_norm:
            torch.nn.utils.clip_grad_norm_(learners, self.max_norm)
        for group in self.param_groups:
            group["count"] += 1
            for p in (p for p in group["params"] if p.grad is not None):
                momentum = self.state[p].setdefault("momentum", torch.zeros_like(p))
                p.sub_(momentum.add_(p.grad), alpha=group["lr"] / group["count"])


class CountingInATensor(Custom):
    def __init__(self, parameters, lr):
        super().__init__(parameters, lr)
        for group in self.param_groups:
            group["count"] = torch.tensor(0)


class Counting(Custom):
    calls = 0

    def step(self):
        self.calls += 1
        for group in self.param_groups:
            group["count"] = self.calls
        super().step()


class Secretive(Custom):
    def __init__(self, parameters, secret):
        super().__init__(parameters, 0.1)


def seeded(device, way, optimizer="adamw", reentrant=None):
    torch.manual_seed(0)
    return Run(stack(reentrant), device, way, optimizer)


@pytest.mark.parametrize("kind", [Custom, CountingInATensor])
@pytest.mark.parametrize("way", ["H", "SB"])
def test_an_unknown_optimizer_that_passes_on_toys_gives_its_own_bits(sim, way, kind):
    found, expected = (seeded(sim, w, lambda p: kind(p, 0.1)).train() for w in (way, None))
    assert same_bits(found, expected)


@pytest.mark.parametrize(
    ("make", "cause"),
    [
        (torch.optim.LBFGS, "LBFGS couples its parameters"),
        (lambda p: Custom(p, 0.0, max_norm=1), "Custom couples its parameters: toy ones"),
        (lambda p: Counting(p, 0.1), "Counting couples"),
        (lambda p: Secretive(p, 7), "Secretive could not be tried .*'secret'"),
    ],
)
@pytest.mark.parametrize(("way", "switch"), [("H", "device: cpu"), ("B", "step_in_backward")])
def test_an_optimizer_that_couples_its_parameters(device, way, switch, make, cause):
    run = seeded(device, way)
    with pytest.raises(PlanError, match=f"{switch}.* in parts, but {cause}"):
        run.placer.attach(refused := make(run.learners))
    assert not any(hooks for key, hooks in vars(refused).items() if key.endswith("hooks"))
    run.placer.apply("train")


def test_such_an_optimizer_can_still_be_parked_or_stepped_on_the_host(sim):
    run = seeded(sim, "S", lambda p: Counting(p, 0.1))
    run.step()
    with run.placer.phase({"unet": {"training": False}, "optimizer": {"device": "cpu"}}):
        assert all(state["momentum"].is_cpu for state in run.optimizer.state.values())
    assert same_bits(run.train(1), seeded(sim, None, lambda p: Counting(p, 0.1)).train(2))


@pytest.mark.parametrize(
    ("way", "workload", "message"),
    [
        ("B", {"autocast": "fp16"}, "step_in_backward cannot be used with fp16"),
        ("B", {"gradient_accumulation": 2}, "step_in_backward cannot accumulate"),
        ("B", {"processes": 2}, "step_in_backward cannot be used with DDP"),
        ("B", {"optimizer": "prodigy"}, "prodigy couples"),
        ("H", {"optimizer": "prodigy"}, "prodigy couples"),
        ("S", {"autocast": "fp16"}, "stream_trainable cannot be used with fp16"),
        ("S", {"processes": 2}, "stream_trainable cannot be used with DDP"),
    ],
)
def test_what_the_workload_rules_out(device, way, workload, message):
    chosen = plan(device, {"train_unet": True}, workload=workload, phases=phases_for(way, 4))
    with pytest.raises(PlanError, match=message):
        Placer({"unet": stack()[0]}, chosen)


@pytest.mark.parametrize("way", ["S", "B"])
def test_fp16_and_ddp_that_the_plan_does_not_mention(device, tmp_path, way):
    run = seeded(device, way)
    before = run.values()
    with torch.autocast(device.type, torch.float16), pytest.raises(StateError, match="with fp16"):
        run.step()
    store = torch.distributed.FileStore(str(tmp_path / "store"))
    torch.distributed.init_process_group("gloo", store=store, rank=0, world_size=1)
    try:
        for attempt in (run.step, lambda: seeded(device, way)):
            with pytest.raises(StateError, match="with DDP"):
                attempt()
    finally:
        torch.distributed.destroy_process_group()
    assert same_bits(run.values(), before)


def test_accelerates_scaler_and_accumulation(device):
    run = seeded(device, "B")
    try:
        wrapper = Accelerator(gradient_accumulation_steps=2).prepare(run.optimizer)
        with pytest.raises(PlanError, match="cannot accumulate"):
            run.placer.attach(wrapper)
        wrapper = Accelerator().prepare(run.optimizer)
        wrapper.scaler = torch.amp.GradScaler(device.type)
        with pytest.raises(PlanError, match="with fp16"):
            run.placer.attach(wrapper)
    finally:
        AcceleratorState._reset_state(True)


@pytest.mark.parametrize("reentrant", [None, True])
@pytest.mark.parametrize("way", ["B", "SHB"])
def test_a_second_backward_changes_nothing(device, way, reentrant):
    run = seeded(device, way, reentrant=reentrant)
    run.loss().backward()
    before = run.values()
    run.placer.apply("train")
    with pytest.raises(StateError, match=r"second backward came before optimizer\.step"):
        run.loss().backward()
    assert same_bits(run.values(), before)
    run.optimizer.step()
    run.step()


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda group: torch.nn.utils.clip_grad_norm_(group["params"], 1), "clipped"),
        (lambda group: group["params"][2].grad.data.clamp_(-1, 1), "clipped"),
        (lambda group: setattr(group["params"][2], "grad", None), "cleared"),
        (lambda group: group.update(lr=1), "lr was changed"),
        (lambda group: group["lr"].fill_(0.5), "lr was changed"),
        (lambda group: group.update(betas=(0.5, 0.9)), "betas was changed"),
    ],
)
def test_a_change_that_comes_after_the_blocks_were_stepped(device, change, message):
    run = seeded(device, "B", lambda p: torch.optim.AdamW(p, torch.tensor(0.01), foreach=False))
    run.loss().backward()
    with pytest.raises(StateError, match=message):
        change(run.optimizer.param_groups[0])
        run.optimizer.step()


@pytest.mark.parametrize("way", ["B", "SHB"])
def test_the_optimizer_that_was_attached_last_steps_in_backward(sim, way):
    def train(run):
        first, second = run.optimizer, torch.optim.SGD(run.learners, 0.1)
        for run.optimizer in (first, second, first):
            if run.placer:
                run.placer.attach(run.optimizer)
            run.train(2)
        return run.values(), second

    expected, _ = train(seeded(sim, None))
    found, replaced = train(run := seeded(sim, way))
    assert same_bits(found, expected) and run.placer.check() == []
    with pytest.raises(StateError, match="attached later"):
        replaced.step()


@pytest.mark.parametrize("way", ["S", "SB"])
def test_a_backward_that_names_its_inputs_cannot_reach_streamed_weights(device, way):
    run = seeded(device, way)
    before = run.values()
    run.loss().backward(inputs=run.learners)
    with pytest.raises(StateError, match=r"backward\(inputs=...\)"):
        run.optimizer.step()
    run.optimizer.zero_grad()
    run.loss().backward(inputs=list(run.model.blocks.parameters()))
    with pytest.warns(UserWarning, match=r"backward\(inputs=...\)"):
        run.optimizer.step()
    assert same_bits(run.values(), before)


@pytest.mark.parametrize("way", ["H", "B"])
def test_a_group_that_is_added_later_needs_another_attach(device, way, recwarn):
    run = seeded(device, way, lambda p: torch.optim.AdamW(p[:4]))
    run.optimizer.add_param_group({"params": run.learners[4:]})
    with pytest.warns(UserWarning, match="gained parameters"):
        run.step()
    run.placer.attach(run.optimizer)
    run.step()
    assert not any("gained parameters" in str(warning.message) for warning in recwarn)


def test_a_step_between_a_forward_and_its_backward_is_autograds_error(device):
    run = seeded(device, "S")
    stale = run.loss()
    run.step()
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        stale.backward()


@pytest.mark.parametrize("way", ["H", "B"])
def test_check_says_when_no_optimizer_is_attached(device, way):
    run = seeded(device, way)
    assert run.placer.check() == []
    del run.optimizer
    assert ["attach" in finding.message for finding in run.placer.check()] == [True]


def is_old_or_new(found, old, new):
    """Whether each block's weights and state are from before the step, or from after it."""
    kinds = [[torch.equal(found[key], each[key]) for each in (old, new)] for key in old]
    return all(map(any, kinds))


@pytest.mark.parametrize("way", ["B", "SB", "SHB"])
def test_an_error_midway_says_that_blocks_were_stepped_and_loses_nothing(sim, way, caplog):
    old, new = seeded(sim, None).train(1), seeded(sim, None).train(2)
    with simdev.deferred_copies():
        run = seeded(sim, way)
        run.step()
        layer = run.model.blocks[0].layer
        with layer.register_forward_hook(
            lambda *call: call[2].register_hook(lambda _: 1 / 0) and None
        ):
            with pytest.raises(ZeroDivisionError) as caught, run.placer.phase("train"):
                run.step()
            assert "Some blocks have been stepped" in caught.value.__notes__[0]
            found = run.values()
            assert is_old_or_new(found, old, new)
            assert same_bits(found["blocks.3.layer.weight"], new["blocks.3.layer.weight"])
            caplog.clear()
            with pytest.raises(ZeroDivisionError):
                run.step()
        # Outside a phase's block no hook sees that error, so the next one to run logs it.
        run.optimizer.state_dict()
        assert "Some blocks have been stepped" in caplog.text
        assert all(weight.cpu().isfinite().all() for weight in run.model.state_dict().values())


@pytest.mark.parametrize("way", ["S", "H", "SHB"])
def test_out_of_memory_at_any_allocation_of_a_step(sim, way):
    # SGD allocates nothing, so no weight is left in the middle of its own update.
    old, new, notes = seeded(sim, None, "sgd").train(1), seeded(sim, None, "sgd").train(2), []
    with torch.autograd.set_multithreading_enabled(False), simdev.deferred_copies():
        for nth in itertools.count(1, 3):
            run = seeded(sim, way, "sgd")
            run.step()
            with simdev.fail_allocation(nth) as fault:
                try:
                    run.step()
                except torch.OutOfMemoryError as error:
                    notes += getattr(error, "__notes__", ())
            if not fault.fired:
                break
            run.model.state_dict(), run.optimizer.state_dict()
            assert is_old_or_new(run.values(), old, new), nth
            run.optimizer.zero_grad()
            assert all(value.isfinite().all() for value in run.train(1).values()), nth
    assert nth > 20 and any("have been stepped" in note for note in notes)


def allocated_once_autograd_lets_go(device, seconds):
    """A failed backward's tasks stay in this thread's queue until it idles in a later backward."""
    leaf = torch.ones(1, device=device, requires_grad=True)
    leaf.register_hook(lambda _: time.sleep(seconds))
    leaf.sum().backward()
    leaf.grad = None
    del leaf
    return allocated()


@pytest.mark.slow
@pytest.mark.parametrize("way", ["SH", "SHB"])
def test_ctrl_c_in_our_hooks_leaves_a_run_that_can_go_on(sim, way):
    where = ("runtime/stepping/", "gradients.py", "shuttle.py")
    with late_copies(sim):
        run = seeded(sim, way, "sgd")
        run.step()
        groups, idle = run.optimizer.param_groups, allocated()
        for nth in itertools.count(1, 13):
            if not interrupt_at(nth, run.step, where):
                break
            with contextlib.nullcontext() if nth % 2 else run.placer.phase("train"):
                run.optimizer.step()
                run.optimizer.zero_grad()
            assert all(value.isfinite().all() for value in run.train(1).values()), nth
            assert run.optimizer.param_groups is groups, nth
            assert idle in (allocated_once_autograd_lets_go(sim, 0.01 * n) for n in range(20)), nth
    assert nth > 500
