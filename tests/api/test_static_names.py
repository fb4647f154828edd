"""An editor reads the source and runs nothing, so each name that loads lazily must also be written there."""

import ast
import importlib
import importlib.util
import pkgutil
from pathlib import Path

import pytest
from api.surface import LANGUAGES, MODULES, public_names

import thunder

FOLDER = Path(thunder.__file__).parent


def source_of(module):
    """Ours are found by path: two modules replace themselves when they are imported, and a stub cannot be imported."""
    package, *parts = module.split(".")
    if package != "thunder":
        return Path(importlib.util.find_spec(module).origin)
    path = FOLDER.joinpath(*parts)
    return next(
        file for file in (path / "__init__.py", path.with_suffix(".py"), path.with_suffix(".pyi")) if file.exists()
    )


def bound_by(statements):
    for node in statements:
        if isinstance(node, ast.If) and ast.unparse(node.test) == "TYPE_CHECKING":
            yield from bound_by(node.body)
        elif isinstance(node, ast.ImportFrom) and node.names[0].name == "*":
            yield from static_names(node.module, starred=True)
        elif isinstance(node, (ast.Import, ast.ImportFrom)):
            yield from (alias.asname or alias.name for alias in node.names)
        elif isinstance(node, (ast.FunctionDef, ast.ClassDef)):
            yield node.name
        elif isinstance(node, (ast.Assign, ast.AnnAssign)):
            names = (name for name in ast.walk(node) if isinstance(name, ast.Name))
            yield from (name.id for name in names if isinstance(name.ctx, ast.Store))


def static_names(module, starred=False):
    statements = ast.parse(source_of(module).read_text(encoding="utf-8")).body
    names = set(bound_by(statements))
    for node in statements:
        if starred and isinstance(node, ast.Assign) and ast.unparse(node.targets[0]) == "__all__":
            return names & set(ast.literal_eval(node.value))
    return names


@pytest.mark.parametrize(
    "module", [*(m for m in MODULES if m.split(".")[0] == "thunder"), *LANGUAGES, "thunder.core.prims"]
)
def test_every_public_name_is_in_the_source(module):
    loaded = importlib.import_module(module)
    names = dir(loaded) if loaded is thunder else getattr(loaded, "__all__", None) or public_names(loaded)
    assert set(names) - static_names(module) == set(), "for a new operator, run scripts/write_stubs.py"


@pytest.mark.parametrize("package", ["thunder.core", "thunder.executors"])
def test_every_lazy_module_is_in_the_source(package):
    modules = {found.name for found in pkgutil.iter_modules(importlib.import_module(package).__path__)}
    assert modules and modules - static_names(package) == set()
