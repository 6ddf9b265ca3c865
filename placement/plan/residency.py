"""Residency: where a group of weights lives, when it visits the card, and where its state is.

The Placer asks `residency_of` for each tensor, and the dry run for each group of rows in a table.
Each side only finds out the facts, so the two cannot disagree on what follows from them.
"""

from __future__ import annotations

import functools
from typing import NamedTuple

from placement.plan.state import Place

LARGEST_STATISTIC = 4096
"""In bytes. That is a float for each of 1024 channels."""


class WeightGroup(NamedTuple):
    """The facts about some weights of one component. A weight's parts, such as scales, share it."""

    place: Place
    """Where the states put it, once the components that share it have been reconciled."""
    learns: bool = False
    is_streamed: bool = False
    """Whether it is among what the component's `stream_blocks` select."""
    is_on_disk: bool = False
    """Whether it is also among what its `disk_blocks` select."""
    is_adapter: bool = False
    is_shared: bool = False
    is_first: bool = False
    """Whether it is the first parameter, which tells a pipeline the model's device."""
    is_statistic: bool = False
    """Whether it is a small buffer. A pipeline reads a VAE's mean without calling the VAE."""
    is_synced: bool = False
    """Whether DDP may be syncing it, which any move would silently end."""
    is_in_checkpoint: bool = True
    """Whether its checkpoint can give it back, as far as is known."""


class Conditions(NamedTuple):
    """The facts about that component, at one moment of a phase."""

    waits: Place = Place.HOST
    """If it is on demand, where it is between calls."""
    is_called: bool = False
    """If it is on demand, whether it is its turn."""
    trains: bool = False
    keeps_learners: bool = False
    """If it is on demand, whether what learns stays on the card. See `keeps_learners`."""
    optimizer: Place | None = None
    """Where the phase puts the optimizer's state, if it says."""
    ema: Place | None = None

    @property
    def streams(self) -> bool:
        """Blocks that wait on the host are ready to stream between calls. Released ones are not."""
        return self.is_called or self.waits is not Place.RELEASED


class Residency(NamedTuple):
    """Where a group's tensors are while none of its blocks is running. None is `ON_DEMAND`."""

    weights: Place
    visits: bool
    """Whether they come when their component is called, and leave when another is."""
    gradients: Place
    optimizer: Place
    ema: Place


@functools.cache
def residency_of(group: WeightGroup, conditions: Conditions) -> Residency:
    if not conditions.streams:
        group = group._replace(is_streamed=False)
    weights, visits = _weights(group, conditions)
    # No checkpoint has gradients or state, so those of a released weight are parked.
    gradients = Place.HOST if weights is Place.RELEASED else weights
    follows = gradients
    if visits and not conditions.trains:
        follows = Place.HOST  # A visitor brings its state only to be trained.
    optimizer = conditions.optimizer or follows
    if group.is_streamed:
        optimizer = follows  # The phase's word is for what is stepped on the card.
    return Residency(weights, visits, gradients, optimizer, conditions.ema or follows)


def _weights(group: WeightGroup, conditions: Conditions) -> tuple[Place, bool]:
    if group.is_synced:
        return Place.ACCELERATOR, False
    place = group.place
    visits = place is Place.ON_DEMAND and not _stays_between_calls(group, conditions)
    if place is Place.ON_DEMAND:
        is_away = visits and not conditions.is_called
        place = _waiting_place(group, conditions) if is_away else Place.ACCELERATOR
    if place is Place.ACCELERATOR and group.is_streamed:  # They come and go with their block.
        is_on_disk = group.is_on_disk and group.is_in_checkpoint
        return Place.RELEASED if is_on_disk else Place.HOST, False
    if place is Place.RELEASED and not group.is_in_checkpoint:
        return Place.HOST, visits
    return place, visits


def _waiting_place(group: WeightGroup, conditions: Conditions) -> Place:
    return conditions.waits if group.is_in_checkpoint and not group.is_statistic else Place.HOST


def _stays_between_calls(group: WeightGroup, conditions: Conditions) -> bool:
    if group.is_adapter or group.is_shared or (group.learns and conditions.keeps_learners):
        return True
    # Once it is released, it shows the card without being there.
    return group.is_first and _waiting_place(group, conditions) is Place.HOST


def keeps_learners(learning_bytes: int, all_bytes: int, under_ddp: bool) -> bool:
    """Whether an on-demand component's learners stay on the card. Adapters are in neither sum."""
    return under_ddp or learning_bytes * 10 <= all_bytes
