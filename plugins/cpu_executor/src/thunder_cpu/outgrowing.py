"""A product that was small while it was traced may be large in a later call. BLAS then takes it after all."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from thunder_core import BoundSymbol, Decline, Region
from thunder_core.executors.ranking import get_always_executors
from thunder_core.pipeline.compilation import compilation_of
from thunder_cpu.claims import MAX_PRODUCT_DEPTH, MAX_PRODUCT_ROWS, SMALL_PRODUCT, is_product
from thunder_cpu.executor import CpuExecutor
from thunder_loops import Plan, Product
from thunder_loops.ir.extents import estimate, product


def outgrown_conditions(plan: Plan) -> list[str]:
    """Python expressions, any of which means that the call is too large for the plan's products."""
    conditions = []
    for stage in (stage for stage in plan.stages if isinstance(stage, Product)):
        if not isinstance(depth := stage.extents[-1], int):
            conditions.append(f"{depth} > {MAX_PRODUCT_DEPTH}")
        if not isinstance(rows := stage.extents[-3], int):
            limit = min(max(8 * estimate(rows), 32), 2 * MAX_PRODUCT_ROWS)  # tiles are chosen for the traced size
            conditions.append(f"{rows} > {limit} and {product(stage.extents[-3:])} > {SMALL_PRODUCT}")
    return list(dict.fromkeys(conditions))


class _WithoutProducts(CpuExecutor):
    def can_fuse(self, line: BoundSymbol) -> bool | Decline:
        return not is_product(line) and super().can_fuse(line)


def without_products(region: Region) -> Callable[..., Any]:
    """The region as several fusions, with PyTorch's products and attention between them."""
    return compilation_of(region).recompile("larger products", region, [_WithoutProducts(), *get_always_executors()])


def unfused(region: Region) -> Callable[..., Any]:
    """The region as calls of PyTorch."""
    return compilation_of(region).recompile("a written tensor that is not plain", region, get_always_executors())
