"""The kernels that regions become. Their source needs no Triton; what its compiler makes of them does."""

import dataclasses
import re
import sys
import warnings
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from gpu import workloads
from gpu.fusers import TRITON, fuser_fixture
from gpu.relabelling import CUDA, compile_for_cuda, pretended_gpu
from support import leaf
from torch import randn
from triton_executor.without_a_gpu import H100, HAS_TRITON, INTERPRETS, OnTheCpu, with_no_device

import thunder
from thunder_core import TensorProxy, Trace
from thunder_core.fusion.partition import make_region
from thunder_core.testing import claimed_lines
from thunder_prims import prims
from thunder_triton import lowering
from thunder_triton.executor import triton_executor
from thunder_triton.runtime import compiler
from thunder_triton.schedule import schedules

BF16 = torch.bfloat16
TINY = schedules.Schedule(
    4, 4096, 1, elements_per_thread=2, threads_per_multiprocessor=64, longest_held_row=64, few_steps=3
)

fuser = fuser_fixture(TRITON)
needs_compiler = pytest.mark.skipif(not HAS_TRITON or INTERPRETS, reason="it needs Triton's compiler: tox -e triton")


def fusions(program, *args, **options):
    return compile_for_cuda(program, *args, executors=["triton"], **options).fusions("triton")


def counts(fusion):
    """Of launches, loads and stores."""
    return len(fusion.spec.kernels), fusion.source.count("tl.load("), fusion.source.count("tl.store(")


def traffic(fusion):
    return [sum(each["read"] + each["written"] for each in launch) for launch in fusion.spec.launch["traffic"]]


def ptx(program, *args, **options):
    kernels = (kernel for fusion in fusions(program, *args, **options) for kernel in fusion.spec.kernels)
    return "".join(compiler.compile_kernel(kernel).asm["ptx"] for kernel in kernels)


def test_a_row_stays_in_registers_through_a_softmax():
    (fusion,) = fusions(lambda x: (x * 2).softmax(-1), randn(300, 1000))
    assert counts(fusion) == (1, 1, 1)


def test_a_single_row_needs_a_single_kernel():
    (fusion,) = fusions(lambda x, w: F.rms_norm(x, (4096,), w).softmax(-1), randn(1, 4096), randn(4096))
    assert counts(fusion) == (1, 2, 1)


@pytest.mark.parametrize(
    "norm", [lambda x, w, b: F.layer_norm(x, (768,), w, b), lambda x, w, b: F.rms_norm(x, (768,), w)]
)
def test_a_norm_of_16_bit_tensors_takes_three_launches_and_one_pass_each_way(norm):
    x = leaf(8192, 768, dtype=BF16)
    forward, backward = fusions(norm, x, leaf(768, dtype=BF16), leaf(768, dtype=BF16))
    assert [round(size / x.nbytes) for size in traffic(forward) + traffic(backward)] == [2, 3, 0]


def test_a_batch_norm_takes_six_launches_and_reads_no_saved_result():
    def block(x, filters, w, b):  # the caller can overwrite neither the norm's input nor what relu saves
        return F.batch_norm(F.conv2d(x, filters), None, None, w, b, training=True).relu() * 2

    x = randn(64, 64, 28, 28, dtype=BF16).to(memory_format=torch.channels_last).requires_grad_()
    both = fusions(block, x, randn(64, 64, 1, 1, dtype=BF16), leaf(64), leaf(64))
    assert [round(size / x.nbytes) for fusion in both for size in traffic(fusion)] == [1, 0, 2, 2, 0, 3]


def test_a_long_row_takes_one_pass_for_its_maximum_and_its_sum():
    x = randn(300, 40_000)
    (fusion,) = fusions(lambda x: x.logsumexp(1) + x.var(1), x)
    assert round(sum(traffic(fusion)) / x.nbytes) == 1


def test_both_terms_of_a_16_bit_sum_get_one_gradient():
    x = leaf(64, 1024, dtype=BF16)
    _, backward = fusions(lambda x, y: (x + y).softmax(1), x, leaf(64, 1024, dtype=BF16))
    assert backward.spec.launch["traffic"][0][0]["written"] == x.nbytes


def test_the_programs_that_share_a_total_follow_the_device(monkeypatch):
    def programs(multiprocessors):
        monkeypatch.setattr(
            "triton_executor.without_a_gpu.H100", dataclasses.replace(H100, multiprocessors=multiprocessors)
        )
        (fusion,) = fusions(lambda x: x.exp().sum(), randn(8_000_000))
        return [kernel["programs"] for (kernel,) in fusion.spec.launch["traffic"]]

    assert (programs(132), programs(40)) == ([2 * 132, 1], [2 * 40, 1])


def test_no_kernel_has_so_many_parameters_that_triton_is_slow():
    (fusion,) = fusions(lambda *terms: sum(term.sin() for term in terms), *randn(150, 64).clone().unbind())
    assert max(len(kernel.options["types"]) for kernel in fusion.spec.kernels) <= 50


