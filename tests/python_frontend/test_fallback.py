"""What cannot be traced runs as Python, says so, and loses as little as it can."""

import inspect
import sys
import time

import numpy as np
import pytest
import torch
from conformance.judging import assert_like_eager, strict
from support import callees_of
from torch import nn

import thunder
from thunder_core import FallbackWarning
from thunder_python_frontend import SharpEdgeError, SharpEdgeWarning, plugin

GAIN = 2.0


def compiled_parts(function):
    """The names of the callees that ran compiled, under a function that fell back."""
    names = []
    for callee in callees_of(function):
        names += [callee.__qualname__] if thunder.compile_stats(callee).last_traces else []
        names += compiled_parts(callee)
    return sorted(names)


class Timed(nn.Module):
    def __init__(self):
        super().__init__()
        self.inner = nn.LayerNorm(3)

    def forward(self, x):
        self.started = time.time()
        return self.inner(x)


def test_the_layers_around_and_inside_stay_compiled():
    model, x = nn.Sequential(nn.Linear(3, 3), Timed(), nn.GELU()), torch.randn(2, 3)
    f = thunder.jit(model)
    torch.testing.assert_close(f(x), model(x))
    assert compiled_parts(f) == ["GELU", "LayerNorm", "Linear"]


def test_the_error_names_the_cause_and_the_line():
    with pytest.raises(thunder.FallbackError, match=r"(?s)time\.time\(\).*Timed\.forward:  self\.started = "):
        strict(Timed())(torch.ones(3))


def test_the_error_names_a_function_of_an_extension_module():
    with pytest.raises(thunder.FallbackError, match=r"because \S*RandomState\.rand\(\) cannot"):
        strict(lambda x: x * np.random.rand())(torch.ones(3))


def test_the_error_does_not_point_into_thunder():
    layer = nn.Linear(3, 3)
    layer.register_full_backward_pre_hook(lambda module, grads: None)
    with pytest.raises(thunder.FallbackError, match=r"test_fallback\.py:\d+, in .*<lambda>"):
        strict(lambda x: layer(x) + 1)(torch.ones(3, requires_grad=True))


def test_a_backward_hook_of_a_module_is_an_obstacle_only_with_gradients():
    layer, x = nn.Linear(3, 3), torch.ones(3)
    layer.register_full_backward_hook(lambda module, inputs, outputs: None)
    with torch.no_grad():
        torch.testing.assert_close(strict(layer)(x), layer(x))
    with pytest.raises(thunder.FallbackError, match="a module that has a backward hook"):
        strict(layer)(x)


def test_routing_falls_back_only_where_it_happens():
    class Router(nn.Module):
        def __init__(self):
            super().__init__()
            self.experts = nn.ModuleList(nn.Linear(4, 4) for _ in range(4))

        def forward(self, x):
            return torch.stack([self.experts[choice](row) for row, choice in zip(x, x.argmax(1).tolist())])

    model = nn.Sequential(nn.LayerNorm(4), Router()).requires_grad_(False)
    f = thunder.jit(model, executors=())
    for _ in range(14):
        x = torch.randn(3, 4)
        torch.testing.assert_close(f(x), model(x))
    assert {"LayerNorm", "Linear"} <= set(compiled_parts(f))
    assert thunder.cache_misses(f) == 9


def test_one_time_setup_does_not_condemn_a_function():
    state = {}

    def fn(x):
        if not state:
            state["started"] = time.time()
        return x + 1

    f = thunder.jit(fn)
    f(torch.ones(2)), f(torch.ones(2))
    assert thunder.last_traces(f)


def test_an_error_of_the_program_is_its_own():
    f = strict(lambda a, b: a @ b)
    with pytest.raises(RuntimeError, match="cannot be multiplied") as caught:
        f(torch.ones(2, 3), torch.ones(2, 3))
    assert caught.traceback[-1].path.name == "test_fallback.py"


def test_deep_recursion():
    def nest(x, depth):
        return nest(x, depth - 1) if depth else x + 1

    assert thunder.jit(nest)(torch.zeros(()), 700) == 1


@pytest.mark.parametrize("transform", [torch.func.vmap, torch.func.jacrev, torch.func.jacfwd, torch.func.hessian])
def test_torch_func_inside_and_around(transform):
    def case(compile):
        def fn(x):
            return (x.sin() * x).sum()

        around, x = compile(fn), torch.randn(3, 2)
        return around(x), around(x[0]), transform(around)(x), compile(lambda x: transform(fn)(x) * 2)(x)

    assert_like_eager(case, thunder.jit)


def test_a_function_mode_sees_every_operator():
    class Recording(torch.overrides.TorchFunctionMode):
        def __torch_function__(self, function, types, args=(), kwargs=None):
            seen.append(function.__name__)
            return function(*args, **(kwargs or {}))

    f, x, seen = thunder.jit(lambda x: x.sin().cos()), torch.ones(2), []
    f(x)
    with Recording():
        f(x)
    assert seen == ["sin", "cos"]


def test_the_signature_is_kept():
    def fn(x, mask=None): ...

    assert inspect.signature(thunder.jit(fn)) == inspect.signature(fn)


def test_sharp_edges():
    history = []
    with pytest.raises(SharpEdgeError, match="reads the global GAIN"):
        thunder.jit(lambda x: x * GAIN, sharp_edges="error")(torch.ones(2))
    with pytest.warns(SharpEdgeWarning, match="changes"):
        thunder.jit(lambda x: history.append(x), sharp_edges="warn")(torch.ones(2))
    assert thunder.jit(nn.Linear(2, 2), sharp_edges="error")(torch.ones(2)).shape == (2,)


def test_an_unknown_python_runs_eagerly(monkeypatch):
    monkeypatch.setattr(sys, "version_info", (3, 99, 0))
    (frontend,) = plugin.thunder_frontends()
    monkeypatch.undo()
    data = thunder.compile_data(thunder.jit(torch.sin))
    with pytest.warns(FallbackWarning, match="Python 3.11 to 3.14"):
        assert frontend.wrap(torch.sin, None, data) is torch.sin
