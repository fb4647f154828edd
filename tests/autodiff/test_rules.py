"""Our rules against finite differences in float64, and against eager where a formula is delicate."""

import pickle

import pytest
import torch
import torch.nn.functional as F
from support import assert_like_eager, leaf, strict

from thunder import prims
from thunder_autodiff import Derivative
from thunder_autodiff.rulebook import contributed_rule
from thunder_autodiff.rules import RULES
from thunder_core import CannotSave, Symbol, Tag
from thunder_torch_ops.ops import norms

INDEX = torch.tensor([2, 0, 2])
GRID = torch.tensor([[0, 2, 1, 1], [2, 2, 0, 1]])
UNARY = """
    abs neg reciprocal sqrt rsqrt exp exp2 expm1 log log2 log10 log1p sin cos tan asin acos atan sinh cosh tanh asinh
    atanh erf erfc erfinv lgamma digamma sigmoid square logit sinc floor
"""
ACTIVATIONS = "relu gelu silu mish softplus elu selu celu leaky_relu hardtanh hardswish logsigmoid softsign glu"
PROGRAMS = {
    **{name: lambda a, b, name=name: getattr(torch, name)(a) * b for name in UNARY.split()},
    **{name: lambda a, b, name=name: getattr(F, name)(3 * a - 3 * b) for name in ACTIVATIONS.split()},
    **{name: getattr(torch, name) for name in ("div", "pow", "atan2", "maximum", "remainder", "logaddexp", "xlogy")},
    "acosh": lambda a, b: (a + 1).acosh(),
    "zeta": lambda a, b: torch.special.zeta(3.0, a),
    "clamp": lambda a, b: a.clamp(b / 2, b),
    "reductions": lambda a, b: a.prod(0) + b.amax(0) + a.std(0) + b.logsumexp(0) + a.max(0).values + b.norm(dim=0),
    "cumsum": lambda a, b: (a * b).cumsum(1),
    "products": lambda a, b: F.linear(a, b, b[:, 0]) @ a @ b[0] + torch.einsum("ij,ij->i", a, b),
    "views": lambda a, b: torch.cat([a.T[::2], b.flip(0).T[1:]]).roll(1, 0).repeat(2, 1) ** 2,
    "split": lambda a, b: a.chunk(2, 1)[1] * b.unbind(1)[0][:, None],
    "pad": lambda a, b: F.pad(a * b, (1, -1, 0, 2)) ** 2,
    "gather": lambda a, b: a.gather(0, GRID) * b[INDEX[:2]] * F.embedding(INDEX[1:], a),
    "scatter": lambda a, b: a.scatter_add(0, GRID, b[:2]).index_add(0, INDEX, b).index_put((INDEX[:2],), a[:2]) ** 2,
    "write through views": lambda a, b: (a * 1).T[1:].mul_(b.T[:3]).diagonal().exp_(),
    "sort": lambda a, b: a.sort(1).values * b.topk(1).values,
    "softmax": lambda a, b: a.softmax(0) * b.log_softmax(1),
    "layer_norm": lambda a, b: F.layer_norm(a, (4,), b[0], b[1]),
    "batch_norm": lambda a, b: F.batch_norm(a, None, None, b[0], b[1], training=True),
    "group_norm": lambda a, b: F.group_norm(a, 1, b[0], b[1]) + F.rms_norm(a, (4,), b[2]),
    "cross_entropy": lambda a, b: F.cross_entropy(a * b, INDEX) + F.cross_entropy(a, INDEX, label_smoothing=0.1),
    "binary losses": lambda a, b: F.binary_cross_entropy(a, b) + F.binary_cross_entropy_with_logits(a, b),
    "convolution": lambda a, b: F.conv1d(a[None], b[None, :, :2], b[0, :1]) ** 2,
    "attention": lambda a, b: F.scaled_dot_product_attention(a[None], b[None], (a * b)[None, :, :2]),
    "opaque": lambda a, b: torch.linalg.inv(a @ b.T + 3 * torch.eye(3)),
}


