"""Whole regions: every kind of schedule, views, gathers, writes, symbolic sizes and random numbers."""

import os
import random

import pytest
import torch
import torch.nn.functional as F
from gpu.fusers import NVFUSER, TRITON, fuser_fixture
from support import leaf
from torch import randint, randn

import thunder
from thunder_prims import prims
from thunder_torch.philox import uniform_philox

fuser = fuser_fixture(NVFUSER + TRITON)


def stencil(u):
    p = F.pad(u, (1, 2, 2, 1), value=0.5)
    return p[2:-1, 1:-2] + p[:-3, 1:-2] + p[1:-2, 2:-1] - 4 * u


def adam(weight, grad, mean):
    mean.lerp_(grad, 0.1)
    return weight.sub_(mean / (grad.abs() + 1)) * 1


def swap(a, b):
    old = a.clone()
    a.copy_(b * 2)
    b.copy_(old)
    return old


def write_a_slice(x, y):
    x[1:3, 2:] += y.sin()
    return x * 2 + 1


def fill_a_cache(cache, y):
    cache[:, 2:4] = y.sin()
    return y * 2


PROGRAMS = {
    "pointwise": (lambda x, b: F.gelu(x + b), lambda: (leaf(21, 133), leaf(133))),
    "no axes": (lambda x, y: (x * y).sin(), lambda: (leaf(), leaf())),
    "axes of size 1": (lambda x, y: (x * y).sum(0, True).exp(), lambda: (leaf(1, 7, 1), leaf(1, 1, 5))),
    "rows": (lambda x: (x * 2).softmax(-1), lambda: (leaf(3, 13, 37),)),
    "a single row": (lambda x: x.softmax(-1) + x.exp().roll(3) * x.amax(), lambda: (leaf(1, 37),)),
    "long rows": (lambda x: x / x.square().sum(-1, True).sqrt(), lambda: (leaf(3, 9001),)),
    "one long row": (lambda x: (x - x.mean()).abs(), lambda: (leaf(40_001),)),
    "layer norm": (lambda x, w, b: F.layer_norm(x, (70,), w, b), lambda: (leaf(301, 70), leaf(70), leaf(70))),
    "rows and columns": (lambda x: ((x * x).sum(1), x.sum(0), x.amax()), lambda: (leaf(61, 43),)),
    "columns": (lambda x: (x - x.mean(0)) / x.std(0), lambda: (leaf(301, 71),)),
    "channels": (lambda x: x.log_softmax(1) * 2, lambda: (leaf(2, 11, 7, 9),)),
    "batch norm": (lambda x, w: F.batch_norm(x, None, None, w, training=True), lambda: (leaf(6, 5, 7, 9), leaf(5))),
    "groups, channels last": (lambda x: F.group_norm(x.permute(0, 3, 1, 2), 4), lambda: (leaf(2, 7, 9, 12),)),
    "three columns": (lambda x: (x - x.mean(0)).sin(), lambda: (leaf(3001, 3),)),
    "transposed": (lambda x: x * 2 + x.T, lambda: (leaf(71, 71),)),
    "gaps and repeats": (lambda x, y: x * y + 1, lambda: (randn(9, 40)[1:, 3::3], randn(13).expand(8, 13))),
    "stencil": (stencil, lambda: (leaf(15, 23, dtype=torch.float64),)),
    "halves": (lambda x: x + torch.cat([-x[..., 8:], x[..., :8]], -1), lambda: (leaf(3, 11, 16),)),
    "reshapes": (lambda x: (x.mT.reshape(3, -1) * 2).view(6, 10).sum(1), lambda: (leaf(3, 4, 5),)),
    "triangle": (lambda x: x.tril(1) + torch.arange(3, 21, 2, device=x.device), lambda: (leaf(7, 9),)),
    "distances": (lambda x, c: (x[:, None] - c).square().mean(-1), lambda: (leaf(23, 24), leaf(10, 24))),
    "embedding": (lambda w, i: F.embedding(i, w).mean(1), lambda: (randn(19, 31), randint(19, (7, 21)))),
    "gather": (lambda x, i: x.exp().gather(1, i) + 1, lambda: (randn(9, 31), randint(31, (7, 5)))),
    "in place": (adam, lambda: (randn(1003), randn(1003), randn(1003))),
    "in place from other indices": (lambda x: x.copy_(x.T * 2) + 1, lambda: (randn(67, 67),)),
    "in place from a reduction": (lambda x: x.div_(x.abs().sum(1, True)) + 1, lambda: (randn(67, 35),)),
    "swap": (swap, lambda: (randn(5, 7), randn(5, 7))),
    "a cache": (fill_a_cache, lambda: (randn(6, 7)[1:], randn(5, 2))),
    "a slice in place": (write_a_slice, lambda: (randn(5, 7), randn(2, 5))),
}  # fmt: skip


