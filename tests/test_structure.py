"""What keeps a change local: each idea has one owner, and imports have no cycle."""

import ast
import graphlib
import re
import subprocess
import sys
from pathlib import Path

import pytest

import pallas_te

PACKAGE = Path(pallas_te.__file__).parent
SOURCES = {file.relative_to(PACKAGE).as_posix(): file.read_text() for file in PACKAGE.rglob("*.py")}


GRANULARITY_TESTS = r"granularity (==|!=|in |not in )|isinstance\([\w.]*granularity, str"
SCHEME_TESTS = r'(?<!for )(scheme|scaling)(\.name)? (==|!=|is|is not|in|not in) \(?(TENSOR|ROW|BLOCK|SQUARE|MX|")'


@pytest.mark.parametrize(
    ("pattern", "owner"),
    [
        (f"{GRANULARITY_TESTS}|{SCHEME_TESTS}", "numerics/scheme.py"),
        (r"isinstance\(.*(FrozenWeight|CastWeight)", "ops/weights/weight.py"),
    ],
    ids=["granularities", "a weight's forms"],
)
def test_one_file_knows(pattern, owner):
    assert [name for name, text in SOURCES.items() if re.search(pattern, text)] == [owner]


def test_no_modules_import_each_other():
    names = {
        f"pallas_te/{path}".removesuffix(".py").removesuffix("/__init__").replace("/", "."): path for path in SOURCES
    }

    def imported(path):
        for node in ast.walk(ast.parse(SOURCES[path])):
            if isinstance(node, ast.ImportFrom) and node.module in names:
                for alias in node.names:
                    yield submodule if (submodule := f"{node.module}.{alias.name}") in names else node.module

    order = graphlib.TopologicalSorter({name: set(imported(path)) for name, path in names.items()}).static_order()
    assert len(list(order)) == len(names)


def test_importing_the_package_loads_none_of_the_interpreters_patches():
    script = "import sys, pallas_te, pallas_te.layers, pallas_te.offline; print(*sys.modules)"
    loaded = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=True).stdout.split()
    assert "pallas_te.kernels.launch" in loaded
    assert [name for name in loaded if name.startswith("pallas_te.kernels.interpret")] == []
