"""What `sharp_edges` raises and warns."""


class SharpEdgeError(RuntimeError):
    """A jitted function reads a global or has a side effect, and `sharp_edges="error"` forbids that."""


class SharpEdgeWarning(UserWarning):
    """A jitted function reads a global or has a side effect."""
