"""Levers: the ways in which a plan, or another trainer's job, can be made to take less memory."""

from __future__ import annotations

import enum
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import attrs

from placement.estimate.result import Result


class Price(enum.Enum):
    """What a change costs the user. `fit` pays each only if those before it are not enough."""

    TIME = enum.auto()
    """The run may be slower, and learns the same."""
    RESULTS = enum.auto()
    """What is learnt, or what the samples show, is a little different."""
    SAMPLES = enum.auto()
    """There are no samples during training."""


@attrs.frozen
class Change:
    """One position of a lever."""

    what: str
    """A sentence for someone who has never programmed, without its full stop."""
    data: Mapping[str, Any]
    """For a plan, the keys to lay over it. For a job, its new settings by their dotted paths."""
    duty: str | None = None
    """What the training script must do itself."""
    beneath: Mapping[str, Any] = attrs.field(factory=dict)
    """Keys of a plan that hold unless another change speaks of them."""


@attrs.frozen(eq=False)
class Lever:
    """One way to save memory, or time."""

    steps: Sequence[Change]
    """Its positions, each saving more than the last. A switch has one, and a count has many."""
    price: Price = Price.TIME
    quantizes_denoiser: bool = False
    finer: Callable[[int], Lever] | None = None
    """Given a step, a lever whose last step is the same and whose others undo a part of it."""
    saves: str = "device"
    """Which budget a count helps, `device` or `host`. One for the card may cost RAM."""
    is_welcome: Callable[[Result], bool] | None = None
    """Whether a plan that fits with this result is better off with the lever even so."""
    undoes_preset: bool = False
    """Whether it takes back a saving of the plan's own, to be faster. Other levers lie over it."""

    @property
    def is_free(self) -> bool:
        return self.price == Price.TIME

    @property
    def has_duty(self) -> bool:
        return self.steps[-1].duty is not None

    @property
    def is_count(self) -> bool:
        return len(self.steps) > 1


Choice = Mapping[Lever, int]
"""The step of each lever that is pulled, the cheapest lever first."""


@attrs.frozen
class Levers:
    """All that a search may try. Each list has the cheapest first."""

    free: Sequence[Lever]
    """These change no result, and are added one by one."""
    costly: Sequence[Sequence[Lever]]
    """Sets that change the results. Each takes the place of the last, and the first is empty."""
    last_resorts: Sequence[Sequence[Lever]] = ((),)
    """Sets that change no result, for when all the free ones are not enough. The first is empty."""
    quantizers: Sequence[Lever] = ()
    """Those that quantise the denoiser, to be shown as another choice."""
    for_speed: Sequence[Lever] = ()
    """Switches that may make a step faster, and that a first fit does without if it can."""


def furthest(levers: Sequence[Lever]) -> Choice:
    return {lever: len(lever.steps) - 1 for lever in levers}
