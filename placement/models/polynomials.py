"""Traces as polynomials in the sizes, which let a shipped table answer at any size without torch.

`scripts/derive_tables.py` writes them, and keeps only those that direct traces confirm. An entry
has the `terms`, and the parts `resident` and `offloaded`, of which inference has only the first. A
part is a list of polynomials: what is held, what is on the host, and then one for each moment that
can be the highest.

A polynomial is a list of bytes per term: with the terms `1 bt`, `[4, 8]` is 4 + 8 x batch x tokens.
The variables are the initials of `Sizes`, with `h` and `w` counted in cells of the coarsest grid.
"""

from __future__ import annotations

import math
import operator
from collections.abc import Iterable, Sequence

from placement.models.table import Table
from placement.models.trace_settings import Sizes, Trace, TraceSettings, Usage

# A video VAE runs frame by frame. By this many it is in a steady state, and each further one adds
# the same bytes.
STEADY_FRAMES = 4


def runs_by_frame(settings: TraceSettings) -> bool:
    return settings.task in ("encode", "decode")


def polynomial_key(settings: TraceSettings, sizes: Sizes) -> str:
    """Some sizes change which tensors there are, and so have polynomials of their own."""
    key = settings.key
    if sizes.batch > 1:  # A batch of one reshapes without copying.
        key += " single=false"
    if runs_by_frame(settings) and sizes.frames > 1:
        key += f" chunks={min(sizes.frames, STEADY_FRAMES)}"
    return key


def look_up(table: Table, settings: TraceSettings, sizes: Sizes) -> Trace | None:
    """The trace that the table's polynomials give, if they hold for these settings and sizes."""
    entry = table.polynomials.get(polynomial_key(settings, sizes))
    if entry is None:
        return None
    if runs_by_frame(settings) and sizes.frames > STEADY_FRAMES:
        return _extend(table, settings, sizes)
    terms = terms_at(table, sizes, entry["terms"].split())
    if terms is None:
        return None
    resident = _evaluate(entry["resident"], terms)
    offloaded = _evaluate(entry["offloaded"], terms) if "offloaded" in entry else resident
    return Trace(resident, offloaded, entry.get("reads_values", False))


def terms_at(table: Table, sizes: Sizes, terms: Iterable[str]) -> list[float] | None:
    """The value of each term, unless no polynomial holds at these sizes."""
    cell = table.geometry.cell
    if sizes.height % cell or sizes.width % cell:  # A UNet then rounds up at every level.
        return None
    values = dict(zip("bhwftra", map(float, sizes), strict=True))
    values |= {"h": sizes.height / cell, "w": sizes.width / cell}
    return [math.prod(values.get(v, 1) for v in term) for term in terms]


def _extend(table: Table, settings: TraceSettings, sizes: Sizes) -> Trace | None:
    before = look_up(table, settings, sizes._replace(frames=STEADY_FRAMES - 1))
    steady = look_up(table, settings, sizes._replace(frames=STEADY_FRAMES))
    if before is None or steady is None:
        return None
    per_frame = steady.resident.peak - before.resident.peak
    usage = Usage(steady.resident.peak + per_frame * (sizes.frames - STEADY_FRAMES))
    return Trace(usage, usage, steady.reads_values)


def _evaluate(part: Sequence[Sequence[float]], terms: Sequence[float]) -> Usage:
    held, host, *peaks = (round(sum(map(operator.mul, sizes, terms))) for sizes in part)
    return Usage(max(peaks), held, host)