def test_independent_kernels_share_a_launch_and_dependent_ones_do_not():
    def launches(program):
        (fusion,) = fusions(program, randn(50, 7), randn(30_000), randn(2, 3))
        return len(fusion.spec.kernels)

    assert launches(lambda x, y, z: (x.softmax(1), y.bfloat16(), z.sum(0) + 1)) == 1
    assert launches(lambda x, y, z: (x.softmax(1), y * x.exp().sum())) == 2


def test_layers_share_their_kernels():
    first, second = fusions(lambda x, w: (((x @ w).sin() * 2) @ w).sin() * 2, randn(8, 8), randn(8, 8))
    assert first is second


def test_what_it_declines():
    program = compile_for_cuda(lambda x: (x @ x).digamma().cumsum(0).sin(), randn(8, 8), executors=["triton"])
    assert (program.run_by("triton"), len(program.reasons("triton"))) == ([], 4)
    old = compile_for_cuda(lambda x: x.sin() + 1, randn(4), executors=["triton"], capability=(7, 5))
    assert old.reasons("triton") == {"Triton needs compute capability 8.0"}


def test_a_region_that_triton_refuses_goes_to_the_next_executor(monkeypatch):
    def program(x):
        return ((x + 1).sin() @ x).cos() * 2

    monkeypatch.setattr(compiler, "version", lambda: "one that fails")
    monkeypatch.setattr(compiler, "build", lambda kernel: 1 / 0)
    x, jitted = randn(4, 4), thunder.jit(program, executors=[OnTheCpu()])
    with warnings.catch_warnings(record=True) as caught, with_no_device(None):
        warnings.simplefilter("always")
        torch.testing.assert_close(jitted(x), program(x))
    assert ([w.category for w in caught], claimed_lines(jitted, "triton")) == ([thunder.FallbackWarning], [])


SCHEDULED = {
    "split rows": (lambda x: (x.sin().sum(1), x.cos()), (3, 1000)),
    "split columns": (lambda x: (x.sin().amax(0), x.cos()), (500, 9)),
    "rows read twice": (lambda x: x.exp() / x.exp().sum(1, True) + x.flip(1).exp(), (40, 150)),
    "sums across many rows": (lambda x: (x.softmax(1), x.softmax(1).sum(0), x.amax(1).sum()), (333, 20)),
    "sums across long rows": (lambda x: (x.softmax(1), x.softmax(1).sum(0)), (40, 150)),
    "a write behind a sum": (lambda x: (x.sum(0), x.sub_(x.mean(1, True)))[:1], (40, 150)),
    "writes beside their readers": (lambda x: (x.T.sin().sum(1), x[0].exp(), x.mul_(2))[:2], (40, 150)),
    "moments of long rows": (lambda x: torch.var_mean(x + 100, 1), (40, 150)),
    "moments of split rows": (lambda x: torch.var_mean(x.sin(), 1), (2, 2100)),
    "moments of split columns": (lambda x: (x - x.mean(0)) / x.std(0), (700, 9)),
    "groups, channels last": (lambda x: F.group_norm(x.permute(0, 2, 1), 4).sin(), (2, 500, 12)),
    "a long softmax": (lambda x: (x * 9).log_softmax(1), (40, 150)),
    "a split softmax": (lambda x: (x * 9).softmax(1), (2, 2100)),
    "a softmax down columns": (lambda x: (x * 9).softmax(0), (700, 9)),
    "tiles": (lambda x: x.permute(2, 0, 1).contiguous() * 2, (5, 21, 19)),
}


@pytest.mark.parametrize("is_wide", [False, True])
@pytest.mark.parametrize("name", SCHEDULED)
def test_schedules_of_large_tensors_at_small_sizes(fuser, monkeypatch, name, is_wide):
    monkeypatch.setattr(schedules, "default_schedule", lambda device: TINY)
    monkeypatch.setattr(lowering, "NARROW_LIMIT", 1 if is_wide else lowering.NARROW_LIMIT)
    program, shape = SCHEDULED[name]
    (fusion,) = fuser.fusions(fuser.check(program, randn(shape), tolerance=2e-5))
    assert ("tl.program_id(0).to(tl.int64)" in fusion.source) == is_wide


@pytest.mark.parametrize("shape", [(6, 50), (6, 150), (6, 2100)], ids=["held", "streamed", "split"])
def test_reductions_in_one_pass_at_extreme_values(fuser, monkeypatch, shape):
    monkeypatch.setattr(schedules, "default_schedule", lambda device: TINY)
    x = randn(shape)
    x[0], x[1, :-3], x[2, 7], x[3, 9], x[4] = -torch.inf, -torch.inf, torch.inf, torch.nan, x[4] * 1e30
    fuser.check(lambda x: (x.softmax(1), x.logsumexp(1)), x, tolerance=2e-5)
    if fuser.computes:
        constants = fuser.moved(torch.tensor([0.1, -7e30, 3e38, 1e-30, 1234.567, 0])[:, None].repeat(1, shape[1]))
        variance, mean = fuser.jit(lambda x: torch.var_mean(x * 1, 1))(constants)
        assert not variance.any() and torch.equal(mean, constants[:, 0])


