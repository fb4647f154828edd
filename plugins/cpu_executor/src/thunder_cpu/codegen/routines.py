"""Routines: the LLVM functions of single loops and matmuls.

A routine's parameters are the buffers and numbers that it uses, in order of use and with no names of their own. So
equal loops on other buffers are one function.
"""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable, Hashable, Sequence
from typing import NamedTuple, Protocol

from thunder_cpu.llvm import dtypes
from thunder_cpu.llvm.builder import Function, Module, Value
from thunder_cpu.runtime.launcher import Status
from thunder_loops import Access, Buffer, Extent
from thunder_loops.ir.extents import terms_of

STATUS = "status"

Lookup = Callable[[Hashable, str], Value]
"""From a buffer, a number's name or `STATUS`, and the type, to its value."""


def evaluate(extent: Extent, lookup: Lookup) -> int | Value:
    """Write the instructions that compute an extent. A constant stays a Python integer."""
    if isinstance(extent, int):
        return extent
    terms: list[int | Value] = []
    for monomial, coefficient in terms_of(extent):
        factors = [lookup(unknown.name, "i64") for unknown in monomial]
        term = functools.reduce(operator.mul, factors) if factors else 1
        terms.append(term if coefficient == 1 else term * coefficient)
    return functools.reduce(operator.add, terms)


class Routine(Function):
    """An LLVM function that takes as a parameter each buffer and number that it uses."""

    def extent(self, extent: Extent) -> int | Value:
        """The value of an extent. A constant stays a Python integer."""
        return evaluate(extent, self.parameter)

    def index(self, extent: Extent) -> Value:
        """The value of an extent, always as an LLVM value."""
        number = self.extent(extent)
        return self.constant(number) if isinstance(number, int) else number

    def start_of(self, access: Access) -> Value:
        """The address of an access's element at index 0."""
        return self.parameter(access.buffer, "ptr").offset(
            self.extent(access.offset), dtypes.memory_type(access.buffer.dtype)
        )

    def fail_if(self, condition: Value, status: Status) -> None:
        """Report an error, and carry on. The kernel stops after the current phase."""
        with self.only_if(condition.any()):
            self.parameter(STATUS, "ptr").store(self.constant(status))


class Job(Protocol):
    """A loop or a matrix product, ready to be written."""

    @property
    def buffers(self) -> Sequence[Buffer]:
        """The buffers that it touches."""

    @property
    def may_raise(self) -> bool:
        """Whether it can fail on a bad index or divisor."""

    @property
    def writes_input(self) -> bool:
        """Whether it writes to an argument of the kernel."""

    def structure(self, describe: Callable[[Access], Access]) -> Hashable:
        """All that its code depends on, with `describe` applied to each access."""

    def write(self, module: Module) -> Routine:
        """Write its code."""


class Callee(NamedTuple):
    """A function of the module, and what to pass it."""

    name: str
    needs: dict[Hashable, str]  # the keys of its arguments, in order, with their types


class Routines:
    """Writes each distinct job once. The layers of a model mostly repeat a few."""

    def __init__(self, module: Module) -> None:
        self.module = module
        self._written: dict[Hashable, tuple[Callee, list[Buffer]]] = {}
        self._stand_in = functools.cache(lambda number, dtype: Buffer(f"b{number}", dtype, 0))

    def define(self, job: Job) -> Callee:
        """Add a job's routine to the module, unless an equal one is there."""
        buffers = list(dict.fromkeys(job.buffers))
        stand_ins = {buffer: self._stand_in(number, buffer.dtype) for number, buffer in enumerate(buffers)}
        structure = job.structure(lambda access: access._replace(buffer=stand_ins.get(access.buffer, access.buffer)))
        if structure not in self._written:
            routine = job.write(self.module)
            needs = {key: parameter.type for key, parameter in routine.parameters.items()}
            self._written[structure] = Callee(self.module.define(routine, "loop"), needs), buffers
        callee, first_buffers = self._written[structure]
        renamed: dict[Hashable, Buffer] = dict(zip(first_buffers, buffers))
        return Callee(callee.name, {renamed.get(key, key): type for key, type in callee.needs.items()})
