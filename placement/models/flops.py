"""A call's arithmetic from a shipped table, at any size and without torch.

Few settings change it, and each sample of a batch adds as much as the first. So it is stored apart
from the bytes, and for one sample. An entry maps each term of a polynomial to its FLOPs, with the
variables of `polynomials.py`. Where no polynomial holds, it is the count at one size.
"""

from __future__ import annotations

import operator

import attrs

from placement.models.polynomials import STEADY_FRAMES, polynomial_key, runs_by_frame, terms_at
from placement.models.table import Table
from placement.models.trace_settings import Sizes, TraceSettings, trace_key


def essential(settings: TraceSettings) -> TraceSettings:
    """The settings under which the arithmetic of a call with these is stored."""
    plain = TraceSettings(
        task=settings.task,
        half=False,
        lora=settings.lora,
        controlnet="full" if settings.controlnet else None,
        tiling=settings.tiling,
    )
    if settings.task != "train":
        return plain
    return attrs.evolve(
        plain,
        trainable=settings.trainable,
        checkpointing=settings.checkpointing,
        text_learns=settings.text_learns,
        controlnet_learns=settings.controlnet_learns,
    )


def look_up(table: Table, settings: TraceSettings, sizes: Sizes) -> int | None:
    each = _of_one_sample(table, essential(settings), sizes._replace(batch=1))
    return None if each is None else sizes.batch * each


def _of_one_sample(table: Table, settings: TraceSettings, sizes: Sizes) -> int | None:
    counted: int | None = table.flops.get(trace_key(settings, sizes))
    entry = table.flops.get(polynomial_key(settings, sizes))
    if counted is not None or entry is None:
        return counted
    if runs_by_frame(settings) and sizes.frames > STEADY_FRAMES:
        before = _of_one_sample(table, settings, sizes._replace(frames=STEADY_FRAMES - 1))
        steady = _of_one_sample(table, settings, sizes._replace(frames=STEADY_FRAMES))
        if before is None or steady is None:
            return None
        return steady + (steady - before) * (sizes.frames - STEADY_FRAMES)
    terms = terms_at(table, sizes, entry)
    return None if terms is None else round(sum(map(operator.mul, entry.values(), terms)))
