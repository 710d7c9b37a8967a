"""Imports point one way. docs/architecture.md has the same list."""

import ast
import graphlib
import re

from tests.support import ROOT

# A folder or top-level module imports only from the lines below its own. `kinds` is each kind's kind.py.
LAYERS = """
__main__
cli
selftest
__init__ models callbacks integrations
builder
kinds
preprocess doctor agent pipeline dataset
backends
runtime
speech volume series arrays
batch
metrics
plan
store
config
kind
compiled
compat utils errors
"""
DEPTHS = {part: depth for depth, line in enumerate(LAYERS.split("\n")) for part in line.split()}
MODULES = {
    re.sub(r"^feedline\.|\.__init__$", "", ".".join(path.relative_to(ROOT).with_suffix("").parts)): path
    for path in [*ROOT.glob("feedline/**/*.py"), *ROOT.glob("preprocess/**/*.py")]
}


def imported_by(module):
    """feedline's own modules, also those imported inside a function or only for their types."""
    for node in ast.walk(ast.parse(MODULES[module].read_bytes())):
        if isinstance(node, ast.Import | ast.ImportFrom):
            assert not getattr(node, "level", 0), f"{module}:{node.lineno} is a relative import"
            prefix = f"{node.module}." if isinstance(node, ast.ImportFrom) else ""
            for package, _, name in (f"{prefix}{alias.name}".partition(".") for alias in node.names):
                if package == "feedline":
                    yield name if name in MODULES else name.rpartition(".")[0] or "__init__"


IMPORTS = {module: set(imported_by(module)) for module in MODULES}


def layer_of(module):
    if module in ("volume", "volume.stitching"):  # The public face of `feedline.volume`, which takes pipelines.
        return "builder"
    return "kinds" if module.endswith(".kind") else module.partition(".")[0]


def test_imports_point_down():
    pairs = [(module, other) for module in IMPORTS for other in IMPORTS[module] if layer_of(other) != layer_of(module)]
    upward = [pair for pair in pairs if DEPTHS[layer_of(pair[1])] < DEPTHS[layer_of(pair[0])]]
    # `Kind` names the types of all that a kind supplies, and imports them for the type checker alone.
    assert [pair for pair in upward if pair[0] != "kind"] == []


def test_no_module_is_part_of_an_import_cycle():
    assert set(graphlib.TopologicalSorter(IMPORTS).static_order()) == set(MODULES)


def test_the_general_code_knows_no_kind_of_data():
    kinds = {"speech", "volume", "series", "arrays"}
    general = {"batch", "kind", "config", "store", "plan", "runtime", "backends", "pipeline", "dataset", "preprocess"}
    own = [module for module in IMPORTS if layer_of(module) in general and not kinds & set(module.split("."))]
    assert len(own) > 50
    assert [(module, other) for module in own for other in IMPORTS[module] if kinds & set(other.split("."))] == []
