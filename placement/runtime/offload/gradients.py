"""The weights that learn in streamed blocks: their gradients, and their step in backward.

[Note: a gradient for each call]
Autograd sums a weight's gradients in one node, which it forgets when the weight changes device. So
each call of a streamed block has a node of its own, which adds to `.grad` by itself. The block's
gradients come to the device with it, go home when it leaves, and are complete once each weight has
had as many as there were calls. For the same reason, autograd does not recognise such a weight
among the `inputs` of a backward.
"""

from __future__ import annotations

import enum
import warnings
from collections import Counter
from collections.abc import Callable, Hashable, Iterable
from typing import Any

import torch
from torch.utils.hooks import RemovableHandle

from placement.errors import StateError
from placement.plan import stepping
from placement.runtime.libraries import torch_private, wrappers
from placement.runtime.memory.host import HostMemory
from placement.runtime.memory.shuttle import Shuttle
from placement.runtime.memory.spans import plain_mode
from placement.runtime.modules.forwards import Forwards
from placement.runtime.modules.hooks import WeakCallback, has_hooks_of_the_script
from placement.runtime.modules.step_guard import GradientWatcher
from placement.runtime.offload.streamed_block import StreamedBlock
from placement.runtime.stepping.refusals import is_under_fp16
from placement.runtime.stepping.stepper import Stepper

_NO_GRADIENT = (
    "the optimizer is being stepped, but no streamed weight has had a gradient. Under "
    "stream_trainable, backward(inputs=...) and autograd.grad cannot reach them. Call a plain "
    "backward(), or fit the plan without stream_trainable."
)


class Progress(enum.IntEnum):
    """How far the weights have come towards a gradient, since their optimizer's last step."""

    NONE = enum.auto()
    # A forward with gradients has called one of their blocks.
    FORWARD = enum.auto()
    # A backward has then gone through the blocks, and ended well.
    BACKWARD = enum.auto()
    # One of them has had a gradient.
    GRADIENT = enum.auto()


