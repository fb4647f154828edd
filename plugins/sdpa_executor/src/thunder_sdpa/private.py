"""PyTorch's attention kernels, which have no public names. Nothing else in the package calls a private function."""

import torch

_aten = torch.ops.aten

cpu_flash = torch._scaled_dot_product_flash_attention_for_cpu
cpu_flash_backward = _aten._scaled_dot_product_flash_attention_for_cpu_backward.default
flash = _aten._scaled_dot_product_flash_attention.default
flash_backward = _aten._scaled_dot_product_flash_attention_backward.default
efficient = _aten._scaled_dot_product_efficient_attention.default
efficient_backward = _aten._scaled_dot_product_efficient_attention_backward.default
cudnn = _aten._scaled_dot_product_cudnn_attention.default
cudnn_backward = _aten._scaled_dot_product_cudnn_attention_backward.default
