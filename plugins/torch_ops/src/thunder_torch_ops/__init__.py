"""PyTorch's functions and methods as Thunder symbols, and the recorder that traces calls of them."""

from thunder_torch_ops import ops
from thunder_torch_ops.recording.autograd import FunctionContext
from thunder_torch_ops.recording.queries import SymbolicShape, make_shape
from thunder_torch_ops.recording.recorder import Recorder

__all__ = ["FunctionContext", "Recorder", "SymbolicShape", "make_shape", "ops"]
