"""Making a script's post-accumulate hooks wait until the ranks have averaged the gradients.

Such a hook takes `.grad` for complete, and clips it or steps with it. Autograd would call it with
one rank's gradient. Each hook keeps its key in autograd's table, so its handle still removes it.

A hook from `register_hook` is left alone. It is defined to get what one backward adds, and the
ranks average what it returns.
"""

from __future__ import annotations

import weakref
from collections.abc import Callable, Sequence

import torch

from placement.errors import StateError
from placement.runtime.libraries.torch_private import as_stored, post_accumulate_hooks
from placement.runtime.memory.fingerprint import digests
from placement.runtime.memory.spans import plain_mode
from placement.runtime.modules.hooks import WeakCallback
from placement.runtime.parallel.ranks import Meet, Ranks

Hook = Callable[[torch.Tensor], None]


class _Waiting:
    """Stands in for the script's `hook`, which `owner` will call."""

    def __init__(self, hook: Hook, owner: DeferredHooks) -> None:
        self.hook, self.owner = hook, weakref.ref(owner)

    def __call__(self, weight: torch.Tensor) -> None:
        if self.owner() is None:
            self.hook(weight)


class DeferredHooks:
    """The owner of some hooks that wait. Once it is gone, autograd calls them again."""

    def __init__(self, ranks: Ranks, card: torch.device, meet: Meet) -> None:
        self._ranks, self._card, self._meet = ranks, card, meet

    def defer(self, weight: torch.Tensor) -> bool:
        """Say whether it had a hook that did not wait yet."""
        table = post_accumulate_hooks(weight)
        new = {key: _Waiting(hook, self) for key, hook in table.items() if _does_not_wait(hook)}
        table.update(new)
        return bool(new)

    def restore(self, weight: torch.Tensor) -> None:
        post_accumulate_hooks(weight).update(self.waiting_on(weight))

    def waiting_on(self, weight: torch.Tensor) -> dict[int, Hook]:
        with as_stored():
            hooks = post_accumulate_hooks(weight).items()
        return {k: h.hook for k, h in hooks if isinstance(h, _Waiting) and h.owner() is self}

    def run(self, weights: Sequence[torch.Tensor]) -> None:
        """Every rank must call this, with the averaged weights that have a hook on any of them."""
        for weight in reversed(weights):  # As backward reaches them, more or less.
            for hook in self.waiting_on(weight).values():
                hook(weight)
        with plain_mode():
            self._keep_alike(weights)

    def _keep_alike(self, weights: Sequence[torch.Tensor]) -> None:
        """A hook that steps may round stochastically, with the rank's own random numbers."""
        gradients = [weight.grad for weight in weights if weight.grad is not None]
        own = (hash(tuple(digests(gradients))), digests(weights))
        of_gradients, of_weights = zip(*self._meet("finish its hooks", own), strict=True)
        if len(set(of_gradients)) > 1:
            raise StateError(
                "a hook from register_post_accumulate_grad_hook has left other gradients on one "
                "rank than on another, so the replicas would drift apart. For what depends on the "
                "rank or on its batch, use register_hook, whose results are averaged."
            )
        rows = zip(weights, zip(*of_weights, strict=True), strict=True)
        self._ranks.broadcast([weight for weight, each in rows if len(set(each)) > 1], self._card)


def _does_not_wait(hook: Hook) -> bool:
    """Our own hooks never do, and are not meant."""
    if isinstance(hook, _Waiting):
        return hook.owner() is None
    return not isinstance(hook, WeakCallback)
