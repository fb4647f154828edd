"""Handlers for Python's `random`. Tracing draws from a copy of the generator.

Each draw is a line of the computation, which the call's journal keeps from happening twice.
"""

from __future__ import annotations

import functools
import random
from collections.abc import Callable, Sequence
from typing import Any

from thunder_python_frontend.handlers import Handlers
from thunder_python_frontend.recording.python_draws import draw_with
from thunder_python_frontend.semantics import operators
from thunder_python_frontend.semantics.plain_values import plain
from thunder_python_frontend.state.tracing import TracingState

_NUMBER_METHODS = (
    "random", "uniform", "triangular", "randint", "randrange", "getrandbits", "gauss", "normalvariate",
    "lognormvariate", "expovariate", "betavariate", "gammavariate", "paretovariate", "weibullvariate",
)  # fmt: skip


def _copy_of(generator: random.Random) -> random.Random:
    copy = random.Random.__new__(random.Random)
    copy.setstate(generator.getstate())
    return copy


def shuffled(generator: random.Random, items: list[Any]) -> list[Any]:
    """Give a shuffled copy of a list."""
    items = list(items)
    generator.shuffle(items)
    return items


def _draw(
    state: TracingState, generator: Any, function: Callable[..., Any], args: Sequence[Any], kwargs: dict[str, Any]
) -> Any:
    """The run-time number that `function` draws, or a list of them."""
    external = state.externals.find(generator)
    if external is None or type(generator) is not random.Random:
        state.fall_back("it draws from a generator that is made during the call, or is not a random.Random")
    args, kwargs = plain(state, (args, kwargs))
    journal = state.recorder.examples.journal
    if journal.has_results_ahead:
        example = journal.once(draw_with, function, generator, args, kwargs)
    else:
        copies = state.effects.generator_copies
        if external not in copies:
            copies[external] = _copy_of(generator)
        example = draw_with(function, copies[external], args, kwargs)
    state.externals.keep_distinct(external)
    state.effects.note_draw(external)
    state.inputs.has_symbols = True
    state.recorder.location = state.cursor.location_with_module()
    return state.recorder.draw(function, state.inputs.add_object(external), args, kwargs, example)


def _number(method: Any, state: TracingState, generator: Any, /, *args: Any, **kwargs: Any) -> Any:
    return _draw(state, generator, method, args, kwargs)


def _seed(state: TracingState, generator: Any, a: Any = None) -> None:
    if a is None:
        state.fall_back("it seeds a generator from the system")
    _draw(state, generator, random.Random.seed, (a,), {})


def _pick(method: Any, state: TracingState, generator: Any, population: Any, /, *args: Any, **kwargs: Any) -> Any:
    """Numbers are drawn as they are. Other items are drawn by index, and each outcome is an entry of its own."""
    items = operators.as_list(state, population)
    drawn = _draw(state, generator, method, (population_of(items), *args), kwargs)
    return picked(items, drawn, functools.partial(operators.as_index, state))


def _are_numbers(items: list[Any]) -> bool:
    return {type(item) for item in items} in ({int}, {float})


def population_of(items: list[Any]) -> list[Any]:
    """Give what a pick draws from: the items if they are numbers, and otherwise their indices."""
    return items if _are_numbers(items) else list(range(len(items)))


def picked(items: list[Any], drawn: Any, as_index: Callable[[Any], int]) -> Any:
    """Give the item or items that a draw from `population_of(items)` stands for."""
    if _are_numbers(items):
        return drawn
    return [items[as_index(number)] for number in drawn] if type(drawn) is list else items[as_index(drawn)]


def _shuffle(state: TracingState, generator: Any, items: Any) -> None:
    for index, item in enumerate(_pick(shuffled, state, generator, items)):
        operators.store_item(state, item, items, index)


NUMBER_DRAWS = tuple(getattr(random.Random, name) for name in _NUMBER_METHODS)
PICKS = (random.Random.choice, random.Random.choices, random.Random.sample)


def handlers() -> Handlers:
    """Give the handlers of this module."""
    return {
        **{method: functools.partial(_number, method) for method in NUMBER_DRAWS},
        **{method: functools.partial(_pick, method) for method in PICKS},
        random.Random.shuffle: _shuffle,
        random.Random.seed: _seed,
    }
