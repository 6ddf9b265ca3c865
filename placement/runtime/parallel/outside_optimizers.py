"""Noticing a model that every rank trains, and that nobody averages.

Its optimizer is not attached, and has no weight of a component. That is right if the script has
wrapped the model in DDP, or if one rank trains it alone. So the ranks do not meet at such a step.
They compare notes at the next step that they take together.
"""

from __future__ import annotations

import weakref

import torch
from torch import nn

from placement.errors import StateError
from placement.runtime.memory.fingerprint import digests
from placement.runtime.memory.spans import has_bytes, plain_mode
from placement.runtime.modules.optimizers import parameters_of
from placement.runtime.parallel.ranks import Meet
from placement.runtime.parallel.replicas import described


class OutsideOptimizers:
    """Follows them from round to round. A round ends with a step that the ranks take together.

    An optimizer that steps in one round alone is a rank's own work, such as an inversion.
    """

    def __init__(self, meet: Meet) -> None:
        self._meet = meet
        self._rounds = weakref.WeakKeyDictionary[torch.optim.Optimizer, int]()
        """In how many each has stepped."""
        self._stepped: set[int] = set()
        """The ids of the weights that they have stepped in this round."""
        self._notes: dict[str, list[int]] = {}
        """By their description, a digest of the gradients of each optimizer that is checked."""

    def note_step(self, optimizer: torch.optim.Optimizer) -> None:
        weights = [weight for weight in parameters_of(optimizer) if type(weight) is nn.Parameter]
        if self._stepped.issuperset(map(id, weights)):  # So too for ZeRO's inner optimizer.
            return
        self._stepped.update(map(id, weights))
        self._rounds[optimizer] = count = self._rounds.get(optimizer, 0) + 1
        if count == 1 or count.bit_count() != 1:  # Ever more rarely. Zeros are alike by chance.
            return
        gradients = [w.grad for w in weights if w.grad is not None and has_bytes(w.grad)]
        name = f"{type(optimizer).__name__} of {described(weights)}"
        with plain_mode():
            self._notes.setdefault(name, []).append(hash(tuple(digests(gradients))))

    def refuse_unaveraged(self) -> None:
        """Every rank must call this, to end the round."""
        own, self._notes, self._stepped = self._notes, {}, set()
        everyones = self._meet("step an optimizer", own)
        for name in own:
            for found in zip(*(notes.get(name, ()) for notes in everyones), strict=False):
                if len(set(found)) > 1:
                    raise StateError(
                        f"every rank steps an optimizer ({name}) with its own gradients, so that "
                        "model's replicas would drift apart. Call placer.attach(optimizer) before "
                        "its first forward. For values that are to be each rank's own, use plain "
                        "tensors with requires_grad, and not nn.Parameter."
                    )
