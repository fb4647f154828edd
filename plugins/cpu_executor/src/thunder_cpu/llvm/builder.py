"""Writes LLVM IR as text, in SSA form and with explicit vectors, so that it needs no optimization passes."""

from __future__ import annotations

import contextlib
import hashlib
import itertools
import math
import re
import struct
from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import TypeAlias

_LINES_OF_A_MODULE = 60  # LLVM takes about as long for 30 lines as for starting a module
_CALLED = re.compile(r"call [^@\n]*@([\w.]+)")
_VALUE_NAME = re.compile(r"%v\d+")
_FLOAT_BITS = {"half": 16, "float": 32, "double": 64}


def bits_of(type: str) -> int:
    """The width of an LLVM scalar type."""
    return _FLOAT_BITS.get(type) or int(type[1:])


def spell_type(type: str, lanes: int) -> str:
    """The name of an LLVM scalar type, or of a vector of it."""
    return type if lanes == 1 else f"<{lanes} x {type}>"


def _spell_number(number: float, type: str) -> str:
    if type not in _FLOAT_BITS:
        half = 1 << bits_of(type) - 1
        return str(bool(number)).lower() if type == "i1" else str((int(number) + half) % (2 * half) - half)
    if type == "float":
        try:
            (number,) = struct.unpack("f", struct.pack("f", number))
        except OverflowError:
            number = math.copysign(math.inf, number)
    return "0x" + struct.pack(">d", number).hex()


def _operator(for_integers: str, for_floats: str = "", reflected: bool = False) -> Callable[[Value, Operand], Value]:
    def method(self: Value, other: Operand) -> Value:
        operation = for_floats if self.is_float else for_integers
        return self.binary(operation, other, reflected)

    return method


def _comparison(for_integers: str, for_floats: str) -> Callable[[Value, Operand], Value]:
    return lambda self, other: self.compare(for_floats if self.is_float else for_integers, other)


