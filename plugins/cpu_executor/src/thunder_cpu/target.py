"""The CPU as a target of the loop planner. Its costs are in rough cycles for one vector."""

from __future__ import annotations

from thunder_cpu.short_axes import with_packed_loads, without_short_axes
from thunder_cpu.windows.rules import WINDOW_RULES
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
    storing_cost=4,
    rules=WINDOW_RULES,
    before_merging=without_short_axes,
    after_merging=with_packed_loads,
    tiny_matrix=4,  # such as a change of colour space or a rotation
    enough_rows=8,
    short_column=32,
    long_run=64,
    longest_cached_row=1 << 16,
    longest_cached_column=1 << 10,
    cached_elements=1 << 18,
)

cost_of = CPU.cost_of
iteration_cost = CPU.iteration_cost
