"""Runs a few kernels against eager, which between them use all that generated code needs of the system.

`python -m thunder_cpu.self_test` exits with 0 if they agree.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F

from thunder_core.runtime.jit import compiler_of, jit
from thunder_cpu import platforms


def _compiled_like_eager(program: Callable[..., Any], *arguments: torch.Tensor) -> Callable[..., Any]:
    compiled = jit(program, executors=["cpu"], fallback="error")
    result = compiled(*arguments)
    compiler = compiler_of(compiled)
    traces = compiler.stats.last_traces if compiler else None
    if not traces or not any(line.sym.is_fusion for line in traces[-1].body):
        raise RuntimeError(f"{program.__name__} was not fused")
    torch.testing.assert_close(result, program(*arguments))
    return compiled


def _threads_and_temporaries(x: torch.Tensor) -> torch.Tensor:
    return (x - x.mean(0)).softmax(1).T.contiguous().log_softmax(1)


def _math_libraries(x: torch.Tensor) -> tuple[torch.Tensor, ...]:
    return x.expm1(), x.double().sinh(), x.sin() + x.cos(), (x * 2).half(), (x * 2).bfloat16()


def _lookup_and_matmul(indices: torch.Tensor, weight: torch.Tensor) -> torch.Tensor:
    return F.linear(F.embedding(indices, weight), weight).relu()


def run() -> None:
    """Raise if a kernel cannot be built or linked, or does not do as eager does."""
    x = torch.randn(301, 403, generator=torch.Generator().manual_seed(0))
    weight = x[:40, :33].contiguous()
    _compiled_like_eager(_threads_and_temporaries, x)
    _compiled_like_eager(_math_libraries, weight)
    lookup = _compiled_like_eager(_lookup_and_matmul, torch.tensor([3, 39]), weight)
    try:
        lookup(torch.tensor([3, 40]), weight)
    except IndexError:
        return
    raise RuntimeError("a kernel did not report an index that is out of range")


if __name__ == "__main__":
    platforms.is_in_self_test = True
    torch.set_num_threads(2)
    run()
