"""Runs all the steps from a region to loop nests."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias

from thunder_core import Region
from thunder_loops.graph.translation import translate
from thunder_loops.graph.values import Graph
from thunder_loops.ir.axes import in_memory_order
from thunder_loops.ir.loops import Buffer, Loop, Matmul, Step, Sweep
from thunder_loops.ir.printing import format_step
from thunder_loops.origins import primitives_behind
from thunder_loops.scheduling.lowering import lower
from thunder_loops.scheduling.matmul_nests import MatmulNest, nest_around_matmuls, with_prologues
from thunder_loops.scheduling.merging import merge_loops
from thunder_loops.scheduling.nests import Nest, group_into_nests
from thunder_loops.signature import Signature
from thunder_loops.target import Rewrite, Target

__all__ = ["Part"]

Part: TypeAlias = Nest | Matmul | MatmulNest | Sweep


@dataclass(frozen=True)
class Plan:
    """A region as nests and matmuls that run one after another. After a bad index or divisor, the rest must not run."""

    signature: Signature
    parts: tuple[Part, ...]
    graph: Graph  # that it was lowered from

    @property
    def buffers(self) -> list[Buffer]:
        """The buffers that the parts touch."""
        return list(dict.fromkeys(access.buffer for part in self.parts for access in part.reads + part.writes))

    @property
    def matmuls(self) -> list[Matmul]:
        """Its matmuls, alone or in nests."""
        steps = (step for part in self.parts for step in (part.steps if isinstance(part, MatmulNest) else [part]))
        return [step for step in steps if isinstance(step, Matmul)]

    def origins(self) -> list[list[int]]:
        """For each part, the positions of the region's primitives that it computes."""
        behind = primitives_behind(self.graph, set(self.buffers))
        return [sorted(set().union(*(behind[access.buffer] for access in part.writes))) for part in self.parts]

    def __str__(self) -> str:
        def describe(part: Part) -> str:
            if isinstance(part, Matmul | Sweep):
                return format_step(part)
            steps = part.loops if isinstance(part, Nest) else part.steps
            header = [f"# In turn, on each of {' x '.join(map(str, part.rows))} rows"] if len(steps) > 1 else []
            return "\n".join([*header, *map(format_step, steps)])

        return "\n\n".join(map(describe, self.parts))


def plan_region(
    region: Region,
    arguments: Sequence[Any] | None = None,
    *,
    target: Target | None = None,
    examples: Mapping[str, int] | None = None,
) -> Plan:
    """Turn a region into loop nests for a target. `arguments` and `examples` are those of `Signature`."""
    target = target or Target()
    signature = Signature(region, arguments, examples)
    graph = translate(region, signature, target)
    steps = lower(graph, target)
    steps = _rewritten(steps, lambda loop: target.before_merging(in_memory_order(loop)))
    steps = _rewritten(merge_loops(steps, target), target.after_merging)
    items = nest_around_matmuls(with_prologues(steps, target), target)
    plan = Plan(signature, tuple(group_into_nests(items, target)), graph)
    for number, buffer in enumerate(buffer for buffer in plan.buffers if buffer.is_temporary):
        buffer.name = f"t{number}"
    return plan


def _rewritten(steps: Sequence[Step], rewrite: Rewrite) -> list[Step]:
    result: list[Step] = []
    for step in steps:
        result += rewrite(step) if isinstance(step, Loop) else [step]
    return result
