"""Loops over flat buffers, and the sizes and indices that describe them."""
