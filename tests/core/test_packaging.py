"""The packages agree with each other, and with what they import."""

import ast
import importlib.metadata
import re
import runpy
import shutil
import sys
import tomllib
from pathlib import Path

import pytest

import thunder

ROOT = Path(__file__).parents[2]


def projects(root):
    paths = [root / "thunder_core/pyproject.toml", *sorted(root.glob("plugins/*/pyproject.toml"))]
    return {path.parent: tomllib.loads(path.read_text())["project"] for path in paths}


def requirements(project):
    extras = project.get("optional-dependencies", {}).values()
    return [*project.get("dependencies", ()), *(requirement for extra in extras for requirement in extra)]


def versions(root):
    found = {project["version"] for project in projects(root).values()}
    pins = (pin for project in projects(root).values() for pin in requirements(project) if pin.startswith("thunder"))
    return found | {pin.partition("==")[2] for pin in pins}


def name_of(requirement):
    return re.match(r"[\w.-]+", requirement)[0].lower().replace("_", "-")


def test_all_versions_and_pins_agree():
    assert versions(ROOT) == {thunder.__version__}


def test_one_command_sets_them_all(tmp_path):
    script = runpy.run_path(str(ROOT / "scripts/set_version.py"))
    for path in (path for pattern in script["PATTERNS"] for path in ROOT.glob(pattern)):
        copy = tmp_path / path.relative_to(ROOT)
        copy.parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(path, copy)
    script["set_version"](tmp_path, "7.1")
    assert versions(tmp_path) == {"7.1"}
    assert [path for path in tmp_path.rglob("*.*") if thunder.__version__ in path.read_text()] == []


def test_the_development_install_has_every_package():
    listed = {ROOT / line.removeprefix("-e ") for line in (ROOT / "requirements-dev.txt").read_text().splitlines()}
    assert listed == set(projects(ROOT))


@pytest.mark.parametrize("folder", projects(ROOT), ids=lambda folder: folder.name)
def test_a_package_requires_what_it_imports_as_it_loads(folder):
    ours = {project["name"]: project for project in projects(ROOT).values()}
    required, pending = set(), [projects(ROOT)[folder]["name"]]
    while pending:
        required.add(name := pending.pop())
        pending += {name_of(requirement) for requirement in ours.get(name, {}).get("dependencies", ())} - required
    providers = importlib.metadata.packages_distributions()
    providers |= {next((path / "src").iterdir()).name: [project["name"]] for path, project in projects(ROOT).items()}
    statements = (node for path in folder.glob("src/**/*.py") for node in ast.parse(path.read_text()).body)
    modules = set()
    for node in statements:
        if isinstance(node, (ast.Import, ast.ImportFrom)):
            modules.update((getattr(node, "module", None) or alias.name).partition(".")[0] for alias in node.names)
    optional = {name_of(requirement) for requirement in requirements(projects(ROOT)[folder])}
    if folder.name == "api":  # a module for an optional plugin loads only when it is asked for
        optional |= ours.keys()
    missing = [
        module
        for module in modules - sys.stdlib_module_names
        if module in providers and (required | optional).isdisjoint(map(name_of, providers[module]))
    ]
    assert missing == []
