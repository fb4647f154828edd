"""The calls that define a fusion, as data. They can be written and read where nvFuser is not installed."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import attrs
import torch

DTYPE_NAMES = {
    torch.float64: "Double",
    torch.float32: "Float",
    torch.float16: "Half",
    torch.bfloat16: "BFloat16",
    torch.int64: "Int",
    torch.int32: "Int32",
    torch.bool: "Bool",
    torch.uint64: "UInt64",
}

SYMBOLIC = -1


@attrs.frozen(eq=False)
class Value:
    """A tensor, or a scalar if `ndim` is `None`. nvFuser's result is checked against both fields."""

    dtype: torch.dtype
    ndim: int | None


@attrs.frozen(eq=False)
class Call:
    """One call of `fd.ops.NAME`, or of `fd.define_scalar` for a constant."""

    name: str
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    results: tuple[Value, ...]

    @property
    def operands(self) -> list[Value]:
        """The values among its arguments."""
        return list(_values_in((*self.args, *self.kwargs.values())))


@attrs.frozen(eq=False)
class Input:
    """An input of a definition, with the Python expression over the region's inputs that gives it.

    A scalar has no shape.
    """

    value: Value
    expression: str
    shape: tuple[int, ...] | None = None


@attrs.frozen(eq=False)
class Program:
    """The inputs, calls and outputs of one definition."""

    inputs: tuple[Input, ...]
    calls: tuple[Call, ...]
    outputs: tuple[Value, ...]
    stores: tuple[tuple[Value, Value], ...]  # a value, and the input that it overwrites

    def __str__(self) -> str:
        """Python that makes the definition. Equal programs have equal texts, whatever their tensors are called."""
        defined = [*(each.value for each in self.inputs), *(result for call in self.calls for result in call.results)]
        names = {value: f"{'s' if value.ndim is None else 't'}{number}" for number, value in enumerate(defined)}

        def spell(argument: Any) -> str:
            if isinstance(argument, list):
                return f"[{', '.join(map(spell, argument))}]"
            if isinstance(argument, torch.dtype):
                return f"DataType.{DTYPE_NAMES[argument]}"
            if isinstance(argument, float) and argument - argument != 0:
                return f"float('{argument}')"
            return names[argument] if isinstance(argument, Value) else repr(argument)

        lines = []
        for position, each in enumerate(self.inputs):
            dtype = f"dtype={spell(each.value.dtype)}"
            tensor = f"tensor({list(each.shape or ())}, {dtype}, **layouts[{position}])"
            lines.append(f"{names[each.value]} = fd.define_{f'scalar({dtype})' if each.shape is None else tensor}")
        for call in self.calls:
            arguments = [*map(spell, call.args), *(f"{key}={spell(value)}" for key, value in call.kwargs.items())]
            callee = call.name if call.name == "define_scalar" else f"ops.{call.name}"
            lines.append(f"{', '.join(map(spell, call.results))} = fd.{callee}({', '.join(arguments)})")
        lines += [f"fd.add_output({names[value]}, {names[target]})" for value, target in self.stores]
        lines += [f"fd.add_output({names[value]})" for value in self.outputs]
        return "\n    ".join(["def define(fd, layouts):", *lines])


class Builder:
    """Collects calls, each distinct one once."""

    def __init__(self) -> None:
        self.inputs: list[Input] = []
        self.calls: list[Call] = []
        self.makers: dict[Value, Call] = {}
        self._seen: dict[Any, Call] = {}

    def call(self, name: str, dtype: torch.dtype, ndim: int | None, /, *args: Any, **kwargs: Any) -> Value:
        """Add a call with one result of this dtype and rank, unless an equal call is there."""
        key = name, _key(args), _key(tuple(kwargs.items()))
        if key not in self._seen:
            self._seen[key] = self.fresh_call(name, [Value(dtype, ndim)], *args, **kwargs)
        return self._seen[key].results[0]

    def call_for_pair(self, name: str, dtype: torch.dtype, ndim: int, /, *args: Any) -> tuple[Value, ...]:
        """The same as `call`, for an operator with two results."""
        key = name, _key(args)
        if key not in self._seen:
            self._seen[key] = self.fresh_call(name, [Value(dtype, ndim), Value(dtype, ndim)], *args)
        return self._seen[key].results

    def fresh_call(self, name: str, results: Sequence[Value], /, *args: Any, **kwargs: Any) -> Call:
        """Add a call that is not merged with an equal one."""
        call = Call(name, args, kwargs, tuple(results))
        self.calls.append(call)
        self.makers.update(dict.fromkeys(results, call))
        return call

    def constant(self, number: Any, dtype: torch.dtype) -> Value:
        """A scalar of this dtype."""
        kind = bool if dtype is torch.bool else float if dtype.is_floating_point else int
        return self.call("define_scalar", dtype, None, kind(number), dtype)

    def cast(self, value: Value, dtype: torch.dtype) -> Value:
        """A value in another dtype."""
        return value if value.dtype == dtype else self.call("cast", dtype, value.ndim, value, dtype)

    def pointwise(self, name: str, *operands: Any, dtype: torch.dtype | None = None) -> Value:
        """Add a pointwise call. Python numbers take the dtype of the last value."""
        values = [operand for operand in operands if isinstance(operand, Value)]
        operands = tuple(x if isinstance(x, Value) else self.constant(x, values[-1].dtype) for x in operands)
        ndim = max((value.ndim for value in values if value.ndim is not None), default=None)
        return self.call(name, dtype or values[-1].dtype, ndim, *operands)

    def needed_for(self, results: Iterable[Value]) -> tuple[list[Input], list[Call]]:
        """The inputs and the calls that these values depend on."""
        needed = set(results)
        calls = []
        for call in reversed(self.calls):
            if not needed.isdisjoint(call.results):
                needed.update(call.operands)
                calls.append(call)
        return [each for each in self.inputs if each.value in needed], calls[::-1]


def _values_in(arguments: Iterable[Any]) -> Iterator[Value]:
    for argument in arguments:
        if isinstance(argument, list):
            yield from _values_in(argument)
        elif isinstance(argument, Value):
            yield argument


def _key(argument: Any) -> Any:
    if isinstance(argument, (list, tuple)):
        return tuple(map(_key, argument))
    return argument if isinstance(argument, Value) else repr(argument)  # 1, 1.0 and True are equal, and so are zeros
