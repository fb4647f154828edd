"""From a fusion region to loop nests, for the costs and limits of a `Target`.

`plan_region` takes these steps, each in the module named:

1. `translation`: primitives become `values`, recipes for any one element of a tensor.
2. `storing`: a cost model picks the values that are kept in memory.
3. `lowering`: each of those gets a loop (`ir`), with the others computed inside it and every address linear.
4. `narrow` and `merging`: short axes are unrolled, and loops over the same box become one.
5. `nests`: loops that need only each other's rows are grouped, to take turns while a row is in cache.
"""

from thunder_loops.graph.translation import Unsupported, can_lower, is_window
from thunder_loops.ir.extents import Extent, Polynomial, Unknown
from thunder_loops.ir.loops import POSITIONS, Access, Buffer, Instruction, Loop, Product, Store
from thunder_loops.planning import Plan, plan_region
from thunder_loops.scheduling.nests import Nest
from thunder_loops.signature import Signature, structure_of
from thunder_loops.target import Target

__all__ = [
    "POSITIONS",
    "Access",
    "Buffer",
    "Extent",
    "Instruction",
    "Loop",
    "Nest",
    "Plan",
    "Polynomial",
    "Product",
    "Signature",
    "Store",
    "Target",
    "Unknown",
    "Unsupported",
    "can_lower",
    "is_window",
    "plan_region",
    "structure_of",
]
