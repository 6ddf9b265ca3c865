"""The FLOPs of a table's calls as polynomials, each stored only if direct traces confirm it."""

from collections import Counter, defaultdict

import attrs

from placement.errors import first_line
from placement.estimate.tracing.trace import trace
from placement.models import flops
from placement.models.polynomials import polynomial_key
from placement.models.trace_settings import trace_key
from polynomials import derive


def wanted(calls):
    """Of the calls whose bytes a table has, those that a step can make, for one sample."""
    found = defaultdict(dict)
    for asked in calls.values():
        for sizes, settings in asked.items():
            if settings.task != "decode":
                plain, single = flops.essential(settings), sizes._replace(batch=1)
                found[polynomial_key(plain, single)][single] = plain
    return found


class FlopsFiller:
    """Gives one table the FLOPs that it lacks. `largest` is the largest error of any stored."""

    def __init__(self, table, direct, at_primes):
        self.table, self.largest = table, 0
        self._direct, self._at_primes = direct, at_primes

    def fill(self, calls):
        missing = [
            (key, asked)
            for key, asked in sorted(wanted(calls).items())
            if any(flops.look_up(self.table, s, sizes) is None for sizes, s in asked.items())
        ]
        if missing and self._direct.runs:
            self._check_shortening(*max(missing[-1][1].items()))
        for key, asked in missing:
            usual, settings = max(asked.items())
            if settings.tiling or not self._add_polynomial(key, settings, usual):
                for sizes in asked:
                    counted = self._direct.trace(settings, sizes).flops
                    self.table.flops[trace_key(settings, sizes)] = counted

    def _check_shortening(self, sizes, settings):
        whole = trace(self.table.spec, self.table.rows, settings, sizes).flops
        error = abs(self._direct.trace(settings, sizes).flops / whole - 1)
        if error > derive.TOLERANCE / 10:
            raise SystemExit(
                f"{settings.key}: with fewer blocks its FLOPs are {error:.1%} off. Use --whole."
            )

    def _add_polynomial(self, key, settings, usual):
        checked = (usual, derive.other_sizes(self.table, settings, usual)._replace(batch=3))
        direct = {sizes: self._direct.trace(settings, sizes).flops for sizes in checked}
        faults = []
        for reading in derive.READINGS:
            if reading.by_sample:
                continue
            try:
                entry = self._polynomial(settings, usual, reading)
            except (RuntimeError, ValueError) as error:
                faults.append(first_line(error))
                continue
            trial = attrs.evolve(self.table, flops=self.table.flops | {key: entry})
            error = max(_error(trial, settings, *pair) for pair in direct.items())
            if error <= derive.TOLERANCE:
                self.table.flops[key] = entry
                self.largest = max(self.largest, error)
                return True
            faults.append(f"{error:.1%} off")
        print(f"  {key}: no polynomial of FLOPs ({'; '.join(faults)}), so counts are stored")
        return False

    def _polynomial(self, settings, like, reading):
        """An operator's count is a product of its dimensions, so it is read as a size is."""
        timeline, symbols = derive.at_primes(self._at_primes, self.table, settings, like, reading)
        terms = Counter()
        for work in timeline.work:
            terms.update(dict(symbols.size((work.flops,), 1)))
        return {term or "1": round(count) for term, count in sorted(terms.items())}


def _error(table, settings, sizes, direct):
    found = flops.look_up(table, settings, sizes)
    return float("inf") if found is None else abs(found / direct - 1)
