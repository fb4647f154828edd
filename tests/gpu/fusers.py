"""The ways to run a GPU fuser. The same tests go through each, so those for a device are exercised without one too."""

import contextlib
import copy

import attrs
import pytest
import torch
from nvfuser_executor.stand_in import standing_in
from triton_executor import without_a_gpu

import thunder
from thunder_core import Executor, tensors_among
from thunder_core.executors.ranking import installed_executors
from thunder_core.pytree import tree_map
from thunder_core.testing import claimed_lines


@attrs.frozen
class Fuser:
    executor: Executor
    device: str
    computes: bool = True  # whether the values come from what it generated

    @property
    def name(self):
        return self.executor.name

    def jit(self, program, **options):
        return thunder.jit(program, **{"executors": [self.executor], "fallback": "error", **options})

    def moved(self, tree):
        """Copies on the device with the same strides, gaps and overlaps included."""

        def move(value):
            if not isinstance(value, torch.Tensor):
                return copy.deepcopy(value).to(self.device) if isinstance(value, torch.nn.Module) else value
            whole = value.detach().as_strided((value.untyped_storage().nbytes() // value.itemsize,), (1,), 0)
            moved = whole.to(self.device, copy=True).as_strided(value.shape, value.stride(), value.storage_offset())
            return moved.detach().requires_grad_(value.requires_grad)

        return tree_map(move, tree)

    def fusions(self, jitted):
        return [line.sym.python_impl for line in claimed_lines(jitted, self.name)]

    def unfused(self, jitted):
        """The names of the lines that compute elements outside a fusion."""
        lines = (line for line in claimed_lines(jitted, "torch") if tensors_among(line.flat_proxy_outs) or line.written)
        return [line.sym.name for line in lines if not line.is_view]

    def check(self, program, *args, jitted=None, tolerance=None, unfused=(), **options):
        """Results, their strides, writes and gradients are eager's, and the fuser ran all but the `unfused` lines."""
        subject, reference = self.moved(program), self.moved(program)
        jitted = jitted or self.jit(subject, **options)
        got, want = _observed(jitted, subject, self.moved(args)), _observed(reference, reference, self.moved(args))
        assert self.fusions(jitted), thunder.explain(jitted)
        assert unfused is None or set(self.unfused(jitted)) <= set(unfused), thunder.explain(jitted)
        assert got.pop("strides") == want.pop("strides")
        torch.testing.assert_close(got, want, rtol=tolerance, atol=tolerance, equal_nan=True)
        return jitted


def _observed(function, owner, args):
    parameters = owner.parameters() if isinstance(owner, torch.nn.Module) else ()
    tensors = [arg for arg in args if isinstance(arg, torch.Tensor)]
    leaves = [tensor for tensor in (*tensors, *parameters) if tensor.requires_grad]
    results = function(*args)
    results = list(results) if isinstance(results, (tuple, list)) else [results]
    outputs, generator = [result for result in results if result.requires_grad], torch.Generator().manual_seed(1)
    cotangents = [torch.randn(output.shape, generator=generator).to(output) for output in outputs]
    grads = torch.autograd.grad(outputs, leaves, cotangents, allow_unused=True) if outputs else ()
    strides = [[stride for stride, size in zip(r.stride(), r.shape) if size > 1] for r in results if r.numel()]
    return {"results": results, "strides": strides, "arguments": tensors, "gradients": grads}


def available(name):
    executor = installed_executors()[name]
    if reason := executor.unavailable():
        pytest.skip(f"{name} is unavailable: {reason}")
    return executor


@contextlib.contextmanager
def open_fuser(way):
    if way.endswith("-on-cuda"):
        yield Fuser(available(way.removesuffix("-on-cuda")), "cuda")
    elif way == "nvfuser-stand-in":
        with standing_in() as executor:
            yield Fuser(executor, "cpu")
    elif not without_a_gpu.HAS_TRITON:
        pytest.skip("Triton is not installed: tox -e triton")
    elif (way == "triton-interpreted") != without_a_gpu.INTERPRETS:
        pytest.skip("TRITON_INTERPRET=1 chooses between interpreting and compiling")
    else:
        with without_a_gpu.interpreting() if without_a_gpu.INTERPRETS else without_a_gpu.compiling_for_sm_90() as ex:
            yield Fuser(ex, "cpu", computes=without_a_gpu.INTERPRETS)


NVFUSER = ["nvfuser-stand-in", pytest.param("nvfuser-on-cuda", marks=pytest.mark.gpu)]
TRITON = ["triton-interpreted", "triton-compiled", pytest.param("triton-on-cuda", marks=pytest.mark.gpu)]


def fuser_fixture(ways):
    @pytest.fixture(params=ways)
    def fuser(request):
        with open_fuser(request.param) as opened:
            yield opened

    return fuser
