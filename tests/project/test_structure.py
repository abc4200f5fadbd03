"""What the import linter cannot see of the source's shape."""

import ast
import collections
from pathlib import Path

import inlay
from inlay.backends.registry import backends

SOURCE = Path(inlay.__file__).parent
TREES = {path.relative_to(SOURCE): ast.parse(path.read_text(encoding="utf-8")) for path in SOURCE.rglob("*.py")}


def test_nothing_outside_the_back_ends_compares_a_family():
    families = {backend.family for backend in backends()}
    comparisons = [
        f"{path}:{node.lineno}"
        for path, tree in TREES.items()
        if path.parts[0] != "backends"
        for node in ast.walk(tree)
        if isinstance(node, ast.Compare | ast.Match)
        and any(
            getattr(each, "attr", None) == "family" or getattr(each, "value", None) in families
            for each in ast.walk(node)
            if isinstance(each, ast.Attribute | ast.Constant)
        )
    ]
    assert comparisons == []


def test_a_public_class_name_has_one_meaning():
    names = collections.Counter(
        node.name for tree in TREES.values() for node in tree.body if isinstance(node, ast.ClassDef)
    )
    assert [name for name, count in names.items() if count > 1 and not name.startswith("_")] == []
