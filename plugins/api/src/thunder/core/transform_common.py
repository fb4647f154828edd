"""The kinds of transform, and two passes to call from one."""

from thunder_core import AdditionalTransform, EarlyTransform, PostOptimizationTransform, Transform
from thunder_passes.cleanup import cse, dce

__all__ = ["AdditionalTransform", "EarlyTransform", "PostOptimizationTransform", "Transform", "cse", "dce"]
