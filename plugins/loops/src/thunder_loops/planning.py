"""The whole way from a region to loop nests."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from thunder_core import Region
from thunder_loops.graph.translation import translate
from thunder_loops.ir.axes import in_memory_order
from thunder_loops.ir.loops import Buffer, Loop, Step
from thunder_loops.ir.printing import format_step
from thunder_loops.scheduling.lowering import lower
from thunder_loops.scheduling.merging import merge_loops
from thunder_loops.scheduling.narrow import with_long_inner_axis, with_packed_loads, without_short_inner_axes
from thunder_loops.scheduling.nests import Nest, Part, group_into_nests
from thunder_loops.signature import Signature
from thunder_loops.target import Target


@dataclass(frozen=True)
class Plan:
    """The stages run one after another. Once one has met a bad index or divisor, the rest must not run."""

    signature: Signature
    stages: tuple[Part, ...]

    @property
    def buffers(self) -> list[Buffer]:
        """Those that the stages touch."""
        return list(dict.fromkeys(access.buffer for stage in self.stages for access in stage.reads + stage.writes))

    def __str__(self) -> str:
        def describe(stage: Part) -> str:
            if not isinstance(stage, Nest):
                return format_step(stage)
            header = [f"# In turn, on each of {' x '.join(map(str, stage.rows))} rows"] if len(stage.loops) > 1 else []
            return "\n".join([*header, *map(format_step, stage.loops)])

        return "\n\n".join(map(describe, self.stages))


def plan_region(
    region: Region,
    arguments: Sequence[Any] | None = None,
    *,
    target: Target | None = None,
    examples: Mapping[str, int] | None = None,
) -> Plan:
    """`arguments` and `examples` are those of `Signature`."""
    target = target or Target()
    signature = Signature(region, arguments, examples)
    steps = lower(translate(region, signature, target), target)
    if target.has_vectors:
        steps = [part for step in steps for part in _tidied(step)]
        steps = [part for step in merge_loops(steps, target) for part in _packed(step)]
    else:
        steps = merge_loops([in_memory_order(step) if isinstance(step, Loop) else step for step in steps], target)
    plan = Plan(signature, tuple(group_into_nests(steps, target)))
    for number, buffer in enumerate(buffer for buffer in plan.buffers if buffer.is_temporary):
        buffer.name = f"t{number}"
    return plan


def _tidied(step: Step) -> list[Step]:
    if not isinstance(step, Loop):
        return [step]
    return [without_short_inner_axes(loop) for loop in with_long_inner_axis(in_memory_order(step))]


def _packed(step: Step) -> list[Step]:
    return list(with_packed_loads(step)) if isinstance(step, Loop) else [step]
