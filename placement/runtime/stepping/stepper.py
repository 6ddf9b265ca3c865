"""The hooks that step an attached optimizer in parts, with no change to the training loop."""

from __future__ import annotations

import functools
import warnings
import weakref
from collections.abc import Collection, Iterable, Sequence
from typing import Any

import attrs
import torch
from torch import nn
from torch.utils.hooks import RemovableHandle

from placement.errors import StateError
from placement.plan import stepping
from placement.runtime.libraries import overrides, torch_private
from placement.runtime.memory.host import HostMemory
from placement.runtime.modules.forwards import Forwards
from placement.runtime.modules.hooks import HookSet, OutsideGraphs, WeakCallback, never_compiled
from placement.runtime.modules.optimizers import parameters_of
from placement.runtime.modules.step_guard import GradientWatcher
from placement.runtime.stepping import refusals
from placement.runtime.stepping.block_optimizer import BlockOptimizer
from placement.runtime.stepping.in_backward import BackwardSteps, Stage
from placement.runtime.stepping.loading import load_state_as_saved
from placement.runtime.stepping.parts import Part
from placement.runtime.stepping.rounding import StochasticRounding


@attrs.frozen(kw_only=True)
class StepSettings:
    """How the states in force have one optimizer stepped."""

    on_host: bool
    """Whether the optimizer's state lives on the host."""
    in_backward: bool
    is_replaced: bool
    """Whether an optimizer that was attached later steps some of its parameters in backward."""
    rounded: Collection[int]
    """The ids of the weights whose updates are rounded stochastically."""
    parts: Sequence[Part]
    roots: Sequence[nn.Module]
    """The models that the optimizer has parameters of."""


