"""What a dry run is of."""

from __future__ import annotations

import attrs

from placement.estimate.catalog import Model
from placement.estimate.workloads import FullWorkload
from placement.plan.config import PlanConfig


@attrs.frozen(kw_only=True)
class Habits:
    """What a trainer does that no plan can say. The defaults are a Placer's."""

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
    not_sized: tuple[str, ...] = ()
    """What it does that leaves every phase's memory unknown."""


PLACER = Habits()


@attrs.frozen
class Run:
    """One training run: a plan for a model, carried out by a trainer with these habits."""

    plan: PlanConfig
    model: Model
    workload: FullWorkload
    habits: Habits

    @property
    def rounds_stochastically(self) -> bool:
        return self.habits.rounds_stochastically and self.plan.stochastic_rounding is not False

    @property
    def under_ddp(self) -> bool:
        return self.workload.processes > 1
