"""Thunder as a backend of `torch.compile`: `torch.compile(model, backend="thunder")`."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch

from thunder_core.runtime.jit import jit

__all__ = ["ThunderBackend", "backend"]


def backend(
    graph: torch.fx.GraphModule, example_inputs: Sequence[Any], *, options: dict[str, Any] | None = None, **_: Any
) -> Callable[..., Any]:
    """Compile one of Dynamo's graphs. The `options` of `torch.compile` are those of `thunder.jit`.

    A graph's code is plain Python, so the Python frontend traces it. Dynamo passes each dynamic size as an argument,
    and the default cache makes it symbolic as soon as it changes.
    """
    for module in graph.modules():
        if isinstance(module, torch.fx.GraphModule):
            str(module.code)  # Dynamo's graphs write their `forward` only when it is asked for
    return jit(graph.forward, **(options or {}))


class ThunderBackend:
    """A backend that keeps what it compiles, for `thunder.last_traces` and `thunder.explain` to look at."""

    def __init__(self, **options: Any) -> None:
        self.options = options
        self.functions: list[Callable[..., Any]] = []

    def __call__(self, graph: torch.fx.GraphModule, example_inputs: Sequence[Any]) -> Callable[..., Any]:
        self.functions.append(backend(graph, example_inputs, options=self.options))
        return self.functions[-1]
