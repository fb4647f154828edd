"""What the caller overwrites between forward and backward has eager's effect: its error, or else its gradient."""

import pytest
import torch
import torch.nn.functional as F
from conformance.judging import assert_like_eager, compiles_like_eager, raised
from support import leaf, strict
from torch import nn

PROGRAMS = """
a.sin().exp() * b; (a * b).sin().cos(); F.silu(a) * b; a.T.exp().sin() + a.sin().T; a.exp().sin() * m
a.erfinv(); a.logit(); a.nan_to_num(); a.sinc(); 1 / a; F.logsigmoid(a); F.hardswish(a); F.mish(a); F.hardshrink(a)
F.glu(a); F.threshold(a, 0.5, 0); a.fmax(b); a.lerp(b, b); a.prod(1); a.var(1); a.std(1); a.norm(dim=1); a.norm(1)
F.mse_loss(a, b); F.huber_loss(a, b); F.binary_cross_entropy_with_logits(a, b); F.cross_entropy(a, b)
F.cross_entropy(a, i); F.nll_loss(a, i); a[i]; a.gather(1, i[None]); a.index_add(0, i, b); F.pad(a, (1, 1), "reflect")
F.max_pool2d(a[None], 2); F.avg_pool2d(a[None], 2); F.group_norm(a, 2, b[0], b[1]); F.layer_norm(a, (4,), b[0], b[1])
a.addcmul(a, b); F.prelu(a, b[0]); a.take(i); a.float_power(b); torch.std_mean(a, 1); torch.linalg.norm(a)
F.instance_norm(a[None], weight=b[0]); F.rms_norm(a, (4,), b[0])
a.view(2, 1, 2, 4) @ b.view(1, 2, 4, 2); a.view(2, 2, 2, 2).transpose(0, 1) @ b.view(2, 2, 2, 2); a @ b.view(2, 4, 2)
F.linear(a.view(2, 2, 4).transpose(0, 1), b); torch.tensordot(a, b, ([1, 0], [0, 1])); a.norm(float("inf"), 1)
F.batch_norm(a, m[0], m[1], b[0], b[1]); F.instance_norm(a[None], m[0], m[1], b[0], None, False)
F.instance_norm(a[None], m[0], m[1], b[0])
(a.exp(), a.exp().sin()); ((y := a.tanh()), y.sin().exp())
"""


def after_a_write(function, target, counts, dtype=torch.float32):
    torch.manual_seed(0)
    a, b = (torch.rand(4, 4).mul(0.8).add(0.1).to(dtype).requires_grad_() for _ in range(2))
    tensors = {"a": a, "b": b, "m": torch.rand(4, 4), "i": torch.tensor([1, 0, 3, 2])}
    results = function(*tensors.values())
    results = results if isinstance(results, tuple) else (results,)
    victim = tensors.get(target, results[0])
    victim = victim.detach() if counts else victim.data
    victim.copy_(victim.flip(0) * (1 if target == "i" else -1))
    try:
        return torch.autograd.grad(results, (a, b), [torch.rand_like(r) for r in results], allow_unused=True)
    except RuntimeError as error:
        return "modified by an inplace operation" in str(error)


def every_write(source, dtype):
    def case(compile):
        function = compile(eval(f"lambda a, b, m, i: {source}"))
        targets = ("a", "b", "m", "i", "result")
        return [after_a_write(function, target, counts, dtype) for target in targets for counts in (False, True)]

    return case


@pytest.mark.parametrize("source", PROGRAMS.strip().replace("\n", "; ").split("; "))
def test_a_write_before_backward(source):
    assert_like_eager(every_write(source, torch.float32))


@pytest.mark.parametrize("source", ["(a * b).sin().exp()", "F.layer_norm(a, (4,), b[0], b[1])", "F.mish(a)"])
def test_a_write_before_backward_in_16_bits(source, request):
    if "layer_norm" in source and torch.__version__ < "2.11":
        request.applymarker(pytest.mark.xfail(reason="a gradient differs from PyTorch 2.10's by 0.06"))
    assert_like_eager(every_write(source, torch.bfloat16))


@compiles_like_eager
def test_a_large_input_that_is_written_through_data(compile):
    x, scale = leaf(200, 200), torch.randn(200, 200)
    loss = compile(lambda x, scale: (F.gelu(x) * scale).sin().exp().sum())(x, scale)
    x.data.mul_(-2)
    scale.data.add_(1)
    return torch.autograd.grad(loss, x)


class Attention(nn.Module):
    def __init__(self):
        super().__init__()
        self.project = nn.Linear(6, 18)

    def forward(self, x):
        with torch.nn.attention.sdpa_kernel(torch.nn.attention.SDPBackend.MATH):
            return F.scaled_dot_product_attention(*self.project(x).chunk(3, -1)).flatten(1)


NETWORKS = {
    "layers": lambda: [nn.Linear(6, 6), nn.Tanh(), nn.Linear(6, 6), nn.LayerNorm(6), nn.GELU(), nn.RMSNorm(6)],
    "pool": lambda: [nn.Conv2d(2, 2, 3, padding=1), nn.MaxPool2d(3, 2, 1), nn.GroupNorm(1, 2), nn.Softplus()],
    "opaque": lambda: [nn.Linear(6, 6), nn.Softmin(-1), nn.Linear(6, 6), nn.LocalResponseNorm(2), nn.PReLU()],
    "attention": lambda: [Attention()],
}


@pytest.mark.parametrize("executors", [None, ()])
@pytest.mark.parametrize("name", NETWORKS)
def test_weights_clipped_before_a_backward_that_creates_a_graph(name, executors):
    def case(compile):
        network = nn.Sequential(*NETWORKS[name](), nn.Flatten(), nn.LazyLinear(5)).double()
        x, labels = leaf(3, 2, 6, 6, dtype=torch.float64), torch.tensor([0, 4, 2])
        network(x)
        loss = compile(lambda x: F.cross_entropy(network(x), labels))(x)
        weights = list(network.parameters())
        for weight in weights:
            weight.data.clamp_(-0.1, 0.1)
        first = torch.autograd.grad(loss, [x, *weights], create_graph=True)
        return first, torch.autograd.grad(sum(grad.square().sum() for grad in first), weights), weights

    assert_like_eager(case, lambda function: strict(function, executors=executors))


@compiles_like_eager
def test_a_backward_inside_the_call_frees_what_it_goes_through(compile):
    def program(x, retains):
        loss = x.sin().sum()
        loss.backward(retain_graph=retains)
        return loss, x.cos().sum()

    x, jitted = leaf(3), compile(program)
    freed, untouched = jitted(x, False)
    untouched.backward()
    jitted(x, True)[0].backward()
    twice = raised(RuntimeError, lambda: torch.autograd.grad(jitted(x, False)[0], x, create_graph=True))
    return raised(RuntimeError, freed.backward), twice, x.grad


@compiles_like_eager
def test_a_write_skips_the_hook_on_a_view_between_an_argument_and_its_base(compile):
    def program(row):
        before = row * 3
        return (row.mul_(2).sin() + before).sum()

    x, jitted = leaf(2, 2, 3), compile(program)
    jitted((x.view(4, 3) * 1)[0])  # an entry for a view that is made in one step
    between = (x * 1)[0]
    between.register_hook(lambda gradient: gradient * 10)
    return torch.autograd.grad(jitted(between[0]), x)
