"""The step in backward: which gradients are complete, and what has been stepped since `step()`."""

from __future__ import annotations

import contextlib
import enum
import threading
import weakref
from collections.abc import Iterator, Sequence

import torch

from placement.errors import StateError
from placement.log import logger
from placement.plan import stepping
from placement.runtime.libraries import torch_private, wrappers
from placement.runtime.modules.hooks import WeakCallback
from placement.runtime.stepping import mistakes
from placement.runtime.stepping.block_optimizer import BlockOptimizer
from placement.runtime.stepping.parts import Part

_TOO_LATE = "after backward, when step_in_backward had already stepped the blocks"


class Stage(enum.Enum):
    """Where a training step is."""

    # No gradient has come since the optimizer's `step()`.
    IDLE = enum.auto()
    # A backward is running, and autograd will say when it ends. If it fails, nothing is said.
    BACKWARD = enum.auto()
    # A reentrant checkpoint's own backward has ended, inside one that may go on.
    BETWEEN = enum.auto()
    # The backward is over, and only `step()` may come next.
    AWAITING_STEP = enum.auto()


class BackwardSteps:
    """Steps each block as its gradients become complete, from one `step()` to the next.

    It outlasts transitions, which replace its `blocks`. What is left with a gradient, such as the
    weights outside the blocks, is stepped by the trainer's own `step()`.

    Autograd has a thread for each device. Only one at a time may use this, under `lock`.
    """

    def __init__(self, optimizer: torch.optim.Optimizer, blocks: BlockOptimizer) -> None:
        self.blocks = blocks
        self.stage = Stage.IDLE
        self._optimizer = weakref.ref(optimizer)
        self.lock = threading.RLock()
        self.stepped: set[torch.Tensor] = set()
        """The weights that have been stepped since the optimizer's `step()`."""
        self._parts: set[str] = set()
        """The names of the blocks that have been stepped."""
        self._ready: dict[torch.device, tuple[Part, list[torch.Tensor]]] = {}
        """The part that backward is in, with those of it that are complete and not yet stepped."""
        self._has_gradient = False
        self._settings: dict[tuple[int, str], object] = {}
        """The groups' settings, as they were when backward began."""
        self._spent = mistakes.SpentGradients(WeakCallback(self._refuse_reading))
        self._is_first = True
        self._is_finite = True
        """Whether this backward's loss is. If not, its gradients are dropped."""

    def _read_settings(self) -> dict[tuple[int, str], object]:
        """A tensor is told by its version, since reading its value would make the host wait."""
        found: dict[tuple[int, str], object] = {}
        if (optimizer := self._optimizer()) is None:
            return found
        for index, group in enumerate(optimizer.param_groups):
            for key in optimizer.defaults:
                value = group.get(key)
                if isinstance(value, torch.Tensor):
                    found[index, key] = (id(value), torch_private.version(value))
                elif isinstance(value, int | float | tuple):
                    found[index, key] = value
        return found

    # Backward.

    def begin(self) -> None:
        """A gradient is about to arrive."""
        if self.stage is Stage.AWAITING_STEP:
            raise self._second_backward()
        if self.stage is not Stage.BACKWARD:
            if wrappers.process_group_is_active():
                raise StateError(f"step_in_backward {stepping.HIDDEN_FROM_DDP}.")
            if self.stage is Stage.IDLE:
                self._check_loss()
            self.stage, self._settings = Stage.BACKWARD, self._read_settings()
            torch_private.call_after_backward(self._end_after_the_streamers)

    def _check_loss(self) -> None:
        losses = torch_private.running_losses()
        if self._is_first:
            mistakes.refuse_scaled(losses)
        self._is_first, self._is_finite = False, mistakes.is_finite(losses)

    def admit(self, parameter: torch.Tensor) -> None:
        """Refuse a gradient that comes too late."""
        if parameter in self.stepped:
            parameter.grad = None
            raise self._second_backward()
        self.begin()
        self._has_gradient = True
        if not self._is_finite:
            parameter.grad = None

    def note_complete(self, part: Part, parameter: torch.Tensor) -> None:
        """A part is stepped when all of it is ready, or else when backward reaches another."""
        device = parameter.device
        if parameter.grad is None:
            return
        if device not in self._ready or self._ready[device][0] is not part:
            self.flush(device)
            self._ready[device] = (part, [])
            self.blocks.prefetch(part, part.parameters)
        ready = self._ready[device][1]
        ready.append(parameter)
        if len(ready) == sum(each.requires_grad for each in part.parameters):
            self.flush(device)

    def flush(self, device: torch.device) -> None:
        if device in self._ready:
            part, ready = self._ready.pop(device)
            if ready:
                self.step(part, ready)

    def step(self, part: Part, parameters: Sequence[torch.Tensor]) -> None:
        self.stepped.update(parameters)
        self._parts.add(part.name)
        with self.noting_progress_on_error(), _apart_from_the_model(parameters[0].device):
            self.blocks.step(part, parameters)
            for parameter in parameters:
                parameter.grad = None

    def _end_after_the_streamers(self) -> None:
        """They step their last block as backward ends, and `_end` would drop its fetched state."""
        torch_private.call_after_backward(self._end)

    def _end(self) -> None:
        with self.lock:
            for device in list(self._ready):
                self.flush(device)
            self.blocks.drain()
            self._spent.mark(self.stepped)
        if not self._is_finite:
            logger.warning("The loss is not finite, so step_in_backward has dropped its gradients.")
            self.stage, self._has_gradient = Stage.IDLE, False
        elif torch_private.is_in_nested_backward():
            self.stage = Stage.BETWEEN
        else:  # A backward may be for some other gradient, such as an input's.
            self.stage = Stage.AWAITING_STEP if self._has_gradient else Stage.IDLE

    # Errors.

    def _second_backward(self) -> StateError:
        return StateError(
            "a second backward came before optimizer.step(), and the first has already stepped "
            f"the blocks. step_in_backward {stepping.NO_ACCUMULATION}, or add the losses up and "
            "call backward once. To skip a batch, decide before its backward. Call step() to go on."
        )

    def _refuse_reading(self) -> None:
        self._clear()
        raise StateError(
            f"the gradients were read, clipped, scaled or cleared {_TOO_LATE}, and freed theirs. "
            f"Remove that, or use stream_trainable or {stepping.ON_HOST} without step_in_backward. "
            "To skip a batch, decide before its backward."
        )

    def refuse_forward(self) -> None:
        if self.stepped and self.stage is not Stage.BACKWARD:
            if torch.is_grad_enabled():
                raise self._second_backward()
            raise StateError(
                f"the model was called {_TOO_LATE}, so it would run with their new weights. Call "
                "optimizer.step() first."
            )

    @property
    def progress(self) -> str | None:
        """A sentence for an error that cuts the backward short, if it has changed anything."""
        if self.stage is not Stage.BACKWARD or not self._parts:
            return None
        return (
            f"Some blocks have been stepped in this backward ({len(self._parts)}, of which the "
            "last perhaps in part), and the others have not. No weight or optimizer state is lost. "
            "Call zero_grad() to go on, or resume from a checkpoint for an exact run."
        )

    @contextlib.contextmanager
    def noting_progress_on_error(self) -> Iterator[None]:
        try:
            yield
        except BaseException as error:
            self.note_progress(error)
            raise

    def note_progress(self, error: BaseException) -> None:
        """Add a note to an error that has cut a step in backward short."""
        if (progress := self.progress) and progress not in getattr(error, "__notes__", ()):
            error.add_note(progress)
            self.blocks.drain()

    def reset(self) -> None:
        """Outside any backward: put right what a failed one left."""
        self.blocks.drain()
        if self.stage is Stage.BACKWARD:
            if progress := self.progress:
                logger.warning("A backward failed. %s", progress)
            self._clear()

    # The trainer's `step()`.

    def finish(self) -> None:
        """Refuse a loop that counted on changing the step after backward."""
        self.reset()
        stepped, settings = self.stepped, self._settings
        self._clear()
        if not stepped:
            return
        now = self._read_settings()
        for (index, key), value in settings.items():
            if now.get((index, key)) != value:
                raise StateError(
                    f"the optimizer's {key} was changed {_TOO_LATE}. Set it before backward, and "
                    "step a scheduler after optimizer.step()."
                )

    def _clear(self) -> None:
        self._spent.lift()
        self.stepped, self._parts, self._ready = set(), set(), {}
        self.stage, self._has_gradient = Stage.IDLE, False


@contextlib.contextmanager
def _apart_from_the_model(device: torch.device) -> Iterator[None]:
    """A step can fall inside a checkpoint's recomputation, whose dropout must draw as before."""
    is_recomputing = torch.is_grad_enabled()
    indices = [] if device.index is None else [device.index]
    with (
        torch.random.fork_rng(indices, enabled=is_recomputing, device_type=device.type),
        torch.autocast(device.type, enabled=False),
    ):
        yield
