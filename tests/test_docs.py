"""Tests that the manual's links lead to files and headings that exist, and that the README lists every page."""

import re
from pathlib import Path

import pytest

ROOT = Path(__file__).resolve().parents[1]
MANUAL_PAGES = sorted((ROOT / "docs").rglob("*.md"))
PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", ROOT / "examples" / "README.md", *MANUAL_PAGES]


def prose(page):
    """Return a page's text without its fenced code blocks, where a `#` comment would look like a heading."""
    return re.sub(r"^```.*?^```", "", page.read_text(), flags=re.DOTALL | re.MULTILINE)


def anchors(page):
    """Return the anchors that GitHub gives to a page's headings. "Exit status?" becomes "exit-status"."""
    headings = re.findall(r"^#+ (.+)$", prose(page), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def local_links(page):
    """Return the target file and the anchor, which may be empty, of each link within the repository."""
    links = []
    for link in re.findall(r"\]\(([^)\s]+)\)", prose(page)):  # This finds the URL in each [text](URL).
        if "://" in link:
            continue
        path, _, anchor = link.partition("#")
        target = (page.parent / path).resolve() if path else page
        links.append((target, anchor))
    return links


@pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(ROOT)))
def test_every_link_has_its_target(page):
    for target, anchor in local_links(page):
        assert target.exists()
        if anchor:
            assert anchor in anchors(target), f"{target.name} has no such heading"


def test_the_readme_links_to_every_page_of_the_manual():
    linked_files = {target for target, _ in local_links(ROOT / "README.md")}
    assert set(MANUAL_PAGES) - linked_files == set()
