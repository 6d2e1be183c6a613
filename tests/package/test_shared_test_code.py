"""What tests share is in tests/support/, so that any test module can change or go without breaking another."""

import ast

from tests.support.helpers import ROOT


def imported_names(file):
    """Each dotted name that the file imports, in functions too."""
    for node in ast.walk(ast.parse(file.read_text(encoding="utf-8"))):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            yield from (f"{node.module or ''}.{alias.name}" for alias in node.names)


def test_nothing_imports_a_test_module():
    files = sorted((ROOT / "tests").rglob("*.py"))
    modules = {file.stem for file in files if file.stem.startswith(("test_", "conftest"))}
    assert "test_shared_test_code" in modules
    assert [(file.name, name) for file in files for name in imported_names(file) if modules & {*name.split(".")}] == []
