"""How a primitive is declared."""

from __future__ import annotations

import builtins
from collections.abc import Callable, Iterable, Sequence
from typing import Any

from thunder_core import Symbol, TensorProxy
from thunder_core.ir.sizes import Int

__all__ = ["PRIMITIVES"]

PRIMITIVES: dict[str, Symbol] = {}
"""The built-in primitives, by id."""


def make_prim(
    id: Any,
    name: str,
    *,
    meta: Callable[..., Any],
    python_impl: Callable[..., Any] | None = None,
    python_printer: Callable[..., str] | None = None,
    tags: Iterable[Any] | None = None,
) -> Symbol:
    """Make a primitive of your own. With `python_impl` it runs with no further executor."""
    return Symbol(
        name, meta, id, is_prim=True, tags=frozenset(tags or ()), python_impl=python_impl, python_printer=python_printer
    )


def declare(name: str, meta: Callable[..., Any], *tags: Any, writes: tuple[int, ...] = ()) -> Symbol:
    """Make one of the built-in primitives, and add it to `PRIMITIVES`."""
    symbol = Symbol(name, meta, f"prims.{name}", is_prim=True, module="prims", tags=frozenset(tags), writes=writes)
    PRIMITIVES[symbol.id] = symbol
    return symbol


def primitive(*tags: Any, writes: tuple[int, ...] = ()) -> Callable[[Callable[..., Any]], Symbol]:
    """Declare a primitive by its meta function, which describes the result and computes nothing."""
    return lambda meta: declare(meta.__name__, meta, *tags, writes=writes)


def require(condition: Any, message: Callable[[], str]) -> None:
    """Raise a `RuntimeError` with `message()` unless the condition holds."""
    if not condition:
        raise RuntimeError(message())


def same_shape(a: Sequence[Int], b: Sequence[Int]) -> bool:
    """Whether two shapes are equal. For symbolic sizes the answer is assumed from then on."""
    return len(a) == len(b) and builtins.all(x == y for x, y in zip(a, b))


def fresh(like: TensorProxy, shape: Sequence[Int]) -> TensorProxy:
    """A contiguous result with the dtype and device of `like`."""
    return TensorProxy(shape=shape, dtype=like.dtype, device=like.device)
