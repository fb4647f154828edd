"""Our own rules: the grad rules in a file for each family, and those for `vmap` and for `jvp`."""

from thunder_autodiff.rules import (  # noqa: F401
    activations,
    batching,
    forward,
    functions,
    higher_order,
    layers,
    pointwise,
    pools,
    reductions,
    shapes,
)
from thunder_autodiff.rules.definition import RULES

__all__ = ["RULES"]
