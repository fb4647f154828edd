"""A region's tensors as a graph of values, each of which says how to compute one element."""
