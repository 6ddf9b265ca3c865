"""The probes that CI measures coverage with, against coverage.py's own tracer."""

import importlib
import runpy
import sys

import coverage
from line_coverage import LineCoverage

SOURCE = '''"""A docstring."""
from __future__ import annotations
import enum, functools

class Colour(enum.Enum):
    """Another."""
    RED = 1

@functools.cache
def sort(value: Unknown):
    try:
        if value < 0:
            raise ValueError
        elif value > 9:
            return "never"
    except ValueError:
        value = (
            0
        )
    else:
        for _ in ():
            value += 1
    finally:
        value += 1
    match value:
        case 1:
            return "one"
        case _:
            return "more"

RESULTS = [sort(-1), sort(3), __doc__, Colour.__doc__, len(Colour)]
'''


def test_the_probes_miss_the_lines_that_the_tracer_misses_and_change_no_result(
    tmp_path, monkeypatch
):
    (file := tmp_path / "probed.py").write_text(SOURCE)
    traced = coverage.Coverage(data_file=None, config_file=False, include=str(file))
    with traced.collect():
        expected = runpy.run_path(str(file))["RESULTS"]
    _, statements, _, missed, _ = traced.analysis2(str(file))

    probes = LineCoverage("probed")
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(sys, "meta_path", [probes, *sys.meta_path])
    assert expected == importlib.import_module("probed").RESULTS
    del sys.modules["probed"]
    assert sorted(set(statements) - set(probes.lines()[str(file)])) == missed == [15, 22]
