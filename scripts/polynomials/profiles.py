"""The profiles of a table's calls as polynomials, each stored only if direct traces confirm it."""

import math
from collections import Counter, defaultdict

import attrs

from placement.errors import first_line
from placement.estimate.tracing.trace import trace
from placement.models import profiles
from placement.models.polynomials import polynomial_key
from placement.models.trace_settings import trace_key
from polynomials import derive

TOLERANCE = 0.05
"""For the operators and the bytes that they touch. FLOPs are held to that of memory."""


def wanted(calls):
    """Of the calls whose bytes a table has, those that a step can make, for one sample."""
    found = defaultdict(dict)
    for asked in calls.values():
        for sizes, settings in asked.items():
            if settings.task != "decode":
                plain, single = profiles.essential(settings), sizes._replace(batch=1)
                found[polynomial_key(plain, single)][single] = plain
    return found


class ProfileFiller:
    """Gives one table the profiles that it lacks. `largest` is the largest error of any stored."""

    def __init__(self, table, direct, at_primes):
        self.table, self.largest = table, 0
        self._direct, self._at_primes = direct, at_primes
        self._reading = None  # The one that last worked.

    def fill(self, calls):
        missing = [
            (key, asked)
            for key, asked in sorted(wanted(calls).items())
            if not all(_look_up(self.table, s, sizes) for sizes, s in asked.items())
        ]
        if missing and self._direct.runs:
            self._check_shortening(*max(missing[-1][1].items()))
        for key, asked in missing:
            usual, settings = max(asked.items())
            if settings.tiling or not self._add_polynomial(key, settings, usual):
                for sizes in asked:
                    stretches = self._direct.timeline(settings, sizes).stretches
                    self.table.profiles[trace_key(settings, sizes)] = _entry(stretches, _constant)

    def _check_shortening(self, sizes, settings):
        whole = trace(self.table.spec, self.table.rows, settings, sizes).profile
        shortened = self._direct.trace(settings, sizes).profile
        if (
            _blocks(shortened) != _blocks(whole)
            or max(_errors(shortened, whole)) > derive.TOLERANCE
        ):
            raise SystemExit(f"{settings.key}: with fewer blocks its profile differs. Use --whole.")

    def _add_polynomial(self, key, settings, usual):
        checked = (usual, derive.other_sizes(self.table, settings, usual))
        direct = {sizes: self._direct.trace(settings, sizes).profile for sizes in checked}
        faults = []
        for reading in sorted(derive.READINGS, key=lambda reading: reading != self._reading):
            if reading.by_sample:
                continue
            try:
                timeline, symbols = derive.at_primes(
                    self._at_primes, self.table, settings, usual, reading
                )
            except (RuntimeError, ValueError) as error:
                faults.append(first_line(error))
                continue
            entry = _entry(timeline.stretches, symbols.size)
            trial = attrs.evolve(self.table, profiles=self.table.profiles | {key: entry})
            errors = [_errors(_look_up(trial, settings, s), traced) for s, traced in direct.items()]
            of_flops, of_the_rest = map(max, zip(*errors, strict=True))
            if of_flops <= derive.TOLERANCE and of_the_rest <= TOLERANCE:
                self.table.profiles[key], self._reading = entry, reading
                self.largest = max(self.largest, of_flops, of_the_rest)
                return True
            faults.append(f"{of_flops:.1%} and {of_the_rest:.1%} off")
        print(f"  {key}: no polynomial of its profile ({'; '.join(faults)}), so counts are stored")
        return False


_look_up = profiles.look_up.__wrapped__  # These tables change.


def _constant(shape, itemsize):
    return [("", math.prod(shape) * itemsize)]


def _entry(stretches, read):
    """`read` gives the polynomial of a shape. A count of FLOPs is such a product too."""

    def polynomial(counts):
        terms = Counter()
        for (shape, itemsize), count in counts:
            for term, size in read(shape, itemsize):
                terms[term] += count * size
        return terms

    def polynomials(stretch):
        for flops in (stretch.products, stretch.attentions):
            yield polynomial((((each,), 1), count) for each, count in flops.items())
        yield polynomial(stretch.operands.items())

    read_off = [list(polynomials(stretch)) for stretch in stretches]
    terms = sorted({term for three in read_off for each in three for term in each})
    entry = {"terms": " ".join(term or "1" for term in terms), "kinds": []}
    entry |= {"forward": [], "backward": []}
    for stretch, three in zip(stretches, read_off, strict=True):
        lists = [[derive.short(each[t]) for t in terms] if each else [] for each in three]
        kind = [stretch.operators, stretch.saved, *lists]
        if kind not in entry["kinds"]:
            entry["kinds"].append(kind)
        runs, step = (entry["backward"], -1) if stretch.is_backward else (entry["forward"], 1)
        index = entry["kinds"].index(kind)
        if runs and runs[-1][0] == index and runs[-1][2] + step == stretch.block:
            runs[-1][2] = stretch.block
        else:
            runs.append([index, stretch.block, stretch.block])
    return entry


def _blocks(profile):
    return [[stretch.block for stretch in stretches] for stretches in profile]


def _errors(found, direct):
    """How far the totals are from a direct trace's: that of the FLOPs, and the worst other."""
    if found is None:
        return math.inf, math.inf

    def error(count):
        ours, traced = (
            sum(count(s.work) for s in (*p.forward, *p.backward)) for p in (found, direct)
        )
        return abs(ours - traced) / max(traced, 1)

    others = error(lambda work: work.operators), error(lambda work: work.touched)
    return error(lambda work: work.products + work.attention), max(others)
