"""Operators, and the lines that call them."""

from thunder_core import BoundSymbol, Symbol, Tag

__all__ = ["BoundSymbol", "Symbol", "Tag"]
