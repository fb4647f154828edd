"""Runs PyTorch's functions for the metadata of their results, by watching the ATen operators beneath them.

That leaves the caller's tensors and generators alone. Opaque symbols use it to find their results, and so does tracing.
"""
