"""Looks into what autodiff makes."""

from thunder_autodiff.transforms import get_saved_for_backward_tensors, make_aug_forward_and_backward

__all__ = ["get_saved_for_backward_tensors", "make_aug_forward_and_backward"]
