"""The manual's links, anchors and source paths all resolve."""

import re

import pytest

from gsvln.shared.version import ROOT

PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted(ROOT.glob("docs/*.md"))]
SOURCE_PATH = re.compile(r"`((?:shared|preprocess|navigator|jobs|tests|benchmarks|examples|cluster)/[\w./]*)`")


def read_prose(page):
    return re.sub(r"(?ms)^```.*?^```", "", page.read_text())


def list_anchors(page):
    headings = re.findall(r"(?m)^#+ (.*)", read_prose(page))
    return {re.sub(r"[^\w\- ]", "", heading.lower()).replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_every_relative_link_has_a_target(page):
    for path, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", read_prose(page)):
        target = page.parent / path if path else page
        assert target.exists(), path
        assert not anchor or anchor in list_anchors(target), f"{path}#{anchor}"


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_every_quoted_source_path_exists(page):
    assert [path for path in SOURCE_PATH.findall(read_prose(page)) if not (ROOT / path).exists()] == []


def test_every_page_that_the_source_names_exists():
    sources = [
        path for package in ("shared", "preprocess", "navigator", "jobs") for path in ROOT.glob(f"{package}/**/*.py")
    ]
    page_names = {name for path in sources for name in re.findall(r"docs/[\w-]+\.md", path.read_text())}
    assert {name for name in page_names if not (ROOT / name).exists()} == set()
