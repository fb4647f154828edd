"""Plugins, ours included, use only what the manual's plugin API declares."""

import ast
import importlib.util
import re
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
spec = importlib.util.spec_from_file_location("plugin_api", ROOT / "scripts" / "plugin_api.py")
plugin_api = importlib.util.module_from_spec(spec)
spec.loader.exec_module(plugin_api)


def undeclared(source, package="stranger"):
    return sorted(set(plugin_api.undeclared_imports(ast.parse(source), package)))


def test_the_check_finds_an_undeclared_name():
    source = "from thunder_core.ir.symbol import _outer_checks\nfrom thunder_core.ir import sizes\nsizes.minimum(1)"
    assert undeclared(source) == ["thunder_core.ir.sizes.minimum", "thunder_core.ir.symbol._outer_checks"]
    assert undeclared(source, "thunder_core") == []


def test_our_packages_import_only_declared_names():
    found = {
        name: list(plugin_api.undeclared_imports(tree, name.partition(".")[0]))
        for name, tree in plugin_api.modules().items()
    }
    assert {name: imports for name, imports in found.items() if imports} == {}


@pytest.mark.parametrize("path", sorted(ROOT.glob("examples/plugins/*/thunder_*.py")), ids=lambda path: path.stem)
def test_the_example_plugins_import_only_declared_names(path):
    assert undeclared(path.read_text(), "thunder") == []


def test_the_manual_imports_only_declared_names():
    examples = re.findall(
        r"^```python\n(.*?)^```", (ROOT / "docs" / "extending.md").read_text(), re.MULTILINE | re.DOTALL
    )
    assert len(examples) > 4 and undeclared("\n".join(examples), "thunder") == []


def test_the_page_is_current():
    """If not: python scripts/plugin_api.py > docs/plugin-api.md"""
    assert (ROOT / "docs" / "plugin-api.md").read_text() == "\n".join(plugin_api.page())


def test_every_name_of_the_core_says_what_it_is():
    core = [module for module in plugin_api.modules() if module.startswith("thunder_core")]
    names = [(module, name) for module in core for name in plugin_api.declared(module)]
    assert [name for module, name in names if not plugin_api.summary(module, name)] == []


def test_the_core_names_no_plugin():
    folders = {path.name.removesuffix("_executor") for path in (ROOT / "plugins").iterdir()}
    packages = {module.partition(".")[0] for module in plugin_api.modules()} - {"thunder", "thunder_core"}
    # The others are also words for a device, a stage or PyTorch itself.
    names = (folders - {"api", "autodiff", "cpu", "distributed", "loops", "passes", "torch"}) | packages | {"ltorch"}
    for path in (ROOT / "thunder_core" / "src").rglob("*.py"):
        assert not names & set(re.findall(r"\w+", path.read_text().lower())), path
