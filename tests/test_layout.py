"""The shape of the package. `lint-imports` checks the order of its folders."""

import ast
import graphlib

from support import ROOT, python

FILES = [file for file in (ROOT / "placement").rglob("*.py") if file.name != "__init__.py"]
TREES = {
    ".".join(f.relative_to(ROOT).with_suffix("").parts): ast.parse(f.read_text()) for f in FILES
}


def imports_of(tree):
    """Those inside functions and under TYPE_CHECKING count too."""
    names = set()
    for node in ast.walk(tree):
        if isinstance(node, ast.ImportFrom):
            names |= {node.module, *(f"{node.module}.{alias.name}" for alias in node.names)}
        elif isinstance(node, ast.Import):
            names |= {alias.name for alias in node.names}
    return names & TREES.keys()


def test_no_files_import_each_other():
    graph = {module: imports_of(tree) for module, tree in TREES.items()}
    order = list(graphlib.TopologicalSorter(graph).static_order())  # A cycle raises.
    assert order.index("placement.errors") < order.index("placement.placer")


def holds_state(cls):
    """Whether it sets attributes on itself, or is a mutable record."""
    is_mutable = any("attrs.define" in ast.unparse(line) for line in cls.decorator_list)
    attributes = [node for node in ast.walk(cls) if isinstance(node, ast.Attribute)]
    return is_mutable or any(
        isinstance(node.ctx, ast.Store) and ast.unparse(node.value) == "self" for node in attributes
    )


def test_every_class_that_holds_state_has_a_docstring():
    bare = [
        f"{module}.{node.name}"
        for module, tree in TREES.items()
        for node in ast.walk(tree)
        if isinstance(node, ast.ClassDef) and holds_state(node) and not ast.get_docstring(node)
    ]
    assert bare == []


def test_a_preset_is_loaded_and_fitted_without_any_trainers_reader():
    script = (
        "import sys, placement; plan = placement.Plan.load('sdxl-lora');"
        "placement.fit(plan, '8GB', '64GB'); print([m for m in sys.modules if '.jobs' in m])"
    )
    assert python("-c", script).stdout == "[]\n"
