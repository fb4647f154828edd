import cProfile
import gc
import os
import pstats
import sys
import weakref

import pytest
import torch
from support import callees_of, strict
from torch import nn
from trust.children import Child

import thunder
from thunder_core.testing import claimed_lines

sweep = pytest.mark.sweep


def resident_bytes():
    with open("/proc/self/statm") as file:
        return int(file.read().split()[1]) * os.sysconf("SC_PAGE_SIZE")


def growth(call, count):
    """How many blocks of Python's and bytes of the process the calls add, once a tenth as many have been made."""
    marks = []
    for numbers in (range(count // 10), range(count)):
        for number in numbers:
            call(number)
        gc.collect()
        marks.append((sys.getallocatedblocks(), resident_bytes()))
    return marks[1][0] - marks[0][0], marks[1][1] - marks[0][1]


def growth_of(use, count):
    x, model = torch.randn(64), nn.Sequential(nn.Linear(64, 8), nn.GELU(), nn.LayerNorm(8))
    compiled, state = strict(model), {}

    @strict
    def varied(x, number):
        state["last"] = x * number + 1
        return state["last"] if x[0] > 0 else x.exp()

    @thunder.jit
    def falling_back(x):
        os.times()
        return model(x)

    @strict
    def indexing(x, index):
        return x[index] * 2 + 1

    def raising(number):
        try:
            indexing(x, torch.tensor([number % 2 * 64]))
        except IndexError:
            return

    def compiling(number):
        strict(lambda x: (x * (number + 0.5)).tanh() + 1)(x.detach().requires_grad_()).sum().backward()

    uses = {
        "varied": lambda number: varied(x[number % 60 :], number),
        "training": lambda number: compiled(x).sum().backward(),
        "falling back": lambda number: falling_back(x),
        "raising": raising,
        "compiling": compiling,
    }
    return growth(uses[use], count)


@pytest.mark.parametrize(
    ("use", "count"),
    [
        ("varied", 100_000),
        *(pytest.param(use, 100_000, marks=sweep) for use in ("training", "falling back", "raising")),
    ],
)
def test_memory_is_flat_over_many_calls(use, count):
    blocks, resident = Child(growth_of, use, count).result()
    assert blocks < 1000
    assert resident < 2 << 20  # the smallest allocation on each call would be 3 MB


@sweep
def test_memory_is_nearly_flat_over_many_compilations():
    blocks, resident = Child(growth_of, "compiling", 300).result()
    assert blocks < 10 * 300
    assert resident < 8 << 20


class Net(nn.Module):
    def __init__(self, falls_back):
        super().__init__()
        self.layers = nn.Sequential(*(nn.Sequential(nn.Linear(11, 11), nn.SiLU(), nn.LayerNorm(11)) for _ in range(2)))
        self.falls_back = falls_back

    def forward(self, x):
        if self.falls_back:
            os.times()
        return self.layers(x)


def kernels_of(jitted):
    stats = thunder.compile_stats(jitted)
    traces = (*(stats.last_traces or ())[-1:], *(stats.last_backward_traces or ())[-1:])
    own = [line.sym.python_impl for trace in traces for line in trace.body if line.sym.is_fusion]
    return own + [kernel for callee in callees_of(jitted) for kernel in kernels_of(callee)]


@pytest.mark.parametrize("how", ["wrapped", "in place", "falling back", "after an error"])
def test_a_dropped_module_frees_its_weights_and_kernels(how):
    model = thunder.jit(Net(how == "falling back"), inplace=how == "in place")
    for _ in range(2):
        model(torch.randn(13, 11)).sum().backward()
    references = list(map(weakref.ref, kernels_of(model)))
    assert len(references) >= 2
    references += [weakref.ref(parameter.untyped_storage()) for parameter in model.parameters()]
    if how == "after an error":
        with pytest.raises(RuntimeError, match="shapes"):
            model(torch.randn(3, 5))
    del model
    gc.collect()
    gc.collect()  # a dead entry of a weak table goes in the first, and what it held in the second
    assert [reference() for reference in references if reference()] == []


def test_a_closure_outlives_the_fallback_that_made_it():
    def program(x):
        os.times()
        return lambda y: recursive(x + y, 1)

    closure = thunder.jit(program)(torch.ones(1))
    gc.collect()
    assert closure(2).item() == 4


def test_a_jitted_function_keeps_no_argument_alive():
    jitted = strict(lambda model, x: model(x))
    model, x = Net(False), torch.randn(13, 11)
    for _ in range(3):
        jitted(model, x).sum().backward()
    references = [weakref.ref(value) for value in (x, model, *model.parameters())]
    del model, x
    gc.collect()
    assert [reference() for reference in references if reference()] == []


def check_huge(cache):
    rows, columns = 2**15 + 1, 2**16
    x = torch.zeros(rows, columns, dtype=torch.int8)
    x[0, 1], x[-1, -2], x[-1, 5] = 1, 9, 2

    def run(program, *args):
        jitted = strict(program, cache=cache)
        result = jitted(*args)
        assert claimed_lines(jitted, "cpu")
        return result

    doubled = run(lambda x: x * 2 + 1, x.view(-1))
    assert (doubled[:2].tolist(), doubled[-3:].tolist(), int(doubled.min())) == ([1, 3], [1, 19, 1], 1)
    del doubled
    assert run(lambda x: (x + 1).argmax(), x) == rows * columns - 2
    assert run(lambda x: (x + 1).amax(0), x)[[1, 5, 6, -2]].tolist() == [2, 3, 1, 10]
    assert run(lambda x, i: x[i] * 2 + 1, x.view(-1), torch.tensor([1, rows * columns - 2, -2])).tolist() == [3, 19, 19]
    assert run(lambda x: x[:: rows - 1].flip(0) * 2 + 1, x)[0, -2] == 19
    run(lambda x: x.mul_(2).sub_(1), x)
    assert (x[-1, -3:].tolist(), int(x[0, 1])) == ([-1, 17, -1], 1)


@sweep
@pytest.mark.parametrize("cache", ["constant values", "symbolic values"])
def test_a_tensor_of_more_than_2_to_the_31_elements(cache):
    Child(check_huge, cache).result()


def read_all(views):
    return sum(view * number for number, view in enumerate(views))


def write_all(views):
    for number, view in enumerate(views):
        view.mul_(-1).add_(number)
    return read_all(views)


def write_one(views):
    views[50].add_(1)
    return read_all(views)


@pytest.mark.parametrize("program", [read_all, write_one, write_all])
def test_a_hundred_views_that_overlap_on_some_calls(program):
    jitted = strict(program)
    for step in (3, 8, 1, 9):
        ours, theirs = (torch.arange(1000.0) % 7 for _ in range(2))
        results = [f([base[n * step :][:8] for n in range(100)]) for f, base in ((jitted, ours), (program, theirs))]
        torch.testing.assert_close((results[0], ours), (results[1], theirs), rtol=0, atol=0)
    assert thunder.cache_misses(jitted) == (1 if program is read_all else 2)


def pointwise(x, weight, lines):
    for _ in range(lines // 2):
        x = (x * 0.75).sin()
    return x


def layers(x, weight, lines):
    for _ in range(lines // 4):
        x = x + (x @ weight).tanh() * 0.001
    return x


def views(x, weight, lines):
    x = x * 2
    for _ in range(lines):
        x = x.T
    return x.add_(1)


def writes(x, weight, lines):
    x = x.clone()
    for step in range(lines // 4):
        x[step % 4] = x[(step + 1) % 4] * 0.5 + 1
    return x


def many_results(x, weight, lines):
    return torch.stack([(x * step).sum() for step in range(lines // 2)])


def recurrent(x, weight, lines):
    states = [x]
    for _ in range(lines // 2):
        states.append((states[-1] @ weight).tanh())
    return states


def calls_to_compile(program, lines):
    """Work is counted in calls of functions, which unlike time is the same on every run."""
    x, weight = torch.rand(4, 4, dtype=torch.float64, requires_grad=True), torch.eye(4, dtype=torch.float64)

    def step(function):
        result = function(x, weight, lines)
        result = result[-1] if isinstance(result, list) else result
        return result, torch.autograd.grad(result.sum(), x)

    with cProfile.Profile(builtins=False) as profile:
        actual = step(strict(program))
    torch.testing.assert_close(actual, step(program))
    return pstats.Stats(profile).total_calls


@pytest.mark.parametrize(
    ("program", "short", "long"),
    [
        (recurrent, 40, 200),
        *(
            pytest.param(program, 500, 2500, marks=sweep)
            for program in (pointwise, views, writes, many_results, recurrent)
        ),
        pytest.param(layers, 1000, 20_000, marks=sweep),
    ],
)
def test_compiling_takes_linear_work_and_no_deep_recursion(program, short, long):
    calls_to_compile(program, 8)
    assert calls_to_compile(program, long) / long < 1.25 * calls_to_compile(program, short) / short


@pytest.mark.parametrize("program", [pointwise, layers, writes, many_results])
def test_a_long_region_is_cut_into_several(program, monkeypatch):
    monkeypatch.setattr("thunder_core.fusion.partition.MAX_LINES", 7)
    x, weight = torch.rand(4, 4, requires_grad=True), torch.rand(4, 4)
    jitted = strict(program)
    results = [function(x, weight, 40) for function in (jitted, program)]
    torch.testing.assert_close(*[(result, torch.autograd.grad(result.sum(), x)) for result in results])
    assert sum(line.sym.is_fusion for line in thunder.last_traces(jitted)[-1].body) >= 3


def test_a_write_through_a_long_chain_of_views():
    def program(x):
        view = x
        for _ in range(1101):
            view = view.T
        x.add_(1)
        return view * 2, view

    x = torch.rand(2, 3)
    torch.testing.assert_close(strict(program, executors=())(x.clone()), program(x.clone()))


def test_past_the_limit_of_length_tracing_stops_and_says_why(monkeypatch):
    monkeypatch.setattr("thunder_python_frontend.semantics.tensors.MAX_LINES", 50)

    def endless(x):
        while True:
            x = x + 1

    def on_one_line(x):
        return sum(x + step for step in range(10**9))

    for program in (endless, on_one_line):
        with pytest.raises(thunder.FallbackError, match="longer than 50 lines"):
            strict(program)(torch.ones(1))
    x = torch.rand(4, 4)
    assert torch.equal(thunder.jit(pointwise)(x, None, 60), pointwise(x, None, 60))


def nested(depth, innermost, kind=list):
    for _ in range(depth):
        innermost = kind([innermost])
    return innermost


def innermost_of(value):
    while not isinstance(value, torch.Tensor):
        value = value[0]
    return value


def recursive(x, depth):
    return x if depth == 0 else recursive(x, depth - 1) + 1


DEEP = {
    "calls": lambda x: recursive(x, 700),
    "a list passed in": lambda x, deep=nested(1500, torch.ones(2)): innermost_of(deep) + x,  # noqa: B008
    "a tuple passed in": lambda x, deep=nested(1500, torch.ones(2), tuple): innermost_of(deep) + x,  # noqa: B008
    "a list returned": lambda x: nested(1500, x + 1),
    "a tuple returned": lambda x: nested(300, x + 1, tuple),
    "a long tuple returned": lambda x: nested(700, x + 1, tuple),
    "a chain of lookups": lambda x, deep=nested(300, [torch.ones(2)]): innermost_of(deep) + x,  # noqa: B008
}


@pytest.mark.parametrize("name", DEEP)
def test_deep_nesting_compiles_or_says_why_not(name):
    jitted, x = thunder.jit(DEEP[name], executors=()), torch.ones(2)
    for _ in range(2):
        assert torch.equal(innermost_of(jitted(x)), innermost_of(DEEP[name](x)))
    assert thunder.cache_misses(jitted) == 1
    assert all("nested too deeply" in fallback.reason for fallback in thunder.compile_stats(jitted).fallbacks)
