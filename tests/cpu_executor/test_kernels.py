"""One program for each kind of schedule, at each vector width, large enough for threads and with ragged edges."""

import dataclasses

import pytest
import torch
import torch.nn.functional as F
from cpu_executor.kernel_checks import assert_same_as_eager, check, fusions
from torch import randn

import thunder
from thunder_cpu.llvm import linking
from thunder_cpu.processor import Processor, host


def stencil(u):
    p = F.pad(u, (1, 1, 1, 1))
    return p[2:, 1:-1] + p[:-2, 1:-1] + p[1:-1, 2:] + p[1:-1, :-2] - 4 * u


def forces(x):
    offset = x[None] - x[:, None]
    return (offset * (offset.square().sum(-1, keepdim=True) + 1).rsqrt()).mean(1)


def saturate(image):
    x = image.float()
    return (x + x - x.amin(-1, keepdim=True)).clamp(0, 255).to(torch.uint8)


def adam(weight, grad, mean):
    mean.lerp_(grad, 0.1)
    weight.sub_(mean / (grad.abs() + 1))


PROGRAMS = {
    "pointwise": (lambda x, b: F.gelu(x + b), lambda: (randn(201, 333), randn(333))),
    "rows": (lambda x: (x * 2).softmax(-1), lambda: (randn(3, 67, 131),)),
    "rows in bfloat16": (lambda x: F.rms_norm(x, (333,)), lambda: (randn(101, 333).bfloat16(),)),
    "rows and columns": (lambda x: ((x * x).mean(1), x.mean(0), x.amax()), lambda: (randn(301, 203),)),
    "columns": (lambda x: (x - x.mean(0)) / x.std(0), lambda: (randn(3001, 101) + 5,)),
    "channels": (lambda x: x.log_softmax(1), lambda: (randn(2, 21, 37, 41),)),
    "groups, channels last": (lambda x: F.group_norm(x.permute(0, 3, 1, 2), 8), lambda: (randn(2, 31, 33, 24),)),
    "three columns": (lambda x: (x - x.mean(0)).sin(), lambda: (randn(32000, 3),)),
    "positions of extremes": (lambda x: (x.argmax(0), x.argmin(1)), lambda: (randn(301, 203).round(),)),
    "transposed": (lambda x: x * 2 + x.T, lambda: (randn(301, 301),)),
    "stencil": (stencil, lambda: (randn(151, 203).double(),)),
    "halves": (lambda x: x + torch.cat([-x[..., 32:], x[..., :32]], -1), lambda: (randn(9, 101, 64),)),
    "interleaved": (lambda x: x.slice_scatter(x[:, ::2] * 2, 1, 1, None, 2) + 1, lambda: (randn(301, 80),)),
    "pairs": (forces, lambda: (randn(203, 3),)),
    "distances": (lambda x, c: (x[:, None] - c).square().mean(-1), lambda: (randn(203, 24), randn(50, 24))),
    "pixels": (saturate, lambda: (torch.randint(256, (101, 203, 3), dtype=torch.uint8),)),
    "embedding": (lambda w, i: F.embedding(i, w).mean(1), lambda: (randn(99, 131), torch.randint(99, (67, 21)))),
    "loss": (F.cross_entropy, lambda: (randn(67, 1003), torch.randint(1003, (67,)))),
    "in place": (adam, lambda: (randn(100_003), randn(100_003), randn(100_003))),
    "in place from other indices": (lambda x: x.copy_(x.flip(0) * 2) is None, lambda: (randn(100_003),)),
    "one row by weights": (F.linear, lambda: (randn(1, 301), randn(703, 301) / 17, randn(703))),
    "few rows by weights": (lambda x, w: F.linear(x, w) + 1, lambda: (randn(19, 131), randn(301, 131) / 11)),
    "one row by a matrix": (lambda x, w: x @ w + 1, lambda: (randn(1, 200), randn(200, 703) / 14)),
    "few rows by a matrix": (lambda x, w: x @ w + 1, lambda: (randn(19, 131).double(), randn(131, 301).double())),
    "grouped queries": (
        lambda q, k: F.scaled_dot_product_attention(q, k, k * 2, enable_gqa=True),
        lambda: (randn(2, 6, 1, 16), randn(2, 2, 301, 16)),
    ),
    "attention": (F.scaled_dot_product_attention, lambda: randn(3, 2, 5, 19, 24).unbind()),
    "convolution": (F.conv2d, lambda: (randn(8, 16, 18, 18), randn(16, 16, 3, 3) / 12)),
}  # fmt: skip


@pytest.mark.usefixtures("each_width", "guard_zones")
@pytest.mark.parametrize("name", PROGRAMS)
def test_schedule(name):
    program, arguments = PROGRAMS[name]
    check(program, *arguments())


OTHER_TARGETS = {
    "zmm": Processor("x86_64-unknown-linux-gnu", "skylake-avx512", "+f16c", 64, 32),
    ".4s": Processor("aarch64-unknown-linux-gnu", "neoverse-n1", "", 16, 32),
    ".4s\t": Processor("arm64-apple-darwin23.0.0", "apple-m1", "", 16, 32),  # Apple writes it after the mnemonic
}


