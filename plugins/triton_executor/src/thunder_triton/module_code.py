"""A region as two texts: a module of Triton kernels, and the Python that allocates memory and launches them."""

from __future__ import annotations

import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

from thunder_core import NumberProxy, Region
from thunder_loops import Buffer, Extent, Plan, Signature, plan_region
from thunder_loops.extents import estimate, product
from thunder_loops.printing import format_tuple
from thunder_triton.grouping import group_into_launches
from thunder_triton.kernel_code import KernelWriter
from thunder_triton.operations import HELPERS, PREAMBLE
from thunder_triton.scheduling import Kernel, schedule

NARROW_LIMIT = 2**30  # of counts and addresses in 32 bits, with room for the lanes past the end of a block

# A value that backward computes again must have the same bits, or it would not be equal to the maximum that was saved.
# So products are rounded before they are added. And libdevice is not to take subnormal numbers for zero.
_AS_IN_EAGER = {"enable_fp_fusion": False, "enable_reflect_ftz": False}


@dataclass(frozen=True)
class Launch:
    name: str
    parameters: tuple[str, ...]
    options: dict[str, Any]
    grid: str


@dataclass(frozen=True)
class Code:
    """`examples` has a dtype for each buffer and a value for each number, which is enough to compile the kernels."""

    kernels: str
    python: str
    launches: tuple[Launch, ...]
    examples: dict[str, Any]


