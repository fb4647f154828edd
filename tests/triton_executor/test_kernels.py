"""The kernels that regions become. Their source needs no Triton; what its compiler makes of them does."""

import re
import subprocess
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
from triton_executor.without_a_gpu import HAS_TRITON, INTERPRETS, OnTheCpu

import thunder
from thunder_core import TensorProxy, Trace
from thunder_core.partition import make_region
from thunder_core.testing import claimed_lines
from thunder_prims import prims
from thunder_triton import library, module_code, scheduling
from thunder_triton.executor import triton_executor

fuser = fuser_fixture(TRITON)
needs_compiler = pytest.mark.skipif(not HAS_TRITON or INTERPRETS, reason="it needs Triton's compiler: tox -e triton")


def fusions(program, *args, **options):
    return compile_for_cuda(program, *args, executors=["triton"], **options).fusions("triton")


def counts(fusion):
    """Of kernels, loads and stores."""
    return tuple(fusion.source.count(text) for text in ("def kernel_", "tl.load(", "tl.store("))


def test_a_row_stays_in_registers_through_a_softmax():
    (fusion,) = fusions(lambda x: (x * 2).softmax(-1), randn(300, 1000))
    assert counts(fusion) == (1, 1, 1)


def test_a_single_row_needs_a_single_kernel():
    (fusion,) = fusions(lambda x, w: F.rms_norm(x, (4096,), w).softmax(-1), randn(1, 4096), randn(4096))
    assert counts(fusion) == (1, 2, 1)


def test_the_gradients_of_a_norms_weights_share_its_pass_over_the_data():
    _, backward = fusions(lambda x, w, b: F.layer_norm(x, (768,), w, b), leaf(2048, 768), leaf(768), leaf(768))
    first, *finishing = backward.kernels.code.launches
    assert all(name.startswith(("t", "out")) for launch in finishing for name in launch.parameters)
    assert "out0" in first.parameters or "out2" in first.parameters


def test_a_total_is_shared_among_programs():
    (fusion,) = fusions(lambda x: x.exp().sum(), randn(4_000_000))
    assert [int(launch.grid) for launch in fusion.kernels.code.launches] == [2 * scheduling.ENOUGH_PROGRAMS, 1]


def test_independent_kernels_share_a_launch_and_dependent_ones_do_not():
    def launches(program):
        (fusion,) = fusions(program, randn(50, 7), randn(30_000), randn(2, 3))
        return len(fusion.kernels.code.launches)

    assert launches(lambda x, y, z: (x.softmax(1), y.bfloat16(), z.sum(0) + 1)) == 1
    assert launches(lambda x, y, z: (x.softmax(1), y * x.exp().sum())) == 2


def test_layers_share_their_kernels():
    first, second = fusions(lambda x, w: (((x @ w).sin() * 2) @ w).sin() * 2, randn(4, 4), randn(4, 4))
    assert first.kernels is second.kernels


def test_what_it_declines():
    program = compile_for_cuda(lambda x: (x @ x).digamma().cumsum(0).sin(), randn(4, 4), executors=["triton"])
    assert (program.run_by("triton"), len(program.reasons("triton"))) == ([], 4)
    old = compile_for_cuda(lambda x: x.sin() + 1, randn(4), executors=["triton"], capability=(7, 5))
    assert old.reasons("triton") == {"Triton needs compute capability 8.0"}


def test_a_region_that_triton_refuses_goes_to_the_next_executor(monkeypatch):
    def program(x):
        return ((x + 1).sin() @ x).cos() * 2

    monkeypatch.setattr(library, "load", lambda source: 1 / 0)
    x, jitted = randn(4, 4), thunder.jit(program, executors=[OnTheCpu()])
    with warnings.catch_warnings(record=True) as caught:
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
    "tiles": (lambda x: x.permute(2, 0, 1).contiguous() * 2, (5, 21, 19)),
}


