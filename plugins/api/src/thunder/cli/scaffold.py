"""`thunder new-plugin NAME`: writes an installable executor, with a test that passes."""

from __future__ import annotations

import argparse
import re
from pathlib import Path

from thunder.cli import UsageError
from thunder_core.executors.ranking import installed_executors
from thunder_core.plugins import registry

_PYPROJECT = """\
[build-system]
requires = ["flit_core>=3.9"]
build-backend = "flit_core.buildapi"

[project]
name = "thunder-{name}"
version = "0.1.0"
description = "An executor for Thunder"
dependencies = ["thunder-core>=0.1"]
entry-points.thunder.{identifier} = "thunder_{identifier}"

[tool.flit.module]
name = "thunder_{identifier}"

[tool.pytest.ini_options]
pythonpath = ["src"]
"""

_MODULE = '''\
"""An executor for Thunder. It runs `softsign`, to show where each part goes."""

from thunder_core import Decline, Executor, OperatorExecutor, TensorProxy, hookimpl

THUNDER_HOOK_VERSION = 1


def run_softsign(input):
    return input / (1 + input.abs())


def check_softsign(input: TensorProxy) -> bool | Decline:
    if not input.dtype.is_floating_point:
        return Decline(f"{{input.name}} is not floating point")
    return True


@hookimpl
def thunder_executors() -> list[Executor]:
    executor = OperatorExecutor("{identifier}", version="0.1.0")
    softsign = executor.register_operator("my_softsign", like="torch.nn.functional.softsign", fn=run_softsign)
    executor.register_implementation("torch.nn.functional.softsign", softsign, checker=check_softsign)
    return [executor]
'''

_TEST = """\
import torch
from thunder_{identifier} import thunder_executors

from thunder_core.testing import check_executor


def test_softsign_matches_eager():
    (executor,) = thunder_executors()
    check_executor(executor, lambda x: torch.nn.functional.softsign(x) + 1, torch.randn(5, 7))
"""


def run(arguments: argparse.Namespace) -> None:
    """Write the plugin's files into a new folder."""
    name = arguments.name.lower().removeprefix("thunder-").removeprefix("thunder_")
    if not re.fullmatch(r"[a-z][a-z0-9]*([-_][a-z0-9]+)*", name):
        raise UsageError(
            f"{arguments.name!r} is no name for a plugin: use letters, digits and hyphens, and start with a letter"
        )
    identifier = name.replace("-", "_")
    if (
        identifier in installed_executors()
        or identifier in ("core", "api")
        or registry().manager.has_plugin(identifier)
    ):
        raise UsageError(f"the name {identifier!r} is in use")
    folder = Path(arguments.name)
    try:
        folder.mkdir()
    except OSError as error:
        raise UsageError(f"cannot make the folder {folder}: {error.strerror}") from None
    files = {
        "pyproject.toml": _PYPROJECT,
        f"src/thunder_{identifier}/__init__.py": _MODULE,
        f"tests/test_{identifier}.py": _TEST,
    }
    for path, template in files.items():
        (folder / path).parent.mkdir(parents=True, exist_ok=True)
        (folder / path).write_text(template.format(name=name, identifier=identifier), encoding="utf-8")
    print(f"Wrote {folder}. To try it:\n  pip install -e ./{folder}\n  pytest {folder}")
