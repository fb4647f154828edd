"""Fused CUDA kernels through Triton for Thunder."""
