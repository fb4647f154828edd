"""Writes the stubs that show an editor the symbols of `thunder.torch` and `thunder.numpy`, which come from tables.

python scripts/write_stubs.py
"""

import importlib
from pathlib import Path

from thunder_core import Symbol

FOLDER = Path(__file__).parents[1] / "plugins" / "api" / "src" / "thunder"

HEADER = '''\
"""The symbols of `thunder.{language}`, for editors. `python scripts/write_stubs.py` writes this file."""

from thunder_core import Symbol

'''


def stub(language: str) -> str:
    """The text of one language's stub."""
    module = importlib.import_module(f"thunder.{language}")
    names = sorted(name for name in module.__all__ if isinstance(getattr(module, name), Symbol))
    return HEADER.format(language=language) + "".join(f"{name}: Symbol\n" for name in names)


if __name__ == "__main__":
    for language in ("torch", "numpy"):
        (FOLDER / f"_{language}_symbols.pyi").write_text(stub(language), encoding="utf-8")