@dataclass(frozen=True, eq=False, slots=True)
class Value:
    """A scalar, or a vector if it has several lanes. Operators write instructions, and take integers as signed."""

    function: Function
    type: str
    lanes: int
    text: str
    number: float | None = None  # in every lane, if it is a constant

    def __str__(self) -> str:
        return f"{spell_type(self.type, self.lanes)} {self.text}"

    @property
    def is_float(self) -> bool:
        """Whether its type is a floating-point one."""
        return self.type in _FLOAT_BITS

    __add__ = __radd__ = _operator("add", "fadd")
    __mul__ = __rmul__ = _operator("mul", "fmul")
    __sub__ = _operator("sub", "fsub")
    __rsub__ = _operator("sub", "fsub", reflected=True)
    __truediv__ = _operator("sdiv", "fdiv")
    __rtruediv__ = _operator("sdiv", "fdiv", reflected=True)
    __mod__ = _operator("srem", "frem")
    __and__ = _operator("and")
    __or__ = _operator("or")
    __xor__ = _operator("xor")
    __lshift__ = _operator("shl")
    __rshift__ = _operator("lshr")
    __lt__ = _comparison("slt", "olt")
    __le__ = _comparison("sle", "ole")
    __gt__ = _comparison("sgt", "ogt")
    __ge__ = _comparison("sge", "oge")
    equals = _comparison("eq", "oeq")
    differs = _comparison("ne", "une")

    def __neg__(self) -> Value:
        return self.function.pure(self.type, self.lanes, f"fneg {self}") if self.is_float else 0 - self

    def __invert__(self) -> Value:
        return self ^ -1

    def __abs__(self) -> Value:
        return self.intrinsic("fabs") if self.is_float else (self < 0).select(-self, self)

    def like(self, number: float) -> Value:
        """A constant with this value's type and lanes."""
        return self.function.constant(number, self.type, self.lanes)

    def binary(self, operation: str, other: Operand, reflected: bool = False) -> Value:
        """Write a binary instruction. With `reflected`, this value is the second operand."""
        a, b = _matched([other, self] if reflected else [self, other])
        write = self.function.assign if operation.endswith(("div", "rem")) and not a.is_float else self.function.pure
        return write(a.type, a.lanes, f"{operation} {a}, {b.text}")

    def compare(self, predicate: str, other: Operand) -> Value:
        """Write a comparison with one of LLVM's predicates."""
        a, b = _matched([self, other])
        return self.function.pure("i1", a.lanes, f"{'f' if a.is_float else 'i'}cmp {predicate} {a}, {b.text}")

    def select(self, if_true: Operand, if_false: Operand) -> Value:
        """Choose between two operands by this condition, lane by lane."""
        a, b = _matched([if_true, if_false], self.lanes)
        return self.function.pure(a.type, a.lanes, f"select {self.spread(a.lanes)}, {a}, {b}")

    def at_most(self, limit: Operand) -> Value:
        """The smaller of this value and `limit`. A NaN in this value is kept."""
        return (self > limit).select(limit, self)

    def at_least(self, limit: Operand) -> Value:
        """The larger of this value and `limit`. A NaN in this value is kept."""
        return (self < limit).select(limit, self)

    def convert(self, operation: str, type: str) -> Value:
        """Write one of LLVM's casts, unless the type is the same."""
        if type == self.type:
            return self
        result = self.function.pure(type, self.lanes, f"{operation} {self} to {spell_type(type, self.lanes)}")
        # LLVM would merge this with a later rounding to `half`, into a call of a library that may be missing.
        return result.intrinsic("arithmetic.fence") if (operation, type) == ("fptrunc", "float") else result

    def bits(self) -> Value:
        """The same bits as an integer."""
        return self.convert("bitcast", f"i{bits_of(self.type)}")

    def intrinsic(self, name: str, *others: Operand) -> Value:
        """An LLVM intrinsic whose operands and result all have one type."""
        operands = _matched([self, *others])
        name = f"llvm.{name}.{operands[0].suffix}"
        return self.function.call(name, operands, self.type, operands[0].lanes)

    def times_plus(self, factor: Operand, addend: Operand) -> Value:
        """`self * factor + addend`, rounded once where the processor can."""
        return self.intrinsic("fmuladd", factor, addend)

    @property
    def suffix(self) -> str:
        """The type, as the name of an intrinsic spells it."""
        scalar = f"f{bits_of(self.type)}" if self.is_float else self.type
        return scalar if self.lanes == 1 else f"v{self.lanes}{scalar}"

    def any(self) -> Value:
        """Whether any lane of this condition is true."""
        return self if self.lanes == 1 else self.function.call(f"llvm.vector.reduce.or.{self.suffix}", [self], "i1")

    def spread(self, lanes: int) -> Value:
        """Broadcast a scalar to every lane. A vector stays as it is."""
        if lanes == self.lanes:
            return self
        assert self.lanes == 1, f"{self} does not have {lanes} lanes"
        if self.number is not None:
            return Value(self.function, self.type, lanes, f"splat ({self})", self.number)
        return self.function.undefined(self.type, lanes).with_lane(0, self).shuffle([0] * lanes)

    def lane(self, index: int) -> Value:
        """One lane, as a scalar."""
        return self if self.lanes == 1 else self.function.pure(self.type, 1, f"extractelement {self}, i32 {index}")

    def with_lane(self, index: int, scalar: Value) -> Value:
        """This vector with one lane replaced."""
        if self.lanes == 1:
            return scalar
        return self.function.pure(self.type, self.lanes, f"insertelement {self}, {scalar}, i32 {index}")

    def shuffle(self, picks: Sequence[int], other: Value | None = None) -> Value:
        """Pick lanes by number. Those of `other`, which has as many, follow this value's."""
        if list(picks) == list(range(self.lanes)):
            return self
        other = other or self.function.undefined(self.type, self.lanes)
        if len(picks) == 1:
            source = self if picks[0] < self.lanes else other
            return source.lane(picks[0] % self.lanes)
        if self.lanes == 1:
            return self.function.vector([self, other]).shuffle(picks)
        mask = f"<{len(picks)} x i32> <{', '.join(f'i32 {pick}' for pick in picks)}>"
        return self.function.pure(self.type, len(picks), f"shufflevector {self}, {other}, {mask}")

    def offset(self, count: Value | int, type: str = "i8") -> Value:
        """This pointer, moved by `count` elements."""
        if isinstance(count, int) and count == 0:
            return self
        index = f"i64 {count}" if isinstance(count, int) else count
        return self.function.pure("ptr", 1, f"getelementptr {type}, {self}, {index}")

    def load(self, type: str, lanes: int = 1) -> Value:
        """Load from this pointer."""
        return self.function.assign(type, lanes, f"load {spell_type(type, lanes)}, {self}, align {_alignment(type)}")

    def store(self, value: Value) -> None:
        """Store to this pointer."""
        self.function.write(f"store {value}, {self}, align {_alignment(value.type)}")


Operand: TypeAlias = Value | int | float


def _alignment(type: str) -> int:
    return 8 if type == "ptr" else bits_of(type) // 8


def _matched(operands: Sequence[Operand], lanes: int = 1) -> list[Value]:
    values = [operand for operand in operands if isinstance(operand, Value)]
    lanes = max(lanes, *(value.lanes for value in values))
    return [(operand if isinstance(operand, Value) else values[0].like(operand)).spread(lanes) for operand in operands]


