"""Symbolic sizes: integer polynomials that carry an example value.

The example decides every comparison, and the comparison is then *assumed*: the compiled program checks it on each
call. `Size` is no subclass of `int`, because `range(n)` and `[0] * n` would read such an object with no hook called.
"""

from __future__ import annotations

import math
import operator
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, TypeAlias

import attrs

from thunder_core.ir.context import active_builder

if TYPE_CHECKING:
    from thunder_core.ir.proxies import IntegerProxy

__all__ = [
    "Atom", "Condition", "Expression", "Int", "example", "known_at_least", "known_equal", "known_same_shape",
    "size_max", "size_min", "substitute", "variables_in",
]  # fmt: skip

Int: TypeAlias = "int | Size"
"""A size: a plain `int`, or a symbolic one."""


class Expression:
    """A Python expression over a trace's integer variables, which prints in place."""

    __slots__ = ("text", "variables")
    text: str
    variables: tuple[IntegerProxy, ...]

    def __repr__(self) -> str:
        return self.text


class Condition(Expression):
    """An expression that is true or false, such as `s0 >= 2`."""

    __slots__ = ()

    def __init__(self, text: str, variables: Iterable[IntegerProxy]) -> None:
        self.text = text
        self.variables = tuple(variables)


@attrs.frozen(order=True, cache_hash=True)
class Atom:
    """A factor that polynomial arithmetic cannot look into: a variable, or `//`, `%`, `min` or `max` of two sizes."""

    text: str
    example: int = attrs.field(eq=False, order=False)
    minimum: int | None = attrs.field(eq=False, order=False)
    variables: tuple[IntegerProxy, ...] = attrs.field(eq=False, order=False)
    operation: str | None = attrs.field(default=None, eq=False, order=False)
    operands: tuple[Int, ...] = attrs.field(default=(), eq=False, order=False)


Terms: TypeAlias = dict[tuple[Atom, ...], int]  # a sorted product of atoms, and its coefficient


def _arithmetic(integer: Callable[[Int, Int], Int] | None, name: str, reflected: bool = False) -> Any:
    def method(self: Size, other: Any) -> Any:
        other = other.as_size() if hasattr(type(other), "as_size") else other
        left, right = (other, self) if reflected else (self, other)
        if integer in _POLYNOMIAL and isinstance(other, (int, Size)):
            return self._remembered(integer, reflected, other)
        if integer is not None and isinstance(other, (int, Size)):
            return integer(left, right)
        if isinstance(other, (int, float, Size)):
            builder = active_builder.get()
            if builder is None:
                return getattr(operator, name)(example(left), example(right))
            return builder.compute_number(name, left, right)
        return NotImplemented

    return method


def _comparison(symbol: str) -> Any:
    def method(self: Size, other: Any) -> Any:
        other = other.as_size() if hasattr(type(other), "as_size") else other
        if isinstance(other, float):
            return _COMPARISONS[symbol](int(self), other)
        return _decide(self, symbol, other) if isinstance(other, (int, Size)) else NotImplemented

    return method


def _add(a: Int, b: Int, sign: int = 1) -> Int:
    terms = dict(terms_of(a))
    for product, coefficient in terms_of(b).items():
        terms[product] = terms.get(product, 0) + sign * coefficient
    return from_terms(terms)


def _subtract(a: Int, b: Int) -> Int:
    return _add(a, b, -1)


def _multiply(a: Int, b: Int) -> Int:
    terms: Terms = {}
    for left, left_coefficient in terms_of(a).items():
        for right, right_coefficient in terms_of(b).items():
            product = tuple(sorted(left + right))
            terms[product] = terms.get(product, 0) + left_coefficient * right_coefficient
    return from_terms(terms)


_POLYNOMIAL = (_add, _subtract, _multiply)  # the operations that assume nothing


