"""After an error or Ctrl-C in any pass, the process and the model are as if it had never begun."""

import contextlib
import functools
import itertools

import pytest
import simdev
import torch
from support import (
    allocated,
    gradients_of,
    interrupt_at,
    late_copies,
    quantised_flux,
    same_bits,
    state_of,
    streamed,
    values_of,
)
from torch import nn
from torch.utils.checkpoint import checkpoint


def innermost_hooks():
    return torch._C._autograd._top_saved_tensors_default_hooks(False)


def unrelated_gradient():
    x = torch.ones(3, requires_grad=True)
    (x * x).exp().sum().backward()
    return x.grad


def interrupt(*_):
    raise KeyboardInterrupt


@pytest.mark.parametrize("offload", [False, True])
@pytest.mark.parametrize("in_backward", [False, True], ids=["forward", "recomputation"])
def test_ctrl_c_inside_a_checkpointed_block_spares_unrelated_work(device, offload, in_backward):
    model, forward = quantised_flux("plain")
    model.enable_gradient_checkpointing()
    expected = unrelated_gradient()
    placer = streamed(model, device, 4, offload_activations=offload)
    resident = gradients_of(model, forward, device)
    loss = forward(model, device).sum() if in_backward else None
    layer = model.single_transformer_blocks[0].attn
    with layer.register_forward_pre_hook(interrupt), pytest.raises(KeyboardInterrupt):
        loss.backward() if in_backward else forward(model, device)
    assert same_bits(unrelated_gradient(), expected)
    placer.apply("train")
    assert innermost_hooks() is None
    assert same_bits(gradients_of(model, forward, device), resident)


@pytest.mark.parametrize("interrupted_inside", [False, True])
def test_the_trainers_own_saved_tensor_hooks_are_left_as_they_are(device, interrupted_inside):
    model, forward = quantised_flux("plain")
    placer = streamed(model, device, 4, offload_activations=True)
    own = (lambda tensor: tensor, lambda tensor: tensor)
    layer = model.single_transformer_blocks[0].attn
    with (
        layer.register_forward_pre_hook(interrupt),
        pytest.raises(KeyboardInterrupt),
        torch.autograd.graph.saved_tensors_hooks(*own)
        if interrupted_inside
        else contextlib.nullcontext(),
    ):
        forward(model, device)
    with torch.autograd.graph.saved_tensors_hooks(*own):
        placer.apply("train")
        assert tuple(innermost_hooks()) == own
    placer.apply("train")
    assert innermost_hooks() is None


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer = nn.Linear(4, 4, bias=False)

    def forward(self, x):
        return self.layer(x).tanh()


class Stack(nn.Module):
    def __init__(self, checkpointed):
        super().__init__()
        self.first, self.blocks = nn.Linear(4, 4), nn.ModuleList(Block() for _ in range(3))
        self.checkpointed = checkpointed

    def forward(self, x):
        x = self.first(x)
        for block in self.blocks:
            x = checkpoint(block, x, use_reentrant=False) if self.checkpointed else block(x)
        return x


def run_stack(model, device):
    return model(torch.ones(2, 4, device=device))


@contextlib.contextmanager
def streamed_stack(device, checkpointed):
    """Yield a step, and a check that a transition makes everything as it was."""
    torch.manual_seed(0)
    model = Stack(checkpointed)
    placer = streamed(model, device, 0, trainable=["first.*"])
    step = functools.partial(gradients_of, model, run_stack, device)
    expected = step()
    placer = streamed(model, device, 3, trainable=["first.*"], offload_activations=True)

    def observe():
        model.zero_grad()
        stream = torch.accelerator.current_stream(device)
        state = state_of(placer.components), allocated(), innermost_hooks(), stream
        return (*state, torch.is_grad_enabled()), values_of(placer.components)

    def check(nth):
        # Every other time, the trainer goes straight on.
        if nth % 2:
            assert same_bits(step(), expected), nth
        placer.apply("train")
        after = observe()
        assert after[0] == before[0] and same_bits(after[1], before[1]), nth
        assert same_bits(step(), expected), nth

    before = observe()
    with late_copies(device):
        step()
        yield step, check


@pytest.mark.slow
@pytest.mark.parametrize("checkpointed", [False, True])
def test_ctrl_c_at_any_line_of_our_hooks(device, checkpointed):
    where = ("runtime/offload/", "transfers.py", "modules/hooks.py")
    with streamed_stack(device, checkpointed) as (step, check):
        for nth in itertools.count(1, 3):  # The blocks run the same lines, so this reaches all.
            if not interrupt_at(nth, step, where):
                break
            check(nth)
    assert nth > 500


@pytest.mark.parametrize("checkpointed", [False, True])
def test_out_of_memory_at_any_allocation_of_a_step(sim, checkpointed):
    # Autograd's own thread would let go of a failed pass only some time after the error.
    on_this_thread = torch.autograd.set_multithreading_enabled(False)
    with on_this_thread, streamed_stack(sim, checkpointed) as (step, check):
        for nth in itertools.count(1):
            with simdev.fail_allocation(nth) as fault, contextlib.suppress(torch.OutOfMemoryError):
                step()
            if not fault.fired:
                break
            check(nth)
    assert nth > 20
