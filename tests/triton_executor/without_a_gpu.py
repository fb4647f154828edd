"""Two ways to put generated kernels through the real Triton with no GPU. A process can use only one of them.

With TRITON_INTERPRET=1 its interpreter runs them on CPU tensors. Otherwise they are compiled for sm_90, and not run.
"""

import contextlib
import importlib.util
import json
import os
import sys
from concurrent.futures import Future
from unittest import mock

import torch

from thunder_core import KernelSpec
from thunder_triton import fusion, private
from thunder_triton.executor import TritonExecutor
from thunder_triton.runtime import compiler, driver
from thunder_triton.schedule import schedules

H100 = schedules.Device("NVIDIA H100", 90, 132, 2048, 65536)
HAS_TRITON = importlib.util.find_spec("triton") is not None
INTERPRETS = HAS_TRITON and os.environ.get("TRITON_INTERPRET") == "1"


class OnTheCpu(TritonExecutor):
    device_type = "cpu"

    def unavailable(self):
        return None


@contextlib.contextmanager
def with_no_device(load):
    """The device has an H100's properties and the CPU's memory, and `load` stands in for the driver."""

    def empty(shape, strides, dtype):
        return torch.empty_strided(shape, strides, dtype=dtype)

    with (
        mock.patch.object(schedules, "device_of", lambda device: H100),
        mock.patch.object(driver, "load", load),
        mock.patch.multiple(private, allocator=lambda: empty, stream_getter=lambda: lambda index: 0),
    ):
        yield


@contextlib.contextmanager
def without_building():
    """A binary holds its spec in place of a cubin. It does not go through the store, which is for real ones."""

    def start_builds(executor, kernels):
        builds = [Future() for _ in kernels]
        for build, kernel in zip(builds, kernels):
            spec = json.dumps([kernel.source, kernel.options]).encode()
            build.set_result(compiler.Binary(kernel.options["name"], 0, 0, "", 0, spec).to_bytes())
        return builds

    with mock.patch.object(TritonExecutor, "start_builds", start_builds), mock.patch.object(compiler, "version", str):
        yield


def interpreted(binary, device_index):
    """A launcher that finds the tensors for its addresses in its caller, and checks what the kernel assumes."""
    kernel = KernelSpec(*json.loads(binary.cubin))
    function = compiler.define(kernel)

    def launch(programs, stream, *parameters):
        tensors = [value for value in sys._getframe(1).f_locals.values() if isinstance(value, torch.Tensor)]
        assert all(parameters[position] % 16 == 0 for position in kernel.options["aligned"]), "it is not aligned"

        def argument(value, kind):
            found = [t for t in tensors if t.data_ptr() == value and compiler.pointer_to(t.dtype) == kind]
            return max(found, key=reach) if kind.startswith("*") else value

        function[(programs,)](*map(argument, parameters, kernel.options["types"]))

    return launch


def reach(tensor):
    return sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride())) * tensor.itemsize


def inline_asm(asm, constraints, operands, dtype, is_pure, pack):
    """The instruction's exact result, with subnormal numbers as zeros. The hardware has fewer digits."""

    import triton.language as tl

    def flushed(x):
        return torch.where(x.abs() < torch.finfo(x.dtype).tiny, x * 0, x)

    if "shl.b32" in asm:
        return operands[0].to(tl.float32).to(dtype, bitcast=True)
    if asm.startswith("tanh.approx.f32 "):
        return through_torch(torch.tanh, *operands)
    exact = {"ex2": torch.exp2, "rcp": torch.reciprocal, "rsqrt": torch.rsqrt}[asm.partition(".approx.ftz.f32 ")[0]]
    return through_torch(lambda x: flushed(exact(flushed(x))), *operands)


def through_torch(function, *operands):
    import numpy
    import triton.language as tl
    from triton.runtime.interpreter import TensorHandle

    result = function(*(torch.from_numpy(numpy.array(operand.handle.data)) for operand in operands))
    widest = max(operands, key=lambda operand: len(operand.shape))
    kind = tl.block_type(widest.dtype, list(result.shape)) if widest.shape else widest.dtype
    return tl.tensor(TensorHandle(result.numpy(), widest.dtype), kind)


class Libdevice:
    """The interpreter has no libdevice. Compiling checks the names and dtypes, and only a GPU the values."""

    def __getattr__(self, name):
        return lambda *operands: through_torch(getattr(torch, {"rint": "round"}.get(name, name)), *operands)


