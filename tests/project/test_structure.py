"""What the import linter cannot see of the shape of the source and of the tests."""

import ast
import collections
import graphlib
import re
from pathlib import Path

import pytest

import inlay
from inlay.backends.registry import backends
from inlay.bundle.manifest import FORMAT
from tests.support.imports import import_graph
from tests.support.places import ROOT

SOURCE = Path(inlay.__file__).parent


@pytest.fixture(scope="module")
def texts():
    return {path.relative_to(SOURCE): path.read_text(encoding="utf-8") for path in SOURCE.rglob("*.py")}


def names_a_family(comparison, families):
    for node in ast.walk(comparison):
        if isinstance(node, ast.Attribute) and node.attr == "family":
            return True
        if isinstance(node, ast.Constant) and node.value in families:
            return True
    return False


def test_nothing_outside_the_back_ends_compares_a_family(texts):
    families = {backend.family for backend in backends()}
    comparisons = []
    for path, text in texts.items():
        if path.parts[0] == "backends":
            continue
        for node in ast.walk(ast.parse(text)):
            if isinstance(node, ast.Compare | ast.Match) and names_a_family(node, families):
                comparisons.append(f"{path}:{node.lineno}")
    assert comparisons == []


def test_a_public_type_name_has_one_meaning(texts):
    files_by_name = collections.defaultdict(list)
    for path, text in texts.items():
        for node in ast.parse(text).body:
            if isinstance(node, ast.ClassDef) and not node.name.startswith("_"):
                files_by_name[node.name].append(path)
            elif isinstance(node, ast.Assign) and re.fullmatch(r"[A-Z][a-z]\w*", alias := ast.unparse(node.targets[0])):
                files_by_name[alias].append(path)
    assert {name: files for name, files in files_by_name.items() if len(files) > 1} == {}


def test_no_test_file_is_imported():
    for folder in ("tests", "benchmarks", "scripts"):
        for path in (ROOT / folder).rglob("*.py"):
            for line in path.read_text(encoding="utf-8").splitlines():
                if line.lstrip().startswith(("from tests.", "import tests.")):
                    assert line.split()[1].startswith(("tests.support", "tests.toys")), path


def test_collecting_the_tests_imports_no_large_library(imported_by_collection):
    """Every worker collects every file, whatever it is to run. `LazyModule` puts an import off."""
    assert imported_by_collection & {"openai", "timm", "torch", "transformers"} == set()


def test_no_files_import_each_other_in_a_circle():
    graph = import_graph()
    imports = {module: graph.find_modules_directly_imported_by(module) for module in graph.modules}
    assert imports["inlay.cache"]
    try:
        graphlib.TopologicalSorter(imports).prepare()
    except graphlib.CycleError as error:
        pytest.fail(" imports ".join(reversed(error.args[1])), pytrace=False)


def test_the_version_moves_with_the_format():
    major, minor, _ = inlay.__version__.split(".")
    assert (major, minor) == ("0", str(FORMAT))
