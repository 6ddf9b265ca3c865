"""The hooks that step an attached optimizer in parts, with no change to the training loop."""

from __future__ import annotations

import functools
import warnings
import weakref
from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import Any

import attrs
import torch
from torch import nn
from torch.utils.hooks import RemovableHandle

from placement.errors import StateError
from placement.log import logger
from placement.plan import stepping
from placement.runtime.libraries import overrides, torch_private
from placement.runtime.memory.devices import CPU
from placement.runtime.memory.host import HostMemory
from placement.runtime.memory.spans import plain_mode
from placement.runtime.modules.forwards import Forwards
from placement.runtime.modules.hooks import HookSet, OutsideGraphs, WeakCallback, never_compiled
from placement.runtime.modules.optimizers import parameters_of
from placement.runtime.modules.step_guard import GradientWatcher, StepGuard
from placement.runtime.stepping import refusals
from placement.runtime.stepping.block_optimizer import BlockOptimizer
from placement.runtime.stepping.in_backward import BackwardSteps, Stage
from placement.runtime.stepping.loading import load_state_as_saved
from placement.runtime.stepping.parts import Part
from placement.runtime.stepping.pieces import Piece, StreamedIn, can_visit, pieces_of
from placement.runtime.stepping.rounding import StochasticRounding
from placement.runtime.stepping.shards import ShardStep

_Turn = tuple[Part | Piece, list[torch.Tensor]]
"""Weights that are stepped together, after the part or the piece that they are of."""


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
    visiting: Mapping[int, StreamedIn]
    """The streamed weights that `step()` is to bring to the card, by their ids."""
    sharded: Collection[int]
    """The ids of its weights that `parallel: shard` has sharded."""
    card: torch.device
    """Where those of them are stepped that are in RAM."""
    parts: Sequence[Part]
    roots: Sequence[nn.Module]
    """The models that the optimizer has parameters of."""