def concatenated(vectors: Sequence[Value]) -> Value:
    """Vectors of one length, end to end."""
    count = len(vectors) * vectors[0].lanes
    while len(vectors) > 1:
        pairs = zip(vectors[::2], [*vectors[1::2], vectors[-1]])
        vectors = [first.shuffle(range(2 * first.lanes), second) for first, second in pairs]
    return vectors[0].shuffle(range(count))


def _phi(first: Value, first_block: str, second: Value, second_block: str) -> str:
    return f"phi {spell_type(first.type, first.lanes)} [{first.text}, %{first_block}], [{second.text}, %{second_block}]"


class Module:
    """The functions of one kernel, and the declarations that they need.

    A function is named after its text. A long one is an LLVM module of its own, so that all the kernels which have it
    share one compilation of it. No pass inlines, so the machine code is the same.
    """

    def __init__(self) -> None:
        self.declarations: dict[str, str] = {}
        self._definitions: dict[str, str] = {}
        self._apart: dict[str, str] = {}

    def define(self, function: Function, prefix: str, *, exported: bool = False, is_hot: bool = True) -> str:
        """Add a function unless an equal one is there, and return the name.

        LLVM spends little time on one that is not hot. A hot one may call no other function of the module.
        """
        parameters = ", ".join(map(str, function.parameters.values()))
        lines = list(function.text())
        attributes = "nounwind" if is_hot else "nounwind noinline optnone"
        text = f"({parameters}) {attributes} {{\nentry:\n" + "\n".join(lines) + "\n  ret void\n}"
        name = prefix if exported else f"{prefix}_{hashlib.sha256(text.encode()).hexdigest()[:16]}"
        if is_hot and not exported and len(lines) > _LINES_OF_A_MODULE:
            self._apart[name] = f"define void @{name}{text}"
            self.declarations[name] = f"declare void @{name}({parameters}) nounwind"
        else:
            self._definitions[name] = f"define {'' if exported else 'internal '}void @{name}{text}"
        return name

    def sources(self) -> list[str]:
        """The LLVM modules. The first has the exported function."""
        return [
            self._with_declarations(text) for text in ("\n\n".join(self._definitions.values()), *self._apart.values())
        ]

    def _with_declarations(self, text: str) -> str:
        called = dict.fromkeys(_CALLED.findall(text))
        return "\n".join([text, "", *(self.declarations[name] for name in called if name in self.declarations)])


@dataclass
class _Scope:
    """The body of a function, a loop or a branch."""

    computed: dict[str, Value] = field(default_factory=dict)
    before_loop: list[str] | None = None


