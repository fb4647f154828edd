"""cuDNN's graphs for a problem. Each is built once, while the program is compiled."""

from __future__ import annotations

import functools
from typing import Any

import attrs
import torch

from thunder_cudnn import library
from thunder_cudnn.problem import Layout, Problem

_MAX_GRAPHS = 256
_ONE_NUMBER = Layout((1, 1, 1, 1), (1, 1, 1, 1))


class Unsupported(Exception):
    """cuDNN has no kernel for the problem."""


@attrs.define
class Graph:
    """A cuDNN graph for a problem. `tensors` are its inputs and outputs, by name."""

    problem: Problem
    graph: Any
    tensors: dict[str, Any] = attrs.Factory(dict)
    workspace_bytes: int = 0

    def input(self, name: str, layout: Layout, **options: Any) -> Any:
        """Declare an input."""
        self.tensors[name] = self.graph.tensor(name=name, dim=layout.shape, stride=layout.strides, **options)
        return self.tensors[name]

    def output(self, name: str, tensor: Any, layout: Layout) -> Any:
        """Make a tensor of the graph an output."""
        self.tensors[name] = tensor.set_output(True).set_dim(layout.shape).set_stride(layout.strides)
        return tensor

    def run(self, **data: Any) -> None:
        """Execute the graph on real tensors, given by name."""
        workspace = torch.empty(self.workspace_bytes, dtype=torch.uint8, device=self.problem.device)
        library.execute(self.graph, {tensor: data[name] for name, tensor in self.tensors.items()}, workspace)


@functools.lru_cache(_MAX_GRAPHS)
def forward_graph(problem: Problem) -> Graph:
    """Build the graph for a problem's forward pass. Raises `Unsupported` if cuDNN has no kernel."""
    built, arguments = _started(problem)
    out, statistics = built.graph.sdpa(**arguments, generate_stats=problem.training)
    built.output("out", out, problem.out)
    if problem.training:
        built.output("statistics", statistics, problem.statistics).set_data_type(library.cudnn().data_type.FLOAT)
    return _finished(built)


@functools.lru_cache(_MAX_GRAPHS)
def backward_graph(problem: Problem) -> Graph:
    """Build the graph for a problem's backward pass. Raises `Unsupported` if cuDNN has no kernel."""
    built, arguments = _started(problem)
    statistics = built.input("statistics", problem.statistics, data_type=library.cudnn().data_type.FLOAT)
    out = built.input("out", problem.out)
    grad = built.input("grad", problem.out)
    grads = built.graph.sdpa_backward(**arguments, o=out, dO=grad, stats=statistics)
    for name, tensor in zip(("query", "key", "value"), grads):
        built.output(f"grad_{name}", tensor, getattr(problem, name).dense)
    return _finished(built)


def _started(problem: Problem) -> tuple[Graph, dict[str, Any]]:
    """A graph with the inputs, and the arguments that forward and backward share."""
    cudnn = library.cudnn()
    types = cudnn.data_type
    (major, minor) = torch.cuda.get_device_capability(problem.device)
    graph = cudnn.pygraph(
        io_data_type=types.HALF if problem.dtype is torch.float16 else types.BFLOAT16,
        intermediate_data_type=types.FLOAT,
        compute_data_type=types.FLOAT,
        handle=library.handle_on_current_stream(problem.device),
        sm_version=10 * major + minor,
    )
    built = Graph(problem, graph)
    arguments = {name[0]: built.input(name, getattr(problem, name)) for name in ("query", "key", "value")}
    arguments |= {"attn_scale": problem.scale, "use_causal_mask": problem.is_causal}
    if problem.bias is not None:
        arguments["bias"] = built.input("bias", problem.bias)
    if problem.dropout_p:
        state = (built.input(name, _ONE_NUMBER, data_type=types.INT64) for name in ("seed", "offset"))
        arguments["dropout"] = problem.dropout_p, *state
    return built, arguments


def _finished(built: Graph) -> Graph:
    try:
        built.graph.validate()
        built.graph.build_operation_graph()
        built.workspace_bytes = library.plan(built.graph, built.problem.device)
    except library.cudnn().cudnnGraphNotSupportedError as error:
        raise Unsupported(" ".join(str(error).split())) from error
    return built
