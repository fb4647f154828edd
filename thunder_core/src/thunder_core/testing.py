"""Checks an executor against eager PyTorch. It is for the tests of plugins."""

from __future__ import annotations

import copy
from collections.abc import Callable
from typing import Any

import torch

from thunder_core.executors.base import Executor
from thunder_core.ir.symbol import BoundSymbol
from thunder_core.pytree import tree_leaves, tree_map
from thunder_core.runtime.jit import compiler_of, jit

__all__ = ["check_executor", "claimed_lines", "observe"]


def observe(function: Callable[..., Any], args: Any, kwargs: Any, owner: Any = None) -> dict[str, Any]:
    """Call a function on copies of the arguments: its result, the arguments afterwards, and the gradients."""

    def copied(value: Any) -> Any:
        if not isinstance(value, torch.Tensor):
            return value
        return value.detach().clone().requires_grad_(value.requires_grad)

    args, kwargs = tree_map(copied, (args, kwargs))
    tensors = [leaf for leaf in tree_leaves((args, kwargs)) if isinstance(leaf, torch.Tensor)]
    parameters = owner.parameters() if isinstance(owner, torch.nn.Module) else ()
    leaves = [tensor for tensor in (*tensors, *parameters) if tensor.requires_grad]
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        result = function(*args, **kwargs)
    results = tree_leaves(dict(result) if isinstance(result, dict) else result)
    results = [leaf for leaf in results if isinstance(leaf, (torch.Tensor, int, float, complex))]
    outputs = [leaf for leaf in results if isinstance(leaf, torch.Tensor) and leaf.requires_grad]
    grads: Any = ()
    if outputs and leaves:
        generator = torch.Generator().manual_seed(1)
        cotangents = [torch.randn(output.shape, generator=generator).to(output) for output in outputs]
        grads = torch.autograd.grad(outputs, leaves, cotangents, allow_unused=True)
    return {"result": results, "arguments": tensors, "gradients": grads}


def claimed_lines(jitted: Any, executor: Executor | str) -> list[BoundSymbol]:
    """The lines that an executor ran in the last call of a jitted function, forward and backward."""
    compiler = compiler_of(jitted)
    if compiler is None:
        raise TypeError("claimed_lines takes what jit returned")
    name = executor if isinstance(executor, str) else executor.name
    stages = (*(compiler.stats.last_traces or ()), *(compiler.stats.last_backward_traces or ()))
    finished = (trace for trace in stages if trace.provenance == "transform_for_execution")
    return [line for trace in finished for line in trace.body if line.sym.executor and line.sym.executor.name == name]


def check_executor(
    executor: Executor | str,
    program: Callable[..., Any],
    *args: Any,
    rtol: float | None = None,
    atol: float | None = None,
    **kwargs: Any,
) -> Any:
    """Assert that the executor runs part of a program, and that results, writes and gradients are eager's.

    Returns the jitted program, for a look at its traces.
    """
    reference, subject = (copy.deepcopy(program) if isinstance(program, torch.nn.Module) else program for _ in range(2))
    jitted = jit(subject, executors=[executor], fallback="error")
    actual = observe(jitted, args, kwargs, subject)
    if not claimed_lines(jitted, executor):
        raise AssertionError(f"The executor {getattr(executor, 'name', executor)} claimed no line of the program")
    torch.testing.assert_close(
        actual, observe(reference, args, kwargs, reference), rtol=rtol, atol=atol, equal_nan=True
    )
    return jitted
