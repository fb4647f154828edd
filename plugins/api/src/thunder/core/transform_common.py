"""The kinds of transform, and two passes to call from one."""

from thunder_core import Transform
from thunder_passes.cleanup import cse, dce

__all__ = ["AdditionalTransform", "EarlyTransform", "PostOptimizationTransform", "Transform", "cse", "dce"]


class EarlyTransform(Transform):
    """Override `transform_traces` to see the prologue, the computation and the epilogue before anything else."""

    stage = "early"


class AdditionalTransform(Transform):
    """Override `transform_trace` to see the computation before executors claim it."""

    stage = "additional"


class PostOptimizationTransform(Transform):
    """Override `transform_trace` to see the finished forward and backward traces."""

    stage = "late"
