"""The manual keeps up with the code: its reference, its map of the files, and its links."""

import re
import runpy

import pytest
from helpers import ROOT

PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]


def read(path):
    return path.read_text(encoding="utf-8")


def test_the_reference_is_what_the_code_generates():
    generated = runpy.run_path(str(ROOT / "docs/reference.py"))["page"]()
    assert read(ROOT / "docs/reference.md") == generated, "run: python docs/reference.py"


def test_every_recipe_is_listed():
    listed = set(re.findall(r"`(\w+)`", read(ROOT / "docs/runs.md").split("## Recipes")[1].split("\n## ")[0]))
    assert {path.stem for path in ROOT.glob("config/*.py")} <= listed


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for name, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", read(page)):
        target = page.parent / name if name else page
        assert target.exists(), name
        if anchor:
            headings = re.findall(r"^#+ (.*)", read(target), flags=re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", one.lower()).replace(" ", "-") for one in headings]
