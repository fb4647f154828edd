"""A program written against a release keeps working, so no public name or parameter may go or change."""

import importlib
import re
from pathlib import Path

import pytest
from api.surface import MODULES, public_names, surface

MANUAL = Path(__file__).parents[2] / "docs"


def test_the_recorded_names_and_signatures_hold():
    assert list(surface()) == Path(__file__).with_name("public_api.txt").read_text().splitlines()


@pytest.mark.parametrize("module", MODULES)
def test_every_name_is_documented(module):
    pages = "".join(
        (MANUAL / page).read_text() for page in ("api.md", "distributed.md", "migrating.md", "plugin-api.md")
    )
    documented = set(re.findall(r"\w+", " ".join(re.findall(r"`([^`\n]+)`", pages))))
    assert set(public_names(importlib.import_module(module))) - documented == set()