class Stepper(HookSet, GradientWatcher):
    """Hooks on one optimizer, on its parameters and on their models.

    In backward they hand complete gradients to `BackwardSteps`. In `step()` they step the rest part
    by part, if its state is on the host or its weights are rounded. They then hide those gradients,
    so the optimizer's own step runs once, with its hooks and a scheduler's counter, and finds only
    what is left.

    A streamed block is stepped when its streamer says so, which has this among its `steppers`.
    It holds the optimizer weakly, and comes off when that dies.
    """

    def __init__(self, optimizer: torch.optim.Optimizer, host: HostMemory) -> None:
        super().__init__()
        self._optimizer = weakref.ref(optimizer)
        self._rounding = StochasticRounding(())
        self.backward = BackwardSteps(
            optimizer, BlockOptimizer(optimizer, host, False, self._rounding)
        )
        self._on_host = self._is_replaced = self._is_rounding = False
        self._size = 0
        """How many parameters the optimizer had when the parts were found."""
        self._part_of: dict[int, Part] = {}
        self._forwards: dict[int, Forwards] = {}
        """By the id of each model."""
        self._hidden: list[tuple[torch.Tensor, torch.Tensor]] = []
        self._on_parameters: dict[int, RemovableHandle] = {}
        """By the id of each parameter whose gradient is watched in backward."""
        self._on_optimizer = [
            optimizer.register_step_pre_hook(self._before_step),
            optimizer.register_step_post_hook(self._after_step),
            optimizer.register_state_dict_pre_hook(lambda _: self.reset()),
        ]
        self._on_death = weakref.finalize(optimizer, self.detach)

    def arrange(self, settings: StepSettings, host: HostMemory) -> None:
        """Serve these settings from now on."""
        optimizer = self._optimizer()
        assert optimizer is not None
        self._lift()
        self._on_host, self._is_replaced = settings.on_host, settings.is_replaced
        self._size = len(parameters_of(optimizer))
        self._part_of = {id(p): part for part in settings.parts for p in part.parameters}
        self._rounding = StochasticRounding(settings.rounded)
        self._is_rounding = bool(settings.rounded)
        self.backward.blocks = BlockOptimizer(optimizer, host, settings.on_host, self._rounding)
        if settings.on_host or settings.rounded:
            load = functools.partial(load_state_as_saved, self._on_host, self._rounding.applies_to)
            overrides.add(optimizer, "load_state_dict", load, self)
        for root in settings.roots:
            self.will_hook(root)
            root.register_forward_pre_hook(OutsideGraphs(self, root, self._pre_forward))
            if settings.rounded:  # A step that failed may have left the weights in fp32.
                self.hook_saving_and_loading(root, lambda _: self.reset())
            if settings.in_backward:
                self._forwards[id(root)] = Forwards()
                after = OutsideGraphs(self, root, self._post_forward, takes_output=True)
                root.register_forward_hook(after, always_call=True)
        if settings.in_backward:
            hook = WeakCallback(self._post_accumulate)
            learners = [p for p in parameters_of(optimizer) if p.requires_grad]
            self._on_parameters = {
                id(p): p.register_post_accumulate_grad_hook(hook) for p in learners
            }

    def _lift(self) -> None:
        self.reset()
        for handle in self._on_parameters.values():
            handle.remove()
        if (optimizer := self._optimizer()) is not None:
            overrides.remove(optimizer, self)
        self._on_parameters, self._forwards = {}, {}
        self.close()

    def detach(self) -> None:
        self._lift()
        for handle in self._on_optimizer:
            handle.remove()
        self._on_death.detach()

    def reset(self) -> None:
        """Wait for the state that is on its way, and put right what an error left."""
        if torch_private.in_backward():
            return
        if self.backward.stage is Stage.BACKWARD:
            self._forget_forwards()
        self.backward.reset()
        self._hidden = []  # They have been stepped, and the trainer may have zeroed the rest.

    def prepare_for_step(self) -> None:
        self.reset()

    def _forget_forwards(self) -> None:
        for forwards in self._forwards.values():
            forwards.clear()

    # Forward and backward.

    def _pre_forward(self, root: nn.Module) -> None:
        optimizer = self._optimizer()
        if optimizer is None or torch_private.in_backward():
            return
        self.reset()
        if id(root) in self._forwards:
            self.backward.refuse_forward()
        # The trainer's own hooks are to see the gradients, whenever they were registered.
        torch_private.make_step_hooks_innermost(optimizer, *self._on_optimizer[:2])
        for handle in self._on_parameters.values():
            torch_private.make_post_accumulate_hook_last(handle)
        if (self._on_host or self._forwards) and len(parameters_of(optimizer)) > self._size:
            warnings.warn(
                "the optimizer has gained parameters since it was attached. They are stepped all "
                "at once, which saves no memory, until you call placer.attach(optimizer) again.",
                stacklevel=1,
            )
        if id(root) in self._forwards and torch.is_grad_enabled():
            if refusals.is_under_fp16(next(root.parameters()).device):
                raise StateError(f"step_in_backward {stepping.NEEDS_SCALER}.")
            self._forwards[id(root)].begin()

    def _post_forward(self, root: nn.Module, output: Any) -> None:
        if torch_private.in_backward() or id(root) not in self._forwards:
            return
        self._forwards[id(root)].end(output)

    def _post_accumulate(self, parameter: torch.Tensor) -> None:
        with self.backward.lock, self.backward.noting_progress_on_error():
            self.backward.admit(parameter)
            part = self._part_of.get(id(parameter))
            # Under reentrant checkpoints, each forward sends a gradient of its own.
            may_get_more = any(len(forwards) > 1 for forwards in self._forwards.values())
            if part is not None and not (part.is_streamed or may_get_more):
                self.backward.note_complete(part, parameter)

    # What a streamer asks, since it alone knows when a streamed block is on the device.

    def stepped_in_backward(self, weights: Iterable[torch.Tensor]) -> list[torch.Tensor]:
        """Those of these weights that this steps in backward."""
        return [w for w in weights if id(w) in self._on_parameters and id(w) in self._part_of]

    def expect(self, weight: torch.Tensor) -> None:
        """A streamed block has been bound for its backward. Its state starts on its way."""
        part = self._part_of[id(weight)]
        with self.backward.lock:
            self.backward.begin()
            self.backward.flush(weight.device)
            self.backward.blocks.prefetch(part, part.parameters)

    def step_early(self, weights: Sequence[torch.Tensor]) -> None:
        """Step these weights of one streamed block, which is bound."""
        with self.backward.lock:
            self.backward.step(self._part_of[id(weights[0])], weights)

    # The trainer's `step()`.

    @never_compiled
    def _before_step(
        self, optimizer: torch.optim.Optimizer, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> tuple[tuple[Any, ...], dict[str, Any]] | None:
        if torch_private.steps_under_way(optimizer) > 1:
            return None
        if self._is_replaced:
            raise StateError(
                "an optimizer that was attached later steps this one's parameters in backward. "
                "To go back to this one, attach it again before the forward."
            )
        has_arguments = len(args) > 2 or bool(kwargs.keys() - {"closure"})
        if has_arguments and (self._on_host or self._forwards):
            raise StateError(
                "step() was given arguments, which cannot reach an optimizer that is stepped in "
                "parts. Remove them, or use stream_trainable alone, which steps it whole."
            )
        args, kwargs = _with_closure_run(args, kwargs)
        self.reset()
        self._forget_forwards()
        self.backward.finish()
        with_gradients = [p for p in parameters_of(optimizer) if p.grad is not None]
        visited = {p for p in with_gradients if self._on_host and not p.is_cpu}
        due = [p for p in with_gradients if p in visited or self._rounding.applies_to(p)]
        if visited:
            refusals.refuse_unless_separable(optimizer, stepping.ON_HOST, due[0].device)
        if due and (has_arguments or refusals.why_not_in_parts(optimizer, due[0].device)):
            self._rounding.widen(optimizer, due)  # Its own step takes them all at once.
        elif due:
            self._step_in_parts(due)
        return args, kwargs

    def _step_in_parts(self, due: list[torch.Tensor]) -> None:
        outside, blocks = Part("what is in no block", []), self.backward.blocks
        turns: dict[tuple[Part, torch.device], list[torch.Tensor]] = {}
        for parameter in due:
            part = self._part_of.get(id(parameter), outside)
            turns.setdefault((part, parameter.device), []).append(parameter)
        order = [(part, parameters) for (part, _), parameters in turns.items()]
        for index, turn in enumerate(order):
            try:
                for upcoming in order[index : index + 2]:
                    blocks.prefetch(*upcoming)
                blocks.step(*turn)
            except BaseException as error:
                blocks.drain()
                error.add_note(
                    f"Some blocks have been stepped ({index}, and the next perhaps in part), and "
                    "the others have not. No weight or optimizer state is lost."
                )
                raise
        blocks.drain()
        self._hidden = [(p, p.grad) for p in due if p.grad is not None]
        for parameter in due:
            parameter.grad = None

    @never_compiled
    def _after_step(self, optimizer: torch.optim.Optimizer, *_: Any) -> None:
        if torch_private.steps_under_way(optimizer) > 1:
            return
        for parameter, gradient in self._hidden:
            parameter.grad = gradient
        self._hidden = []
        if self._is_rounding:
            self._rounding.narrow(optimizer)
            self._rounding.count_step(optimizer)


def _with_closure_run(
    args: tuple[Any, ...], kwargs: dict[str, Any]
) -> tuple[tuple[Any, ...], dict[str, Any]]:
    """The parts need the gradients that a closure makes. Run it now, and pass on its result."""
    closure = args[1] if len(args) > 1 else kwargs.get("closure")
    if not callable(closure):
        return args, kwargs
    with torch.enable_grad():
        loss = closure()
    if len(args) > 1:
        return (args[0], lambda: loss, *args[2:]), kwargs
    return args, kwargs | {"closure": lambda: loss}
