"""What a fusion checks before it launches, its variants, autotuning, and the calls into the driver."""

import ctypes
import re
import struct
import threading
import types
from pathlib import Path

import pytest
import torch
from gpu.fusers import TRITON, fuser_fixture
from torch import randn
from triton_executor.without_a_gpu import HAS_TRITON

import thunder
from thunder_triton import lowering, private, tuning
from thunder_triton.runtime import driver
from thunder_triton.runtime.compiler import Binary

fuser = fuser_fixture([way for way in TRITON if way != "triton-compiled"])


@pytest.fixture
def lowered(monkeypatch):
    """The variants that are lowered at run time."""
    variants = []

    def lower(region, variant):
        variants.append(variant)
        return lowering.lower(region, variant)

    monkeypatch.setattr("thunder_triton.fusion.lower", lower)
    return variants


def wave(x, y):
    return x.sin() * y + 1


def test_an_unaligned_argument_gets_one_more_variant(fuser, lowered):
    jitted, base = fuser.jit(wave), fuser.moved(randn(80))
    (fusion,) = fuser.fusions(fuser.check(wave, randn(64), randn(64), jitted=jitted))
    for start in (1, 4, 2, 0, 3):
        x, y = base[start : start + 64], base[:64]
        torch.testing.assert_close(fusion(x, y)[0], wave(x, y))
    assert [variant.unaligned for variant in lowered] == [{"a0"}]


def test_a_size_that_is_no_longer_a_multiple_of_16_gets_one_more_variant(fuser, lowered):
    jitted = fuser.jit(wave, cache="symbolic values")
    for length in (32, 64, 33, 48, 7):
        fuser.check(wave, randn(3, length), randn(length), jitted=jitted)
    assert (len(lowered), thunder.cache_misses(jitted)) == (1, 1)


def test_sizes_that_outgrow_32_bits_get_wide_addresses(fuser, lowered, monkeypatch):
    monkeypatch.setattr(lowering, "NARROW_LIMIT", 100)
    jitted = fuser.jit(wave, cache="symbolic values")
    for length in (9, 99, 100, 300):
        fuser.check(wave, randn(length), randn(length), jitted=jitted)
    assert [variant.examples for variant in lowered] == [{"n0": 100}]


def test_a_size_that_grows_a_thousandfold_gets_a_schedule_of_its_own(fuser, lowered):
    def program(x):
        return (x * 2).mean(0)

    jitted = fuser.jit(program, cache="symbolic values")
    for length in (51, 999, 70_001, 80_001, 7):
        fuser.check(program, torch.full((length, 3), 0.1), jitted=jitted, tolerance=1e-5)
    assert [max(variant.examples.values()) for variant in lowered] == [70_001]


def test_an_argument_of_another_dtype_or_shape_is_not_launched_on(fuser):
    (fusion,) = fuser.fusions(fuser.check(wave, randn(64), randn(64)))
    for x, y in fuser.moved([(randn(64).double(), randn(64).double()), (randn(64), randn(1))]):
        torch.testing.assert_close(fusion(x, y)[0], wave(x, y))


def test_what_a_fusion_made_is_not_checked_again(fuser):
    def program(x, w):
        hidden = x.sin() * 2
        return (hidden @ w).cos() + hidden

    jitted = fuser.check(program, randn(8, 8), randn(8, 8), unfused=["__matmul__"], tolerance=1e-5)
    first, second = (line for line in thunder.last_traces(jitted)[-1].body if line.sym.is_fusion)
    unchecked = [arg for n, arg in enumerate(second.args) if f"a{n}.shape" not in second.sym.python_impl.source]
    assert len(second.args) == 2 and [arg.name for arg in unchecked] == [out.name for out in first.flat_proxy_outs]


