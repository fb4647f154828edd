"""Compiles with graphs, and counts what they do."""

import thunder


def graphed(program, where, **options):
    """The recording sees only PyTorch's own operators."""
    return thunder.jit(
        program, **{"fallback": "error", "executors": () if where == "cpu" else None, **options}, use_cudagraphs=True
    )


def graphs(jitted, backward=False):
    trace = (thunder.last_backward_traces if backward else thunder.last_traces)(jitted)[-1]
    return [line.sym.python_impl for line in trace.body if line.sym.name.startswith("cudagraph")]


def counts(jitted, backward=False):
    return [(graph.captures, graph.replays) for graph in graphs(jitted, backward)]


def layer(x, w):
    return (x @ w).tanh() @ w + 1
