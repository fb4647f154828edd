"""The private functions of PyTorch that this package uses."""

import torch

assert_on_device = torch._assert_async  # fails as eager's indexing does on a GPU, with no wait for the host
flash_attention = torch.ops.aten._scaled_dot_product_flash_attention.default
flash_attention_backward = torch.ops.aten._scaled_dot_product_flash_attention_backward.default
