"""What another trainer does that no plan can say. A job's reader fills this in."""

from __future__ import annotations

import enum
from collections.abc import Mapping
from typing import Any, NamedTuple

import attrs

from placement.models.adapters import Adapter
from placement.models.parameters import Fp8Layout


class Form(enum.Enum):
    """How much of a component is in one place while a trainer loads it."""

    FP32 = enum.auto()
    FP8 = enum.auto()
    """All of it, as a checkpoint in 8 bits has it."""
    WHOLE = enum.auto()
    """All of it, before it is quantised."""
    QUANTIZED = enum.auto()
    """All of it, as `train` stores it."""
    WHOLE_LESS_SWAPPED = enum.auto()
    AS_IN_TRAINING = enum.auto()
    """Quantised, with its adapter, and less its swapped blocks."""


Held = tuple[tuple[str, Form], ...]
"""Roles or components. One that is there twice is being copied from one form to the other."""


@attrs.frozen(kw_only=True)
class Moment:
    """One moment of loading that may be the worst."""

    on_card: Held = ()
    in_ram: Held = ()


class Travel(enum.Enum):
    """How a trainer's swapped blocks come to the card."""

    AHEAD = enum.auto()
    """Up only, one block ahead, as a Placer's do."""
    RING = enum.auto()
    """The same, and the blocks that end a backward always stay for the next forward."""
    EXCHANGE = enum.auto()
    """A block that has run goes down, and one that is yet to run then takes its memory."""
    BY_LAYER = enum.auto()
    """Each layer goes up whenever it is used."""


class Unpacker(enum.Enum):
    """How a trainer multiplies by a weight in 8 bits, if not as a Placer does."""

    CAST = enum.auto()
    """It casts the weight to 16 bits, and scales it."""
    FP8_PRODUCTS = enum.auto()
    """torchao's float8 training, which scales and casts both operands of every product."""


@attrs.frozen(kw_only=True)
class Swapping:
    """How a trainer keeps the streamed blocks of one component in RAM."""

    travel: Travel = Travel.AHEAD
    is_pageable: bool = False
    """Whether their RAM is not pinned, which slows each copy."""
    blocks: tuple[int, ...] | None = None
    """Their indices. `None` is a Placer's choice."""
    buffers: tuple[int, ...] | None = None
    """The card has a buffer the size of each of these blocks. `None` is a Placer's two."""
    is_random: bool = False
    """Whether `blocks` only stand for that share of the layers, which are drawn by lot."""
    leaves_scales: bool = False
    """Whether the scales of quantised weights stay on the card."""
    stale_share: float = 0
    """The share of the swapped weights that backward fetches in vain, and leaves on the card."""
    head_copies: int = 0
    """How many times an encoder's language head is on the card at once, while it is fetched."""
    pinned_from: str | None = None
    """If each tensor is pinned by itself: whether from `load` on, or only from `train` on."""
    pinned_buffers: tuple[int, ...] = ()
    """RAM has a pinned buffer the size of each of these blocks."""
    pins_unquantized: bool = False
    """Whether they are pinned first and quantised later. torch keeps what was once pinned."""


class HiddenStates(NamedTuple):
    """What one token takes in a step, counted in 16-bit vectors as wide as the network."""

    saved: int
    """The inputs of all the checkpointed blocks."""
    last_block: int
    """Beside those, at the height of the last block's backward."""
    unsaved: int
    """Everything, without checkpointing."""
    offloaded: int = 0
    """The most for any block when the saved inputs are in RAM, if that is above `last_block`.

    An input and its gradient then come back, and the first blocks may be of a larger kind.
    """


@attrs.frozen
class Network:
    """A trainer's own code for a denoiser, which a trace of diffusers' code does not describe."""

    width: int
    image: HiddenStates
    caption: HiddenStates | None = None
    """`None` if a caption's token takes the same as an image's."""
    padded_caption: int | None = None
    """The length to which the network itself pads every caption."""


class Decoding(enum.Enum):
    """How a sample is decoded."""

    AUTOCAST = enum.auto()
    NO_AUTOCAST = enum.auto()
    WIDENED = enum.auto()
    """Under autocast, by a VAE whose norms then leave every map in fp32."""


class Attention(NamedTuple):
    """Self-attention layers that build their whole matrix of scores."""

    layers: int
    heads: int
    stride: int
    """The latent cells per side of one token."""


@attrs.frozen(kw_only=True)
class Habits:
    """The defaults are a Placer's."""

    phases: Mapping[str, Any] = attrs.field(factory=dict)
    """Laid over those of the plan's phases that it has, which are for a Placer."""
    not_sized: tuple[str, ...] = ()
    """What it does that leaves every phase's memory unknown."""

    loading: tuple[Moment, ...] = ()
    keeps_host_copies: bool = True
    """Whether frozen weights that have been in RAM keep that copy while they are on the card."""
    swapping: Mapping[str, Swapping] = attrs.field(factory=dict)
    """By component."""
    empties_autocast_cache: bool = True
    """Whether autocast's copies of fp32 learners go when a streamed block does."""
    ranks_share_ram: bool = False
    """Whether the host's figures are for all the processes, and not for one."""

    fp8_layout: Fp8Layout = Fp8Layout.ROWS
    """That of a denoiser."""
    unpacked_copies: int | None = None
    """The 16-bit copies that it makes of an encoder's layer in fp8. `None` goes through fp32."""
    unpacker: Unpacker | None = None
    adds_language_head: bool = False
    """Whether an encoder gets a head, which shares its token table until it is quantised."""
    unties_token_table: bool = False
    """Whether it has a second table of that size, be it quantised or not."""
    adapter: Adapter | None = None
    """What learns in place of a plain LoRA."""
    lora_traced_as: tuple[str, ...] = ()
    """The targets whose shipped traces stand in for those of a LoRA on other layers."""
    drops_inputs: bool = True
    """Whether a LoRA's dropout is on its input, as PEFT's is. At its rank it takes nothing."""
    network: Network | None = None
    """Used for a denoiser whose own weights are frozen."""
    plain_attention: tuple[Attention, ...] = ()
    rounds_stochastically: bool = True
    """Whether it steps 16-bit weights in fp32, in order to round them so."""
    learners_visit: bool = True
    """Whether `step()` brings streamed learners to the card, a piece at a time."""

    smaller_sides: tuple[int, ...] = ()
    """The resolutions below the workload's at which it trains, each for as many steps."""

    caches_first: bool = False
    """Whether it fills its caches before there is an optimizer."""
    images_cached_at_once: int | None = None
    """`None` is a training batch."""
    caches_prompts: tuple[str, ...] = ()
    """The roles or encoders that `sample` does not run, as its prompts were encoded beforehand."""
    keeps_gradients: bool = True
    """Whether they are still there while it samples."""
    samples_unquantized: bool = False
    """Whether the denoiser is cast back to 16 bits while it makes a sample."""
    decoding: Decoding = Decoding.AUTOCAST

    def with_state(self, phase: str, component: str, **state: Any) -> Habits:
        states = self.phases.get(phase, {})
        states = {**states, component: {**states.get(component, {}), **state}}
        return attrs.evolve(self, phases={**self.phases, phase: states})
