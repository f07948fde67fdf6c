"""Exits with 0 if this Python can run `make gpu` as it is. With the argument `cuda`, it needs JAX's plugin too."""

import importlib.metadata
import importlib.util
import operator
import re
import sys
import tomllib
from pathlib import Path

_COMPARISONS = {">=": operator.ge, "<": operator.lt}


def _release(version: str) -> list[int]:
    return [int(number) for number in re.findall(r"\d+", version)[:3]]


def _is_met(requirement: str) -> bool:
    """`packaging` would do this, but it is among what may be missing."""
    name = re.split(r"[<>]", requirement)[0]
    try:
        installed = _release(importlib.metadata.version(name))
    except importlib.metadata.PackageNotFoundError:
        return False
    return all(
        _COMPARISONS[sign](installed, _release(bound)) for sign, bound in re.findall(r"(>=|<)([\d.]+)", requirement)
    )


if __name__ == "__main__":
    project = tomllib.loads((Path(__file__).parents[1] / "pyproject.toml").read_text())["project"]
    has_plugin = any(importlib.util.find_spec(f"jax_cuda{version}_plugin") for version in (12, 13))
    sys.exit(not (all(map(_is_met, project["dependencies"])) and (has_plugin or "cuda" not in sys.argv)))