class StreamedLearners(GradientWatcher):
    """What one streamer does for its blocks' weights that learn. With none, it does nothing.

    A gradient is on the device only while its block is bound in backward, so it is always where
    its weight is. Of the streamer, it is given the `steppers`, the way to bind a block for backward
    and the way to end a backward that has failed. It refers to the streamer weakly.
    """

    def __init__(
        self,
        device: torch.device,
        host: HostMemory,
        steppers: Iterable[Stepper],
        bind_for_backward: Callable[[StreamedBlock], None],
        reset_failed_backward: Callable[[], None],
        is_parallel: bool,
    ) -> None:
        self._is_parallel = is_parallel
        self._device, self._steppers = device, steppers
        self._bind_for_backward = WeakCallback(bind_for_backward)
        self._reset_failed_backward = WeakCallback(reset_failed_backward)
        self._shuttle = Shuttle(device, host)
        self._forwards = Forwards()
        self._hooks: list[RemovableHandle] = []
        self._watched: set[int] = set()
        self._learners: dict[StreamedBlock, list[torch.Tensor]] = {}
        self._arrived: Counter[int] = Counter()
        """How many gradients each weight has had in this backward."""
        self._stepped: list[torch.Tensor] = []
        """The bound block's weights that have changed, and are yet to be sent home."""
        self._progress = Progress.NONE

    @property
    def nbytes(self) -> int:
        return self._shuttle.nbytes

    def _watch(self, block: StreamedBlock) -> None:
        """Hook the weights that have begun to learn."""
        for weight in block.tensors:
            if weight.requires_grad and id(weight) not in self._watched:
                before = WeakCallback(self._pre_accumulate, block, weight)
                self._hooks.append(weight.register_hook(before))
                after = WeakCallback(self._post_accumulate)
                self._hooks.append(weight.register_post_accumulate_grad_hook(after))
                self._learners.setdefault(block, []).append(weight)
                self._watched.add(id(weight))

    def prepare_for_step(self) -> None:
        """End a backward that has failed, and refuse one that passed these weights by."""
        self._reset_failed_backward()
        progress, self._progress = self._progress, Progress.NONE
        if progress is Progress.BACKWARD:
            raise StateError(_NO_GRADIENT)
        if progress is Progress.FORWARD:  # The trainer may simply have skipped a batch.
            warnings.warn(_NO_GRADIENT, stacklevel=1)

    def close(self) -> None:
        for handle in self._hooks:
            handle.remove()
        self._learners = {}

    # Forward.

    def pre_model_forward(self) -> None:
        if torch.is_grad_enabled():
            self._forwards.begin()

    def post_model_forward(self, output: Any) -> None:
        self._forwards.end(output)

    def pre_forward(self, block: StreamedBlock) -> None:
        self._watch(block)
        # A reentrant checkpoint runs its block without gradients, inside a forward with them.
        has_backward = torch.is_grad_enabled() or self._forwards.running is not None
        if block not in self._learners or not has_backward:
            return
        if not self._is_parallel and wrappers.process_group_is_active():
            raise StateError(f"{block}: stream_trainable {stepping.HIDDEN_FROM_DDP}.")
        if is_under_fp16(self._device):
            raise StateError(f"{block}: stream_trainable {stepping.NEEDS_SCALER}.")
        if any(weight.requires_grad for weight in self._learners[block]):
            self._progress = max(self._progress, Progress.FORWARD)

    def post_forward(self, block: StreamedBlock, output: Any) -> None:
        if block not in self._learners:
            return
        # Autocast would keep its copy of every fp32 weight that learns until its region ends.
        torch.clear_autocast_cache()
        if torch_private.in_backward():
            return
        forward = self._forwards.running
        if forward is None:  # The block was called by itself.
            forward = self._forwards.begin()
            self._forwards.end(None)
        forward.calls[block] += 1
        forward.tie_to(output)

    # Backward. See [Note: a gradient for each call].

    def _pre_accumulate(
        self, block: StreamedBlock, weight: torch.Tensor, gradient: torch.Tensor
    ) -> None:
        if self._arrived[id(weight)] and has_hooks_of_the_script(weight):
            raise StateError(
                f"{block}: a weight has a hook on its gradient, and is used in two calls that "
                "share one backward. Under stream_trainable the hook would see each call's part, "
                "and not their sum. Do what the hook does after backward, on the weight's .grad."
            )
        self._bind_for_backward(block)

    def _post_accumulate(self, weight: torch.Tensor) -> None:
        self._arrived[id(weight)] += 1
        self._progress = Progress.GRADIENT

    def _gradients(self, block: StreamedBlock) -> dict[Hashable, torch.Tensor]:
        return {id(w): w.grad for w in self._learners.get(block, ()) if w.grad is not None}

    def pre_backward(self, block: StreamedBlock, ahead: StreamedBlock | None) -> None:
        """The block has just been bound. Bring the gradients that it is to add to."""
        if block not in self._learners:
            return
        with plain_mode():
            self._shuttle.bring(block, self._gradients(block))
            for stepper in self._steppers:
                if weights := stepper.stepped_in_backward(self._learners[block]):
                    stepper.expect(weights[0])
            if ahead is not None:
                self._shuttle.prefetch(ahead, self._gradients(ahead))

    def post_backward(self, block: StreamedBlock) -> None:
        """The block is about to leave. Step what is complete, if the optimizer steps now."""
        calls = max(1, self._forwards.calls_of(block))
        learners = self._learners.get(block, ())
        complete = [w for w in learners if w.grad is not None and self._arrived[id(w)] >= calls]
        for stepper in self._steppers:
            if weights := stepper.stepped_in_backward(complete):
                stepper.step_early(weights)
                self._stepped += weights

    def leave(self, block: StreamedBlock) -> bool:
        """Start to send home its gradients and its new weights. Return whether it has any such."""
        if block not in self._learners:
            return False
        stepped = self._stepped
        with plain_mode():
            self._shuttle.send_back(block, self._gradients(block), block.copies_home(stepped))
        block.forget_writes(stepped)
        self._stepped = []
        return bool(stepped)

    def pre_upload(self, block: StreamedBlock) -> None:
        self._shuttle.finish_download(block)

    def note_progress(self, error: BaseException) -> None:
        for stepper in self._steppers:
            if any(map(stepper.stepped_in_backward, self._learners.values())):
                stepper.backward.note_progress(error)

    def note_backward_ended_well(self) -> None:
        if self._progress is Progress.FORWARD:
            self._progress = Progress.BACKWARD

    def end_pass(self) -> None:
        # After a backward for some other gradient, the forwards still await their own.
        if self._arrived:
            self._forwards.clear()
        self._arrived.clear()
        self._shuttle.drain()


def add_after_backward(
    steppers: Iterable[Stepper], weight: torch.Tensor, gradient: torch.Tensor
) -> None:
    """Take the gradient from a term that read the weight on the host, as an L2 penalty does."""
    if any(stepper.stepped_in_backward([weight]) for stepper in steppers):
        raise StateError(
            "the loss reads a streamed weight outside its block, as a penalty on the weights "
            "does. step_in_backward would step the block without that term. Use the "
            "optimizer's weight decay, or stream_trainable without step_in_backward."
        )

    def add() -> None:
        with plain_mode():
            term = gradient.to(weight.device)
            weight.grad = term.clone() if weight.grad is None else weight.grad.add_(term)

    # What a callback queues comes last, when the streamers have sent every gradient home.
    torch_private.call_after_backward(lambda: torch_private.call_after_backward(add))
