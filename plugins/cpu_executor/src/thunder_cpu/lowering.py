"""Lowers a region to a spec: a kernel's LLVM IR, and the Python that allocates the outputs and launches it."""

from __future__ import annotations

from collections.abc import Hashable, Mapping, Sequence
from typing import Any

from thunder_core import FusionSpec, Region
from thunder_cpu.claims import too_large_conditions
from thunder_cpu.codegen.kernel_code import CLOCKS, write_kernel
from thunder_cpu.llvm import linking
from thunder_cpu.matmul_costs import off_tune_conditions
from thunder_cpu.processor import host
from thunder_cpu.runtime.launcher import Argument, Earlier, TensorArgument, encode_arguments
from thunder_cpu.runtime.pool import MIN_BYTES
from thunder_cpu.target import target_for
from thunder_loops import Extent, Plan, plan_region
from thunder_loops.ir.extents import estimate
from thunder_loops.ir.printing import format_dtype, format_tuple
from thunder_loops.signature import Tensor


def plan_for(region: Region, arguments: Sequence[Any] | None = None, examples: Mapping[str, int] | None = None) -> Plan:
    """Plan a region's loops.

    With `arguments`, they are specialized for those integers and strides, in place of the proxies'. With `examples`,
    they are tuned for those values of the run-time numbers.
    """
    return plan_region(region, arguments, target=target_for(region), examples=examples)


def lower(plan: Plan, inputs: int, *, is_retuned: bool = False, is_timed: bool = False) -> FusionSpec:
    """Write a plan's kernel and its launch, which has this many inputs. A timed one also has the global `clocks`."""
    numbers = list(plan.signature.numbers.values())
    used = set(plan.buffers)
    tensors = [tensor for tensor in (*plan.signature.inputs.values(), *plan.signature.outputs) if tensor.buffer in used]
    # The launcher can compare a size only with a constant or an argument, so Python computes the symbolic ones.
    extents = list(dict.fromkeys(n for t in tensors for n in t.shape + t.strides if not isinstance(n, int)))

    def expected(extent: Extent) -> int | Earlier:
        return extent if isinstance(extent, int) else Earlier(len(numbers) + extents.index(extent))

    kinds: list[Argument] = [float if number.is_float else int for number in numbers]
    kinds += [int for _ in extents]
    kinds += [
        TensorArgument(t.buffer.dtype, tuple(map(expected, t.shape)), tuple(map(expected, t.strides))) for t in tensors
    ]
    keys: list[Hashable] = [*(number.name for number in numbers), *extents, *(tensor.buffer for tensor in tensors)]
    passed = [*(number.name for number in numbers), *map(str, extents), *(tensor.buffer.name for tensor in tensors)]
    if is_timed:
        kinds.append(int)
        keys.append(CLOCKS)
        passed.append(CLOCKS)
    code = write_kernel(plan, keys, host())
    launch = {
        "python": _write_launch(plan, inputs, passed, [] if is_retuned else off_tune_conditions(plan)),
        "layouts": _write_layouts(plan),
        "written": _written_inputs(plan),
        "arguments": encode_arguments(kinds),
        "runs_long": code.runs_long,
        "temporary_bytes": code.temporary_bytes,
        "loops": str(plan),
    }
    return FusionSpec(tuple(map(linking.spec_for, code.sources)), launch)


def _write_launch(plan: Plan, count: int, passed: Sequence[str], off_tune: Sequence[str]) -> str:
    signature = plan.signature
    parameters = ", ".join(f"a{position}" for position in range(count))
    lines = [f"{number.name} = {number.expression}" for number in signature.numbers.values()]
    if signature.positive:
        lines.append(f"if {' or '.join(f'{size} < 1' for size in signature.positive)}:")
        lines.append(f"    return recover.specialized({parameters})")
    numbers = format_tuple(number.name for number in signature.numbers.values())
    if too_large := too_large_conditions(plan):
        lines.append(f"if {' or '.join(too_large)}:")
        lines.append(f"    return recover.without_matmuls({parameters})")
    if off_tune:
        lines.append(f"if {' or '.join(off_tune)}:")
        lines.append(f"    return recover.retuned(({', '.join(off_tune)},), {numbers}, {parameters})")
    lines += [f"{tensor.buffer.name} = {_allocation(tensor)}" for tensor in signature.outputs]
    lines.append(f"if status := kernel({', '.join(passed)}):")
    lines.append(f"    return recover(status, fusion, {numbers}, {parameters})")
    if written := _written_inputs(plan):
        lines.append(f"mark_written({format_tuple(f'a{position}' for position in written)})")
    lines.append(f"return {format_tuple(tensor.buffer.name for tensor in signature.outputs)}")
    return "\n    ".join([f"def fusion({parameters}):", *lines])


def _write_layouts(plan: Plan) -> str:
    """A function from the run-time numbers to the shape and the strides of each input tensor, by position."""
    names = ", ".join(number.name for number in plan.signature.numbers.values())
    inputs = plan.signature.inputs.items()
    layouts = (f"{position}: ({format_tuple(t.shape)}, {format_tuple(t.strides)})" for position, t in inputs)
    return f"lambda {names}: {{{', '.join(layouts)}}}"


def _allocation(tensor: Tensor) -> str:
    count = tensor.buffer.size
    dtype = tensor.buffer.dtype
    layout = f"{format_tuple(tensor.shape)}, {format_tuple(tensor.strides)}, {format_dtype(dtype)}"
    if 0 in tensor.shape or estimate(count) * dtype.itemsize < MIN_BYTES:
        return f"empty({layout})"
    return f"pooled({layout}, {count})"


def _written_inputs(plan: Plan) -> list[int]:
    written = {access.buffer for part in plan.parts for access in part.writes}
    return [position for position, tensor in plan.signature.inputs.items() if tensor.buffer in written]
