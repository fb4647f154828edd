"""Tensor subclasses that have `__tensor_flatten__`."""

import gc
import types
import weakref

import pytest
import torch
import torch.nn.functional as F
from conformance.judging import compiles_like_eager, falls_back_like_eager
from support import names, strict
from torch import nn
from torch.utils._pytree import tree_map_only

import thunder

aten = torch.ops.aten
settings = types.SimpleNamespace(gain=1.0)


class Int8(torch.Tensor):
    """Integers and a scale. It rounds the other operand too, which autograd does not see."""

    @staticmethod
    def __new__(cls, codes, scale, offset=0):
        return torch.Tensor._make_wrapper_subclass(cls, codes.shape, codes.stride(), dtype=scale.dtype)

    def __init__(self, codes, scale, offset=0):
        self.codes, self.scale, self.offset = codes, scale, offset

    def __tensor_flatten__(self):
        return ["codes", "scale"], self.offset

    @staticmethod
    def __tensor_unflatten__(members, offset, size, stride):
        return Int8(members["codes"], members["scale"], offset)

    def dequantize(self):
        return (self.codes + self.offset) * self.scale * settings.gain

    @classmethod
    def __torch_dispatch__(cls, func, types, args, kwargs=None):
        if func in (aten.detach.default, aten.t.default):
            return Int8(func(args[0].codes), args[0].scale, args[0].offset)
        plain = [a.dequantize() if isinstance(a, Int8) else (a * 8).round() / 8 for a in args]
        return func(*plain, **(kwargs or {}))


class Pair(torch.Tensor):
    """Two tensors that every operator is applied to."""

    @staticmethod
    def __new__(cls, a, b):
        return torch.Tensor._make_wrapper_subclass(cls, a.shape, a.stride(), dtype=a.dtype)

    def __init__(self, a, b):
        self.a, self.b = a, b

    def __tensor_flatten__(self):
        return ["a", "b"], None

    @staticmethod
    def __tensor_unflatten__(members, context, size, stride):
        return Pair(members["a"], members["b"])

    @classmethod
    def __torch_dispatch__(cls, func, types, args, kwargs=None):
        a, b = (func(*tree_map_only(Pair, side, args), **(kwargs or {})) for side in (lambda t: t.a, lambda t: t.b))
        if func._schema.is_mutable:
            return args[0]
        return Pair(a, b) if isinstance(a, torch.Tensor) else a


def int8(requires_grad=False):
    return nn.Parameter(Int8(torch.randint(-9, 9, (3, 4), dtype=torch.int8), torch.tensor(0.125)), requires_grad)


def pair(*shape):
    return Pair(torch.randn(shape), torch.randn(shape))


@pytest.mark.parametrize("is_trained", [False, True])
def test_gradients_are_those_of_the_outer_tensor(is_trained):
    weight = int8(is_trained)

    def function(x):
        return F.linear(x.sin(), weight).tanh()

    jitted = strict(function)
    for rows in (2, 3, 5, 6):
        x = torch.randn(2, rows, 4, requires_grad=True)
        inputs = [x, weight] if is_trained else [x]
        actual, expected = ((out := f(x), torch.autograd.grad(out.sum(), inputs)) for f in (jitted, function))
        torch.testing.assert_close(actual, expected)
    assert thunder.cache_misses(jitted) == (4 if torch.__version__ < "2.11" else 2)  # its `linear` needs constant sizes


def test_the_dequantization_is_ordinary_lines():
    weight = int8()
    jitted = strict(lambda x: F.linear(x, weight))
    jitted(torch.ones(2, 4))
    trace = thunder.last_traces(jitted)[0]
    assert {"add", "mul", "mm"} <= set(names(trace)) and "weight_codes" in str(trace)
    assert not any(operation.is_opaque for operation in thunder.explain(jitted).forward)


@compiles_like_eager
def test_members_metadata_and_state_are_guarded(compile):
    weight, x = int8(), torch.randn(2, 4)
    jitted = compile(lambda: F.linear(x, weight) + weight.dequantize().sum() * weight.offset)
    results = [jitted()]
    for owner, name, value in (
        (weight, "scale", torch.tensor(2.0)),
        (weight, "offset", 3),
        (weight, "codes", -weight.codes),
    ):
        setattr(owner, name, value)
        results.append(jitted())
    return results


def test_state_that_the_subclass_reads_is_never_stale(monkeypatch):
    weight, x = int8(), torch.randn(2, 4)
    jitted = strict(lambda: F.linear(x, weight))
    for gain in (1.0, 2.0, 3.0):
        monkeypatch.setattr(settings, "gain", gain)
        torch.testing.assert_close(jitted(), F.linear(x, weight))


def test_state_that_the_call_has_changed_reaches_the_subclass(monkeypatch):
    def function():
        settings.gain = 4.0
        return F.linear(x, weight)

    weight, x = int8(), torch.randn(2, 4)
    monkeypatch.setattr(settings, "gain", 1.0)
    torch.testing.assert_close(thunder.jit(function)(), function())