def test_autotuning_runs_once_leaves_the_arguments_alone_and_is_remembered(fuser, monkeypatch, tmp_path):
    def time_each(calls, device):
        timed.append([call() for call in calls])
        return [1.0, 0.5, *[0.9] * len(calls)][: len(calls)]

    def step(x):
        return x.add_(x.sin()).softmax(1)

    timed = []
    monkeypatch.setenv("THUNDER_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr(tuning, "time_each", time_each)
    monkeypatch.setattr(tuning, "is_capturing", lambda: False)
    first, second = (fuser.jit(step, autotune=True) for _ in range(2))
    for jitted in (first, first, second):
        fuser.check(step, randn(3, 20_000), jitted=jitted, tolerance=1e-5)
    assert len(timed) == 1 and len(timed[0]) > 1
    (default,), (tuned,) = fuser.fusions(fuser.check(step, randn(3, 20_000), tolerance=1e-5)), fuser.fusions(second)
    assert (
        tuned.spec.launch["schedule"] != default.spec.launch["schedule"] and tuned.spec.kernels != default.spec.kernels
    )


@pytest.mark.gpu
def test_autotuning_times_on_a_device():
    x = randn(4096, 4096, device="cuda")
    short, long = tuning.time_each([lambda: x[:64].exp(), lambda: x.exp()], x.device)
    assert 0 < short < long
    torch.testing.assert_close(
        thunder.jit(wave, autotune=True, executors=["triton"], fallback="error")(x, x), wave(x, x)
    )


@pytest.mark.gpu
def test_the_private_functions_are_the_public_ones():
    with torch.cuda.stream(stream := torch.cuda.Stream()):
        assert private.stream_getter()(private.device_getter()()) == stream.cuda_stream
    tensor = private.allocator()((2, 3), (1, 2), torch.bfloat16)
    assert (tensor.stride(), tensor.dtype, tensor.get_device()) == ((1, 2), torch.bfloat16, torch.cuda.current_device())


@pytest.mark.gpu
def test_a_launch_from_a_new_thread_and_on_another_stream():
    jitted, x, results = thunder.jit(wave, executors=["triton"], fallback="error"), randn(999, device="cuda"), []
    jitted(x, x)
    thread = threading.Thread(target=lambda: results.append(jitted(x, x)))
    thread.start()
    thread.join()
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        results.append(jitted(x, x))
    torch.cuda.synchronize()
    torch.testing.assert_close(results, [wave(x, x)] * 2)


def test_the_private_functions_exist():
    stubs = (Path(torch.__file__).parent / "_C" / "__init__.pyi").read_text()
    assert (
        callable(private.allocator()) and "def _cuda_getCurrentRawStream(" in stubs and "def _cuda_getDevice(" in stubs
    )


@pytest.mark.skipif(not HAS_TRITON, reason="it needs the cuda.h in Triton's wheel: tox -e triton")
def test_the_prototypes_are_those_of_cuda_h():
    import triton

    header = (Path(triton.__file__).parent / "backends" / "nvidia" / "include" / "cuda.h").read_text()
    for name, given in driver.PROTOTYPES.items():
        assert name.endswith("_v2") == bool(re.search(rf"#define {name.removesuffix('_v2')} +\w+_v\d", header)), name
        declared = re.search(rf"^CUresult CUDAAPI {name.removesuffix('_v2')}\((.*?)\);", header, re.M | re.S)[1]
        is_pointer = [bool(re.search(r"\*|CU(context|module|function|stream) ", each)) for each in declared.split(",")]
        assert [8 if each else 4 for each in is_pointer] == list(map(ctypes.sizeof, given)), name
    assert re.search(r"CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES = 8\b", header)


def test_what_a_launch_passes_to_a_stand_in_for_the_driver(monkeypatch):
    """It shows the packing and the order of the calls, and nothing of the real driver."""
    calls, current = [], [None]

    def launch_kernel(function, *rest):
        pointers = (ctypes.c_void_p * 5).from_address(rest[-2])
        calls.append((function, *rest[:-2], struct.unpack("QqdQQ", b"".join(ctypes.string_at(p, 8) for p in pointers))))
        return 0 if current[0] == 77 else 201

    def giving(value):
        return lambda out, *rest: out.__setitem__(0, value() if callable(value) else value) or 0

    functions = dict.fromkeys(driver.PROTOTYPES, lambda *arguments: 0) | {
        "cuDevicePrimaryCtxRetain": giving(77),
        "cuCtxGetCurrent": giving(lambda: current[0]),
        "cuCtxSetCurrent": lambda context: current.__setitem__(0, context) or 0,
        "cuModuleGetFunction": giving(55),
        "cuFuncSetAttribute": lambda *arguments: calls.append(arguments) or 0,
        "cuLaunchKernel": launch_kernel,
    }
    typed = {name: ctypes.CFUNCTYPE(ctypes.c_int, *driver.PROTOTYPES[name])(f) for name, f in functions.items()}
    monkeypatch.setattr(driver, "library", lambda: types.SimpleNamespace(**typed))
    monkeypatch.setattr(driver, "_primary_context", driver._primary_context.__wrapped__)
    launch = driver.load.__wrapped__(Binary("kernel", 128, 50_000, "Qqd", 2, b"cubin"), 0)
    launch(9, 2**40, 2**47, -3, 0.1)
    expected = (55, 9, 1, 1, 128, 1, 1, 50_000, 2**40, (2**47, -3, 0.1, 0, 0))
    assert calls == [(55, 8, 50_000), expected, expected]  # the first had no context
