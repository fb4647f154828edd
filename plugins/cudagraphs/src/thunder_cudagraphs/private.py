"""The private functions of PyTorch that this package uses."""

import torch

copy_each = torch._foreach_copy_  # one launch for a list of dense tensors of one dtype
