"""Thunder's frontend for Python functions and modules."""