class Stepper(HookSet, GradientWatcher):
    """Hooks on one optimizer, on its parameters and on their models.

    In backward they hand complete gradients to `BackwardSteps`. In `step()` they step the rest part
    by part, if it is streamed or rounded, or its state is on the host. They then hide those
    gradients, so the optimizer's own step runs once, with its hooks and a scheduler's counter, and
    finds only what is left.

    In backward, a streamed block is stepped when its streamer says so, through its `steppers`.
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
        self._visiting: Mapping[int, StreamedIn] = {}
        self._sharded: Collection[int] = ()
        self._shard_step = ShardStep(host, CPU, False)
        self._has_explained = False
        """Whether the log has said why the CPU steps weights that were to visit the card."""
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
        self._visiting, self._sharded = settings.visiting, settings.sharded
        self._shard_step = ShardStep(host, settings.card, settings.on_host)
        torch_private.make_step_pre_hook_last(optimizer, self._on_optimizer[0])
        self._rounding = StochasticRounding(settings.rounded)
        self._is_rounding = bool(settings.rounded)
        self.backward.blocks = BlockOptimizer(optimizer, host, settings.on_host, self._rounding)
        if settings.on_host or settings.rounded:
            load = functools.partial(load_state_as_saved, self._on_host, self._rounding.applies_to)
            overrides.add(optimizer, "load_state_dict", load, self)
        for root in settings.roots:
            self.will_hook(root)
            root.register_forward_pre_hook(OutsideGraphs(self, root, self._pre_forward))
            # A step that failed may have left weights in fp32, or on their way home.
            if settings.rounded or settings.visiting:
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
        torch_private.make_step_pre_hook_last(optimizer, self._on_optimizer[0])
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
        # The gradients that are hidden below must be back before any hook of the trainer's.
        torch_private.make_step_post_hook_first(optimizer, self._on_optimizer[1])
        if self._is_replaced:
            raise StateError(
                "an optimizer that was attached later steps this one's parameters in backward. "
                "To go back to this one, attach it again before the forward."
            )
        has_arguments = len(args) > 2 or bool(kwargs.keys() - {"closure"})
        if has_arguments and (self._on_host or self._forwards or self._sharded):
            raise StateError(
                "step() was given arguments, which cannot reach an optimizer that is stepped in "
                "parts. Remove them, or use stream_trainable alone: the CPU then steps it whole."
            )
        visiting = self._visiting if self._allows_visits(optimizer, has_arguments) else {}
        # An optimizer that is stepped whole may call its closure many times, as L-BFGS does.
        if visiting or self._on_host or self._forwards or self._is_rounding or self._sharded:
            args, kwargs = _with_closure_run(args, kwargs)
        self.reset()
        self._forget_forwards()
        self.backward.finish()
        with plain_mode():
            with_gradients = [p for p in parameters_of(optimizer) if p.grad is not None]
            streamed = {p: None for p in with_gradients if id(p) in visiting and can_visit(p)}
        if shards := [p for p in with_gradients if id(p) in self._sharded]:
            self._shard_step.step(optimizer, shards, self._rounding)
            self._hide(shards)
        others = [p for p in with_gradients if p not in streamed and id(p) not in self._sharded]
        # A streamed weight is on the card if a hook steps it in backward, and its state is not.
        visited = {p for p in others if (self._on_host or id(p) in visiting) and not p.is_cpu}
        due = [p for p in others if p in visited or self._rounding.applies_to(p)]
        if visited:
            refusals.refuse_unless_separable(optimizer, stepping.ON_HOST, due[0].device)
        if due and (has_arguments or refusals.why_not_in_parts(optimizer, due[0].device)):
            self._rounding.widen(optimizer, due)  # Its own step takes them all at once.
        elif due or streamed:
            self._step_in_turns(optimizer, self._turns(due) + self._visits(optimizer, streamed))
        return args, kwargs

    def _allows_visits(self, optimizer: torch.optim.Optimizer, has_arguments: bool) -> bool:
        """Whether streamed weights can be stepped a piece at a time, and so on the card."""
        if not self._visiting:
            return False
        card = next(iter(self._visiting.values())).card
        cause = refusals.why_not_in_parts(optimizer, card)
        if has_arguments:
            cause = "was given arguments to step()"
        if cause and not self._has_explained:
            name, self._has_explained = type(optimizer).__name__, True
            logger.info("The CPU steps the streamed weights, since %s %s.", name, cause)
        return cause is None

    def _turns(self, weights: Iterable[torch.Tensor]) -> list[_Turn]:
        """For weights that are stepped where they lie."""
        outside = Part("what is in no block", [])
        turns: dict[tuple[Part, torch.device], list[torch.Tensor]] = {}
        for weight in weights:
            part = self._part_of.get(id(weight), outside)
            turns.setdefault((part, weight.device), []).append(weight)
        return [(part, parameters) for (part, _), parameters in turns.items()]

    def _visits(
        self, optimizer: torch.optim.Optimizer, weights: Iterable[torch.Tensor]
    ) -> list[_Turn]:
        """For streamed weights, which come to the card."""
        by_block: dict[StreamedIn, list[torch.Tensor]] = {}
        for weight in weights:
            by_block.setdefault(self._visiting[id(weight)], []).append(weight)
        turns: list[_Turn] = []
        for place, own in by_block.items():
            always_writes = refusals.writes_gradients_unseen(optimizer, place.card)
            with plain_mode():
                turns += [(each, each.parameters) for each in pieces_of(place, own, always_writes)]
        return turns

    def _step_in_turns(self, optimizer: torch.optim.Optimizer, turns: list[_Turn]) -> None:
        """While one turn is stepped, what the next needs comes up, and the last one's goes down."""
        blocks, done = self.backward.blocks, 0
        try:
            blocks.prefetch(*turns[0])
            for turn in turns:
                if done + 1 < len(turns):
                    blocks.prefetch(*turns[done + 1])
                blocks.step(*turn)
                done += 1
            blocks.drain()
        except BaseException as error:
            blocks.drain()
            if guard := StepGuard.on(optimizer):
                guard.mark_again()
            error.add_note(
                f"Some blocks have been stepped ({done} of {len(turns)} parts, the next perhaps "
                "in part), and the others have not. No weight or optimizer state is lost."
            )
            raise
        self._hide([parameter for _, parameters in turns for parameter in parameters])

    def _hide(self, stepped: list[torch.Tensor]) -> None:
        self._hidden += [(p, p.grad) for p in stepped if p.grad is not None]
        for parameter in stepped:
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
