"""The transforms of `torch.func` compile whole, nested in any order, and give eager's results and gradients."""

import itertools

import pytest
import torch
import torch.autograd.forward_ad as forward_ad
import torch.nn.functional as F
from support import assert_like_eager, leaf, names, runners, strict
from torch import nn
from torch.func import functional_call, grad, grad_and_value, hessian, jacfwd, jacrev, jvp, vjp, vmap

import thunder
from thunder_core import BatchingRule, FallbackError, ForwardRule, Tag, TensorProxy, hookimpl
from thunder_core.plugins import registry
from thunder_prims import prims


def assert_expanded(jitted):
    """The transforms have become ordinary lines, and none of those needed PyTorch's own transform."""
    expanded = next(trace for trace in thunder.last_traces(jitted) if trace.provenance == "function_transforms")
    leaves = [leaf for line in expanded.body for leaf in line.leaves()]
    assert [leaf.sym.name for leaf in leaves if leaf.sym.module == "func" or Tag.OPAQUE in leaf.tags] == []


def net():
    return nn.Sequential(nn.Linear(4, 8), nn.ReLU(inplace=True), nn.RMSNorm(8), nn.Linear(8, 3), nn.Tanh())


# Each makes a function of a vector and a weight into another such function.
TRANSFORMS = {
    "grad": lambda f: grad(lambda x, w: f(x, w).square().sum()),
    "vjp": lambda f: lambda x, w: (lambda y, pull: pull(y.cos())[0])(*vjp(f, x, w)),
    "jvp": lambda f: lambda x, w: jvp(lambda x: f(x, w), (x,), (x.cos(),))[1],
    "vmap": lambda f: lambda x, w: vmap(f, (1, None), 1)(torch.stack([x, x.sin()], 1), w).prod(1),
    "jacrev": lambda f: lambda x, w: jacrev(f)(x, w).sin().sum(0),
    "jacfwd": lambda f: lambda x, w: jacfwd(f)(x, w).sin().sum(0),
}
NESTINGS = [
    pytest.param(order, id="-".join(order), marks=pytest.mark.sweep if len(order) > 2 and number % 40 else ())
    for depth in (1, 2, 3)
    for number, order in enumerate(itertools.product(TRANSFORMS, repeat=depth))
]


@pytest.mark.parametrize("order", NESTINGS)
def test_nested_in_any_order(order):
    def function(x, w):
        return torch.sigmoid(w @ x) * x.softmax(0)

    for name in reversed(order):
        function = TRANSFORMS[name](function)
    x, w = leaf(3, dtype=torch.float64), leaf(3, 3, dtype=torch.float64)
    assert_expanded(assert_like_eager(function, x, w, executors=[]))


def test_per_sample_gradients_fuse_and_leave_the_module_alone():
    model = net()
    weights = {name: p.detach() for name, p in model.named_parameters()}

    def loss(weights, x, target):
        return F.cross_entropy(functional_call(model, weights, (x[None],)), target[None])

    function = vmap(grad_and_value(loss), in_dims=(None, 0, 0))
    jitted = strict(function)
    for count in (5, 6, 7):
        x, target = torch.randn(count, 4), torch.randint(3, (count,))
        torch.testing.assert_close(jitted(weights, x, target), function(weights, x, target))
    assert_expanded(jitted)
    assert thunder.cache_misses(jitted) == 2
    assert "cpu" in runners(thunder.last_traces(jitted)[-1])
    assert thunder.last_epilogue_traces(jitted) == []


def test_per_sample_gradients_of_images_and_tokens():
    images = nn.Sequential(nn.Conv2d(2, 4, 3), nn.GroupNorm(2, 4), nn.ReLU(), nn.MaxPool2d(2), nn.Flatten())
    tokens = nn.Sequential(nn.Embedding(9, 8, padding_idx=0), nn.TransformerEncoderLayer(8, 2, 16, 0, batch_first=True))
    for model, x in ((images, torch.randn(3, 1, 2, 8, 8)), (tokens, torch.randint(9, (3, 1, 5)))):
        loss = lambda weights, x: functional_call(model, weights, (x,)).sin().sum()  # noqa: B023, E731
        weights = {name: p.detach() for name, p in model.named_parameters()}
        assert_like_eager(vmap(grad(loss), (None, 0)), weights, x, tolerance=1e-3)


def test_an_ensemble():
    models = [nn.Sequential(nn.Conv1d(2, 4, 2), nn.Linear(2, 3), nn.ReLU()) for _ in range(3)]
    weights, _ = torch.func.stack_module_state(models)
    ensemble = vmap(lambda weights, x: functional_call(models[0], weights, (x,)), (0, None))
    assert_expanded(assert_like_eager(ensemble, weights, leaf(5, 2, 3)))


