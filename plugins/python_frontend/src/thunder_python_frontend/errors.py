"""The error and the warning that the option `sharp_edges` gives."""


class SharpEdgeError(RuntimeError):
    """A jitted function reads a global or has a side effect, and `sharp_edges="error"` forbids that."""


class SharpEdgeWarning(UserWarning):
    """A jitted function reads a global or has a side effect."""
