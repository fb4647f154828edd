"""Our own grad rules, in a file for each family."""

from thunder_autodiff.rules import activations, functions, layers, pointwise, pools, reductions, shapes  # noqa: F401
from thunder_autodiff.rules.definition import RULES

__all__ = ["RULES"]
