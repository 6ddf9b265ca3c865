"""Derive the shipped tables from models built on the meta device.

    python scripts/derive_tables.py [--missing] [--whole] [FAMILY_OR_COMPONENT ...]

Each component of placement/models/catalog.json gets its tensors, and a polynomial for each call
that the plans in polynomials/calls.py make of it. A polynomial is stored only if direct traces
confirm it, at the presets' sizes and at quite different ones. Otherwise the direct traces at the
presets' sizes are stored. The calls' profiles get polynomials of their own, in the same way.
Anything else is traced on the user's machine when first needed.

With --missing, what is already stored is kept. That is right unless the tracer has changed.
"""

import argparse
import gc
import json
import time

import attrs
from polynomials import derive
from polynomials.calls import wanted_calls
from polynomials.profiles import ProfileFiller
from polynomials.shortened import Tracer

from placement.errors import first_line
from placement.estimate.tracing.describe import describe
from placement.estimate.tracing.trace import trace
from placement.models.families import TABLES, shipped_families, shipped_specs, shipped_table
from placement.models.trace_settings import trace_key

CHECKED_WHOLE = 12
"""Of this many calls, one is also traced with all the model's blocks."""


class Filler:
    """Gives one table its polynomials and traces. `largest` is the largest error of any stored."""

    def __init__(self, table, shorten=True):
        self.table, self.largest = table, 0
        self._direct = Tracer(table.spec, shorten)
        self._at_primes = Tracer(derive.with_room_for_primes(table.spec), shorten)
        self.profiles = ProfileFiller(table, self._direct, self._at_primes)
        self._readings = {}  # The one that last worked, for a batch of one and for a larger one.

    def fill(self, calls):
        # In this order, a video VAE's short clips come before the long ones that are built on them.
        for index, (key, asked) in enumerate(sorted(calls.items())):
            usual, settings = max(asked.items())
            is_traced = all(trace_key(settings, sizes) in self.table.traces for sizes in asked)
            if key in self.table.polynomials or is_traced:
                continue
            if index % CHECKED_WHOLE == 0 and self._direct.runs:
                self._check_shortening(settings, usual)
            if settings.tiling or not self._add_polynomial(key, settings, usual):
                for sizes in asked:
                    if trace_key(settings, sizes) not in self.table.traces:
                        found = self._direct.trace(settings, sizes)
                        self.table.traces[trace_key(settings, sizes)] = found._replace(profile=None)
        self.profiles.fill(calls)

    def _check_shortening(self, settings, sizes):
        whole = trace(self.table.spec, self.table.rows, settings, sizes)
        error = derive.distance(self._direct.trace(settings, sizes), whole)
        if error > derive.TOLERANCE / 10:
            raise SystemExit(
                f"{settings.key}: with fewer blocks it is {error:.1%} off. Use --whole."
            )

    def _add_polynomial(self, key, settings, usual):
        checked = (usual, derive.other_sizes(self.table, settings, usual))
        direct = {sizes: self._direct.trace(settings, sizes) for sizes in checked}
        faults = []
        last = self._readings.get(usual.batch > 1)
        for reading in sorted(derive.READINGS, key=lambda reading: reading != last):
            if reading.by_sample and usual.batch == 1:
                continue
            try:
                entry = derive.derive(self._at_primes, self.table, settings, usual, reading)
            except (RuntimeError, ValueError) as error:
                faults.append(first_line(error))
                continue
            entries = self.table.polynomials | {key: entry}
            error = max(derive.error(self.table, entries, settings, *p) for p in direct.items())
            if error <= derive.TOLERANCE:
                self.table.polynomials[key] = entry
                self.largest = max(self.largest, error)
                self._readings[usual.batch > 1] = reading
                return True
            faults.append(f"{error:.1%} off")
        print(f"  {key}: no polynomial ({'; '.join(faults)}), so direct traces are stored")
        return False


def write(component, table):
    """One row or trace per line, so that a change shows in a diff."""

    def compact(value):
        return json.dumps(value, separators=(",", ":"))

    def lines(mapping):
        return ",".join(f"\n{compact(key)}:{compact(mapping[key])}" for key in sorted(mapping))

    data = table.to_json()
    parts = ['"rows":[' + ",".join(f"\n{compact(row)}" for row in data.pop("rows")) + "\n]"]
    for name in ("profiles", "polynomials", "traces"):
        parts.append(f'"{name}":{{{lines(data.pop(name))}\n}}')
    text = ",\n".join([compact(data).removesuffix("}"), *parts]) + "}\n"
    (TABLES / f"{component}.json").write_text(text)


def main():
    families = {name: list(f.components.values()) for name, f in shipped_families().items()}
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("names", nargs="*", metavar="FAMILY_OR_COMPONENT")
    parser.add_argument("--missing", action="store_true", help="keep what is stored")
    parser.add_argument("--whole", action="store_true", help="trace every block, which is slow")
    arguments = parser.parse_args()
    names = arguments.names or list(shipped_specs())
    if strangers := set(names) - {*families, *shipped_specs()}:
        parser.error(f"catalog.json has no {', '.join(sorted(strangers))}")
    chosen = list(dict.fromkeys(key for name in names for key in families.get(name, [name])))

    # A table that is written afresh must serve every family that shares it.
    askers = [name for name, keys in families.items() if set(keys) & set(chosen)]
    if arguments.missing and set(names) <= families.keys():
        askers = names
    needed = {key for name in askers for key in families[name]}
    tables = {key: describe(shipped_specs()[key]) for key in needed | set(chosen)}
    calls = wanted_calls(askers, tables)
    gc.freeze()  # Later collections then skip the libraries' objects.
    for component in chosen:
        start, table = time.monotonic(), tables[component]
        if arguments.missing and (TABLES / f"{component}.json").exists():
            stored = shipped_table(component)
            table = attrs.evolve(
                table,
                polynomials=stored.polynomials,
                traces=stored.traces,
                profiles=stored.profiles,
            )
        filler = Filler(table, shorten=not arguments.whole)
        filler.fill(calls[component])
        write(component, table)
        print(
            f"{component}: {len(table.rows)} tensors, {len(table.polynomials)} polynomials within "
            f"{filler.largest:.2%}, {len(table.traces)} direct traces, "
            f"{len(table.profiles)} profiles within {filler.profiles.largest:.2%}, "
            f"{time.monotonic() - start:.0f} s",
            flush=True,
        )


if __name__ == "__main__":
    main()
