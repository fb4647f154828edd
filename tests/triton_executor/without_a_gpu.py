"""Two ways to put generated kernels through the real Triton with no GPU. A process can use only one of them.

With TRITON_INTERPRET=1 its interpreter runs them on CPU tensors. Otherwise they are compiled for sm_90, and not run.
"""

import collections
import contextlib
import importlib.util
import os
from unittest import mock

import torch

from thunder_triton import fusion, library
from thunder_triton.executor import TritonExecutor

HAS_TRITON = importlib.util.find_spec("triton") is not None
INTERPRETS = HAS_TRITON and os.environ.get("TRITON_INTERPRET") == "1"


class OnTheCpu(TritonExecutor):
    device_type = "cpu"

    def unavailable(self):
        return None


class Libdevice:
    """The interpreter has no libdevice. Compiling checks the names and dtypes, and only a GPU the values."""

    def __getattr__(self, name):
        import numpy
        import triton.language as tl
        from triton.runtime.interpreter import TensorHandle

        def call(*operands):
            tensors = (torch.from_numpy(numpy.array(operand.handle.data)) for operand in operands)
            result = getattr(torch, {"rint": "round"}.get(name, name))(*tensors)
            widest = max(operands, key=lambda operand: len(operand.shape))
            kind = tl.block_type(widest.dtype, list(result.shape)) if widest.shape else widest.dtype
            return tl.tensor(TensorHandle(result.numpy(), widest.dtype), kind)

        return call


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
        reaches = (sum((n - 1) * stride for n, stride in zip(t.shape, t.stride())) * t.itemsize for t in tensors)
        spans[:] = [(tensor.data_ptr(), tensor.data_ptr() + reach) for tensor, reach in zip(tensors, reaches)]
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

    def as_argument(value, convert=interpreter._implicit_cvt):
        """The interpreter ignores `tl.float64` on a parameter, and would take the number for a literal."""
        if isinstance(value, float):
            return tl.tensor(interpreter.TensorHandle(numpy.array([value]), tl.float64), tl.float64)
        return convert(value)

    def device_assert(condition, message):
        assert condition.data.all(), message

    replacements = {
        "create_masked_load": checked_load,
        "create_masked_store": checked_store,
        "cast_impl": rounding_cast,
        "create_assert": device_assert,
        "options": dataclasses.replace(builder.options, debug=True, sanitize_overflow=False),
    }
    with (
        mock.patch.multiple(builder, **replacements),
        mock.patch.object(interpreter, "_implicit_cvt", as_argument),
        mock.patch.object(interpreter.GridExecutor, "__call__", remembering_spans),
        mock.patch("triton.language.extra.libdevice", Libdevice(), create=True),
    ):
        yield OnTheCpu()


class DriverOfNoDevice:
    """All that Triton asks of a driver while it compiles."""

    def get_current_device(self):
        return 0

    def get_current_stream(self, device):
        return 0

    def get_current_target(self):
        from triton.backends.compiler import GPUTarget

        return GPUTarget("cuda", 90, 32)


@contextlib.contextmanager
def compiling_for_sm_90():
    """Each kernel becomes a cubin. PyTorch then runs its region, so that the program can go on to its backward."""
    from triton.runtime import driver

    def make_fusion(name, kernels, handover):
        assert all(kernel.asm["cubin"] for kernel in kernels.compiled)

        def unfused(*arguments):
            return handover.function(*arguments)

        vars(unfused).update(vars(real(name, kernels, handover)))
        return unfused

    real = fusion.make_fusion
    with (
        mock.patch.object(driver, "_active", DriverOfNoDevice()),
        mock.patch.object(fusion, "make_fusion", make_fusion),
    ):
        yield OnTheCpu()


@contextlib.contextmanager
def compiling_if_installed():
    if HAS_TRITON and not INTERPRETS:
        with compiling_for_sm_90():
            yield
    else:
        with mock.patch.object(library, "load", lambda source: collections.defaultdict(mock.Mock)):
            yield
