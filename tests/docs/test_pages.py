"""The manual is true: its examples run, and its links lead somewhere."""

import re
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
EXAMPLE = re.compile(r"^```python( title=.*?)?\n(.*?)^```", re.MULTILINE | re.DOTALL)


def program_of(page):
    """The page's examples as one script, on the page's own line numbers. One with a title needs special hardware."""
    text, lines = page.read_text(), []
    for example in EXAMPLE.finditer(text):
        compile(example[2], str(page), "exec")
        if not example[1]:
            lines += [""] * (text.count("\n", 0, example.start(2)) - len(lines)) + example[2].splitlines()
    return "\n".join(lines)


def anchors_of(page):
    headings = re.findall(r"^#+ (.*)", EXAMPLE.sub("", page.read_text()), re.MULTILINE)
    return {re.sub(r"[^\w\- ]", "", heading.lower()).replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", [page for page in PAGES if program_of(page)], ids=lambda page: page.name)
def test_the_examples_run(page, tmp_path):
    script = tmp_path / "example.py"
    script.write_text(program_of(page))
    result = subprocess.run([sys.executable, script], cwd=tmp_path, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_the_links_lead_somewhere(page):
    for link in re.findall(r"\]\((?!https:)([^)\s]+)\)", EXAMPLE.sub("", page.read_text())):
        path, _, anchor = link.partition("#")
        target = page.parent / path if path else page
        assert target.exists(), link
        assert not anchor or anchor in anchors_of(target), link


def test_the_readme_lists_every_page():
    readme = PAGES[0].read_text()
    assert [page.name for page in PAGES[1:] if f"(docs/{page.name})" not in readme] == []
