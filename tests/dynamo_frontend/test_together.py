"""`torch.compile` inside a jitted function, and `torch.export` around one."""

import pytest
import torch
from support import assert_like_eager, leaf, strict
from torch import nn


def refuse(graph, inputs):
    raise AssertionError("Dynamo has run")


def test_what_a_library_compiles_is_inlined():
    layer, other = nn.Linear(3, 3), nn.Linear(3, 3)
    helper, module = torch.compile(lambda x: x.sin(), backend=refuse), torch.compile(layer, backend=refuse)
    other.compile(backend=refuse)

    def function(x):
        torch._dynamo.mark_dynamic(x, 0)
        torch._dynamo.graph_break()
        return torch.compile(torch.cos, backend=refuse)(torch.compiler.disable(other)(module(helper(x))))

    x = leaf(2, 3)
    torch.testing.assert_close(strict(function)(x), other.forward(layer(x.sin())).cos())
    assert_like_eager(torch.compile(lambda x: x * 2, backend="eager"), x)


class Inner(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer, self.norm = nn.Linear(4, 4), nn.BatchNorm1d(4)

    def forward(self, x):
        return self.hidden(x) * 2

    def hidden(self, x):
        return self.norm(self.layer(x))


class Outer(nn.Module):
    def __init__(self):
        super().__init__()
        self.inner, self.activation = strict(Inner()), strict(lambda x: x.sin())

    def forward(self, x):
        return self.activation(self.inner(x)) + self.inner.hidden(x)


@pytest.mark.parametrize("is_strict", [False, True])
@pytest.mark.parametrize("build", [lambda: strict(Inner()), lambda: strict(Inner(), inplace=True), Outer])
def test_export_records_the_original(build, is_strict):
    if build is Outer and is_strict and torch.__version__ < "2.11":
        pytest.skip("this Dynamo takes a compiled function among an instance's attributes for a method")
    model, x = build().eval(), torch.randn(5, 4)
    expected = model(x)
    program = torch.export.export(model, (x[:3],), strict=is_strict, dynamic_shapes=({0: torch.export.Dim("batch")},))
    torch.testing.assert_close(program.module()(x), expected)
    assert program.state_dict.keys() == model.state_dict().keys() and not program.constants
