"""Thunder's reverse-mode automatic differentiation."""

from thunder_autodiff.rulebook import Derivative

__all__ = ["Derivative"]