def _floor_divide(a: Int, b: Int) -> Int:
    if b == 0:
        raise ZeroDivisionError("integer division or modulo by zero")
    quotient = exact_quotient(a, b)
    if quotient is not None:
        return quotient
    lowest = minimum(a)
    bound = None
    if lowest is not None and lowest >= 0 and known_at_least(b, 1):
        bound = lowest // b if isinstance(b, int) else 0
    return _opaque("//", a, b, example(a) // example(b), bound)


def _modulo(a: Int, b: Int) -> Int:
    if b == 0:
        raise ZeroDivisionError("integer division or modulo by zero")
    if exact_quotient(a, b) is not None:
        return 0
    return _opaque("%", a, b, example(a) % example(b), 0 if known_at_least(b, 1) else None)


class Size(Expression):
    """An integer known only at run time. Arithmetic that cancels every variable gives a plain `int`."""

    __slots__ = ("_results", "example", "terms")

    def __init__(self, terms: Terms) -> None:
        self.terms = dict(sorted(terms.items(), key=lambda term: (-len(term[0]), term[0])))
        self.example: int = sum(c * math.prod(atom.example for atom in product) for product, c in terms.items())
        self.variables = tuple({v.name: v for product in self.terms for a in product for v in a.variables}.values())
        self.text = " + ".join(_term_text(*term) for term in self.terms.items()).replace("+ -", "- ")
        self._results: dict[tuple[Any, ...], tuple[Int, Int]] = {}

    def __reduce__(self) -> tuple[Any, ...]:
        return Size, (self.terms,)

    def _remembered(self, operation: Any, reflected: bool, other: Int) -> Int:
        """The result of an operation, computed once: each layer of a model asks for the same strides."""
        key = (operation, reflected, other) if isinstance(other, int) else (operation, reflected, id(other), Size)
        if (known := self._results.get(key)) is None:
            result = operation(other, self) if reflected else operation(self, other)
            is_self = isinstance(result, Size) and result.text == self.text
            known = self._results[key] = self if is_self else result, other  # `other` must keep its id
        return known[0]

    @staticmethod
    def of(variable: IntegerProxy) -> Size:
        return Size({(Atom(variable.name, variable.value, variable.minimum, (variable,)),): 1})

    __add__ = _arithmetic(_add, "add")
    __radd__ = _arithmetic(_add, "add", True)
    __sub__ = _arithmetic(_subtract, "sub")
    __rsub__ = _arithmetic(_subtract, "sub", True)
    __mul__ = _arithmetic(_multiply, "mul")
    __rmul__ = _arithmetic(_multiply, "mul", True)
    __floordiv__ = _arithmetic(_floor_divide, "floordiv")
    __rfloordiv__ = _arithmetic(_floor_divide, "floordiv", True)
    __mod__ = _arithmetic(_modulo, "mod")
    __rmod__ = _arithmetic(_modulo, "mod", True)
    __truediv__ = _arithmetic(None, "truediv")
    __rtruediv__ = _arithmetic(None, "truediv", True)
    __eq__ = _comparison("==")
    __ne__ = _comparison("!=")
    __lt__ = _comparison("<")
    __le__ = _comparison("<=")
    __gt__ = _comparison(">")
    __ge__ = _comparison(">=")

    def __pow__(self, exponent: Any) -> Any:
        if isinstance(exponent, float):
            return _arithmetic(None, "pow")(self, exponent)
        if not isinstance(exponent, (int, Size)):
            return NotImplemented
        return math.prod([self] * exponent) if exponent >= 0 else self ** float(exponent)

    def __rpow__(self, base: Any) -> Any:
        if isinstance(base, float):
            return _arithmetic(None, "pow", True)(self, base)
        return base ** int(self) if isinstance(base, int) else NotImplemented

    def __neg__(self) -> Int:
        return _multiply(self, -1)

    def __pos__(self) -> Size:
        return self

    def __abs__(self) -> Int:
        return self if self >= 0 else -self

    def __bool__(self) -> bool:
        return _decide(self, "!=", 0)

    def __index__(self) -> int:
        _decide(self, "==", self.example)
        return self.example

    def __float__(self) -> float:
        return float(self.__index__())

    def __hash__(self) -> int:
        return hash(self.__index__())


def _term_text(product: tuple[Atom, ...], coefficient: int) -> str:
    factors = " * ".join(atom.text for atom in product)
    if not product or abs(coefficient) != 1:
        return f"{coefficient} * {factors}" if product else str(coefficient)
    return factors if coefficient == 1 else f"-{factors}"


def terms_of(size: Int) -> Terms:
    """A size's coefficients, by the atoms that each multiplies."""
    return size.terms if isinstance(size, Size) else {(): int(size)}


def from_terms(terms: Terms) -> Int:
    """The size with these terms. It is a plain `int` if no variable is left."""
    terms = {product: coefficient for product, coefficient in terms.items() if coefficient}
    return Size(terms) if any(terms) else terms.get((), 0)


def _opaque(operation: str, a: Int, b: Int, value: int, lowest: int | None) -> Size:
    left, right = (str(x) if str(x).isalnum() else f"({x})" for x in (a, b))
    text = f"{operation}({a}, {b})" if operation.isalpha() else f"({left} {operation} {right})"
    return Size({(Atom(text, value, lowest, variables_in((a, b)), operation, (a, b)),): 1})


def exact_quotient(a: Int, b: Int) -> Int | None:
    """`a / b`, if `b` divides `a` as a polynomial."""
    if isinstance(a, int) and isinstance(b, int):
        return None if b == 0 or a % b else a // b
    leading, leading_coefficient = next(iter(terms_of(b).items()))
    quotient: Int = 0
    while not (isinstance(a, int) and a == 0):
        product, coefficient = next(iter(terms_of(a).items()))
        rest = list(product)
        for atom in leading:
            if atom not in rest:
                return None
            rest.remove(atom)
        if leading_coefficient == 0 or coefficient % leading_coefficient:
            return None
        step = from_terms({tuple(rest): coefficient // leading_coefficient})
        quotient = quotient + step
        a = a - step * b
    return quotient


def size_min(a: Int, b: Int) -> Int:
    """The smaller of two sizes, with nothing assumed."""
    if known_at_least(b, a) or known_at_least(a, b):
        return a if known_at_least(b, a) else b
    bounds = [bound for bound in (minimum(a), minimum(b)) if bound is not None]
    return _opaque("min", a, b, min(example(a), example(b)), min(bounds) if len(bounds) == 2 else None)


def size_max(a: Int, b: Int) -> Int:
    """The larger of two sizes, with nothing assumed."""
    if known_at_least(a, b) or known_at_least(b, a):
        return a if known_at_least(a, b) else b
    bounds = [bound for bound in (minimum(a), minimum(b)) if bound is not None]
    return _opaque("max", a, b, max(example(a), example(b)), max(bounds, default=None))


_OPERATIONS: dict[str, Callable[[Int, Int], Int]] = {
    "//": operator.floordiv,
    "%": operator.mod,
    "min": size_min,
    "max": size_max,
}


def substitute(size: Int, values: Mapping[str, Int]) -> Int:
    """`size` with the named variables replaced."""
    if not isinstance(size, Size) or not any(variable.name in values for variable in size.variables):
        return size

    def value(atom: Atom) -> Int:
        if atom.operation:
            return _OPERATIONS[atom.operation](*(substitute(operand, values) for operand in atom.operands))
        return values[atom.text] if atom.text in values else Size({(atom,): 1})

    total: Int = 0
    for product, coefficient in size.terms.items():
        total += math.prod(map(value, product), start=coefficient)
    return total


def example(size: Any) -> Any:
    """A size's value while it was traced. Code that relies on it for more than a heuristic is wrong for other calls."""
    return size.example if isinstance(size, Size) else size


def variables_in(sizes: Iterable[Any]) -> tuple[IntegerProxy, ...]:
    """The variables of some sizes, each once."""
    return tuple({v.name: v for size in sizes if isinstance(size, Expression) for v in size.variables}.values())


def minimum(size: Int) -> int | None:
    """A lower bound that holds on every call, if one is evident."""
    if not isinstance(size, Size):
        return size
    total = 0
    for product, coefficient in size.terms.items():
        bounds = [atom.minimum for atom in product if atom.minimum is not None and atom.minimum >= 0]
        if product and (coefficient < 0 or len(bounds) < len(product)):
            return None
        total += coefficient * math.prod(bounds)
    return total


def _simplified(size: Int) -> Int:
    builder = active_builder.get()
    return size if builder is None else builder.trace.assumptions.simplified(size)


def known_equal(a: Int, b: Int) -> bool:
    """Whether two sizes are equal on every call. It assumes nothing, so executors may ask."""
    if not isinstance(a, Size) and not isinstance(b, Size):
        return a == b
    return a is b or (example(a) == example(b) and (str(a) == str(b) or _known_zero(a - b)))


def _known_zero(difference: Int) -> bool:
    """`difference` is 0 in the example."""
    difference = _simplified(difference)
    builder = active_builder.get()
    if isinstance(difference, int):
        return True
    zeros = () if builder is None else builder.trace.assumptions.unsolved
    return any(isinstance(difference - zero, int) or isinstance(difference + zero, int) for zero in zeros)


def known_at_least(a: Int, b: Int) -> bool:
    """Whether `a >= b` on every call. It assumes nothing."""
    lowest = minimum(_simplified(a - b))
    return lowest is not None and lowest >= 0


def known_same_shape(a: Sequence[Int], b: Sequence[Int]) -> bool:
    """Whether two shapes are equal on every call. It assumes nothing."""
    return len(a) == len(b) and all(map(known_equal, a, b))


_COMPARISONS: dict[str, Callable[[Any, Any], bool]] = {
    "==": operator.eq,
    "!=": operator.ne,
    "<": operator.lt,
    "<=": operator.le,
    ">": operator.gt,
    ">=": operator.ge,
}
_NEGATIONS = {"==": "!=", "!=": "==", "<": ">=", "<=": ">", ">": "<=", ">=": "<"}


def _decide(a: Int, symbol: str, b: Int) -> bool:
    answer = _COMPARISONS[symbol](example(a), example(b))
    builder = active_builder.get()
    if builder is None or a is b:
        return answer
    a = _simplified(a)
    b = _simplified(b)
    fact = symbol if answer else _NEGATIONS[symbol]
    if not _evident(a, fact, b):
        builder.assume(Condition(f"{a} {fact} {b}", variables_in((a, b))), zero=a - b if fact == "==" else None)
    return answer


def _evident(a: Int, fact: str, b: Int) -> bool:
    if isinstance(a - b, int):
        return True
    if fact in ("<", "<="):
        a, b = b, a
    if fact == "!=":
        return known_at_least(a, b + 1) or known_at_least(b, a + 1)
    return fact != "==" and known_at_least(a, b + (fact in ("<", ">")))


@attrs.define
class Assumptions:
    """What a program takes for granted about its integer arguments. All stages of one program share it."""

    conditions: dict[str, Condition] = attrs.Factory(dict)
    replacements: dict[str, Int] = attrs.Factory(dict)
    unsolved: list[Int] = attrs.Factory(list)  # each is 0, but eliminates no variable: `s0 // 2 - 1`
    locations: dict[str, Any] = attrs.Factory(dict)  # the source line that first relied on each of the conditions
    on_data: dict[str, Condition] = attrs.Factory(dict)  # about sizes that only the computation finds out
    _simplest: dict[str, Int] = attrs.field(factory=dict, init=False, repr=False, eq=False)  # by a size's text

    def simplified(self, size: Int) -> Int:
        """A size without the variables that have been eliminated."""
        if not self.replacements or not isinstance(size, Size):
            return size
        if size.text not in self._simplest:
            self._simplest[size.text] = substitute(size, self.replacements)
        return self._simplest[size.text]

    def solve(self, zero: Size) -> None:
        """Eliminate a variable with the equation `zero == 0`, so that equal sizes also look equal."""
        solutions = []
        for product, coefficient in reversed(zero.terms.items()):
            if len(product) == 1 and not product[0].operation:
                name = product[0].text
                value = exact_quotient(from_terms({product: coefficient}) - zero, coefficient)
                if value is not None and all(variable.name != name for variable in variables_in([value])):
                    solutions.append((name, value))
        if solutions:
            # `a = b + 1` keeps sizes evidently positive, where `b = a - 1` does not.
            name, value = min(solutions, key=lambda solution: not known_at_least(solution[1], 2))
            self.replacements = {key: substitute(old, {name: value}) for key, old in self.replacements.items()}
            self.replacements[name] = value
            self._simplest = {}
            self.unsolved = [substitute(old, {name: value}) for old in self.unsolved]
        else:
            self.unsolved.append(zero)