@pytest.mark.parametrize("register", OTHER_TARGETS)
def test_compiles_for_other_processors(register, monkeypatch):
    from thunder_cpu import lowering
    from thunder_cpu.codegen import kernel_code

    target, assembly = OTHER_TARGETS[register], []

    def also_for_the_other(plan, arguments, host):
        modules = map(linking.llvm.parse_assembly, kernel_code.write_kernel(plan, arguments, target).sources)
        assembly.append("".join(map(linking._machine(target).emit_assembly, modules)))
        return kernel_code.write_kernel(plan, arguments, host)

    monkeypatch.setattr(lowering, "write_kernel", also_for_the_other)
    monkeypatch.setattr("thunder_loops.structure_of", lambda region: object())
    products = ("one row by weights", "attention", "convolution")
    for name in ("pointwise", "rows in bfloat16", "columns", "pixels", "loss", *products):
        program, arguments = PROGRAMS[name]
        check(program, *arguments())
        assert register in assembly.pop(), name


@pytest.mark.usefixtures("guard_zones")
def test_symbolic_sizes_share_one_kernel():
    def program(x, past):
        keys = torch.cat([past, x], 1)
        return (keys - keys.mean(0)).softmax(1)[:, 1:].sum(-1), x.flatten() * x.shape[1]

    compiled = thunder.jit(program, cache="symbolic values", fallback="error")
    for batch, length, seen, width in ((3, 5, 7, 11), (2, 17, 4, 8), (40, 33, 64, 67), (5, 2, 3, 4)):
        assert_same_as_eager(compiled, program, randn(batch, length, width), randn(batch, seen, width))
    assert (thunder.cache_misses(compiled), len(fusions(compiled))) == (1, 1)


def test_long_sums_stay_accurate():
    x = torch.full((600_001, 5), 0.1)
    compiled = thunder.jit(lambda x: ((x * 2).sum(), (x * 2).sum(0)), fallback="error")
    total, columns = compiled(x)
    torch.testing.assert_close(total, (x.double() * 2).sum().float(), rtol=1e-5, atol=0)
    torch.testing.assert_close(columns, (x.double() * 2).sum(0).float(), rtol=1e-5, atol=0)
    assert fusions(compiled)


def test_one_pass_variance_survives_a_large_mean_and_an_outlier():
    x = randn(8192, 40) + 4096
    x[0, 3] = 1e6
    compiled = thunder.jit(lambda x: x.var(0) * 2, fallback="error")
    torch.testing.assert_close(compiled(x), (x.double().var(0) * 2).float(), rtol=1e-5, atol=0)
    assert fusions(compiled)


def test_the_number_of_threads_changes_no_bit():
    x, results, before = randn(2001, 301), [], torch.get_num_threads()
    compiled = check(lambda x: (x.exp().mean(0), x.exp().mean()), x)
    try:
        for threads in (1, 3):
            torch.set_num_threads(threads)
            results.append(compiled(x))
    finally:
        torch.set_num_threads(before)
    torch.testing.assert_close(*results, rtol=0, atol=0)


@pytest.mark.sweep
def test_more_than_two_to_the_thirty_first_elements():
    x = torch.zeros(2**31 + 77, dtype=torch.uint8)
    x[-3] = 5
    compiled = thunder.jit(lambda x: (x + 1).argmax(), fallback="error")
    assert compiled(x) == len(x) - 3
    assert fusions(compiled)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_products_of_halves(dtype):
    x, weight = (torch.randint(-3, 4, shape).to(dtype) for shape in ((5, 67), (131, 67)))
    check(lambda x, weight: F.linear(x, weight, weight[:, 0]) @ weight, x, weight)


def test_attention_that_outgrows_its_kernel_goes_to_pytorch():
    def program(x, weight):
        return F.scaled_dot_product_attention(x, x, F.linear(x, weight).tanh() * 2) + 1

    compiled, weight = thunder.jit(program, cache="symbolic values", fallback="error"), randn(24, 24) / 5
    compiled(randn(2, 2, 5, 24), weight)
    for rows, is_outgrown in ((30, False), (2100, True)):
        with torch.profiler.profile() as profile:
            compiled(randn(2, 2, rows, 24), weight)
        assert any(event.name.startswith("aten::scaled_dot") for event in profile.events()) == is_outgrown
        assert_same_as_eager(compiled, program, randn(2, 2, rows, 24), weight)
    assert (thunder.cache_misses(compiled), len(fusions(compiled))) == (1, 1)


@pytest.mark.skipif(not host().is_x86, reason="only x86 stores past the cache")
@pytest.mark.usefixtures("guard_zones")
@pytest.mark.parametrize(("width", "is_aligned"), [(336, True), (333, False)])
def test_large_aligned_outputs_go_past_the_cache(width, is_aligned, monkeypatch):
    monkeypatch.setattr("thunder_cpu.lowering.host", lambda: dataclasses.replace(host(), cache_bytes=1000))
    (fusion,) = fusions(check(lambda x: F.layer_norm(x, (width,)), randn(501, width)))
    assert ("nontemporal" in fusion.llvm_ir) == is_aligned