class Function:
    """A function with no result. It takes as parameters whatever its body has asked for."""

    def __init__(self, module: Module) -> None:
        self.module = module
        self.parameters: dict[Hashable, Value] = {}
        self._lines: list[str | list[str]] = []  # a list is a gap that is filled later
        self._block = "entry"
        self._count = 0
        self._scopes = [_Scope()]
        self._depths: dict[str, int] = {}  # of the scope that defines each value

    def parameter(self, key: Hashable, type: str) -> Value:
        """The parameter for a key. It is added when it is first asked for."""
        if key not in self.parameters:
            self.parameters[key] = Value(self, type, 1, f"%p{len(self.parameters)}")
        return self.parameters[key]

    def constant(self, number: float, type: str = "i64", lanes: int = 1) -> Value:
        """A number, in every lane."""
        return Value(self, type, 1, _spell_number(number, type), number).spread(lanes)

    def undefined(self, type: str, lanes: int) -> Value:
        """A value whose lanes may hold anything."""
        return Value(self, type, lanes, "poison")

    def constants(self, numbers: Sequence[int], type: str = "i64") -> Value:
        """A vector with these numbers in its lanes."""
        if len(numbers) == 1:
            return self.constant(numbers[0], type)
        return Value(self, type, len(numbers), f"<{', '.join(str(self.constant(n, type)) for n in numbers)}>")

    def vector(self, scalars: Sequence[Value]) -> Value:
        """Build a vector from scalars."""
        vector = self.undefined(scalars[0].type, len(scalars))
        for index, scalar in enumerate(scalars):
            vector = vector.with_lane(index, scalar)
        return vector

    def text(self) -> Iterator[str]:
        """The lines of the body."""
        for part in self._lines:
            yield from [part] if isinstance(part, str) else part

    def write(self, instruction: str) -> None:
        """Append an instruction that has no result."""
        self._lines.append(f"  {instruction}")

    def assign(self, type: str, lanes: int, instruction: str) -> Value:
        """Append an instruction, and give its result."""
        result = self._new_value(type, lanes, len(self._scopes) - 1)
        self.write(f"{result.text} = {instruction}")
        return result

    def pure(self, type: str, lanes: int, instruction: str) -> Value:
        """Add an instruction that cannot trap.

        An equal one is reused, and it is hoisted out of the loops that it can be.
        """
        if "%" not in instruction:  # LLVM folds constants only within the block that uses them
            return self.assign(type, lanes, instruction)
        for scope in self._scopes:
            if instruction in scope.computed:
                return scope.computed[instruction]
        needed = max(map(self._depths.__getitem__, _VALUE_NAME.findall(instruction)), default=0)
        for depth in range(needed, len(self._scopes) - 1):
            if (before_loop := self._scopes[depth + 1].before_loop) is not None:
                result = self._scopes[depth].computed[instruction] = self._new_value(type, lanes, depth)
                before_loop.append(f"  {result.text} = {instruction}")
                return result
        result = self._scopes[-1].computed[instruction] = self.assign(type, lanes, instruction)
        return result

    def call(self, name: str, arguments: Sequence[Value], type: str, lanes: int = 1) -> Value:
        """Call a function from outside the module."""
        result = spell_type(type, lanes)
        if name not in self.module.declarations:
            types = ", ".join(spell_type(argument.type, argument.lanes) for argument in arguments)
            self.module.declarations[name] = f"declare {result} @{name}({types}) nounwind"
        if type == "void":
            self.call_own(name, arguments)
            return self.undefined(type, 1)
        return self.assign(type, lanes, f"call {result} @{name}({', '.join(map(str, arguments))})")

    def call_own(self, name: str, arguments: Sequence[Value]) -> None:
        """Call a function that has no result."""
        self.write(f"call void @{name}({', '.join(map(str, arguments))})")

    @contextlib.contextmanager
    def only_if(self, condition: Value) -> Iterator[None]:
        """Make what is written inside the block conditional."""
        then = self._fresh("then")
        after = self._fresh("after")
        self.write(f"br {condition}, label %{then}, label %{after}")
        self._start(then)
        with self._scope():
            yield
        self.write(f"br label %{after}")
        self._start(after)

    def update_if(self, condition: Value, old: Sequence[Value], update: Callable[[], Sequence[Value]]) -> list[Value]:
        """What `update` computes if the condition holds, and otherwise `old`."""
        skipped = self._block
        with self.only_if(condition):
            new = update()
            taken = self._block
        return [self.assign(a.type, a.lanes, _phi(a, skipped, b, taken)) for a, b in zip(old, new)]

    def loop(
        self,
        start: Value | int,
        stop: Value | int,
        body: Callable[[Value, list[Value]], Sequence[Value] | None],
        carried: Sequence[Value] = (),
        step: int = 1,
    ) -> list[Value]:
        """Call `body(index, carried)` once to write a loop. It returns the values for the next iteration."""
        first, last = (self.constant(n) if isinstance(n, int) else n for n in (start, stop))
        if isinstance(start, int) and isinstance(stop, int):
            if stop <= start + step:
                return list(carried) if stop <= start else list(body(first, list(carried)) or ())
            return self._repeat(first, last, step, body, carried)
        return self.update_if(first < last, carried, lambda: self._repeat(first, last, step, body, carried))

    def _repeat(
        self,
        start: Value,
        stop: Value,
        step: int,
        body: Callable[[Value, list[Value]], Sequence[Value] | None],
        carried: Sequence[Value],
    ) -> list[Value]:
        before = self._block
        head = self._fresh("loop")
        after = self._fresh("after")
        before_loop = self._gap()
        self.write(f"br label %{head}")
        self._start(head)
        phis = self._gap()
        initial = [start, *carried]
        with self._scope(before_loop):
            index, *current = (self._new_value(value.type, value.lanes, len(self._scopes) - 1) for value in initial)
            results = list(body(index, current) or ())
            following = index.binary("add nsw", step)
            self.write(f"br {following < stop}, label %{head}, label %{after}")
        for phi, old, new in zip([index, *current], initial, [following, *results], strict=True):
            phis.append(f"  {phi.text} = {_phi(old, before, new, self._block)}")
        self._start(after)
        return results

    @contextlib.contextmanager
    def _scope(self, before_loop: list[str] | None = None) -> Iterator[None]:
        self._scopes.append(_Scope(before_loop=before_loop))
        first = len(self._depths)
        yield
        self._scopes.pop()
        # What a loop has computed may be used after it, and then belongs to the scope around it.
        for name in list(itertools.islice(reversed(self._depths), len(self._depths) - first)):
            self._depths[name] = min(self._depths[name], len(self._scopes) - 1)

    def _gap(self) -> list[str]:
        gap: list[str] = []
        self._lines.append(gap)
        return gap

    def _new_value(self, type: str, lanes: int, depth: int) -> Value:
        value = Value(self, type, lanes, f"%{self._fresh('v')}")
        self._depths[value.text] = depth
        return value

    def _fresh(self, prefix: str) -> str:
        self._count += 1
        return f"{prefix}{self._count}"

    def _start(self, block: str) -> None:
        self._lines.append(f"{block}:")
        self._block = block