@pytest.mark.parametrize("name", PROGRAMS)
def test_program(fuser, name):
    program, arguments = PROGRAMS[name]
    fuser.check(program, *arguments(), tolerance=2e-5)


@pytest.mark.parametrize("options", [{}, {"reduction": "none"}, {"ignore_index": 2, "reduction": "sum"}], ids=str)
def test_cross_entropy_is_one_fusion_each_way(fuser, options):
    jitted = fuser.check(lambda x, y: F.cross_entropy(x, y, **options), leaf(37, 101), randint(5, (37,)))
    assert len(fuser.fusions(jitted)) == 2


SYMBOLIC = {
    "norm": lambda x, w: F.layer_norm(x, x.shape[-1:], w) * x.shape[0],
    "views": lambda x, w: torch.cat([x[1:].T, (x * w).T], 1).flatten().sin(),
    "total": lambda x, w: (x * w).sum() + x.var(0),
}


@pytest.mark.parametrize("name", SYMBOLIC)
def test_symbolic_sizes_share_their_fusions(fuser, name):
    jitted = fuser.jit(SYMBOLIC[name], cache="symbolic values")
    for rows, columns in ((6, 10), (70, 33), (3, 200)):
        fuser.check(SYMBOLIC[name], leaf(rows, columns), leaf(columns), jitted=jitted, tolerance=1e-4)
    assert thunder.cache_misses(jitted) <= (3 if name == "norm" else 1)  # a normalized shape is a constant


def test_sizes_that_depend_on_data_may_be_0_or_1(fuser):
    def program(x):
        kept = x[x > 0]
        return (kept * 2).sin(), kept.exp().sum()

    jitted = fuser.jit(program)
    for positives in (5, 1, 0, 9):
        fuser.check(program, torch.arange(12.0) - 11.5 + positives, jitted=jitted, unfused=None, tolerance=1e-5)


def test_a_cotangent_of_another_layout(fuser):
    jitted = fuser.jit(lambda x: x.sin() * x, cache="symbolic values")
    x = fuser.moved(leaf(5, 7))
    for cotangent in fuser.moved([randn(7, 5).T, randn(()).expand(5, 7), randn(5, 14)[:, ::2]]):
        got, want = (torch.autograd.grad(out, x, cotangent) for out in (jitted(x), x.sin() * x))
        torch.testing.assert_close(got, want)
    assert len(fuser.fusions(jitted)) == 2


def test_tensors_whose_memory_does_not_hold_their_values(fuser):
    z, x = fuser.moved((randn(9, dtype=torch.complex64), leaf(9)))
    (zeros,) = torch.autograd.grad(x.sgn().sum(), x)
    jitted = fuser.check(lambda a, b: a.sin() * 2 + b.cos(), z.imag, x.detach())
    (fusion,) = fuser.fusions(jitted)
    for args in ((z.conj().imag, x.detach()), (z.imag, zeros)):
        torch.testing.assert_close(fusion(*args)[0], args[0].sin() * 2 + args[1].cos())


def test_copies_share_no_memory(fuser):
    def program(x):
        y = x.sin()
        return x.clone(), x.T.contiguous().T.contiguous(), x[1:].clone(), y, y.clone(), y.clone(), x.sin()

    x = fuser.moved(randn(4, 5))
    results = fuser.check(program, x)(x)
    assert len({tensor.untyped_storage().data_ptr() for tensor in (x, *results)}) == 8


def test_a_write_is_seen_by_autograd(fuser):
    x, w = fuser.moved((randn(5), leaf(5)))
    loss, jitted = (x * w).sum(), fuser.jit(lambda x: x.mul_(2).add_(1))
    jitted(x)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()
    assert fuser.fusions(jitted)


@pytest.mark.parametrize("index", [-1, 19, 2**40])
def test_a_bad_index_raises(fuser, index):
    if fuser.device == "cuda" or not fuser.computes:
        pytest.skip("a failed assertion ends a CUDA context, and a kernel that is only compiled cannot fail")
    jitted = fuser.check(lambda w, i: F.embedding(i, w) * 2, randn(19, 3), randint(19, (5,)))
    (fusion,) = fuser.fusions(jitted)
    arguments = {torch.int64: torch.tensor([0, 1, index, 2, 3]), torch.float32: randn(19, 3)}
    (line,) = (line for line in thunder.last_traces(jitted)[-1].body if line.sym.is_fusion)
    with pytest.raises(Exception, match="index out of range"):
        fusion(*(arguments[arg.dtype] for arg in line.args))


