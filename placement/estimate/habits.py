"""What a trainer does that no plan can say, because a Placer would not do it."""

from __future__ import annotations

import attrs


@attrs.frozen(kw_only=True)
class Habits:
    """The command counts these when it answers for that trainer. The defaults are a Placer's."""

    caches_prompts: tuple[str, ...] = ()
    """The roles or encoders that `sample` does not run, as its prompts were encoded beforehand."""
    images_cached_at_once: int | None = None
    """`None` is a training batch."""
    casts_8_bits: bool = False
    """Whether a layer in fp8 is unpacked by one cast to 16 bits, and not through fp32."""
    loads: tuple[str, ...] = ()
    """The components that it brings onto the card as it starts, in order. Each stays there."""
    quantizes_on_card: tuple[str, ...] = ()
    """Those of them that arrive unquantised."""
    rounds_stochastically: bool = True
    """Whether it steps 16-bit weights in fp32, in order to round them so."""


PLACER = Habits()
