"""The tests share code only through `tests.support`."""

import ast
from pathlib import Path

TESTS = Path(__file__).parent


def imported_names(file):
    """Each import as a dotted name, so that `from a import b` gives `a.b`."""
    for node in ast.walk(ast.parse(file.read_text())):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            yield from (f"{node.module or ''}.{alias.name}" for alias in node.names)


def test_no_file_imports_a_test_module():
    test_modules = {file.stem for file in TESTS.rglob("test_*.py")}
    offenders = [
        f"{file.relative_to(TESTS)} imports {name}"
        for file in sorted(TESTS.rglob("*.py"))
        for name in imported_names(file)
        if test_modules & set(name.split("."))
    ]
    assert offenders == []
