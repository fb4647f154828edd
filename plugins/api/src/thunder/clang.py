"""The core language: the primitives, with broadcasting and type promotion."""

from thunder_prims import clang as _clang

__all__ = sorted(name for name, value in vars(_clang).items() if callable(value) and not name.startswith("_"))

globals().update((name, getattr(_clang, name)) for name in __all__)
