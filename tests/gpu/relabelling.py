"""Compiles a program for CUDA with no GPU: it is traced on the CPU, and its devices are renamed before autodiff.

Nothing that is compiled this way can run. Strides and autocast's casts are those that the CPU gave.
"""

import contextlib
from unittest import mock

import attrs
import torch
from cudnn_executor import without_a_device
from nvfuser_executor import stand_in
from sdpa_executor import eager_on_cuda
from triton_executor import without_a_gpu

import thunder
from thunder_core import Compilation, Frame, Tag, Trace, tensors_among, transform
from thunder_core.executors.ranking import installed_executors
from thunder_core.ir.trace import with_own_proxies
from thunder_core.options import compiling
from thunder_core.pipeline.lowering import lower
from thunder_core.pytree import tree_leaves, tree_map
from thunder_core.runtime.jit import compiler_of

CUDA = torch.device("cuda", 0)
GPU_EXECUTORS = ("cudnn", "sdpa", "nvfuser", "triton")


def _relabelled(line):
    for tensor in tensors_among(line.flat_proxy_outs):
        tensor.device = CUDA
    args, kwargs = tree_map(lambda leaf: CUDA if isinstance(leaf, torch.device) else leaf, (line.args, line.kwargs))
    return line.replace(args=args, kwargs=kwargs, subsymbols=tuple(map(_relabelled, line.subsymbols)))


@transform(stage="early")
def move_to_cuda(prologue, computation, epilogue):
    computation = with_own_proxies(computation)
    for tensor in tensors_among(tree_leaves(computation.args)):
        tensor.device = CUDA
    return prologue, computation.with_body(map(_relabelled, computation.body)), epilogue


@contextlib.contextmanager
def pretended_gpu(capability=(9, 0)):
    """The GPU executors say that they are available, and the device has this compute capability.

    A library that is installed does all that it can do with no device. One that is not accepts everything.
    """
    with contextlib.ExitStack() as stack:
        for library in (stand_in.standing_in, without_a_gpu.compiling_if_installed, without_a_device.building_graphs):
            stack.enter_context(library())
        stack.enter_context(eager_on_cuda.choosing_kernels())
        stack.enter_context(mock.patch("torch.cuda.get_device_capability", lambda device=None: capability))
        for name, executor in installed_executors().items():
            if name in GPU_EXECUTORS:
                stack.enter_context(mock.patch.object(executor, "unavailable", lambda: None))
        yield


@attrs.frozen
class Compiled:
    forward: Trace
    backward: list[Trace]  # one for each autograd node
    declines: dict[str, dict[str, str]]

    @property
    def lines(self):
        """Those that an executor runs, forward and then backward."""
        return [line for trace in (self.forward, *self.backward) for line in trace.body if line.sym.executor]

    def run_by(self, executor):
        return [line for line in self.lines if line.sym.executor.name == executor]

    def names(self, executor):
        return [line.sym.name for line in self.run_by(executor)]

    def fusions(self, executor):
        return [line.sym.python_impl for line in self.run_by(executor)]

    def left_to_torch(self):
        """The lines that PyTorch runs, but for views and matrix products."""
        lines = (line for line in self.run_by("torch") if not line.is_view)
        return [line for line in lines if not any(Tag.MATMUL in leaf.tags for leaf in line.subsymbols[0].leaves())]

    def reasons(self, executor):
        return {reasons[executor] for reasons in self.declines.values() if executor in reasons}


def compile_for_cuda(program, *args, capability=(9, 0), fallback="error", **options):
    with pretended_gpu(capability):
        compiler = compiler_of(thunder.jit(program, fallback=fallback, early_transforms=[move_to_cuda], **options))
        with compiling(compiler.data):
            acquired = compiler.tracer.acquire(args, {})
            assert acquired.fallback is None, acquired.fallback
            lowered = lower(acquired, Compilation(compiler.data))
        forward = lowered.computation[-1]
        backward = [stages[-1] for stages in lowered.backward]
    return Compiled(forward, backward, lowered.compilation.declines)


def on_cpu(compiled, args, cotangent):
    """The result and the gradients of a program with no fusion, whose kernels the caller has replaced."""

    def moved(line):
        args, kwargs = tree_map(lambda x: "cpu" if isinstance(x, torch.device) else x, (line.args, line.kwargs))
        return line.replace(args=args, kwargs=kwargs)

    traces = (compiled.forward, *compiled.backward)
    forward, backward = (trace.with_body(map(moved, trace.body), frame=Frame()) for trace in traces)
    with torch.no_grad():
        results, saved, _ = forward.python_callable()(*args)
        by_name = {proxy.name: value for proxy, value in zip(forward.output[1], saved)}
        return results[0], *backward.python_callable()([by_name[p.name] for p in backward.args[0]], [cotangent])
