"""The Python examples in the README and the docs run, and their links lead somewhere."""

import re
from pathlib import Path

import pytest

import pallas_te as te

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/**/*.md"))]


def examples(page):
    return re.findall(r"^```python\n(.*?)^```", page.read_text(), re.MULTILINE | re.DOTALL)


def case(page):
    return pytest.param(page, id=page.name, marks=[pytest.mark.offline] * (page.name == "offline.md"))


@pytest.mark.parametrize("page", [case(page) for page in PAGES if examples(page)])
def test_a_pages_examples_run_in_order(page):
    namespace = {"__name__": "example"}
    for example in examples(page):
        exec(example, namespace)


def test_links_lead_to_files():
    links = [page.parent / link for page in PAGES for link in re.findall(r"\]\(([^)#:]+)[#)]", page.read_text())]
    assert links
    assert [link for link in links if not link.exists()] == []


def test_the_api_page_has_every_public_name():
    text = (ROOT / "docs/reference/api.md").read_text()
    assert [name for name in te.__all__ if f"te.{name}" not in text] == []
