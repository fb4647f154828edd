"""The `torch` executor."""

from thunder_torch.executors import torch_executor as ex

__all__ = ["ex"]