def test_the_gradient_of_an_inner_step_reaches_the_parameters():
    class Adapted(nn.Module):
        def __init__(self):
            super().__init__()
            self.net = net()

        def forward(self, support, query):
            def loss(weights, x):
                return functional_call(self.net, weights, (x,)).square().mean()

            def task(support, query):
                weights = dict(self.net.named_parameters())
                steps = grad(loss)(weights, support)
                return loss({name: weights[name] - 0.1 * steps[name] for name in weights}, query)

            return vmap(task)(support, query).mean()

    assert_like_eager(Adapted(), torch.randn(3, 5, 4), torch.randn(3, 2, 4), tolerance=1e-4, executors=[])


def pair(x, y):
    return {"product": x * y.sum(), "rest": (x.exp(), y)}


OPTIONS = {
    "axes": lambda x, y: vmap(lambda a, b: (a * b, a.cos()), in_dims=(-1, 1), out_dims=(1, 0))(x, y),
    "shared result": lambda x, y: vmap(lambda a: (a + 1, y * 2, y.sin()), out_dims=(1, 0, None))(x),
    "chunks": lambda x, y: vmap(torch.dot, chunk_size=2)(x, y),
    "keywords": lambda x, y: vmap(lambda a, scale: a * scale)(x, scale=y[0]),
    "argnums": lambda x, y: grad(lambda a, b: ((a * b).sum(), a + 1), argnums=(0, 1), has_aux=True)(x, y),
    "unused": lambda x, y: grad(lambda a, b: b.sum())(x, y),
    "jacrev of a tree": lambda x, y: jacrev(pair, argnums=(0, 1), chunk_size=20)(x, y),
    "jacfwd of a tree": lambda x, y: jacfwd(pair, argnums=(0, 1))(x, y),
    "jacfwd with aux": lambda x, y: jacfwd(lambda a: (a.sin(), a.cos()), has_aux=True)(x),
    "hessian": lambda x, y: vmap(hessian(lambda a, b: (a * b).logsumexp(0)))(x, y),
    "pulled twice": lambda x, y: (lambda _, pull: (pull(x), pull(y)))(*vjp(torch.mul, x, y)),
    "kinks": lambda x, y: vmap(lambda a: (a * 0).relu().sum() + (a * 0).norm() + (a * 0).max(0)[0])(x),
    "tangents at kinks": lambda x, y: jvp(lambda a: a.relu().sum() + a.clamp(min=0).sum(), (x * 0,), (y,)),
    "indexed by samples": lambda x, y: vmap(lambda a, i: a[i] + y[i, i])(x, torch.tensor([2, 0, -1])),
    "sizes from data": lambda x, y: vmap(lambda a: torch.linalg.lstsq(y.T, a[:, None]).solution * 2)(x),
    "writes": lambda x, y: vmap(grad(lambda a: (a * 2).mul_(a).sin_().sum()))(x).add_(y),
    "no_grad inside": lambda x, y: grad(lambda a: (a * torch.no_grad()(torch.sin)(a)).sum())(x),
    "no_grad around": lambda x, y: torch.no_grad()(grad(lambda a: (a * a * y).sum()))(x) * x,
    "tangents under no_grad": lambda x, y: torch.no_grad()(hessian(lambda a: (a.sin() * y).sum()))(x),
    "batched cotangents": lambda x, y: torch.autograd.functional.jacobian(torch.mul, (x, y), True, vectorize=True),
    "plain autograd inside": lambda x, y: vmap(lambda v: torch.autograd.grad(x * y, x, v, create_graph=True))(
        torch.ones(2, 3, 4)
    ),
}


@pytest.mark.parametrize("name", OPTIONS)
def test_options(name):
    if name == "indexed by samples" and torch.__version__ < "2.11":
        pytest.skip("eager cannot index by a sample")
    assert_like_eager(OPTIONS[name], leaf(3, 4), leaf(3, 4), executors=[])


@pytest.mark.parametrize("order", [("vmap",), ("jvp",), ("vmap", "grad"), ("jacfwd", "grad"), ("grad", "vmap")])
def test_an_operator_without_a_rule_is_transformed_by_pytorch(order):
    def function(x, w):
        return torch.linalg.solve(w + 4 * torch.eye(3), x).cumprod(0)

    for name in reversed(order):
        function = TRANSFORMS[name](function)
    jitted = assert_like_eager(function, leaf(3, dtype=torch.float64), leaf(3, 3, dtype=torch.float64), executors=[])
    assert any(name.endswith(("_vmap", "_jvp", "_vjp")) for name in names(thunder.last_traces(jitted)[1]))


