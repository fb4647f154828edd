"""Gradients, and the kinds of transform."""

from thunder.core.transform_common import AdditionalTransform, EarlyTransform, PostOptimizationTransform
from thunder_autodiff.rulebook import register_augmented_forward, register_backward, register_grad
from thunder_autodiff.transforms import autocast, clear_grads, extract_grads, grad, populate_grads, value_and_grad, vjp
from thunder_core import Transform, get_grad, put_grad

__all__ = [
    "AdditionalTransform",
    "EarlyTransform",
    "PostOptimizationTransform",
    "Transform",
    "autocast",
    "clear_grads",
    "extract_grads",
    "get_grad",
    "grad",
    "populate_grads",
    "put_grad",
    "register_augmented_forward",
    "register_backward",
    "register_grad",
    "value_and_grad",
    "vjp",
]
