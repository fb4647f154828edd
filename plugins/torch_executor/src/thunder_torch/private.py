"""Every use of PyTorch's private API in this package."""

from __future__ import annotations

import torch


def takes_new_history(tensor: torch.Tensor) -> bool:
    """Whether autograd allows a write to this tensor while it tracks gradients."""
    base = tensor if tensor._base is None else tensor._base
    if base.is_leaf and base.requires_grad:
        return False
    autograd = torch._C._autograd
    return base is tensor or autograd._get_creation_meta(tensor) == autograd.CreationMeta.DEFAULT
