"""Making a script's hooks on a whole weight wait until the ranks have averaged its gradient.

Autograd would call them with one rank's gradient, and an average of clipped gradients is not the
clipped average. Each hook keeps its key in autograd's table, so its handle still removes it.
"""

from __future__ import annotations

import weakref
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import torch

from placement.runtime.away import on_host
from placement.runtime.libraries import torch_private
from placement.runtime.libraries.torch_private import gradient_hooks, post_accumulate_hooks
from placement.runtime.modules.hooks import WeakCallback

Hook = Callable[[torch.Tensor], Any]


class _Waiting:
    """Stands in for the script's `hook`, which `owner` will call."""

    def __init__(self, hook: Hook, owner: DeferredHooks) -> None:
        self.hook, self.owner = hook, weakref.ref(owner)

    def __call__(self, tensor: torch.Tensor) -> Any:
        is_averaged = self.owner() is not None and not torch_private.is_only_asking_for_gradients()
        return None if is_averaged else self.hook(tensor)


def _runs_at_once(hook: Hook) -> bool:
    """Whether it is a script's, and nobody makes it wait."""
    if isinstance(hook, _Waiting):
        return hook.owner() is None
    return not isinstance(hook, WeakCallback)


class DeferredHooks:
    """The owner of some hooks that wait. Once it is gone, they run at once again."""

    def defer(self, weight: torch.Tensor) -> None:
        for table in (gradient_hooks(weight), post_accumulate_hooks(weight)):
            for key, hook in list(table.items()):
                if _runs_at_once(hook):
                    table[key] = _Waiting(hook, self)

    def restore(self, weight: torch.Tensor) -> None:
        for table in (gradient_hooks(weight), post_accumulate_hooks(weight)):
            table.update(self._own(table))

    def is_too_late_for(self, weight: torch.Tensor) -> bool:
        """Asked as its gradient arrives, when autograd has already listed the hooks to call."""
        return any(map(_runs_at_once, gradient_hooks(weight).values()))

    def earlier_gradients(self, weights: Iterable[torch.Tensor]) -> dict[int, torch.Tensor]:
        """By id, copies in RAM. A hook from `register_hook` gets only what a backward adds."""
        hooked = [weight for weight in weights if self._own(gradient_hooks(weight))]
        on_host.wait_for_copies(hooked)
        return {id(w): w.grad.to("cpu", copy=True) for w in hooked if w.grad is not None}

    def run(self, weights: Sequence[torch.Tensor], earlier: Mapping[int, torch.Tensor]) -> None:
        """The backward has reached these on some rank, and their gradients are averaged."""
        with torch_private.as_stored():
            hooked = [weight for weight in weights if self._own(gradient_hooks(weight))]
        for weight in hooked:
            self._run_on_gradient(weight, earlier.get(id(weight)))
        for weight in reversed(weights):  # As backward reaches them, more or less.
            with torch_private.as_stored():
                hooks = self._own(post_accumulate_hooks(weight))
            for hook in hooks.values():
                hook(weight)

    def _run_on_gradient(self, weight: torch.Tensor, earlier: torch.Tensor | None) -> None:
        total = weight.grad
        assert total is not None
        before = 0 if earlier is None else earlier.to(weight.device)
        added = total - before
        for hook in self._own(gradient_hooks(weight)).values():
            if (changed := hook(added)) is not None:
                added = changed
        # One rank alone may have a hook that logs, and must not round otherwise than the rest.
        if not torch.equal(added, total - before):
            total.copy_(added).add_(before)

    def _own(self, table: Mapping[int, Hook]) -> dict[int, Hook]:
        waiting = {key: hook for key, hook in table.items() if isinstance(hook, _Waiting)}
        return {key: each.hook for key, each in waiting.items() if each.owner() is self}
