"""The core language: the primitives, with broadcasting and type promotion."""

from thunder_prims import clang as _clang

# These serve our own decompositions, and may change.
_HELPERS = """
    as_dtype canonical_dim canonical_dims infer_shape is_empty positions prepared reduced_count reduced_dims rounded
    slice_bounds with_item with_strides
"""
__all__ = sorted(
    name for name, value in vars(_clang).items() if callable(value) and name[0] != "_" and name not in _HELPERS.split()
)

globals().update((name, getattr(_clang, name)) for name in __all__)
