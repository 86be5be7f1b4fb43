"""The manual's links and the paths that it names lead somewhere."""

import re
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
PAGES = [*sorted(ROOT.glob("*.md")), *sorted(ROOT.glob("docs/**/*.md"))]
# A path of the repository begins with one of its top folders. One with a placeholder is left out.
PATH = re.compile(
    r"(?<![\w/.~-])(?:sut|qsl|accuracy|scripts|tests|docs|user_confs|\.ci)/[\w./-]*(?![\w./*<{-])"
)
# A submission's tree has an accuracy/ too.
IN_A_SUBMISSION = {"accuracy/accuracy.txt", "accuracy/mlperf_log_accuracy.json"}

each_page = pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)


def prose(page):
    return re.sub(r"```.*?```", "", page.read_text(encoding="utf-8"), flags=re.DOTALL)


def links(page):
    """Each relative link's file and anchor."""
    for link in re.findall(r"\]\((?!\w+:)([^)\s]+)\)", re.sub(r"`[^`]*`", "", prose(page))):
        name, _, anchor = link.partition("#")
        yield (page.parent / name).resolve() if name else page.resolve(), anchor


def anchors(page):
    """As GitHub makes them."""
    headings = re.findall(r"^#+ (.+)", prose(page), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


@each_page
def test_every_link_resolves(page):
    broken = [
        f"{file.name}#{anchor}"
        for file, anchor in links(page)
        if not file.exists() or (anchor and anchor not in anchors(file))
    ]
    assert not broken


@each_page
def test_every_path_exists(page):
    named = {path.rstrip(".") for path in PATH.findall(page.read_text(encoding="utf-8"))}
    assert not [path for path in named - IN_A_SUBMISSION if not (ROOT / path).exists()]


def test_the_readme_lists_every_page():
    readme = ROOT / "README.md"
    assert {page.resolve() for page in PAGES if page != readme} <= {file for file, _ in links(readme)}
