"""The `cudnn` executor."""

from thunder_cudnn.executor import cudnn_ex

__all__ = ["cudnn_ex"]
