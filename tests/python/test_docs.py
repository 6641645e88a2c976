"""The links in the Markdown files, and the repository paths that they name, lead somewhere."""

import re
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
FOLDERS = [".ci", "bench", "cli", "cmake", "docs", "examples", "fuzz", "include", "python", "scripts", "src", "tests"]
PAGES = sorted([*ROOT.glob("*.md"), *(page for folder in FOLDERS for page in (ROOT / folder).rglob("*.md"))])
FENCED = re.compile(r"^```.*?^```", re.MULTILINE | re.DOTALL)
CODE = re.compile(r"`([^`]+)`")

each_page = pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(ROOT)))


def prose(page):
    return FENCED.sub("", page.read_text())


def anchors(page):
    """As GitHub makes them from the headings."""
    headings = re.findall(r"^#+ (.*)", prose(page), re.MULTILINE)
    names = [re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings]
    return {f"{name}-{names[:i].count(name)}" if name in names[:i] else name for i, name in enumerate(names)}


def links(page):
    """Each relative link, with its file and its anchor."""
    for link in re.findall(r"\]\((?!\w+:)([^)]+)\)", CODE.sub("", prose(page))):
        path, _, anchor = link.partition("#")
        yield link, (page.parent / path).resolve() if path else page, anchor


def broken_links(page):
    return [link for link, file, anchor in links(page) if not file.exists() or (anchor and anchor not in anchors(file))]


def expand_braces(pattern):
    if not (match := re.search(r"\{(.*?)\}", pattern)):
        return [pattern]
    choices = (pattern[: match.start()] + choice + pattern[match.end() :] for choice in match[1].split(","))
    return [path for choice in choices for path in expand_braces(choice)]


def missing_paths(page):
    """A path may have wildcards and braces, and may leave out the extension to mean a header and its source."""
    words = (word for code in CODE.findall(prose(page)) for word in code.split())
    paths = (path for word in words if "/" in word and word.split("/")[0] in FOLDERS for path in expand_braces(word))
    return [path for path in paths if not any(ROOT.glob(path.rstrip("/"))) and not any(ROOT.glob(f"{path}.*"))]


@each_page
def test_links_resolve(page):
    assert broken_links(page) == []


@each_page
def test_paths_exist(page):
    assert missing_paths(page) == []


def test_the_readme_lists_every_page():
    linked = {file for _, file, _ in links(ROOT / "README.md")}
    assert {page.resolve() for page in (ROOT / "docs").rglob("*.md")} <= linked


def test_what_is_broken_is_found(tmp_path):
    page = tmp_path / "page.md"
    page.write_text(
        "# A `title`, here\n"
        "[a](#a-title-here) [b](page.md#gone) [c](gone.md) [d](https://example.com) `f[0](x)`\n"
        "`src/support/{json,gone}` `tests/python/*.py` `python3 bench/gone.py` `python`\n"
    )
    assert broken_links(page) == ["page.md#gone", "gone.md"]
    assert missing_paths(page) == ["src/support/gone", "bench/gone.py"]
