"""From a fusion region to loop nests, for the costs and limits of a `Target`.

`plan_region` takes these steps:

1. `graph.translation`: primitives become `values`, each of which says how to compute one element of a tensor.
2. `scheduling.storing`: a cost model picks the values that are kept in memory.
3. `scheduling.lowering`: each of those gets a loop (`ir`), with the others computed inside it and every address linear.
4. `scheduling.merging`: loops over the same box become one. The target may rewrite loops before and after.
5. `scheduling.matmul_nests`: a matmul gets the loops that compute its right operand, and those that share its tiles.
6. `scheduling.nests`: loops that depend on each other only within a row are grouped, to run while that row is in cache.
"""

from thunder_loops.graph.translation import Unsupported, can_lower
from thunder_loops.ir.extents import Extent, Polynomial, Unknown
from thunder_loops.ir.loops import POSITIONS, Access, Buffer, Instruction, Loop, Matmul, Store, Sweep
from thunder_loops.planning import Plan, plan_region
from thunder_loops.scheduling.matmul_nests import MatmulNest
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
    "Matmul",
    "MatmulNest",
    "Nest",
    "Plan",
    "Polynomial",
    "Signature",
    "Store",
    "Sweep",
    "Target",
    "Unknown",
    "Unsupported",
    "can_lower",
    "plan_region",
    "structure_of",
]
