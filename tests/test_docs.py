"""The Python examples in the README and the docs run, and their links and paths lead somewhere."""

import re
from pathlib import Path

import pytest

import pallas_te as te

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/**/*.md"))]
# A page may give a path from the root, or from one of these folders.
SOURCE_FOLDERS = [ROOT, ROOT / "pallas_te", ROOT / "pallas_te/kernels"]


def name_of(page):
    return str(page.relative_to(ROOT))


def examples(page):
    return re.findall(r"^```python\n(.*?)^```", page.read_text(), re.MULTILINE | re.DOTALL)


def prose(page):
    return re.sub(r"^```.*?^```", "", page.read_text(), flags=re.MULTILINE | re.DOTALL)


def anchors(page):
    """As GitHub makes them from the headings."""
    headings = re.findall(r"^#+ (.*)", prose(page), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def links(page):
    """The file and the anchor, which may be empty, of each relative link."""
    found = re.findall(r"\]\(([^)#:]*)(?:#([^)]*))?\)", prose(page))
    return [((page.parent / path).resolve() if path else page, anchor) for path, anchor in found]


def case(page):
    return pytest.param(page, id=name_of(page), marks=[pytest.mark.offline] * (page.name == "offline.md"))


@pytest.mark.parametrize("page", [case(page) for page in PAGES if examples(page)])
def test_a_pages_examples_run_in_order(page):
    namespace = {"__name__": "example"}
    for example in examples(page):
        exec(example, namespace)


@pytest.mark.parametrize("page", PAGES, ids=name_of)
def test_links_lead_to_files_and_headings(page):
    broken = [
        (file, anchor) for file, anchor in links(page) if not file.exists() or (anchor and anchor not in anchors(file))
    ]
    assert broken == []


@pytest.mark.parametrize("page", PAGES, ids=name_of)
def test_paths_to_source_exist(page):
    files = re.findall(r"(?:\w+/)+\w+\.py\b", page.read_text())
    folders = re.findall(r"`((?:\w+/){2,})`", page.read_text())
    assert [path for path in files + folders if not any((folder / path).exists() for folder in SOURCE_FOLDERS)] == []


def test_the_readme_links_to_every_page():
    linked = {file for file, _ in links(ROOT / "README.md")}
    assert [name_of(page) for page in PAGES[1:] if page.resolve() not in linked] == []


def test_the_api_page_has_every_public_name():
    text = (ROOT / "docs/reference/api.md").read_text()
    assert [name for name in te.__all__ if f"te.{name}" not in text] == []
