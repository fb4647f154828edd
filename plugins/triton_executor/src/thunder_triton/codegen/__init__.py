"""Kernels as Triton source, and their launches as Python source."""