@pytest.mark.parametrize("seed", [0, 12345, -1, -(2**63), 2**62 + 2**31])
def test_philox_gives_the_bits_that_other_executors_give(fuser, seed):
    jitted = fuser.jit(lambda seed: prims.uniform_philox((7, 3, 11), seed) * 2)
    got = jitted(fuser.moved(torch.tensor(seed)))
    assert torch.equal(got.cpu(), uniform_philox((7, 3, 11), torch.tensor(seed)) * 2)
    assert fuser.unfused(jitted) == []


@pytest.mark.parametrize("checkpointed", [False, True])
def test_dropout_has_one_mask_in_both_directions(fuser, checkpointed):
    def dropped(x):
        return F.dropout(x.exp(), 0.25)

    def program(x):
        return torch.utils.checkpoint.checkpoint(dropped, x, use_reentrant=False) * 1 if checkpointed else dropped(x)

    jitted, x = fuser.jit(program), fuser.moved(leaf(50, 100))
    torch.manual_seed(3)
    first, second = jitted(x), jitted(x)
    torch.testing.assert_close(torch.autograd.grad(first.sum(), x)[0], first)
    torch.testing.assert_close(first[first != 0], (x.exp() / 0.75)[first != 0])
    assert abs((first == 0).float().mean() - 0.25) < 0.03  # five standard deviations
    assert not torch.equal(first, second)
    torch.manual_seed(3)
    assert torch.equal(jitted(x), first)
    assert len(fuser.fusions(jitted)) == 2


def test_two_draws_stay_two(fuser):
    jitted = fuser.jit(lambda x: (torch.randn_like(x) - torch.randn_like(x)) * x)
    assert abs(jitted(fuser.moved(torch.ones(4000))).var() - 2) < 0.25
    assert fuser.fusions(jitted)


@pytest.mark.parametrize("lossy_casts", [None, False, True])
def test_a_narrowing_cast_is_dropped_only_as_documented(fuser, lossy_casts):
    if not fuser.computes:
        pytest.skip("it needs the kernel's values")
    x = fuser.moved(torch.tensor([1.001, 2.003, 300.7]))
    is_dropped = bool(lossy_casts)
    jitted = fuser.jit(lambda x, y: (x * 1).bfloat16() + y, lossy_casts=lossy_casts)
    assert torch.equal(jitted(x, x * 0), x if is_dropped else x.bfloat16().float())
    assert len(fuser.fusions(jitted)) == 1


def test_the_gradient_of_a_maximum_survives_dropped_casts(fuser):
    def program(x, y):
        return ((x * y + x) * y + y).amax(1)

    x, y = fuser.moved((leaf(90, 33, dtype=torch.bfloat16), torch.rand(90, 33).bfloat16() + 0.5))
    jitted = fuser.jit(program)
    got, want = jitted(x, y), program(x, y)
    assert torch.equal(got, want)
    torch.testing.assert_close(*(torch.autograd.grad(out.sum(), x) for out in (got, want)), rtol=2e-2, atol=0)
    assert len(fuser.fusions(jitted)) == 2


def test_fuel_limits_the_fusions(fuser):
    def program(x):
        return (((x + 1).sin() @ x).cos() * 2 @ x).exp() - 1

    fuser.executor.set_fuel(2)
    try:
        jitted = fuser.check(program, randn(8, 8) / 2, unfused=None, tolerance=1e-4)
    finally:
        fuser.executor.set_fuel(thunder.extend.FUEL_LEVEL.UNLIMITED)
    assert (len(fuser.fusions(jitted)), fuser.unfused(jitted)[-2:]) == (2, ["exp", "sub"])


@pytest.mark.parametrize("cache", ["constant values", "symbolic values"])
@pytest.mark.parametrize("seed", range(int(os.environ.get("THUNDER_TEST_PROGRAMS", 8))))
def test_random_program(fuser, monkeypatch, cache, seed):
    programs = pytest.importorskip("cpu_executor.test_random_programs")
    monkeypatch.setattr(programs, "MAX_ELEMENTS", 12_000)
    source, inputs = programs.random_program(random.Random(seed))
    namespace = {"torch": torch, "F": F}
    exec(source.replace("torch.arange(", "torch.arange(device=x0.device, end="), namespace)
    print(source, [(x.dtype, x.shape, x.stride()) for x in inputs])
    jitted, (ours, theirs) = fuser.jit(namespace["program"], cache=cache, lossy_casts=False), fuser.moved([inputs] * 2)
    torch.testing.assert_close((jitted(*ours), ours), (namespace["program"](*theirs), theirs), equal_nan=True)
    if not fuser.fusions(jitted):
        assert fuser.name == "nvfuser"
        pytest.skip("nvFuser takes neither bytes nor empty tensors")