def test_dual_numbers():
    model = net()

    def function(x, direction):
        with forward_ad.dual_level():
            dual = forward_ad.make_dual(x, direction)
            y = model(dual)
            (slope,) = torch.autograd.grad(y.sum(), dual, create_graph=True)
            primal, tangent = forward_ad.unpack_dual(y)
            (back,) = torch.autograd.grad(tangent.sum(), dual, create_graph=True)
            assert forward_ad.unpack_dual(primal * 2).tangent is None
            return primal * 1, tangent, back * 1, forward_ad.unpack_dual(slope).tangent

    assert_expanded(assert_like_eager(function, leaf(5, 4), leaf(5, 4), tolerance=1e-4, executors=[]))


class Cube(torch.autograd.Function):
    generate_vmap_rule = True

    @staticmethod
    def forward(x, scale):
        return x**3 * scale

    @staticmethod
    def setup_context(ctx, inputs, output):
        ctx.save_for_backward(*inputs)
        ctx.save_for_forward(*inputs)

    @staticmethod
    def jvp(ctx, of_x, of_scale):
        x, scale = ctx.saved_tensors
        return of_x * x.sin() * scale + of_scale * 2

    @staticmethod
    def backward(ctx, grad):
        x, scale = ctx.saved_tensors
        return grad * x * scale, grad * x  # not the derivative, so that a test sees whether it ran


@pytest.mark.parametrize("order", [*zip(TRANSFORMS), *itertools.permutations(("vmap", "grad", "jvp"), 2)], ids="-".join)
def test_a_custom_function_keeps_its_backward_and_its_jvp(order):
    function = Cube.apply
    for name in reversed(order):
        function = TRANSFORMS[name](function)
    assert_like_eager(function, leaf(3), leaf(3), executors=[])


