"""The program's code where C calls it back: it is guarded, and sees what the program has written."""

import functools
import json
import re
import types

import numpy as np
import pytest
import torch
from support import strict

import thunder

X = torch.ones(3)
CALLERS = {
    "vectorize": lambda f: np.vectorize(f)(np.arange(3)).sum(),
    "apply_along_axis": lambda f: np.apply_along_axis(lambda row: f(row[0]), 1, np.arange(3)[:, None]).sum(),
    "piecewise": lambda f: np.piecewise(np.arange(3.0), [np.ones(3, bool)], [f]).sum(),
    "re.sub": lambda f: float(re.sub(r"\d", lambda found: str(f(int(found[0]))), "2")),
    "json.loads": lambda f: json.loads("2", parse_int=lambda digits: f(int(digits))),
}


@pytest.mark.parametrize("caller", CALLERS.values(), ids=CALLERS)
def test_a_callback_is_traced(caller):
    def make():
        state = {"base": 1.0, "calls": 0}

        def power(exponent):
            state["calls"] += 1
            return state["base"] ** exponent

        def program(x):
            state["base"] *= 2
            return x * caller(power)

        return program, state

    (program, state), (reference, expected) = make(), make()
    jitted = strict(program)
    for _ in range(3):
        torch.testing.assert_close(jitted(X), reference(X))
    assert state == expected


def test_callables_of_numpy_from_outside_run_as_python():
    state, polynomial = {"k": 1.0}, np.poly1d([1.0, 0.0])
    callables = np.vectorize(lambda i: state["k"] * i), np.frompyfunc(lambda i: state["k"] * i, 1, 1), polynomial
    jitted = [thunder.jit(lambda x, f=f: x * float(f(2.0))) for f in callables]
    assert [each(X)[0] for each in jitted] == [2, 2, 2]
    state["k"] = polynomial[1] = 3.0
    assert [each(X)[0] for each in jitted] == [6, 6, 6]


def test_a_class_that_c_would_use_runs_as_python():
    class Encoder(json.JSONEncoder):
        answer = "1"

        def encode(self, value):
            return self.answer

    jitted = thunder.jit(lambda x: x * int(json.dumps(0, cls=Encoder)))
    jitted(X)
    Encoder.answer = "2"
    assert jitted(X)[0] == 2


BASE = 1.0


def places():
    """Ways to write a value, each with a way to read it."""
    entries, holder, tensor, cell = {"base": 1.0}, types.SimpleNamespace(base=1.0), torch.ones(()), 1.0

    class Settings:
        base = 1.0

        def read(self):
            return self.base

    def set_cell():
        nonlocal cell
        cell = 5.0

    def set_global():
        global BASE
        BASE = 5.0

    return {
        "an item": (lambda: entries.update(base=5.0), lambda: entries["base"]),
        "an attribute": (lambda: setattr(holder, "base", 5.0), lambda: holder.base),
        "a class's attribute": (lambda: setattr(Settings, "base", 5.0), Settings().read),
        "a cell": (set_cell, lambda: cell),
        "a global": (set_global, lambda: BASE),
        "a tensor": (lambda: tensor.fill_(5.0), lambda: tensor.item()),
    }


@pytest.mark.parametrize("place", places())
def test_a_cached_function_sees_an_earlier_write(place, monkeypatch):
    monkeypatch.setitem(globals(), "BASE", 1.0)
    write, read = places()[place]
    table = functools.cache(lambda n: torch.ones(n) * read())

    def program(x):
        write()
        return x * table(3)

    jitted = thunder.jit(program)
    assert jitted(X)[0] == 5
    assert "which the call has changed" in str(thunder.explain(jitted))


def test_a_cached_function_that_reads_none_of_the_writes_is_compiled():
    class Model(torch.nn.Module):
        size, calls = 3, 0

        @functools.cache  # noqa: B019
        def table(self):
            return torch.arange(self.size)

        def forward(self, x):
            self.calls += 1
            return x * self.table()

    jitted = strict(Model())
    assert (jitted(X).tolist(), jitted(X).tolist(), jitted.calls) == ([0, 1, 2], [0, 1, 2], 2)


def test_a_custom_operator_sees_an_earlier_write():
    state = {"k": 1.0}

    @torch.library.custom_op("callbacks::scaled", mutates_args=())
    def scaled(x: torch.Tensor) -> torch.Tensor:
        return x * state["k"]

    scaled.register_fake(torch.empty_like)

    def program(x, operator):
        state["k"] += 1
        return operator(x)

    operators = scaled, torch.ops.callbacks.scaled, torch.ops.callbacks.scaled.default
    assert [thunder.jit(program)(X, operator)[0] for operator in operators] == [2, 3, 4]
    assert strict(lambda x: scaled(x + 1))(X)[0] == 8
