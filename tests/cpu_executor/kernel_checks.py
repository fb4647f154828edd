"""Runs a program compiled and eagerly, and proves that the `cpu` executor did the work."""

import torch

import thunder
from thunder_core import tensors_among
from thunder_core.pytree import tree_leaves, tree_map


def fusions(compiled):
    """The functions of the `cpu` fusions that ran last."""
    lines = thunder.last_traces(compiled)[-1].bound_symbols
    return [line.sym.python_impl for line in lines if line.sym.is_fusion and line.sym.executor.name == "cpu"]


def unfused(compiled):
    """The names of the lines that compute elements outside a fusion."""
    lines = thunder.last_traces(compiled)[-1].body
    return [
        line.sym.name
        for line in lines
        if tensors_among(line.flat_proxy_outs) and not line.sym.is_fusion and not line.is_view
    ]


def copied(arguments):
    """Copies with the same strides, gaps and overlaps included."""

    def copy(value):
        if not isinstance(value, torch.Tensor):
            return value
        storage = value.untyped_storage().clone()
        return torch.empty(0, dtype=value.dtype).set_(storage, value.storage_offset(), value.shape, value.stride())

    return tree_map(copy, arguments)


def assert_same_as_eager(compiled, program, *arguments, **tolerances):
    ours, theirs = copied(arguments), copied(arguments)
    got, want = compiled(*ours), program(*theirs)
    torch.testing.assert_close(tree_leaves((got, ours)), tree_leaves((want, theirs)), equal_nan=True, **tolerances)


def check(program, *arguments, **tolerances):
    """The program must be one fusion. Returns the compiled function."""
    compiled = thunder.jit(program, executors=["cpu"], fallback="error")
    assert_same_as_eager(compiled, program, *arguments, **tolerances)
    assert (len(fusions(compiled)), unfused(compiled)) == (1, []), thunder.last_traces(compiled)[-1]
    return compiled
