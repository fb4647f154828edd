"""Python's `random`. The prologue draws from a copy of the generator, and the epilogue advances the real one.

So a call that misses has drawn nothing, and each number is an argument of the computation.
"""

from __future__ import annotations

import functools
import random
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from thunder_python_frontend.script import Pinned, Variable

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


def _draw(tracing: Tracing, generator: Any, function: Any, args: Any, kwargs: Any) -> tuple[Any, Variable]:
    outside = tracing.outside
    known = outside.known(generator)
    if known is None or type(generator) is not random.Random:
        tracing.refuse("it draws from a generator that is made during the call, or is not a random.Random")
    if known not in tracing.forks:
        forked = tracing.forks[known] = fork(generator)
        outside.register(forked, outside.prologue.unpack("generator", "{1}({0})", known.source, fork), known.path)
        outside.keep_distinct(known)
        tracing.log_write(known.path, "{0}.setstate({1}.getstate())", generator, forked)
    copy = outside.known(tracing.forks[known])
    assert copy is not None
    args, kwargs = tracing.plain((args, kwargs))
    callee = Pinned(function, function.__name__)
    source = outside.prologue.effect("{0}({1}, *{2}, **{3})", callee, copy.source, args, kwargs, hint="draw")
    return function(copy.value, *args, **kwargs), source


def _number(method: Any, tracing: Tracing, generator: Any, /, *args: Any, **kwargs: Any) -> Any:
    return tracing.inputs.add_number(*_draw(tracing, generator, method, args, kwargs), "draw")


def _seed(tracing: Tracing, generator: Any, a: Any = None) -> None:
    if a is None:
        tracing.refuse("it seeds a generator from the system")
    _draw(tracing, generator, random.Random.seed, (a,), {})


def _pick(method: Any, tracing: Tracing, generator: Any, population: Any, /, *args: Any, **kwargs: Any) -> Any:
    """Numbers are drawn as they are. Other items are drawn by index, and each outcome is an entry of its own."""
    items = tracing.as_list(population)
    are_numbers = {type(item) for item in items} in ({int}, {float})
    drawn, source = _draw(
        tracing, generator, method, (items if are_numbers else list(range(len(items))), *args), kwargs
    )

    def item(value: Any, source: Variable) -> Any:
        number = tracing.inputs.add_number(value, source, "draw")
        return number if are_numbers else items[tracing.as_index(number)]

    if type(drawn) is not list:
        return item(drawn, source)
    unpack = tracing.outside.prologue.unpack
    return [item(value, unpack("draw", "{0}[{1}]", source, index)) for index, value in enumerate(drawn)]


def _shuffle(tracing: Tracing, generator: Any, items: Any) -> None:
    for index, item in enumerate(_pick(shuffled, tracing, generator, items)):
        tracing.store_item(item, items, index)


def models() -> dict[Any, Callable[..., Any]]:
    numbers = (getattr(random.Random, name) for name in _NUMBER_METHODS)
    picks = (random.Random.choice, random.Random.choices, random.Random.sample)
    return {
        **{method: functools.partial(_number, method) for method in numbers},
        **{method: functools.partial(_pick, method) for method in picks},
        random.Random.shuffle: _shuffle,
        random.Random.seed: _seed,
    }
