"""Flags for the programs that fill a trainer's caches before the job starts."""

from __future__ import annotations

from collections.abc import Callable

import attrs

from placement.estimate.habits import Habits
from placement.estimate.result import Result
from placement.plan.state import Place


@attrs.frozen(kw_only=True)
class CachingFlag:
    """One that is no setting of the job. It is taken as given wherever the card needs it."""

    phase: str
    script: str
    """A part of that program's name."""
    caches: str
    key: str
    value: object
    effect: Callable[[Habits], Habits]

    @property
    def advice(self) -> str:
        return f"Give --{self.key} {self.value} to the script that caches the {self.caches}."

    def is_needed(self, result: Result) -> bool:
        over = result["phases"][self.phase]["over"] if self.phase in result["phases"] else []
        return any(excess["budget"] == "device" for excess in over)


TEXT_ON_CPU = CachingFlag(
    phase="cache_text",
    script="cache_text_encoder",
    caches="captions",
    key="device",
    value="cpu",
    effect=lambda habits: habits.with_state("cache_text", "text_encoder", device=Place.HOST),
)
ONE_IMAGE_AT_A_TIME = CachingFlag(
    phase="cache_latents",
    script="cache_latents",
    caches="latents",
    key="batch_size",
    value=1,
    effect=lambda habits: attrs.evolve(habits, images_cached_at_once=1),
)