@contextlib.contextmanager
def interpreting():
    """The interpreter, with its gaps filled, and with every address checked against the kernel's arguments."""
    import dataclasses

    import numpy
    import triton.language as tl
    from triton.runtime import interpreter

    builder, spans = interpreter.interpreter_builder, []
    load, store, cast, launch = (
        builder.create_masked_load, builder.create_masked_store, builder.cast_impl, interpreter.GridExecutor.__call__
    )  # fmt: skip

    def remembering_spans(executor, *arguments, **options):
        tensors = [argument for argument in arguments if isinstance(argument, torch.Tensor)]
        spans[:] = [(tensor.data_ptr(), tensor.data_ptr() + reach(tensor)) for tensor in tensors]
        with numpy.errstate(all="ignore"):  # lanes that are masked out compute on anything
            return launch(executor, *arguments, **options)

    def check(pointers, mask):
        addresses = pointers.data[numpy.broadcast_to(mask.data, pointers.data.shape).astype(bool)]
        assert sum((low <= addresses) & (addresses <= high) for low, high in spans).all(), "a stray address"

    def checked_load(pointers, mask, *rest):
        check(pointers, mask)
        return load(pointers, mask, *rest)

    def checked_store(pointers, value, mask, *rest):
        check(pointers, mask)
        return store(pointers, value, mask, *rest)

    def rounding_cast(source, kind):
        """The interpreter truncates to bfloat16, and mangles its subnormal numbers."""
        data = torch.from_numpy(numpy.array(source.data))
        if (source.dtype.scalar, kind.scalar) == (tl.float32, tl.bfloat16):
            return interpreter.TensorHandle(data.bfloat16().view(torch.uint16).numpy(), tl.bfloat16)
        if (source.dtype.scalar, kind.scalar) == (tl.bfloat16, tl.float32):
            return interpreter.TensorHandle(data.view(torch.bfloat16).float().numpy(), tl.float32)
        return cast(source, kind)

    def rounding_arithmetic(left, right, op, calculate=builder.binary_op):
        """The interpreter would compute on the bits of a bfloat16."""
        if left.dtype.scalar != tl.bfloat16:
            return calculate(left, right, op)
        return rounding_cast(calculate(*(rounding_cast(x, tl.float32) for x in (left, right)), op), tl.bfloat16)

    def widening_dot(left, right, *rest, multiply=builder.create_dot):
        return multiply(
            *(rounding_cast(x, tl.float32) if x.dtype.scalar == tl.bfloat16 else x for x in (left, right)), *rest
        )

    def as_argument(value, convert=interpreter._implicit_cvt):
        """The interpreter ignores a parameter's annotation, and would take the number for a literal."""
        if isinstance(value, int | float):
            kind = tl.float64 if isinstance(value, float) else tl.int64
            return tl.tensor(interpreter.TensorHandle(numpy.array([value]), kind), kind)
        return convert(value)

    def device_assert(condition, message):
        assert condition.data.all(), message

    replacements = {
        "create_masked_load": checked_load,
        "create_masked_store": checked_store,
        "cast_impl": rounding_cast,
        "binary_op": rounding_arithmetic,
        "create_dot": widening_dot,
        "create_assert": device_assert,
        "options": dataclasses.replace(builder.options, debug=True, sanitize_overflow=False),
    }
    with (
        mock.patch.multiple(builder, **replacements),
        mock.patch.object(interpreter, "_implicit_cvt", as_argument),
        mock.patch.object(interpreter.GridExecutor, "__call__", remembering_spans),
        mock.patch("triton.language.extra.libdevice", Libdevice(), create=True),
        mock.patch.object(tl, "inline_asm_elementwise", inline_asm),
        without_building(),
        with_no_device(interpreted),
    ):
        yield OnTheCpu()


@contextlib.contextmanager
def compiling_for_sm_90():
    """Each kernel becomes a cubin. PyTorch then runs its region, so that the program can go on to its backward."""

    def load(loader, spec, binaries, variant):
        def unfused(*arguments):
            return loader._handover.function(*arguments)

        loaded = real(loader, spec, binaries, variant)
        unfused.source, unfused.spec = loaded.source, spec
        unfused.binaries = [compiler.Binary.from_bytes(binary) for binary in binaries]
        return unfused

    real = fusion.Loader.load
    with with_no_device(lambda binary, device_index: None), mock.patch.object(fusion.Loader, "load", load):
        yield OnTheCpu()


@contextlib.contextmanager
def compiling_if_installed():
    with contextlib.nullcontext() if HAS_TRITON and not INTERPRETS else without_building(), compiling_for_sm_90():
        yield
