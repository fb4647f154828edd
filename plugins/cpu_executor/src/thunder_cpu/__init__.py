"""Fused native CPU kernels for Thunder."""
