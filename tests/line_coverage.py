"""`pytest --cover` records which statements of `placement` run, in coverage.py's format.

coverage.py's own tracer makes a test half as slow again on Python 3.11. It also misses the hooks
that autograd calls on its own threads, and yields to tests that set a tracer. So each statement is
instead compiled with a store before it, `__ran__[line] = 1`. Child interpreters are not covered.
"""

import ast
import importlib.machinery
import sys
from pathlib import Path

import coverage

TABLE = "__ran__"


def probe(line, where):
    statement = ast.parse(f"{TABLE}[{line}] = 1").body[0]
    for node in ast.walk(statement):
        # The line of the statement that follows, so that tracebacks and tracers see no other.
        node.lineno = node.end_lineno = where.lineno
        node.col_offset = node.end_col_offset = where.col_offset
    return statement


def with_probes(owner, block):
    """Nothing may come before a docstring or a `__future__` import, so their probes come after."""
    has_docstring = isinstance(
        owner, ast.Module | ast.ClassDef | ast.FunctionDef | ast.AsyncFunctionDef
    ) and bool(ast.get_docstring(owner))
    opening, rest = [], []
    if isinstance(owner, ast.ExceptHandler):
        rest.append(probe(owner.lineno, block[0]))
    elif isinstance(owner, ast.match_case):
        rest.append(probe(owner.pattern.lineno, block[0]))
    for index, statement in enumerate(block):
        for part in (*getattr(statement, "decorator_list", ()), statement):
            rest.append(probe(part.lineno, part))
        is_future = isinstance(statement, ast.ImportFrom) and statement.module == "__future__"
        (opening if is_future or (index == 0 and has_docstring) else rest).append(statement)
    return opening + rest


def compile_with_probes(source, path):
    tree = ast.parse(source, path)
    for node in list(ast.walk(tree)):
        for field, block in ast.iter_fields(node):
            if isinstance(block, list) and block and isinstance(block[0], ast.stmt):
                setattr(node, field, with_probes(node, block))
    return compile(tree, path, "exec", dont_inherit=True)


class ProbingLoader(importlib.machinery.SourceFileLoader):
    """It neither reads nor writes `__pycache__`."""

    def __init__(self, name, path, tables):
        super().__init__(name, path)
        self._tables = tables

    def exec_module(self, module):
        source = self.get_data(self.path)
        table = self._tables.setdefault(self.path, [0] * (source.count(b"\n") + 2))
        vars(module)[TABLE] = table
        exec(compile_with_probes(source, self.path), vars(module))


class LineCoverage:
    """An import hook for one package, and the pytest plugin that saves what it has seen."""

    def __init__(self, package):
        assert package not in sys.modules, f"{package} was imported too early to be covered"
        self._package, self._tables = package, {}

    def find_spec(self, name, path, target=None):
        if name.partition(".")[0] != self._package:
            return None
        others = (finder for finder in sys.meta_path if finder is not self)
        spec = next(filter(None, (finder.find_spec(name, path) for finder in others)), None)
        if spec and isinstance(spec.loader, importlib.machinery.SourceFileLoader):
            spec.loader = ProbingLoader(name, spec.origin, self._tables)
        return spec

    def lines(self):
        return {
            path: [line for line, ran in enumerate(table) if ran]
            for path, table in self._tables.items()
        }

    def pytest_sessionfinish(self):
        if not self._tables:  # xdist's controller imports nothing of the package.
            return
        data = coverage.CoverageData(suffix=True)
        data.add_lines(self.lines())
        folder = Path(sys.modules[self._package].__file__).parent
        data.touch_files([str(file) for file in folder.rglob("*.py")])  # Those never imported.
        data.write()
