"""The declared plugin API: every name in the `__all__` of a module of the core or of a plugin.

python scripts/plugin_api.py > docs/plugin-api.md
"""

from __future__ import annotations

import ast
import functools
import importlib
import itertools
from collections.abc import Iterable, Iterator
from pathlib import Path

ROOT = Path(__file__).parents[1]
COMPUTED = ("thunder_torch_ops.ops",)  # these have an `__all__` that only importing them shows

HEADER = """\
# Plugin API

A plugin imports only the names on this page. That holds for our own plugins too, and the tests check it. Each name is
in its module's `__all__`, and its docstring has the details. [Extending Thunder](extending.md) shows them in use.
`python scripts/plugin_api.py` writes this page from the source.
"""


@functools.cache
def modules() -> dict[str, ast.Module]:
    """The syntax of every module that we ship, by its name."""
    found = {}
    for source in (ROOT / "thunder_core" / "src", *sorted(ROOT.glob("plugins/*/src"))):
        for path in source.rglob("*.py"):
            name = ".".join(path.relative_to(source).with_suffix("").parts).removesuffix(".__init__")
            found[name] = ast.parse(path.read_text(encoding="utf-8"))
    return found


def declared(module: str) -> list[str]:
    """The names in a module's `__all__`."""
    if module in COMPUTED:
        return list(importlib.import_module(module).__all__)
    for statement in modules()[module].body:
        if "__all__" in _names_set_by(statement):
            return list(ast.literal_eval(statement.value))
    return []


def _names_set_by(statement: ast.stmt) -> list[str]:
    if isinstance(statement, (ast.FunctionDef, ast.ClassDef)):
        return [statement.name]
    targets = getattr(statement, "targets", None) or [getattr(statement, "target", None)]
    return [target.id for target in targets if isinstance(target, ast.Name)]


def summary(module: str, name: str) -> str | None:
    """The first paragraph of a name's docstring. A constant has it in the string that follows it."""
    if f"{module}.{name}" in modules():
        return _first_paragraph(ast.get_docstring(modules()[f"{module}.{name}"]))
    for statement, following in itertools.pairwise([*modules()[module].body, None]):
        if isinstance(statement, ast.ImportFrom) and statement.module in modules():
            for alias in statement.names:
                if (alias.asname or alias.name) == name:
                    return summary(statement.module, alias.name)
        elif name in _names_set_by(statement):
            if isinstance(statement, (ast.FunctionDef, ast.ClassDef)):
                return _first_paragraph(ast.get_docstring(statement))
            is_described = isinstance(following, ast.Expr) and isinstance(following.value, ast.Constant)
            return _first_paragraph(following.value.value) if is_described else None
    return None


def _first_paragraph(text: str | None) -> str | None:
    return text and " ".join(text.split("\n\n")[0].split())


def undeclared_imports(tree: ast.Module, package: str) -> Iterator[str]:
    """What a module of `package` takes from our other packages, and is not declared there."""
    imported_modules = {}
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            foreign = (alias for alias in node.names if _is_foreign(alias.name, package))
            imported_modules.update((alias.asname or alias.name, alias.name) for alias in foreign)
        elif isinstance(node, ast.ImportFrom) and node.module and _is_foreign(node.module, package):
            for alias in node.names:
                path = f"{node.module}.{alias.name}"
                if path in modules():
                    imported_modules[alias.asname or alias.name] = path
                elif alias.name not in declared(node.module) and alias.name != "*":
                    yield path
    for node in ast.walk(tree):
        if isinstance(node, ast.Attribute) and isinstance(node.value, ast.Name) and node.value.id in imported_modules:
            module = imported_modules[node.value.id]
            if node.attr not in declared(module) and node.attr != "__file__":
                yield f"{module}.{node.attr}"


def _is_foreign(module: str, package: str) -> bool:
    return module in modules() and module.partition(".")[0] != package


def page() -> Iterator[str]:
    yield HEADER
    public = [module for module in modules() if module.startswith("thunder_") and declared(module)]
    public.sort(key=lambda module: (not module.startswith("thunder_core"), module))
    for package, members in itertools.groupby(public, key=lambda module: module.partition(".")[0]):
        yield f"## `{package}`\n"
        if package == "thunder_core":
            yield from map(_section, members)
        else:
            yield _table_of_modules(members)


def _section(module: str) -> str:
    """Each name of a module of the core, with its summary."""
    rows = (f"| `{name}` | {_cell(summary(module, name))} |" for name in sorted(declared(module), key=str.lower))
    return "\n".join([f"| `{module}` | |", "|---|---|", *rows, ""])


def _table_of_modules(members: Iterable[str]) -> str:
    rows = ["| module | job | names |", "|---|---|---|"]
    for module in members:
        job = _first_paragraph(ast.get_docstring(modules()[module]))
        names = ", ".join(f"`{name}`" for name in sorted(declared(module), key=str.lower))
        if module in COMPUTED:
            names = "a symbol for each of the [operators](operators.md), and `OPERATORS`, which has them by name"
        rows.append(f"| `{module}` | {_cell(job)} | {names} |")
    return "\n".join([*rows, ""])


def _cell(text: str | None) -> str:
    return (text or "").replace("|", "\\|")


if __name__ == "__main__":
    print("\n".join(page()), end="")
