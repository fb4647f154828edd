"""Where compiling cannot pay, Thunder stops, and leaves the call to plain Python."""

import itertools

import pytest
import torch
from support import callees_of, leaf, strict
from torch import nn

import thunder
from thunder_core.runtime import budget
from thunder_python_frontend.fallback.payoff import PATIENCE


def rows(x):
    return sum(row.softmax(0).max() for row in x)


@pytest.fixture
def varied(monkeypatch):
    """A function whose every call has missed, and for which no time is too short to count."""
    monkeypatch.setattr(budget, "FREE_SECONDS", 0)
    jitted = thunder.jit(rows)
    for count in range(2, 2 + budget.FREE_COMPILATIONS):
        jitted(torch.ones(count, 3))
    jitted._thunder_compiler._budget.debt = 1e9
    return jitted


def compilations(jitted):
    return len(thunder.compile_stats(jitted).recompilations) + 1


def test_calls_that_never_recur_are_not_compiled(varied):
    for x in (torch.randn(count, 3) for count in range(10, 30)):
        torch.testing.assert_close(varied(x), rows(x))
    assert compilations(varied) == budget.FREE_COMPILATIONS
    assert "would not pay" in str(thunder.explain(varied))


def test_calls_that_settle_down_are_compiled_after_all(varied):
    for _ in range(5):
        varied(torch.ones(20, 3))
    assert (compilations(varied), thunder.cache_hits(varied)) == (budget.FREE_COMPILATIONS + 1, 2)


def test_compiling_goes_on_once_python_has_cost_as_much(varied):
    varied._thunder_compiler._budget.debt = 1e-9
    varied(torch.ones(20, 3))
    varied(torch.ones(21, 3))
    assert compilations(varied) == budget.FREE_COMPILATIONS + 1


def test_routing_is_recognised_at_its_second_outcome():
    def route(x, choices):
        for choice in choices:
            x = x.sin() if choice > 0 else x.cos()
        return x

    jitted, x = thunder.jit(route), torch.randn(3)
    for choices in torch.randn(6, 64):
        torch.testing.assert_close(jitted(x, choices), route(x, choices))
    assert thunder.cache_misses(jitted) == 2 and len(jitted._thunder_compiler.entries) == 1


class Sparse(nn.Module):
    def __init__(self):
        super().__init__()
        self.weight = torch.eye(3).to_sparse()

    def forward(self, x):
        return self.weight @ x


@pytest.mark.parametrize("has_a_gain", [False, True])
def test_a_fallback_stops_looking_only_where_there_is_nothing_to_gain(has_a_gain):
    class Fusible(nn.Module):
        def forward(self, x):
            return (x.sin() * x.cos() + 1).tanh()

    model, x = nn.Sequential(Sparse(), Fusible() if has_a_gain else nn.Tanh()), torch.randn(3, 3)
    jitted = thunder.jit(model)
    for _ in range(3 * PATIENCE):
        torch.testing.assert_close(jitted(x), model(x))
    calls = [thunder.compile_stats(callee).calls for callee in callees_of(jitted)]
    assert calls == [PATIENCE, 3 * PATIENCE if has_a_gain else PATIENCE]


def test_backward_through_returned_states_grows_linearly():
    def work(count):
        jitted = strict(lambda x: list(itertools.accumulate(range(count), lambda s, _: (s * 1.01).tanh(), initial=x)))
        jitted(leaf(20_000))
        traces = [trace for trace in thunder.last_backward_traces(jitted) if trace.provenance == "autodiff"]
        return sum(len(trace.body) for trace in traces)

    assert work(30) <= 10 * work(3)
