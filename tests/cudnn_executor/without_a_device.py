"""cuDNN validates and builds a graph with no device. It needs one for a handle, and to find a kernel."""

import contextlib
import importlib.util
from unittest import mock

from sdpa_executor.eager_on_cuda import CUDNN_VERSION

from thunder_cudnn import graphs, library

HAS_CUDNN = importlib.util.find_spec("cudnn") is not None


@contextlib.contextmanager
def building_graphs():
    """Graphs that are built here are not kept, since they have no kernels. With no cuDNN, none is built."""
    builders = {name: getattr(graphs, name) for name in ("forward_graph", "backward_graph")}
    uncached = {
        name: getattr(build, "__wrapped__", build) if HAS_CUDNN else mock.Mock() for name, build in builders.items()
    }
    with (
        mock.patch.multiple(library, handle_on_current_stream=lambda device: None, plan=lambda graph, device: 0),
        contextlib.nullcontext() if HAS_CUDNN else mock.patch.object(library, "backend_version", lambda: CUDNN_VERSION),
        mock.patch.multiple(graphs, **uncached),
    ):
        yield
