"""The layout of the source and of the tests."""

import ast
import re
from collections import Counter

from tests.support.environment import ROOT

MAX_MODULE_COUNT = 15


def test_directory_has_at_most_fifteen_modules():
    packages = ("agent", "cadcore", "tests")
    counts = Counter(path.parent for name in packages for path in (ROOT / name).rglob("*.py"))
    assert {path: count for path, count in counts.items() if count > MAX_MODULE_COUNT} == {}


def test_module_imports_no_test_module():
    paths = [*(ROOT / "tests").rglob("*.py"), *(ROOT / "benchmarks").rglob("*.py")]
    pattern = re.compile(r"^\s*from tests\S*\.test_\w+ import", re.M)
    assert [path for path in paths if pattern.search(path.read_text())] == []


def parse_modules(*packages):
    paths = (path for name in packages for path in (ROOT / name).rglob("*.py"))
    return {
        path.relative_to(ROOT): ast.parse(path.read_text())
        for path in paths
        if "migrations" not in path.parts
    }


def test_class_names_are_unique():
    counts = Counter(
        node.name
        for module in parse_modules("agent", "cadcore", "benchmarks", "tests").values()
        for node in ast.walk(module)
        if isinstance(node, ast.ClassDef)
    )
    assert [name for name, count in counts.items() if count > 1] == []


def test_public_definitions_have_docstrings():
    undocumented = [
        f"{path}: {node.name}"
        for path, module in parse_modules("agent", "cadcore").items()
        for node in module.body
        if isinstance(node, ast.ClassDef | ast.FunctionDef | ast.AsyncFunctionDef)
        if not node.name.startswith("_") and not ast.get_docstring(node)
    ]
    assert undocumented == []
