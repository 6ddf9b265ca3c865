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


class OutsideOptimizers:
    """Counts their steps, and holds a digest of the gradients of some until the ranks next meet."""

    def __init__(self, meet: Meet) -> None:
        self._meet = meet
        self._steps = weakref.WeakKeyDictionary[torch.optim.Optimizer, int]()
        self._notes: dict[str, int] = {}

    def note_step(self, optimizer: torch.optim.Optimizer) -> None:
        self._steps[optimizer] = count = self._steps.get(optimizer, 0) + 1
        if count.bit_count() != 1:  # The first gradients may be alike by chance, as zeros are.
            return
        # A plain tensor is no model's weight. It may be a rank's own latents.
        weights = [weight for weight in parameters_of(optimizer) if type(weight) is nn.Parameter]
        gradients = [w.grad for w in weights if w.grad is not None and has_bytes(w.grad)]
        values = sum(weight.numel() for weight in weights)
        name = f"{type(optimizer).__name__} of {len(weights)} weights with {values:,} values"
        with plain_mode():
            self._notes[name] = hash(tuple(digests(gradients)))

    def refuse_unaveraged(self) -> None:
        """Every rank must call this."""
        own, self._notes = self._notes, {}
        everyones = self._meet("step an optimizer", own)
        for name in own:
            found = {notes.get(name) for notes in everyones}
            if None not in found and len(found) > 1:
                raise StateError(
                    f"every rank steps an optimizer ({name}) with its own gradients, so that "
                    "model's replicas would drift apart. Call placer.attach(optimizer) before its "
                    "first forward."
                )
