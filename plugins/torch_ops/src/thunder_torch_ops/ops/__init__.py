"""The operators of the torch language, in a file for each family. All of them can be reached from here."""

# ruff: noqa: F401, I001
from typing import Any

from thunder_core import Symbol
from thunder_torch_ops.definition import language
from thunder_torch_ops.ops import (
    activations, attention, binary, convolutions, creation, derived, gathering, indexing, joining, linear_algebra,
    losses, norms, random, reductions, softmaxes, unary, views,
)  # fmt: skip
from thunder_torch_ops.ops import foreach  # isort: skip  # it is built from the others

OPERATORS: dict[str, Any] = {symbol.name: symbol for symbol in language.symbols.values() if isinstance(symbol, Symbol)}
OPERATORS |= {"view": views.view, "type_as": creation.type_as, "max": reductions.max, "min": reductions.min}

globals().update(OPERATORS)
__all__ = ["OPERATORS", *OPERATORS]


def __getattr__(name: str) -> Any:
    raise AttributeError(f"The torch language has no operator {name!r}")