def test_a_subclass_with_side_effects_runs_as_python():
    log = []

    class Logged(Pair):
        @staticmethod
        def __tensor_unflatten__(members, context, size, stride):
            return Logged(members["a"], members["b"])

        @classmethod
        def __torch_dispatch__(cls, func, types, args, kwargs=None):
            log.append(func)
            return super().__torch_dispatch__(func, types, args, kwargs)

    jitted, x = thunder.jit(lambda x: x.sin()), Logged(torch.ones(2), torch.ones(2))
    jitted(x), jitted(x)
    assert log == [aten.sin.default] * 2
    assert "Logged has a side effect" in thunder.explain(jitted).fallbacks[0]


@compiles_like_eager
def test_results_and_gradients_that_are_subclasses(compile):
    def function(x, y):
        z = (x * y.exp()).sin()
        z += x
        return F.relu(z, inplace=True).t(), Pair(z.a, z.b.cos()), z.shape

    x, y = pair(2, 3).requires_grad_(), pair(2, 3).requires_grad_()
    out, made, shape = compile(function)(x, y)
    out.backward(pair(3, 2))
    return [(each.a, each.b, each.requires_grad) for each in (out, made, x.grad, y.grad)], shape


@compiles_like_eager
def test_writes_to_an_argument_and_subclasses_inside_subclasses(compile):
    x = Pair(pair(3), pair(3))
    assert compile(lambda x: x.mul_(2))(x) is x
    out = compile(lambda x: (x + 1).a)(x)
    return x.a.a, x.b.b, out.a, out.b


@compiles_like_eager
def test_a_gradient_of_a_gradient_through_a_frozen_weight(compile):
    class Scaled(Int8):
        @staticmethod
        def __tensor_unflatten__(members, offset, size, stride):
            return Scaled(members["codes"], members["scale"], offset)

        @classmethod
        def __torch_function__(cls, func, types, args=(), kwargs=None):
            if func is F.linear:
                return (args[0] @ args[1].dequantize().T).sigmoid()
            with torch._C.DisableTorchFunctionSubclass():
                return func(*args, **(kwargs or {}))

    weight, x = Scaled(int8().codes, torch.tensor(0.25)), torch.randn(2, 4, requires_grad=True)
    (slope,) = torch.autograd.grad(compile(lambda x: F.linear(x, weight).square())(x).sum(), x, create_graph=True)
    return slope, torch.autograd.grad(slope.square().sum(), x)


def test_a_gradient_of_a_gradient_through_a_tracked_subclass_raises():
    x = pair(3).requires_grad_()
    with pytest.raises(RuntimeError, match="create_graph=True cannot go through a Pair"):
        torch.autograd.grad(strict(lambda x: x.sin())(x), x, pair(3), create_graph=True)


@compiles_like_eager
def test_a_custom_function_that_saves_a_frozen_weight(compile):
    class Product(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x, weight):
            ctx.save_for_backward(weight)
            return F.linear(x, weight)

        @staticmethod
        def backward(ctx, grad):
            return 2 * grad @ ctx.saved_tensors[0], None

    weight, x = int8(), torch.randn(2, 4, requires_grad=True)
    return torch.autograd.grad(compile(lambda x: Product.apply(x, weight))(x).sin().sum(), x)


@falls_back_like_eager
def test_a_subclass_inside_a_transform(compile):
    weight = int8()
    return compile(torch.func.vmap(lambda x: F.linear(x, weight)))(torch.randn(2, 4))


def test_the_cache_holds_no_member_alive():
    jitted, x = strict(lambda x: x.sin()), pair(3)
    jitted(x)
    member = weakref.ref(x.a)
    del x
    gc.collect()
    assert member() is None


def attention(x, net):
    heads = net(x).unflatten(-1, (2, 4)).transpose(1, 2)
    return F.scaled_dot_product_attention(heads, heads, heads).transpose(1, 2).flatten(-2)


JAGGED = {
    "layers": lambda x, net: net(x) + x,
    "joined": lambda x, net: torch.cat([net(x), x], -1).softmax(-1),
    "own sizes": lambda x, net: net(x).view(x.shape[0], x.size(1), 2, 4) * x.shape[0],
    "remade": lambda x, net: torch.nested.nested_tensor_from_jagged(net(x.values()), x.offsets()) * x,
    "attention": attention,
}


@pytest.mark.filterwarnings("ignore:The PyTorch API of nested tensors")
@pytest.mark.parametrize("name", JAGGED)
def test_jagged_batches(name):
    net = nn.Sequential(nn.Linear(8, 8), nn.GELU(), nn.LayerNorm(8)).double()
    jitted = strict(JAGGED[name], executors=())
    for lengths in ((3, 5), (4, 7, 2), (3, 6, 3, 8), (2, 9, 4), (5, 5, 2), (3, 4, 9, 2)):
        rows = [torch.randn(length, 8, dtype=torch.float64) for length in lengths]
        x = torch.nested.nested_tensor(rows, layout=torch.jagged, requires_grad=True)
        results = []
        for function in (jitted, JAGGED[name]):
            out = function(x, net)
            assert out.shape[:2] == x.shape[:2]
            for_x, *for_net = torch.autograd.grad(out.values().sin().sum(), [x, *net.parameters()])
            results.append((out.values(), for_x.values(), for_net))
        torch.testing.assert_close(*results)
    assert thunder.cache_misses(jitted) <= 3