@pytest.mark.parametrize("is_wide", [False, True])
@pytest.mark.parametrize("name", SCHEDULED)
def test_schedules_of_large_tensors_at_small_sizes(fuser, monkeypatch, name, is_wide):
    sizes = {"BLOCK": 64, "LONGEST_HELD_ROW": 64, "COALESCED_RUN": 8, "ENOUGH_PROGRAMS": 8, "POINTWISE_BLOCK": 64}
    sizes |= {"FEW_STEPS": 3}
    for constant, value in sizes.items():
        monkeypatch.setattr(scheduling, constant, value)
    monkeypatch.setattr(module_code, "NARROW_LIMIT", 1 if is_wide else module_code.NARROW_LIMIT)
    monkeypatch.setattr("thunder_loops.structure_of", lambda region: object())
    program, shape = SCHEDULED[name]
    (fusion,) = fuser.fusions(fuser.check(program, randn(shape), tolerance=2e-5))
    assert ("tl.program_id(0).to(tl.int64)" in fusion.source) == is_wide


def test_a_symbolic_size_that_outgrows_32_bits_is_handed_over(fuser, monkeypatch):
    monkeypatch.setattr(module_code, "NARROW_LIMIT", 100)
    monkeypatch.setattr("thunder_loops.structure_of", lambda region: object())
    jitted = fuser.check(lambda x: x.sin() + 1, randn(9), cache="symbolic values")
    for kernel in fuser.fusions(jitted)[0].kernels.functions.values():
        monkeypatch.setattr(kernel, "run", lambda *args, **kwargs: pytest.fail("it launched"))
    fuser.check(lambda x: x.sin() + 1, randn(100), jitted=jitted)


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
    def ptx(program, *args):
        (fusion,) = fusions(program, *args)
        return "".join(kernel.asm["ptx"] for kernel in fusion.kernels.compiled)

    assert "max.NaN.f32" in ptx(lambda x: x.amax(1) + 1, randn(64, 64))
    assert "fma." not in ptx(lambda x, y: x * y + x, randn(64), randn(64))
    assert "div.rn.f32" in ptx(lambda x, y: (x / y).floor(), randn(64), randn(64))
    assert "__assertfail" in ptx(lambda w, i: w[i] * 2, randn(9, 64), torch.arange(5))
    assert re.search(r"cvt\.rn\.bf16(x2)?\.f32", ptx(lambda x: (x * 3).bfloat16(), randn(64)))
    assert ".param .f64" in "".join(
        kernel.asm["ptx"]
        for kernel in fusions(lambda x, s: x * s + 1, randn(64).double(), 0.1, cache="symbolic values")[
            0
        ].kernels.compiled
    )


@needs_compiler
@pytest.mark.parametrize("name", [name for name in workloads.NAMES if name.startswith("kernel")])
def test_the_benchmarks_kernels_load_vectors_and_spill_no_register(name, tmp_path):
    import triton

    program, arguments = workloads.load(name)
    kernels = [kernel for fusion in fusions(program, *arguments) for kernel in fusion.kernels.compiled]
    assert name == "kernel_box_overlap" or any(re.search(r"ld\.global\S*\.v4", k.asm["ptx"]) for k in kernels)
    tools = Path(triton.__file__).parent / "backends" / "nvidia" / "bin"
    ptx, cubin = tmp_path / "kernel.ptx", tmp_path / "kernel.cubin"
    for kernel in kernels:
        cubin.write_bytes(kernel.asm["cubin"])
        if not triton.__version__.startswith("3.6."):
            # Another assembler may choose to spill, to fit more blocks on a processor. It must not be forced to.
            registers = min(255, 2048 // kernel.metadata.num_warps)
            ptx.write_text(kernel.asm["ptx"].replace(".reqntid", f".maxnreg {registers}\n.reqntid"))
            subprocess.run([tools / "ptxas", "-arch=sm_90a", ptx, "-o", cubin], check=True)
        usage = subprocess.run([tools / "cuobjdump", "-res-usage", cubin], capture_output=True, text=True).stdout
        assert "STACK:0 " in usage, usage
