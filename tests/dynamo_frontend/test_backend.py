"""`torch.compile(backend="thunder")`."""

import functools
import importlib.metadata

import pytest
import torch
from conformance.judging import assert_like_eager
from torch import nn
from torch.utils.checkpoint import checkpoint

import thunder
from thunder_dynamo import ThunderBackend

strict = functools.partial(torch.compile, backend="thunder", options={"fallback": "error"})


@pytest.fixture(autouse=True)
def fresh_dynamo():
    torch.compiler.reset()


def test_it_is_found_by_entry_point():
    assert "thunder" in importlib.metadata.entry_points(group="torch_dynamo_backends").names


def test_training_and_inference():
    def case(compile):
        model = nn.Sequential(nn.Linear(3, 4), nn.BatchNorm1d(4), nn.GELU(), nn.Linear(4, 2))
        compiled = compile(model)
        compiled(torch.randn(5, 3)).square().sum().backward()
        model.eval()
        with torch.no_grad():
            return compiled(torch.randn(5, 3)), [p.grad for p in model.parameters()], model.state_dict()

    assert_like_eager(case, strict)


def test_modes_checkpoints_and_graph_breaks():
    def fn(x, w):
        with torch.no_grad():
            scale = w.sum()
        with torch.autocast("cpu", torch.bfloat16):
            low = x @ x
        y = checkpoint(lambda t: (t * w).sin(), x, use_reentrant=False) * scale
        return (y if y.sum() > 0 else -y), low

    def case(compile):
        w = torch.randn(3, requires_grad=True)
        y, low = compile(fn)(torch.randn(3, 3), w)
        return y, low, torch.autograd.grad(y.sum(), w)

    assert_like_eager(case, strict)


def test_dynamic_shapes_stop_recompiling():
    def fn(x):
        return x.reshape(x.shape[0] * 2, -1).softmax(0) * x.shape[0]

    backend = ThunderBackend(fallback="error")
    compiled = torch.compile(fn, backend=backend, dynamic=True)
    for rows in range(5, 12):
        x = torch.randn(rows, 4)
        torch.testing.assert_close(compiled(x), fn(x))
    (function,) = backend.functions
    assert thunder.cache_misses(function) == 2


def test_options_reach_jit():
    backend = ThunderBackend(executors=())
    torch.compile(lambda x: x.sin() + 1, backend=backend)(torch.ones(3))
    assert "torch.sin" in str(thunder.last_traces(backend.functions[0])[-1]).replace("Tensor.", "")


def test_dynamo_does_not_look_into_a_jitted_function_or_its_backward():
    graphs, layer = [], torch.nn.Linear(3, 3)
    jitted = thunder.jit(torch.nn.Sequential(layer, torch.nn.Tanh()), fallback="error")

    def step(x):
        jitted(x + 1).sum().backward()

    torch.compile(step, backend=lambda graph, inputs: graphs.append(graph) or graph)(torch.ones(3))
    (expected,) = torch.autograd.grad(layer(torch.full((3,), 2.0)).tanh().sum(), layer.bias)
    torch.testing.assert_close(layer.bias.grad, expected)
    assert [[node.name for node in graph.graph.nodes][1:-1] for graph in graphs] == [["add"], ["sum_1"]]
