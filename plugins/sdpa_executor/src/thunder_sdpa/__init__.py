"""PyTorch's flash, memory-efficient and cuDNN attention kernels for Thunder."""
