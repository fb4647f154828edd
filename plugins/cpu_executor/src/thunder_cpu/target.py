"""The CPU as a target of the loop planner. Its costs are in rough cycles for one vector."""

from __future__ import annotations

import dataclasses

from thunder_core import Region, tensors_among
from thunder_core.ir.proxies import size_in_bytes
from thunder_core.ir.sizes import example
from thunder_cpu.matmul_costs import is_packed, is_reduction, multiplies_narrow, pays_by_rows
from thunder_cpu.short_axes import with_packed_loads, without_short_axes
from thunder_cpu.windows.rules import RULES_FOR_PLANES, WINDOW_RULES, is_convolution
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
    is_reduction=is_reduction,
    tiles=is_packed,
    by_rows=pays_by_rows,
    multiplies_narrow=multiplies_narrow,
    prologue_elements=1 << 15,
    enough_rows=8,
    short_column=32,
    long_run=64,
    longest_cached_row=1 << 16,
    longest_cached_column=1 << 10,
    cached_elements=1 << 18,
)

_FOR_PLANES = dataclasses.replace(CPU, rules=RULES_FOR_PLANES)


def target_for(region: Region) -> Target:
    """The target for a region. Its images are channels-last, unless many must leave it in the other layout."""
    convolved = [out for line in region.primitives if is_convolution(line) for out in line.flat_proxy_outs]
    planar = [
        tensor
        for tensor in tensors_among(region.outputs)
        if tensor.ndim > 2 and example(tensor.strides[1]) > example(tensor.strides[-1])
    ]
    return _FOR_PLANES if 4 * sum(map(size_in_bytes, planar)) > sum(map(size_in_bytes, convolved)) else CPU


cost_of = CPU.cost_of
iteration_cost = CPU.iteration_cost
