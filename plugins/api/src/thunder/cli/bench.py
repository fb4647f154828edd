"""`thunder bench FILE:FUNCTION`."""

from __future__ import annotations

import argparse
import copy
import runpy
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch

from thunder.cli import UsageError
from thunder.cli.status import show
from thunder.cli.timing import largest_error, median_seconds, seconds
from thunder_core.pytree import tree_leaves
from thunder_core.runtime.jit import jit


def load_workload(target: str) -> tuple[Any, Any]:
    """The program and the arguments that the function `FILE:FUNCTION` returns."""
    file, _, name = target.rpartition(":")
    if not Path(file).is_file():
        raise UsageError(f"{target!r} is not FILE:FUNCTION for a file that exists")
    sys.path.insert(0, str(Path(file).resolve().parent))
    function = runpy.run_path(file).get(name)
    if not callable(function):
        raise UsageError(f"{file} defines no function {name!r}")
    workload = function()
    if not (
        isinstance(workload, tuple)
        and len(workload) == 2
        and callable(workload[0])
        and isinstance(workload[1], (tuple, list))
    ):
        raise UsageError(f"{name} must return (program, arguments): a function or a module, and a tuple for it")
    return workload


def _step(workload: tuple[Any, Any], compile: Callable[[Any], Any]) -> Callable[[], list[torch.Tensor]]:
    """A call, and its backward if anything requires grad."""
    program, arguments = copy.deepcopy(workload)
    parameters = program.parameters() if isinstance(program, torch.nn.Module) else ()
    leaves = [t for t in (*tree_leaves(arguments), *parameters) if isinstance(t, torch.Tensor) and t.requires_grad]
    compiled = compile(program)

    def step() -> list[torch.Tensor]:
        result = compiled(*arguments)
        outputs = [
            t for t in tree_leaves(dict(result) if isinstance(result, dict) else result) if isinstance(t, torch.Tensor)
        ]
        tracked = [output for output in outputs if output.requires_grad]
        if not tracked:
            return outputs
        return [*outputs, *torch.autograd.grad(tracked, leaves, [t.detach() for t in tracked], materialize_grads=True)]

    return step


def run(arguments: argparse.Namespace) -> None:
    """Time a workload in eager and compiled, and print the table."""
    workload = load_workload(arguments.target)
    steps = {"eager": _step(workload, lambda program: program), "thunder": _step(workload, jit)}
    results: dict[str, list[torch.Tensor]] = {}
    first = {name: seconds(lambda n=name: results.update({n: steps[n]()})) for name in steps}  # type: ignore[misc]
    error = largest_error(results["thunder"], results["eager"])
    times = median_seconds(dict(steps))
    rows = [
        {
            "runner": name,
            "first call (s)": round(first[name], 3),
            "step (us)": round(times[name] * 1e6, 1),
            "speed over eager": round(times["eager"] / times[name], 2),
            "relative error": 0.0 if name == "eager" else float(f"{error:.1e}"),
        }
        for name in steps
    ]
    show({"times": rows}, arguments.json)
