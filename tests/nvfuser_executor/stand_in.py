"""Runs nvFuser programs with PyTorch's operators on the CPU.

It checks the translation, and the Python around a fusion, against our own reading of nvFuser's API. It proves nothing
about nvFuser. Where nvFuser is installed, each program is also defined in it, which checks every dtype and rank.
"""

import contextlib
import functools
import importlib.util
from unittest import mock

import torch
import torch.nn.functional as F

from thunder_nvfuser import definition
from thunder_nvfuser.executor import NvFuserExecutor
from thunder_nvfuser.program import SYMBOLIC, Value

HAS_NVFUSER = importlib.util.find_spec("nvfuser_direct") is not None


def broadcast_in_dim(a, shape, dims):
    return a[tuple(slice(None) if axis in dims else None for axis in range(len(shape)))].expand(shape)


def stride_order(a, places):
    """A view if it can be one, as in nvFuser."""
    outermost_first = sorted(range(a.ndim), key=lambda axis: -places[axis])
    return a.permute(outermost_first).contiguous().permute([outermost_first.index(axis) for axis in range(a.ndim)])


def scalar(number, dtype):
    return torch.tensor(number, dtype=torch.float64 if isinstance(number, float) else None).to(dtype)


OPERATORS = {
    "define_scalar": scalar,
    "size": lambda a, dim: torch.tensor(a.shape[dim]),
    "cast": torch.Tensor.to,
    "abs": lambda a: torch.where(a > 0, a, -a),  # as in its runtime, so it makes -0.0 of 0.0
    "set": lambda a: a,
    "div": lambda a, b: torch.div(a, b, rounding_mode=None if a.is_floating_point() else "trunc"),
    "full": lambda shape, value, dtype: value.to(dtype).expand(shape).clone(),
    "iota": lambda length, start, step, dtype: (start + step * torch.arange(length)).to(dtype),
    "uniform": lambda low, high, shape, dtype: torch.empty(shape, dtype=dtype).uniform_(low, high),
    "normal": lambda mean, std, shape, dtype: torch.empty(shape, dtype=dtype).normal_(mean, std),
    "broadcast_in_dim": broadcast_in_dim,
    "stride_order": stride_order,
    "slice": lambda a, starts, ends: a[tuple(map(slice, starts, ends))],
    "pad": lambda a, widths, value: F.pad(a, widths, value=value.item()),
    "index_select": lambda a, index, dim: a.index_select(dim, index),
    "gather": lambda a, index, dim: a.gather(dim, index),
    "take_along_axis": torch.take_along_dim,
    "scatter": lambda a, index, source, dim: a.scatter(dim, index, source),
    "prod": lambda a, dims: functools.reduce(torch.prod, reversed(dims), a),
    "max": torch.amax,
    "min": torch.amin,
    "var_mean": lambda a, dims, correction: torch.var_mean(a, dims, correction=correction),
    "linear": F.linear,
}


class Definition:
    def __init__(self, program, real):
        self.program, self.real = program, real

    def execute(self, inputs, *, device, _enable_options, _disable_options):
        values = {}
        for each, given in zip(self.program.inputs, inputs, strict=True):
            values[each.value] = scalar(given, each.value.dtype) if each.shape is None else given.detach()
            if each.shape is not None:
                assert given.data_ptr() and not given.is_neg()
                assert all(size in (SYMBOLIC, actual) for size, actual in zip(each.shape, given.shape, strict=True))

        def read(argument, in_list=False):
            if isinstance(argument, list):
                return [read(item, in_list=True) for item in argument]
            if not isinstance(argument, Value):
                return argument
            return values[argument].item() if in_list and argument.ndim is None else values[argument]

        for call in self.program.calls:
            operator = OPERATORS.get(call.name) or getattr(torch, call.name)
            results = operator(*map(read, call.args), **call.kwargs)
            for value, result in zip(call.results, results if len(call.results) > 1 else [results], strict=True):
                assert (result.dtype, result.ndim) == (value.dtype, value.ndim or 0), call
                values[value] = result
        for value, target in self.program.stores:
            values[target].data.copy_(values[value])  # as a kernel does, unseen by the version counter
        return [values[value] for value in self.program.outputs]


class OnTheCpu(NvFuserExecutor):
    device_type = "cpu"

    def unavailable(self):
        return None


@contextlib.contextmanager
def standing_in():
    """Gives an executor that takes CPU tensors."""
    define = definition.define if HAS_NVFUSER else lambda program, layouts: None
    layout_of = definition.layout_of if HAS_NVFUSER else lambda shape, strides: tuple(map(bool, strides))
    with mock.patch.multiple(
        definition, define=lambda program, layouts: Definition(program, define(program, layouts)), layout_of=layout_of
    ):
        yield OnTheCpu()
