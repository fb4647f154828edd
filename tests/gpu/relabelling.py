"""Compiles a program for CUDA with no GPU: it is traced on the CPU, and its devices are renamed before autodiff.

Nothing that is compiled this way can run. Strides and autocast's casts are those that the CPU gave.
"""

import contextlib
from unittest import mock

import attrs
import torch

import thunder
from thunder_core import Tag, Trace, transform
from thunder_core.jit import compiler_of
from thunder_core.options import compiling
from thunder_core.pipeline import Pipeline
from thunder_core.pytree import tree_leaves, tree_map
from thunder_core.ranking import installed_executors
from thunder_core.symbol import tensors_among

CUDA = torch.device("cuda", 0)
GPU_EXECUTORS = ("cudnn", "sdpa", "nvfuser", "triton")


def _relabelled(line):
    for tensor in tensors_among(line.flat_proxy_outs):
        tensor.device = CUDA
    args, kwargs = tree_map(lambda leaf: CUDA if isinstance(leaf, torch.device) else leaf, (line.args, line.kwargs))
    return line.replace(args=args, kwargs=kwargs, subsymbols=tuple(map(_relabelled, line.subsymbols)))


@transform(stage="early")
def move_to_cuda(prologue, computation, epilogue):
    for tensor in tensors_among(tree_leaves(computation.args)):
        tensor.device = CUDA
    return prologue, computation.with_body(map(_relabelled, computation.body)), epilogue


@contextlib.contextmanager
def pretended_gpu(capability=(9, 0)):
    """The GPU executors say that they are available, and the device has this compute capability."""
    with contextlib.ExitStack() as stack:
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
            pipeline = Pipeline(compiler.data)
            forward = pipeline.compile(acquired).computation[-1]
        backward = []
        if forward.runner is not None:
            forward.runner.wrap(forward.python_callable(), pipeline.finish)
            stages = forward.runner.backward_traces()
            backward = [
                now for now, then in zip(stages, [*stages[1:], None]) if not then or then.provenance == "autodiff"
            ]
    return Compiled(forward, backward, pipeline.declines)
