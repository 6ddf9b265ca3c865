"""A call's profile from a shipped table, at any size and without torch.

Fewer settings change it than change the bytes, and it grows with the batch in a simple way. So it
is stored apart from them, and for one sample.

An entry has the `terms`, with the variables of `polynomials.py`, and the `kinds` of stretch. A kind
is a `Work` whose last three counts are polynomials. `forward` and `backward` list the stretches as
runs: a kind, with its first block and its last. Where no polynomial holds, an entry is for one
size, and its only term is 1.
"""

from __future__ import annotations

import functools
import operator
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import attrs

from placement.models.polynomials import STEADY_FRAMES, polynomial_key, runs_by_frame, terms_at
from placement.models.table import Table
from placement.models.trace_settings import (
    NO_BLOCK,
    Profile,
    Sizes,
    Stretch,
    TraceSettings,
    Work,
    trace_key,
)


def essential(settings: TraceSettings) -> TraceSettings:
    """The settings under which the profile of a call with these is stored."""
    return attrs.evolve(settings, quantize=None, frees_gradients=False, gpu=True)


@functools.lru_cache(maxsize=64)
def look_up(table: Table, settings: TraceSettings, sizes: Sizes) -> Profile | None:
    settings, single = essential(settings), sizes._replace(batch=1)
    if counted := table.profiles.get(trace_key(settings, single)):
        return _evaluate(counted, sizes.batch, [1], [0])
    if runs_by_frame(settings) and sizes.frames > STEADY_FRAMES:
        return _extend(table, settings, sizes)
    entry = table.profiles.get(polynomial_key(settings, single))
    names = entry["terms"].split() if entry else []
    per_sample = terms_at(table, single, names)
    if entry is None or per_sample is None:
        return None
    # Bytes that do not grow with a sample are those of weights, which a batch reads once.
    per_call = [0 if set(n) - set("1r") else v for n, v in zip(names, per_sample, strict=True)]
    return _evaluate(entry, sizes.batch, per_sample, per_call)


def nearest(table: Table, settings: TraceSettings, sizes: Sizes) -> Profile | None:
    """Failing these dtypes, the usual ones. A trainer's own network is sized with no trace."""
    usual = attrs.evolve(settings, half=True, learner_half=False, autocast=True, dropout=False)
    return look_up(table, settings, sizes) or look_up(table, usual, sizes)


def _evaluate(
    entry: Mapping[str, Any], batch: int, per_sample: Sequence[float], per_call: Sequence[float]
) -> Profile:
    """The last two have the value of each term, for one sample and for what samples share."""
    kinds = []
    for operators, saved, products, attention, touched in entry["kinds"]:
        counts = [batch * _value(each, per_sample) for each in (products, attention, touched)]
        counts[-1] -= (batch - 1) * _value(touched, per_call)
        kinds.append(Work(operators, saved, *counts))
    return Profile(_stretches(entry["forward"], kinds), _stretches(entry["backward"], kinds))


def _value(polynomial: Sequence[float], terms: Sequence[float]) -> int:
    return round(sum(map(operator.mul, polynomial, terms)))


def _stretches(runs: Iterable[Sequence[int]], kinds: Sequence[Work]) -> tuple[Stretch, ...]:
    stretches = []
    for kind, first, last in runs:
        step = 1 if last >= first else -1
        stretches += [Stretch(block, kinds[kind]) for block in range(first, last + step, step)]
    return tuple(stretches)


def _extend(table: Table, settings: TraceSettings, sizes: Sizes) -> Profile | None:
    """A video VAE's call is one stretch, to which each further frame adds the same."""
    before = look_up(table, settings, sizes._replace(frames=STEADY_FRAMES - 1))
    steady = look_up(table, settings, sizes._replace(frames=STEADY_FRAMES))
    if before is None or steady is None:
        return None
    further = sizes.frames - STEADY_FRAMES
    pairs = zip(steady.forward[0].work, before.forward[0].work, strict=True)
    work = Work(*(count + further * (count - earlier) for count, earlier in pairs))
    return Profile((Stretch(NO_BLOCK, work),))