def write_code(region: Region, lossy_casts: bool) -> Code:
    plan = plan_region(region, for_vectors=False)
    kernels = schedule(plan, lossy_casts)
    loops = [loop for kernel in kernels for loop in kernel.loops]
    buffers = list(dict.fromkeys(access.buffer for loop in loops for access in (*loop.reads, *loop.writes)))
    for number, buffer in enumerate(buffer for buffer in buffers if buffer.is_temporary):
        buffer.name = f"t{number}"
    counts = list(dict.fromkeys([*(buffer.size for buffer in buffers), *(product(loop.extents) for loop in loops)]))
    is_wide = any(estimate(count) >= NARROW_LIMIT // (1 if isinstance(count, int) else 4) for count in counts)

    writers = [KernelWriter(kernel, is_wide) for kernel in kernels]
    loaded = set().union(*(writer.loaded for writer in writers))
    buffers = [buffer for buffer in buffers if buffer in loaded or not buffer.is_temporary]
    functions, launches = [], []
    for number, positions in enumerate(group_into_launches(kernels)):
        group = [writers[position] for position in positions]
        texts, parameters = _write_functions(f"kernel_{number}", group, buffers, plan.signature, is_wide)
        options: dict[str, Any] = {"num_warps": max(writer.kernel.warps for writer in group), **_AS_IN_EAGER}
        if any(writer.checks_indices for writer in group):
            # Triton drops assertions unless it debugs, and would then also assert that no integer overflows.
            options |= {"debug": True, "sanitize_overflow": False}
        functions += texts
        launches.append(Launch(f"kernel_{number}", parameters, options, _grid([writer.kernel for writer in group])))

    helpers = (text.lstrip() for name, text in HELPERS.items() if re.search(rf"[ (]{name}\b", "".join(functions)))
    limited = [] if is_wide else [count for count in counts if not isinstance(count, int)]
    written = {access.buffer for loop in loops for access in loop.writes}
    python = _write_launches(plan, len(region.inputs), buffers, written, launches, limited)
    examples = {buffer.name: buffer.dtype for buffer in buffers} | _example_numbers(region, plan)
    return Code("\n\n".join([PREAMBLE, *helpers, *functions]), python, tuple(launches), examples)


def _example_numbers(region: Region, plan: Plan) -> dict[str, Any]:
    """Triton specializes a kernel on whether an integer is 1 or a multiple of 16."""
    values = {
        f"a{position}": proxy.value for position, proxy in enumerate(region.inputs) if isinstance(proxy, NumberProxy)
    }
    numbers = plan.signature.numbers.values()
    return {each.name: (float if each.is_float else int)(eval(each.expression, values)) for each in numbers}


def _write_functions(
    name: str, group: Sequence[KernelWriter], buffers: Sequence[Buffer], signature: Signature, is_wide: bool
) -> tuple[list[str], tuple[str, ...]]:
    """The last function is the one to launch, with these parameters. Several kernels each get a range of programs."""
    is_float = {number.name: number.is_float for number in signature.numbers.values()}

    def read_in(lines: Sequence[str]) -> tuple[str, ...]:
        words = set(re.findall(r"\w+", "\n".join(lines)))
        return tuple(each for each in (*(buffer.name for buffer in buffers), *is_float) if each in words)

    def function(name: str, parameters: Iterable[str], lines: Iterable[str]) -> str:
        return "\n    ".join([f"@triton.jit\ndef {name}({', '.join(parameters)}):", *lines]) + "\n"

    parts, lines, first = [], group[0].body(buffers) if len(group) == 1 else [], 0
    for number, writer in enumerate(group if len(group) > 1 else ()):
        body, end = writer.body(buffers), first + (writer.kernel.grid or 0)
        parts.append(function(f"{name}_part_{number}", ("program", *read_in(body)), body))
        call = f"{name}_part_{number}({', '.join((f'program - {first}', *read_in(body)))})"
        lines += [f"{'elif' if number else 'if'} program < {end}:", f"    {call}"]
        first = end
    parameters = read_in(lines)
    integers = [each for each in parameters if is_float.get(each) is False]
    start = [f"program = tl.program_id(0){'.to(tl.int64)' * is_wide}"]
    start += [f"{each} = tl.cast({each}, tl.int64)" for each in integers if is_wide]
    declared = (f"{each}: tl.float64" if is_float.get(each) else each for each in parameters)
    return [*parts, function(name, declared, start + lines)], parameters


def _grid(kernels: Sequence[Kernel]) -> str:
    if kernels[0].grid is not None:
        return str(sum(kernel.grid or 0 for kernel in kernels))
    (kernel,) = kernels
    blocks = f"({product(kernel.rows)} + {kernel.row_block - 1}) // {kernel.row_block}"
    return blocks + f" * {kernel.splits}" * (kernel.splits > 1)


def _write_launches(
    plan: Plan, count: int, buffers: Sequence[Buffer], written: set[Buffer], launches: Sequence[Launch],
    limited: Sequence[Extent],
) -> str:  # fmt: skip
    signature = plan.signature
    parameters = ", ".join(f"a{position}" for position in range(count))
    give_up = f"    return handover.function({parameters})"
    lines = [f"{n.name} = {n.expression if n.is_float else f'int({n.expression})'}" for n in signature.numbers.values()]
    unusual = [*(f"{size} < 1" for size in signature.positive), *(f"{size} >= {NARROW_LIMIT}" for size in limited)]
    lines += [f"if {' or '.join(unusual)}:", give_up] if unusual else []
    inputs = [tensor for tensor in signature.inputs.values() if tensor.buffer in buffers]
    for tensor in inputs:
        name, shape, strides = tensor.buffer.name, format_tuple(tensor.shape), format_tuple(tensor.strides)
        lines.append(f"if {name}.stride() != {strides} or {name}.shape != {shape} or is_lazy({name}):")
        may_copy = not any(other.storage == tensor.buffer.storage for other in written)
        lines.append(f"    if (fitting := fitted({name}, {shape}, {strides}, may_copy={may_copy})) is None:")
        lines += [f"    {give_up}", f"    {name} = fitting"]
    for tensor in signature.outputs:
        shape, strides = format_tuple(tensor.shape), format_tuple(tensor.strides)
        layout = f"{shape}, {strides}, dtype={tensor.buffer.dtype}, device=device"
        lines.append(f"{tensor.buffer.name} = torch.empty_strided({layout})")
    for buffer in (buffer for buffer in buffers if buffer.is_temporary):
        lines.append(f"{buffer.name} = torch.empty({buffer.size}, dtype={buffer.dtype}, device=device)")
    for launch in launches:
        arguments = [*launch.parameters, *(f"{key}={value}" for key, value in launch.options.items())]
        lines.append(f"{launch.name}[({launch.grid},)]({', '.join(arguments)})")
    if changed := [tensor.buffer.name for tensor in inputs if tensor.buffer in written]:
        lines.append(f"torch.autograd.graph.increment_version({format_tuple(changed)})")
    lines.append(f"return {format_tuple(tensor.buffer.name for tensor in signature.outputs)}")
    return "\n    ".join([f"def fusion({parameters}):", *lines])
