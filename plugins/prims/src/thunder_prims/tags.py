"""Tags that op sets, transforms and executors share, and that the core does not read."""

import enum

__all__ = ["AutogradTag", "OperatorTag"]


class AutogradTag(enum.StrEnum):
    """How a line bears on autograd."""

    RECOMPUTE = "recompute"  # its results are never saved: a backward that needs one runs the line again
    KEPT = "kept"  # it is in a checkpoint, whose policy is to save its results
    UNCOUNTED = "uncounted"  # a view, or a write through it, that autograd's version counter does not see
    FREES_GRAPH = "frees graph"  # it takes gradients for its first argument, and does not retain the graph
    HOOK = "hook"  # it has autograd call something with the gradient of its first argument


class OperatorTag(enum.StrEnum):
    """Details of how an operator computes or writes."""

    SELECTIVE = "selective"  # it writes only the elements that its other arguments select, and may do so twice
    HALF_PRECISION = "half precision"  # the operator that the line is part of rounds its results to 16 bits
