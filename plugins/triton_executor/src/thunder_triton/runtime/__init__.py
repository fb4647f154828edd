"""Building kernels with Triton, and launching them through the CUDA driver."""
