"""Keeping an optimizer's step from changing what must not learn."""

from __future__ import annotations

import abc
import functools
import weakref
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import torch

from placement.runtime.away import classes, on_host
from placement.runtime.libraries import torch_private
from placement.runtime.modules.hooks import HookSet, gradient_hook_owners, never_compiled

TokenRows = Callable[[], list[tuple[Any, list[int]]]]
"""Gives each embedding layer, with the rows of it that may change."""


class GradientWatcher(abc.ABC):
    """What has a `WeakCallback` on the gradient of a weight, and may have moved it in backward."""

    @abc.abstractmethod
    def prepare_for_step(self) -> None:
        """An optimizer is about to step the weight. Put right what a failed backward left."""


class _Table(NamedTuple):
    """An embedding's weight, the rows of it that may change, and its values before the step."""

    weight: torch.Tensor
    ids: list[int]
    before: torch.Tensor


class GradientMark:
    """A parameter's gradient as it is now, to tell later whether it has been changed or cleared.

    It does not keep the gradient alive, and cannot see a write through `.data`.
    """

    def __init__(self, parameter: torch.Tensor) -> None:
        assert parameter.grad is not None
        self.parameter = parameter
        self._gradient = weakref.ref(parameter.grad)
        self._version = torch_private.version(parameter.grad)

    @property
    def has_changed(self) -> bool:
        gradient = self.parameter.grad
        if gradient is None or gradient is not self._gradient():
            return True
        return torch_private.version(gradient) != self._version


class StepGuard(HookSet):
    """Two hooks on an optimizer, without which weight decay and momentum would change too much.

    Before a step it takes away the gradients of frozen parameters, and copies the embedding tables.
    After the step it puts back those gradients, and every row but the given ones. Meanwhile the
    weights that are away are unmarked, since optimizers choose their kernels by exact classes.

    A step that raises skips the second hook. So for the length of a step the tables' layers have
    hooks too, and the rows go back before a table is next run, saved, loaded, moved or stepped.
    Those hooks cannot tell a failed step from one that is running its closure, so they keep the
    copies, unless the table is being loaded anew.
    """

    def __init__(
        self, optimizer: torch.optim.Optimizer, rows: TokenRows, home: torch.device
    ) -> None:
        super().__init__()
        self._rows = rows
        self._hidden: list[tuple[torch.Tensor, torch.Tensor]] = []
        self._tables: list[_Table] = []
        self._being_stepped: GradientMark | None = None
        """One of the gradients that are not hidden, by which a `zero_grad` shows."""
        self._unmarked: list[tuple[torch.Tensor, type]] = []
        """Each with the class that it had."""
        self._on_optimizer = [
            optimizer.register_step_pre_hook(self._before_step),
            optimizer.register_step_post_hook(self._after_step),
            optimizer.register_state_dict_post_hook(functools.partial(_mark_host_state, home)),
        ]

    def detach(self) -> None:
        self.reset()
        for handle in self._on_optimizer:
            handle.remove()

    def reset(self) -> None:
        """Finish what a failed step left undone. A `zero_grad` since then counts for all."""
        if self._hidden and (self._being_stepped is None or self._being_stepped.has_changed):
            self._hidden = []
        self._finish()

    def before_copy(self) -> None:
        self._put_rows_back()

    @never_compiled
    def _before_step(self, optimizer: torch.optim.Optimizer, *_: Any) -> None:
        with torch_private.as_stored():
            self._guard(optimizer)

    def _guard(self, optimizer: torch.optim.Optimizer) -> None:
        self.reset()
        parameters = [p for group in optimizer.param_groups for p in group["params"]]
        # After a failed backward, a streamed weight may be on the device or on its way home.
        for watcher in gradient_hook_owners(parameters):
            if isinstance(watcher, GradientWatcher):
                watcher.prepare_for_step()
        self._unmark(parameters, optimizer.state)
        _keep_settings_beside_weights(optimizer)
        learning = {id(parameter) for parameter in parameters if parameter.requires_grad}
        for layer, ids in self._rows():
            if id(layer.weight) in learning:
                self.hook(layer, self._put_rows_back)
                self.hook_saving_and_loading(layer, self._put_rows_back, self._let_go_of_rows)
                self._tables.append(_Table(layer.weight, ids, layer.weight.detach().clone()))
        stale = [(p, p.grad) for p in parameters if not p.requires_grad and p.grad is not None]
        if stale:
            due = (p for p in parameters if p.requires_grad and p.grad is not None)
            self._being_stepped = next(map(GradientMark, due), None)
            self._hidden = stale
        for parameter, _gradient in stale:
            parameter.grad = None

    def _unmark(self, parameters: list[torch.Tensor], states: Mapping[Any, Any]) -> None:
        on_host.wait_for_copies(p for p in parameters if p.requires_grad or p.grad is not None)
        for parameter in parameters:
            if on_host.is_on_host(parameter) and parameter.grad is not None:
                self._unmarked.append((parameter, type(parameter)))
                for tensor in (parameter, parameter.grad, *states.get(parameter, {}).values()):
                    classes.unmark(tensor)

    @never_compiled
    def _after_step(self, optimizer: torch.optim.Optimizer, *_: Any) -> None:
        is_pending = self._tables or self._hidden or self._unmarked
        if is_pending and torch_private.steps_under_way(optimizer) <= 1:
            self._finish()

    def _finish(self) -> None:
        for parameter, gradient in self._hidden:
            if parameter.grad is None:
                parameter.grad = gradient
        self._hidden = []
        self._let_go_of_rows()
        self.close()
        self.mark_again()

    def mark_again(self) -> None:
        """The step is over, or has failed, so the weights that are away count as on the card."""
        for tensor, marked in self._unmarked:
            if not classes.is_marked(tensor) and tensor.is_cpu:
                tensor.__class__ = marked
        self._unmarked = []

    def _let_go_of_rows(self, *_: Any) -> None:
        self._put_rows_back()
        self._tables = []

    def _put_rows_back(self, *_: Any) -> None:
        """Doing this again, after an error midway, does no harm."""
        for weight, ids, before in self._tables:
            now = weight.data[: len(before)]
            before[ids] = now[ids].to(before)
            now.copy_(before)


def _keep_settings_beside_weights(optimizer: torch.optim.Optimizer) -> None:
    """accelerate moves a learning rate that is a tensor to the card. On the host it suits both."""
    for group in optimizer.param_groups:
        scalars = [key for key, value in group.items() if torch.is_tensor(value) and not value.ndim]
        on_card = [key for key in scalars if not group[key].is_cpu]
        if on_card and any(weight.is_cpu and weight.grad is not None for weight in group["params"]):
            group.update({key: group[key].cpu() for key in on_card})


def _mark_host_state(home: torch.device, _: torch.optim.Optimizer, saved: dict[str, Any]) -> None:
    """State in RAM counts as on the card, so that `.cpu()` of it is a copy, as a script expects."""

    def marked(value: Any) -> Any:
        is_on_host = type(value) is torch.Tensor and value.is_cpu and value.ndim
        return on_host.results_for(home).mark(value.detach()) if is_on_host else value

    for number, state in saved["state"].items():
        if isinstance(state, dict):
            saved["state"][number] = {key: marked(value) for key, value in state.items()}
