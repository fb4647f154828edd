"""Functions that name the buffers and numbers that they need, and take them as parameters.

The parameters come in order of use and have no names of their own, so equal loops on other buffers are one function.
"""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable, Hashable

from thunder_cpu import dtypes
from thunder_cpu.llvm_ir import Function, Value
from thunder_cpu.runtime import Status
from thunder_loops import Access, Extent
from thunder_loops.extents import terms_of

STATUS = "status"

Lookup = Callable[[Hashable, str], Value]
"""From a buffer, a number's name or `STATUS`, and the type, to its value."""


def evaluate(extent: Extent, lookup: Lookup) -> int | Value:
    if isinstance(extent, int):
        return extent
    terms: list[int | Value] = []
    for monomial, coefficient in terms_of(extent):
        factors = [lookup(unknown.name, "i64") for unknown in monomial]
        term = functools.reduce(operator.mul, factors) if factors else 1
        terms.append(term if coefficient == 1 else term * coefficient)
    return functools.reduce(operator.add, terms)


class Routine(Function):
    def extent(self, extent: Extent) -> int | Value:
        return evaluate(extent, self.parameter)

    def index(self, extent: Extent) -> Value:
        number = self.extent(extent)
        return self.constant(number) if isinstance(number, int) else number

    def start_of(self, access: Access) -> Value:
        """The address at index 0."""
        return self.parameter(access.buffer, "ptr").offset(
            self.extent(access.offset), dtypes.memory_type(access.buffer.dtype)
        )

    def fail_if(self, condition: Value, status: Status) -> None:
        """Report an error, and carry on. The kernel stops after the current stage."""
        with self.only_if(condition.any()):
            self.parameter(STATUS, "ptr").store(self.constant(status))

    def call_from(self, caller: Function, lookup: Lookup, prefix: str) -> None:
        arguments = [lookup(key, parameter.type) for key, parameter in self.parameters.items()]
        caller.call_own(self.module.define(self, prefix), arguments)
