"""Imports point one way. docs/architecture.md has the same list."""

import ast

from tests.support import ROOT

# A folder or top-level module imports only from the lines below its own, so there can be no cycle between them.
LAYERS = """
__main__
cli
__init__ models callbacks
builder
preprocess doctor agent pipeline dataset opening
backends kind
runtime
speech volume series arrays
batch
metrics
plan
store
config
compiled files
errors
display
"""
DEPTHS = {part: depth for depth, line in enumerate(LAYERS.split("\n")) for part in line.split()}


def imports():
    """(file:line, the importing part, the imported part), for those inside functions too."""
    for path in [*ROOT.glob("feedline/**/*.py"), *ROOT.glob("preprocess/**/*.py")]:
        place = path.relative_to(ROOT)
        own = "preprocess" if place.parts[0] == "preprocess" else place.parts[1].removesuffix(".py")
        assert own in DEPTHS, f"give {own} a place in LAYERS"
        for node in ast.walk(ast.parse(path.read_bytes())):
            if isinstance(node, ast.Import | ast.ImportFrom):
                assert not getattr(node, "level", 0), f"{place}:{node.lineno} is a relative import"
                prefix = f"{node.module}." if isinstance(node, ast.ImportFrom) else ""
                for package, part, *_ in (f"{prefix}{name.name}.".split(".") for name in node.names):
                    if package == "feedline" and part != own:
                        yield f"{place}:{node.lineno}", own, part if part in DEPTHS else "__init__"


def test_imports_point_down_and_the_runtime_knows_no_kind_of_data():
    found = list(imports())
    assert [(place, part) for place, own, part in found if DEPTHS[part] <= DEPTHS[own]] == []
    kinds = [(place, own) for place, own, part in found if DEPTHS[part] == DEPTHS["speech"]]
    assert kinds
    assert [place for place, own in kinds if own in ("runtime", "backends", "pipeline")] == []
