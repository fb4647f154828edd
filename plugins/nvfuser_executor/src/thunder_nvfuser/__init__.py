"""Fused CUDA kernels through nvFuser for Thunder."""
