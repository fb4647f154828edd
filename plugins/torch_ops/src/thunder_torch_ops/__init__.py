"""PyTorch's functions and methods as Thunder symbols."""

from thunder_torch_ops import ops

__all__ = ["ops"]