def operands():
    return [(torch.rand(3, 4, dtype=torch.float64) * 0.7 + 0.15).requires_grad_() for _ in range(2)]


@pytest.mark.parametrize("executors", [(), None], ids=["torch", "fused"])
@pytest.mark.parametrize("name", PROGRAMS)
def test_first_derivative(name, executors):
    assert torch.autograd.gradcheck(strict(PROGRAMS[name], executors=executors), operands(), fast_mode=True)


@pytest.mark.parametrize("name", PROGRAMS)
def test_second_derivative_traced_whole(name):
    def slopes(a, b):
        found = torch.autograd.grad(PROGRAMS[name](a, b).sin().sum(), (a, b), create_graph=True, allow_unused=True)
        return sum((slope * a).sum() for slope in found if slope is not None)

    assert_like_eager(slopes, *operands(), executors=(), tolerance=1e-7)


@pytest.mark.parametrize("name", ["layer_norm", "cross_entropy", "products", "opaque", "write through views"])
def test_second_derivative_from_outside(name):
    assert torch.autograd.gradgradcheck(strict(PROGRAMS[name]), operands(), fast_mode=True)


def test_complex_numbers():
    def program(a, b):
        return ((a * b).exp() / (a.conj() + 2) @ b.T).sin().abs().sum(0) + (a.tanh() ** 2).real.mean()

    args = leaf(3, 4, dtype=torch.complex128), leaf(3, 4, dtype=torch.complex128)
    assert_like_eager(program, *args)


@pytest.mark.parametrize("name", [*ACTIVATIONS.split()[:-1], "sigmoid", "tanh", "hardsigmoid", "relu6"])
def test_activations_at_kinks_and_extremes(name):
    x = torch.tensor([0.0, -100.0, 100.0, 1.0, -1.0, 3.0, -3.0, 6.0, 20.0]).repeat(5).requires_grad_()
    assert_like_eager(lambda x: getattr(F, name)(x * 1), x)


def test_norms_at_zero_and_products_with_zeros():
    x = torch.tensor([[0.0, 0.0, 0.0], [0.0, 2.0, 3.0], [0.0, 0.0, 5.0], [2.0, 2.0, 2.0]], requires_grad=True)
    assert_like_eager(lambda x: (x.norm(dim=1), x.std(1), x.prod(1), x.amax(1), F.normalize(x, eps=0.1)), x)


def test_each_differentiable_primitive_has_a_rule():
    without_gradients = {Tag.NOT_DIFFERENTIABLE, Tag.CREATION, Tag.RANDOM, Tag.WRITE}
    expected = {s.id for s in prims.PRIMITIVES.values() if not s.tags & without_gradients and "bitwise" not in s.name}
    assert expected - {rule.name for rule in RULES} == set()


def test_only_a_plugins_derivative_is_saved_by_its_symbol():
    own = contributed_rule(prims.round.id)
    assert pickle.loads(pickle.dumps(own)) is own
    with pytest.raises(CannotSave, match="round"):  # loading it would give the plugin's rule in its place
        pickle.dumps(Derivative(prims.round, lambda grad, out, input: None))


def test_the_backward_that_rms_norm_has_on_a_gpu():
    def both(x, weight, grad):
        out, rstd = norms.rms_norm_with_statistics(x, (6,), weight, None)
        for_input, for_weight = norms.rms_norm_backward(grad, x, (6,), rstd, weight)
        return out, for_input, for_weight.sum(0)

    x, weight, grad = torch.randn(4, 6, requires_grad=True), torch.randn(6, requires_grad=True), torch.randn(4, 6)
    out = torch.nn.functional.rms_norm(x, (6,), weight)
    formulas = Symbol("both", both, language="clang")
    torch.testing.assert_close(formulas(x, weight, grad), (out, *torch.autograd.grad(out, (x, weight), grad)))
