"""Rules of style that ruff has no check for."""

import ast
from collections import Counter

from tests.support import ROOT

TREES = {
    path.relative_to(ROOT): ast.parse(path.read_bytes())
    for folder in ("feedline", "preprocess", "scripts")
    for path in (ROOT / folder).rglob("*.py")
}


def assigns_several(node):
    """Unpacking one value is fine, and so is a swap."""
    target, value = node.targets[0], node.value
    if not (isinstance(target, ast.Tuple) and isinstance(value, ast.Tuple)):
        return len(node.targets) > 1
    return sorted(map(ast.unparse, target.elts)) != sorted(map(ast.unparse, value.elts))


def test_one_assignment_a_line():
    assignments = [
        (path, node) for path, tree in TREES.items() for node in ast.walk(tree) if isinstance(node, ast.Assign)
    ]
    assert len(assignments) > 1000
    assert [f"{path}:{node.lineno}" for path, node in assignments if assigns_several(node)] == []


def test_no_two_classes_of_the_library_share_a_name():
    library = (tree for path, tree in TREES.items() if path.parts[0] != "scripts")
    names = Counter(node.name for tree in library for node in tree.body if isinstance(node, ast.ClassDef))
    assert len(names) > 100
    assert [name for name, count in names.items() if count > 1] == []
