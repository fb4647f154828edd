"""A NumPy language for Thunder."""
