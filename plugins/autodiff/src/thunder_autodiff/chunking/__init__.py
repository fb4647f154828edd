"""Runs a wide product and the reductions over its rows, such as a head and its loss, a chunk of rows at a time."""
