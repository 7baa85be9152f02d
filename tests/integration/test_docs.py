"""The manual's examples run: each page's `python` blocks in one namespace, and its `sh` blocks as commands."""

import re

import pytest
from support.corpus import ROOT
from support.documentation import run_examples

from micro.base import limits
from micro.ops import importer

PAGES = [
    "training.md",
    "data.md",
    "onert.md",
    "reports.md",
    "api.md",
    "operators.md",
    "architecture.md",
    "update-schemes.md",
]


@pytest.mark.parametrize("page", PAGES)
def test_examples_run(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(importer, "IMPORTERS", dict(importer.IMPORTERS))  # One example adds an operator.
    run_examples((ROOT / "docs" / page).read_text("utf-8"))


def test_the_manual_lists_exactly_the_supported_operators_and_the_limits():
    page = (ROOT / "docs" / "operators.md").read_text("utf-8")
    cells = re.findall(r"^\| [^|]+ \| ([A-Z][A-Z0-9_, ]+) \|", page, re.M)
    assert sorted(name for cell in cells for name in cell.split(", ")) == sorted(importer.IMPORTERS)
    for limit in vars(limits).values():
        assert not isinstance(limit, limits.Limit) or f"| {limit.description} | {limit.maximum:,} |" in page


def test_links_between_pages_resolve():
    for page in (ROOT / "README.md", *(ROOT / "docs").glob("*.md")):
        for path, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text("utf-8")):
            target = page.parent / path if path else page
            assert target.exists(), f"{page.name} links to {path}"
            if anchor:
                headings = re.findall(r"^#+ (.*)", target.read_text("utf-8"), re.M)
                assert anchor in [re.sub(r"[^\w -]", "", h).lower().replace(" ", "-") for h in headings], anchor
