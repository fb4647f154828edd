"""The costs that the CPU's loops are planned and scheduled by, in rough cycles a vector."""

from __future__ import annotations

from thunder_loops import Target

_INLINE = {"div": 4, "reciprocal": 4, "sqrt": 5, "rsqrt": 8, "exp": 12, "exp2": 12, "log": 16, "tanh": 16, "erf": 16}
_INLINE |= {"sin": 16, "cos": 16, "log1p": 24}
_LIBRARY_CALLS = """expm1 log2 log10 tan asin acos atan sinh cosh asinh acosh atanh erfc erfinv lgamma
    digamma polygamma zeta fmod remainder pow atan2 nextafter uniform_philox"""

CPU = Target(
    costs=_INLINE | dict.fromkeys(_LIBRARY_CALLS.split(), 32),
    # Past these a loop spills its registers, and has more streams than a cache has ways.
    max_instructions=400,
    max_stores=12,
    has_vectors=True,
)

cost_of = CPU.cost_of
iteration_cost = CPU.iteration_cost
