"""Operators that take functions: control flow, and flex attention."""
