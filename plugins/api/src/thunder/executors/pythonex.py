"""The `python` executor."""

from thunder_torch.executors import python_executor as ex

__all__ = ["ex"]
