"""The step in backward: which gradients are complete, and what has been stepped since `step()`."""

from __future__ import annotations

import contextlib
import enum
import weakref
from collections.abc import Iterator, Sequence
from typing import Any

import torch

from placement.errors import StateError
from placement.log import logger
from placement.policy import stepping
from placement.runtime.libraries import torch_private, wrappers
from placement.runtime.modules.step_guard import GradientMark
from placement.runtime.stepping.block_optimizer import BlockOptimizer
from placement.runtime.stepping.parts import Part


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
    """

    def __init__(self, optimizer: torch.optim.Optimizer, blocks: BlockOptimizer) -> None:
        self.blocks = blocks
        self.stage = Stage.IDLE
        self._optimizer = weakref.ref(optimizer)
        self._stepped: set[int] = set()
        self._parts: set[str] = set()
        """The names of the blocks that have been stepped."""
        self._part: Part | None = None
        self._ready: list[torch.Tensor] = []
        """Those of `_part` that have their gradients, and are yet to be stepped."""
        self._has_gradient = False
        self._settings: dict[tuple[int, str], object] = {}
        """The groups' settings, as they were when backward began."""
        self._left: list[GradientMark] = []
        """The gradients that backward has left for `step()`."""

    def _groups(self) -> list[dict[str, Any]]:
        optimizer = self._optimizer()
        return optimizer.param_groups if optimizer else []

    def _read_settings(self) -> dict[tuple[int, str], object]:
        """A tensor is told by its version, since reading its value would make the host wait."""
        optimizer, found = self._optimizer(), dict[tuple[int, str], object]()
        for index, group in enumerate(self._groups()):
            for key in optimizer.defaults if optimizer else ():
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
            self.stage, self._settings = Stage.BACKWARD, self._read_settings()
            torch_private.call_after_backward(self._end_after_the_streamers)

    def admit(self, parameter: torch.Tensor) -> None:
        """Refuse a gradient that comes too late."""
        if id(parameter) in self._stepped:
            parameter.grad = None
            raise self._second_backward()
        self.begin()
        self._has_gradient = True

    def note_complete(self, part: Part, parameter: torch.Tensor) -> None:
        """A part is stepped when all of it is ready, or else when backward reaches another."""
        if part is not self._part:
            self.flush()
            self._part = part
            self.blocks.prefetch(part, part.parameters)
        self._ready.append(parameter)
        if len(self._ready) == sum(each.requires_grad for each in part.parameters):
            self.flush()

    def flush(self) -> None:
        part, ready, self._part, self._ready = self._part, self._ready, None, []
        if part is not None and ready:
            self.step(part, ready)

    def step(self, part: Part, parameters: Sequence[torch.Tensor]) -> None:
        self._stepped.update(map(id, parameters))
        self._parts.add(part.name)
        with self.telling_on_error(), _apart_from_the_model(parameters[0].device):
            self.blocks.step(part, parameters)
            for parameter in parameters:
                parameter.grad = None

    def _end_after_the_streamers(self) -> None:
        """They step their last block as backward ends, and `_end` would drop its fetched state."""
        torch_private.call_after_backward(self._end)

    def _end(self) -> None:
        self.flush()
        self.blocks.drain()
        if torch_private.is_in_nested_backward():
            self.stage = Stage.BETWEEN
            return
        if not self._has_gradient:  # It was for some other gradient, such as an input's.
            self.stage = Stage.IDLE
            return
        parameters = [p for group in self._groups() for p in group["params"]]
        self._left = [GradientMark(p) for p in parameters if p.grad is not None]
        self.stage = Stage.AWAITING_STEP

    # Errors.

    def _second_backward(self) -> StateError:
        self._left = []  # It has added to them, which is no clipping.
        return StateError(
            "a second backward came before optimizer.step(), and the first has already stepped "
            f"the blocks. step_in_backward {stepping.NO_ACCUMULATION}, or add the losses up and "
            "call backward once. To skip a batch, decide before its backward. Call step() to go on."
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
    def telling_on_error(self) -> Iterator[None]:
        try:
            yield
        except BaseException as error:
            self.tell(error)
            raise

    def tell(self, error: BaseException) -> None:
        if (progress := self.progress) and progress not in getattr(error, "__notes__", ()):
            error.add_note(progress)
            self.blocks.drain()

    def rest(self) -> None:
        """Outside any backward: put right what a failed one left."""
        self.blocks.drain()
        if self.stage is Stage.BACKWARD:
            if progress := self.progress:
                logger.warning("A backward failed. %s", progress)
            self._reset()

    # The trainer's `step()`.

    def finish(self) -> None:
        """Refuse a loop that counted on changing the step after backward."""
        self.rest()
        stepped, settings, left = self._stepped, self._settings, self._left
        self._reset()
        if not stepped:
            return
        too_late = "after backward, when step_in_backward had already stepped the blocks"
        if any(gradient.has_changed for gradient in left):
            raise StateError(
                f"the gradients were clipped, scaled or cleared {too_late}. Remove that, or use "
                f"stream_trainable or {stepping.ON_HOST} without step_in_backward."
            )
        now = self._read_settings()
        for (index, key), value in settings.items():
            if now.get((index, key)) != value:
                raise StateError(
                    f"the optimizer's {key} was changed {too_late}. Set it before backward, and "
                    "step a scheduler after optimizer.step()."
                )

    def _reset(self) -> None:
        self._stepped, self._parts, self._part, self._ready, self._left = set(), set(), None, [], []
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