APPROXIMATED = {
    "exp": torch.exp, "tanh": torch.tanh, "erf": torch.erf, "sqrt": torch.sqrt, "reciprocal": torch.reciprocal,
    "sigmoid": torch.sigmoid, "silu": F.silu, "div": lambda x: x / x.flip(0),
}  # fmt: skip


@pytest.mark.parametrize("dtype", [BF16, torch.float16])
@pytest.mark.parametrize("name", APPROXIMATED)
def test_an_approximation_is_within_one_rounding_for_every_16_bit_number(fuser, name, dtype):
    """Eager's erf on the CPU is the less exact of the two, so that one is judged in float64."""
    x = fuser.moved(torch.arange(-(2**15), 2**15).short().view(dtype))
    jitted = fuser.jit(lambda x: -APPROXIMATED[name](x))
    info, got, want = (
        torch.finfo(dtype),
        jitted(x),
        -APPROXIMATED[name](x.double() if name == "erf" and fuser.computes else x).to(dtype),
    )
    torch.testing.assert_close(got, want, rtol=info.eps, atol=info.tiny * info.eps, equal_nan=True)
    assert ((got != want) & ~want.isnan()).float().mean() < 0.01
    assert not re.search(r"libdevice\.(exp|tanh|erf)|_rn\(", fuser.fusions(jitted)[0].source)


def test_what_is_not_rounded_to_16_bits_or_jumps_is_exact():
    x = randn(64, dtype=BF16)
    for program in (lambda x: x.float().exp() / x, lambda x: torch.div(x, x + 1, rounding_mode="trunc")):
        (fusion,) = fusions(program, x)
        assert "div_rn" in fusion.source and "approximate" not in fusion.source


def test_a_maximum_of_approximated_values_finds_its_place_in_backward(fuser):
    x = fuser.moved(leaf(90, 33, dtype=BF16))
    jitted = fuser.jit(lambda x: (F.silu(x) / 3).exp().amax(1))
    (grad,) = torch.autograd.grad(jitted(x).sum(), x)
    assert grad.isfinite().all() and grad.ne(0).any(1).all() and len(fuser.fusions(jitted)) == 2


@needs_compiler
def test_more_than_two_to_the_thirty_first_elements_compile():
    trace = Trace()  # written by hand, since tracing would run the operators
    with pretended_gpu(), trace.recording() as lines:
        x = TensorProxy(shape=(3, 2**30), dtype=torch.float16, device=CUDA)
        outputs = [prims.neg(x), prims.sum(prims.sin(x), (0, 1))]
        fusion = triton_executor.compile_region(make_region(lines, outputs, "huge"))
    assert "tl.full((), 3221225472, tl.int64)" in fusion.source


@needs_compiler
def test_the_ptx_has_what_the_interpreter_cannot_show():
    assert "max.NaN.f32" in ptx(lambda x: x.amax(1) + 1, randn(64, 64))
    assert "fma." not in ptx(lambda x, y: x * y + x, randn(64), randn(64))
    assert "div.rn.f32" in ptx(lambda x, y: (x / y).floor(), randn(64), randn(64))
    assert "__assertfail" in ptx(lambda w, i: w[i] * 2, randn(9, 64), torch.arange(5))
    assert re.search(r"cvt\.rn\.bf16(x2)?\.f32", ptx(lambda x: (x * 3).bfloat16(), randn(64)))
    assert ".param .f64" in ptx(lambda x, s: x * s + 1, randn(64).double(), 0.1, cache="symbolic values")
    narrow = ptx(lambda x, y: x * y + x, randn(4096, dtype=BF16), randn(4096, dtype=BF16))
    assert "mul.rn.bf16" in narrow and "add.rn.bf16" in narrow and "fma." not in narrow


@needs_compiler
@pytest.mark.parametrize("name", [name for name in workloads.NAMES if name.startswith("kernel")])
def test_the_benchmarks_kernels_load_vectors_and_spill_no_register(name, monkeypatch):
    monkeypatch.setattr(sys, "path", [*sys.path, str(Path(__file__).parents[2] / "benchmarks")])
    import sass

    program, arguments = workloads.load(name)
    assert name == "kernel_box_overlap" or re.search(r"ld\.global\S*\.v4", ptx(program, *arguments))
    for kernel in (kernel for fusion in fusions(program, *arguments) for kernel in fusion.spec.kernels):
        assert sass.registers_and_spills(compiler.compile_kernel(kernel).asm["ptx"])[1] == 0
