"""Has the prologue call NumPy on the arrays that change, so that new contents need no new entry.

Such a call's result is one more external object. The computation gets it as a tensor, and the epilogue as it is.
"""

from __future__ import annotations

import sys
from collections.abc import Callable
from typing import Any

from thunder_core.pytree import tree_leaves, tree_map
from thunder_python_frontend.codegen.operands import Constant, Pinned
from thunder_python_frontend.codegen.sources import Call, Item, Length
from thunder_python_frontend.guards.conditions import Equals, TypeIs
from thunder_python_frontend.semantics.plain_values import concrete, copy_containers
from thunder_python_frontend.state.cursor import not_tracing
from thunder_python_frontend.state.tracing import TracingState
from thunder_python_frontend.values import ABSENT, has_type, is_array, is_atom, name_of


def call(state: TracingState, function: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """Give the result of a call that the prologue repeats, or `ABSENT` if it has to be a constant."""
    arrays = state.arrays
    args, kwargs = copy_containers(state, (args, kwargs), lambda leaf: concrete(state, leaf))
    leaves = tree_leaves((args, kwargs))
    if not any([arrays.is_live(leaf) for leaf in leaves if is_array(leaf)]):  # noqa: C419, as each is to be noted
        return ABSENT
    if not all(is_atom(leaf) or is_array(leaf) or _is_a_type_of_element(leaf) for leaf in leaves):
        return ABSENT
    state.inputs.has_symbols = True  # so that an attempt which fails is repeated with constants
    with not_tracing():
        locked_args, locked_kwargs = tree_map(lambda leaf: _read_only(state, leaf), (args, kwargs))
        function(*locked_args, **locked_kwargs)  # it raises if it writes
        real_args, real_kwargs = tree_map(arrays.real, (args, kwargs))
        result = function(*real_args, **real_kwargs)
    if not all(is_atom(leaf) or is_array(leaf) for leaf in tree_leaves(result)):
        return ABSENT
    operands, keywords = tree_map(lambda leaf: _operand(state, leaf), (args, kwargs))
    source = Call(Pinned(function, getattr(function, "__name__", "function")), operands, keywords or None)
    name = args[1] if function is getattr else name_of(function).rpartition(".")[2].strip("_")
    first = next(leaf for leaf in leaves if is_array(leaf) and arrays.is_live(leaf))
    return _read(state, result, arrays.path_of_result(first, name), source)


def _is_a_type_of_element(value: object) -> bool:
    return has_type(value, type) and value.__module__ in ("numpy", "builtins")


def _read_only(state: TracingState, value: Any) -> Any:
    if is_array(value):
        state.arrays.require_apart_from_tensors(value)
    value = state.arrays.real(value)
    if is_array(value):
        value = value.view()
        value.flags.writeable = False
    return value


def _operand(state: TracingState, value: Any) -> Any:
    if is_array(value) and (external := state.externals.find(value)) is not None:
        return external.source
    if is_array(value):
        return Call(type(value).copy, (Constant(value.copy(order="K"), "array"), "K"))
    return Constant(value, "constant") if type(value).__module__ == "numpy" else value


def _read(state: TracingState, value: Any, path: str, source: Any) -> Any:
    externals, numpy = state.externals, sys.modules["numpy"]
    if isinstance(value, (tuple, list)) and any(type(leaf).__module__ == "numpy" for leaf in tree_leaves(value)):
        items = state.prologue.unpack("items", source)
        state.prologue.check(Equals(Length(items), len(value)))
        read = [_read(state, item, f"{path}[{index}]", Item(items, index)) for index, item in enumerate(value)]
        return value._make(read) if hasattr(value, "_make") else type(value)(read)
    if isinstance(value, (numpy.number, numpy.bool_)):
        variable = state.prologue.unpack("scalar", source)
        state.prologue.check(TypeIs(variable, externals.pin(type(value)).source))
        stand_in = state.arrays.add_scalar(value)
        externals.register(stand_in, variable, path)
        return stand_in
    result = externals.read(value, path, source)
    if is_array(result):
        state.arrays.add_result(result)
    return result