def test_a_custom_function_in_a_dual_level():
    class Exp(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            ctx.result = x.exp()
            return ctx.result.clone()

        @staticmethod
        def jvp(ctx, tangent):
            return tangent * ctx.result * 5

    def function(x):
        with forward_ad.dual_level():
            return forward_ad.unpack_dual(Exp.apply(forward_ad.make_dual(x, x.cos())).sin()).tangent

    assert_like_eager(function, torch.randn(3))


def test_a_plugin_contributes_rules_and_a_primitive_without_any_is_looped_over():
    def twice(name):
        meta = lambda a: TensorProxy(like=a)  # noqa: E731
        return prims.make_prim(name, name, meta=meta, python_impl=lambda a: a * 2)

    ruled, plain = twice("ruled"), twice("plain")

    class Plugin:
        @hookimpl
        def thunder_grad_rules(self):
            return [
                BatchingRule(ruled, lambda batch, a: ruled(batch.of(a))),
                ForwardRule(ruled, lambda tangent, out, a: ruled(tangent(a))),
            ]

    registry().register(Plugin(), "rules")
    try:
        x = torch.randn(3, 4)
        jitted = strict(vmap(lambda row: plain(jvp(ruled, (row,), (row.sin(),))[1])))
        torch.testing.assert_close(jitted(x), x.sin() * 4)
        assert {"ruled", "plain_vmap"} <= set(names(thunder.last_traces(jitted)[-1]))
    finally:
        registry().manager.unregister(name="rules")
        registry()._contributions.clear()


def test_randomness():
    def noisy(x, randomness):
        return vmap(lambda row: F.dropout(row, 0.5) + torch.rand(()) + torch.randint(99, ()), randomness=randomness)(x)

    jitted = strict(noisy)
    same, different = (jitted(torch.ones(4, 64), randomness) for randomness in ("same", "different"))
    assert len(same.unique(dim=0)) == 1 and len(same.unique()) == 2
    assert len((different - different.amin(1, keepdim=True)).round().unique(dim=0)) == 4
    assert len(different.amin(1).frac().unique()) == 4 and len(different.amin(1).floor().unique()) > 1


def test_the_gradient_of_attention_sees_the_mask_that_its_dropout_drew():
    def total(value):
        return F.scaled_dot_product_attention(value.detach(), value.detach(), value, dropout_p=0.5).sum()

    values = torch.randn(1, 2, 6, 4).expand(3, 1, 2, 6, 4)
    slopes, totals = strict(vmap(grad_and_value(total), randomness="different"))(values)
    torch.testing.assert_close((slopes * values).flatten(1).sum(1), totals)  # it is linear in the values
    assert len(totals.unique()) == 3


def test_python_can_branch_on_a_result():
    def newton(x):
        loss = lambda x: (x.exp() - 2 * x).sum()  # noqa: E731
        while (slope := grad(loss)(x)).norm() > 1e-3:
            x = x - torch.linalg.solve(hessian(loss)(x), slope)
        return x

    assert_like_eager(newton, torch.tensor([0.5, 0.8]), executors=[])


SHARING = {
    "a write to a sample": lambda x: vmap(lambda row: row.mul_(2).sum())(x),
    "a view as the result": lambda x: vmap(lambda row: row[1:])(x).add_(1),
    "a write to a dual": lambda x: jvp(lambda a: a.mul_(2).sin(), (x,), (torch.ones_like(x),)),
}


@pytest.mark.parametrize("name", SHARING)
def test_memory_is_shared_as_in_eager(name):
    assert_like_eager(SHARING[name], torch.randn(3, 4))


def test_a_returned_view_shares_memory_with_the_argument():
    x = torch.zeros(3, 4)
    strict(vmap(lambda row: row[1:]))(x).fill_(1)
    assert x.sum() == 9


MISTAKES = {
    "randomness": lambda x: vmap(lambda row: row + torch.rand(4))(x),
    "a branch on a sample": lambda x: vmap(lambda row: row if row.sum() > 0 else -row)(x),
    "a batch written to one tensor": lambda x: vmap(lambda row: torch.zeros(4).add_(row))(x),
    "sizes": lambda x: vmap(torch.add)(x, x.T),
    "no scalar": lambda x: grad(torch.sin)(x),
    "a checkpoint": lambda x: grad(
        lambda a: torch.utils.checkpoint.checkpoint(torch.sin, a, use_reentrant=False).sum()
    )(x),
    "an index out of range": lambda x: vmap(lambda row, i: row[i])(x, torch.tensor([0, 4, 1])),
    "under jvp, run in order": lambda x: jvp(lambda a: a.mul_(2)[torch.tensor([7])], (x,), (x.cos(),)),
    "the same, run in order": lambda x: vmap(lambda row, i: row.mul_(2)[i])(x, torch.tensor([0, 4, 1])),
}


@pytest.mark.parametrize("name", MISTAKES)
def test_mistakes_raise_eagers_error_and_leave_no_transform_open(name):
    with pytest.raises((RuntimeError, ValueError, IndexError)) as expected:
        MISTAKES[name](torch.ones(3, 4))
    with pytest.raises(expected.type) as actual:
        thunder.jit(MISTAKES[name])(torch.ones(3, 4))
    assert str(actual.value) == str(expected.value)
    torch.ones(1).requires_grad_()  # inside a transform this raises
    with forward_ad.dual_level():  # and so does this inside another
        pass


def test_a_pullback_that_outlives_the_call_runs_as_python():
    function = lambda x: vjp(torch.sin, x)[1]  # noqa: E731
    x = torch.randn(3)
    torch.testing.assert_close(thunder.jit(function)(x)(x), function(x)(x))
    with pytest.raises(FallbackError, match="outlives the call"):
        strict(function)(x)


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_gradients_are_taken_whatever_the_callers_mode(mode):
    function = vmap(grad(lambda x: x.sin().sum()))
    x = torch.randn(3, 4)
    with mode():
        gives_zeros = mode is torch.inference_mode and torch.__version__ < "2.11"
        torch.testing.assert_close(strict(function)(x), function(x) if gives_zeros else x.cos())


def test_forces_between_neighbours_that_data_chooses():
    def forces(positions):
        positions.requires_grad_()
        i, j = (torch.cdist(positions.detach(), positions.detach()) < 2).triu(1).nonzero().T
        energy = (positions[i] - positions[j]).norm(dim=-1).neg().exp().sum()
        return torch.autograd.grad(energy, positions, create_graph=True)[0]

    jitted = strict(forces)
    for count in range(12, 24):
        positions = torch.randn(count, 3)
        copy = positions.clone()
        for function, argument in ((jitted, positions), (forces, copy)):
            function(argument).square().sum().backward()
        torch.testing.assert_close(positions.grad, copy.grad, rtol=1e-4, atol=1e-4)
    assert thunder.cache_misses(jitted) <= 3


def test_a_trace_with_transforms_can_be_jitted_again():
    x = torch.randn(3, 4)
    function = vmap(hessian(lambda row: row.sin().prod()))
    torch.testing.assert_close(strict(thunder.trace()(function, x).python_callable())(x), function(x))


def test_a_trace_of_vjp_can_be_jitted_again():
    primals, cotangents = (torch.randn(4),), (torch.randn(4),)
    recorded = thunder.trace()(thunder.core.transforms.vjp(torch.tanh), primals, cotangents)
    _, (found,) = strict(recorded.python_callable())(primals, cotangents)
    torch.testing.assert_close(found, cotangents[0] * (1 - primals[0].tanh() ** 2))
