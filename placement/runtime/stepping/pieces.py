"""Streamed weights that visit the card for their step, a bounded piece of one block at a time."""

from __future__ import annotations

from collections.abc import Hashable, Iterator, Sequence
from typing import NamedTuple

import torch

from placement.plan.stepping import cut_into_pieces
from placement.runtime.libraries import torch_private
from placement.runtime.memory import spans
from placement.runtime.memory.transfers import Copies


class StreamedIn(NamedTuple):
    """The name of the block that a weight is streamed with, and the card that runs it."""

    block: str
    card: torch.device


class _Visitor:
    """A weight or a gradient, and what it was on the host."""

    def __init__(self, tensor: torch.Tensor) -> None:
        self.tensor, self.on_host = tensor, tensor.data
        self._class = type(tensor)

    def go_home(self) -> None:
        spans.rebind(self.tensor, self.on_host)
        self.tensor.__class__ = self._class


class Piece:
    """Weights of one streamed block that are on the card together, with their gradients.

    Unlike an optimizer's state, each returns to the very memory that it came from, since the
    streamer and the script may have views of that. Use it under `plain_mode`, and for one step.
    `always_writes` is for an optimizer whose writes to a gradient do not show in its version.
    """

    def __init__(self, place: StreamedIn, weights: list[torch.Tensor], always_writes: bool) -> None:
        self.name, self.card = place
        self.parameters = weights
        self._weights = [_Visitor(weight) for weight in weights]
        self._gradients = [_Visitor(w.grad) for w in weights if w.grad is not None]
        self._always_writes = always_writes
        self._marks: list[tuple[int, int]] = []

    def __str__(self) -> str:
        return f"a piece of {self.name}"

    @property
    def cargo(self) -> dict[Hashable, torch.Tensor]:
        return {id(each.tensor): each.tensor for each in (*self._weights, *self._gradients)}

    def note_arrival(self) -> None:
        """All of it is on the card, and the step may change it from now on."""
        self._marks = [_mark(gradient.tensor) for gradient in self._gradients]

    def copies_home(self) -> Copies:
        """The copies that bring down the weights, and any gradient that the step has changed."""
        copies = []
        for weight, gradient, mark in zip(
            self._weights, self._gradients, self._marks, strict=False
        ):
            if not weight.tensor.is_cpu:
                copies.append((weight.on_host, weight.tensor.data))
            now = weight.tensor.grad
            if now is not None and not now.is_cpu and (self._always_writes or _mark(now) != mark):
                copies.append((gradient.on_host, now.data))
        return copies

    def go_home(self) -> None:
        """Give every tensor its host memory again. Doing this twice does no harm."""
        for weight, gradient in zip(self._weights, self._gradients, strict=True):
            gradient.go_home()
            weight.go_home()
            if weight.tensor.grad is not None:  # The step may have put another in its place.
                weight.tensor.grad = gradient.tensor


def _mark(gradient: torch.Tensor) -> tuple[int, int]:
    """What changes when it is written or replaced."""
    return gradient.data_ptr(), torch_private.version(gradient)


def can_visit(weight: torch.Tensor) -> bool:
    """A quantised weight or a sparse gradient has no plain bytes to be sent and overwritten."""
    gradient = weight.grad
    return weight.is_cpu and gradient is not None and all(map(spans.has_bytes, (weight, gradient)))


def pieces_of(
    place: StreamedIn, weights: Sequence[torch.Tensor], always_writes: bool
) -> Iterator[Piece]:
    """Weights that overlap stay in one piece, or one's download would undo the other's step."""
    groups = [[weight for weight, _ in span.members] for span in spans.group(weights)]
    sizes = [sum(weight.numel() for weight in group) for group in groups]
    for indices in cut_into_pieces(sizes):
        yield Piece(place, [weight for i in indices for weight in groups[i]], always_writes)
