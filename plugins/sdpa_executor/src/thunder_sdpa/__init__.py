"""PyTorch's flash and memory-efficient attention kernels for Thunder."""
