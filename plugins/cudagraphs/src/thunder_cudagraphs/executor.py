"""The executor `cudagraphs`. It claims no line itself, but runs those that the transforms have gathered."""

from __future__ import annotations

from thunder_core import Executor, Trace, get_compile_data, get_compile_option
from thunder_cudagraphs import device


class CudaGraphsExecutor(Executor):
    """Runs the lines that the `cudagraphs` transform has gathered into graphs."""

    def unavailable(self) -> str | None:
        return device.why_unavailable()


cudagraphs_executor = CudaGraphsExecutor("cudagraphs", priority=20)


def wants_graphs(trace: Trace) -> bool:
    """Whether `use_cudagraphs` is on, and applies to this trace."""
    is_asked = get_compile_option("use_cudagraphs")
    data = get_compile_data()
    return bool(is_asked) and not trace.is_imperative and data is not None and not data.is_disabled(cudagraphs_executor)
