"""Expands the transforms of `torch.func`, and dual tensors, into ordinary lines."""
