"""Python's `random`. Each draw is a line of the computation, which the call's journal keeps from happening twice.

Tracing draws from a copy of the generator.
"""

from __future__ import annotations

import functools
import random
import types
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from thunder_core.ir.journal import Journal
from thunder_core.runtime.jit import compiler_of
from thunder_python_frontend.fallback import Delegate
from thunder_torch_ops.python_draws import draw_with

if TYPE_CHECKING:
    from thunder_python_frontend.tracer import Tracing

_NUMBER_METHODS = (
    "random", "uniform", "triangular", "randint", "randrange", "getrandbits", "gauss", "normalvariate",
    "lognormvariate", "expovariate", "betavariate", "gammavariate", "paretovariate", "weibullvariate",
)  # fmt: skip


def fork(generator: random.Random) -> random.Random:
    copy = random.Random.__new__(random.Random)
    copy.setstate(generator.getstate())
    return copy


def shuffled(generator: random.Random, items: list[Any]) -> list[Any]:
    items = list(items)
    generator.shuffle(items)
    return items


def _draw(tracing: Tracing, generator: Any, function: Any, args: Any, kwargs: Any) -> Any:
    """The run-time number that `function` draws, or a list of them."""
    known = tracing.outside.known(generator)
    if known is None or type(generator) is not random.Random:
        tracing.refuse("it draws from a generator that is made during the call, or is not a random.Random")
    args, kwargs = tracing.plain((args, kwargs))
    journal = tracing.recorder.examples.journal
    if journal.has_results_ahead:
        example = journal.once(draw_with, function, generator, args, kwargs)
    else:
        if known not in tracing.forks:
            tracing.forks[known] = fork(generator)
        example = draw_with(function, tracing.forks[known], args, kwargs)
    tracing.outside.keep_distinct(known)
    tracing.sharp_edges.setdefault(f"changes {known.path}", tracing.location)
    tracing.draws += 1
    tracing.inputs.has_symbols = True
    tracing.recorder.location = tracing.location
    return tracing.recorder.draw(function, tracing.inputs.add_object(known), args, kwargs, example)


def _number(method: Any, tracing: Tracing, generator: Any, /, *args: Any, **kwargs: Any) -> Any:
    return _draw(tracing, generator, method, args, kwargs)


def _seed(tracing: Tracing, generator: Any, a: Any = None) -> None:
    if a is None:
        tracing.refuse("it seeds a generator from the system")
    _draw(tracing, generator, random.Random.seed, (a,), {})


def _pick(method: Any, tracing: Tracing, generator: Any, population: Any, /, *args: Any, **kwargs: Any) -> Any:
    """Numbers are drawn as they are. Other items are drawn by index, and each outcome is an entry of its own."""
    items = tracing.as_list(population)
    drawn = _draw(tracing, generator, method, (_population(items), *args), kwargs)
    return _picked(items, drawn, tracing.as_index)


def _are_numbers(items: list[Any]) -> bool:
    return {type(item) for item in items} in ({int}, {float})


def _population(items: list[Any]) -> list[Any]:
    return items if _are_numbers(items) else list(range(len(items)))


def _picked(items: list[Any], drawn: Any, as_index: Callable[[Any], int]) -> Any:
    if _are_numbers(items):
        return drawn
    return [items[as_index(number)] for number in drawn] if type(drawn) is list else items[as_index(drawn)]


def _shuffle(tracing: Tracing, generator: Any, items: Any) -> None:
    for index, item in enumerate(_pick(shuffled, tracing, generator, items)):
        tracing.store_item(item, items, index)


_NUMBERS = tuple(getattr(random.Random, name) for name in _NUMBER_METHODS)
_PICKS = (random.Random.choice, random.Random.choices, random.Random.sample)


def models() -> dict[Any, Callable[..., Any]]:
    return {
        **{method: functools.partial(_number, method) for method in _NUMBERS},
        **{method: functools.partial(_pick, method) for method in _PICKS},
        random.Random.shuffle: _shuffle,
        random.Random.seed: _seed,
    }


class Replay(Delegate):
    """Runs a call again as Python, and gives it the numbers that it has drawn already."""

    def __init__(self, journal: Journal) -> None:
        super().__init__(lambda callee: callee)
        self._journal = journal

    def prepare_call(self, function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Callable[[], Any]:
        if not self._journal.has_results_ahead:
            return functools.partial(function, *args, **kwargs)
        is_bound = type(function) in (types.MethodType, types.BuiltinFunctionType)
        if is_bound and type(function.__self__) is random.Random:
            method = getattr(random.Random, function.__name__, None)
            return functools.partial(self._drawn, method, function, *args, **kwargs)
        compiler = compiler_of(function) if type(function) is types.FunctionType else None
        return self._as_python(function if compiler is None else compiler.data.fn, args, kwargs)

    def _drawn(self, method: Any, bound: Any, /, *args: Any, **kwargs: Any) -> Any:
        once = functools.partial(self._journal.once, draw_with)
        generator = bound.__self__
        if method in _NUMBERS or method is random.Random.seed:
            return once(method, generator, args, kwargs)
        if method not in (*_PICKS, random.Random.shuffle):
            return bound(*args, **kwargs)
        items = list(args[0])
        drawn = once(method if method in _PICKS else shuffled, generator, (_population(items), *args[1:]), kwargs)
        if method in _PICKS:
            return _picked(items, drawn, int)
        for index, item in enumerate(_picked(items, drawn, int)):
            args[0][index] = item
        return None
