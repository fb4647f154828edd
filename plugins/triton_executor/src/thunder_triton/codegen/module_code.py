"""One launch as a module of Triton source. Several kernels in it each get a range of its programs."""

from __future__ import annotations

import hashlib
from collections.abc import Collection, Iterable, Sequence
from typing import NamedTuple

from thunder_loops import Buffer
from thunder_loops.ir.extents import numel
from thunder_triton.codegen.attention_code import AttentionWriter
from thunder_triton.codegen.helpers import PREAMBLE, helpers_for
from thunder_triton.codegen.indexing import INDENT, Parameters
from thunder_triton.codegen.kernel_code import KernelWriter
from thunder_triton.schedule.kernels import Kernel


class Module(NamedTuple):
    """The Triton source of one launch. Its function `name` takes a pointer to each buffer, and then 64-bit numbers."""

    name: str
    source: str
    buffers: tuple[Buffer, ...]
    numbers: tuple[str, ...]
    sizes: tuple[str, ...]  # those of the numbers that are in addresses
    grid: str
    warps: int
    checks_indices: bool


def write_module(writers: Sequence[KernelWriter | AttentionWriter], floats: Collection[str], is_wide: bool) -> Module:
    """Put the kernels of one launch into a module, with the helpers that they call."""
    parameters, parts, lines = (writers[0].parameters, [], writers[0].lines) if len(writers) == 1 else _joined(writers)
    numbers = tuple(parameters.sizes | parameters.values)
    start = ["program = tl.program_id(0).to(tl.int64)" if is_wide else "program = tl.program_id(0)"]
    start += [f"{name} = {name}_value{'' if is_wide else '.to(tl.int32)'}" for name in parameters.sizes]
    declared = [f"{name}_value: tl.{'float64' if name in floats else 'int64'}" for name in numbers]
    functions = [*parts, _function("{name}", [*parameters.buffers.values(), *declared], start + lines)]
    text = "\n\n".join([PREAMBLE, *helpers_for("".join(functions)), *functions])
    name = f"kernel_{hashlib.sha256(text.encode()).hexdigest()[:8]}"
    kernels = [writer.kernel for writer in writers]
    return Module(
        name,
        text.replace("{name}", name),
        tuple(parameters.buffers),
        numbers,
        tuple(parameters.sizes),
        _grid(kernels),
        max(kernel.warps for kernel in kernels),
        any(writer.checks_indices for writer in writers),
    )


def _joined(writers: Sequence[KernelWriter | AttentionWriter]) -> tuple[Parameters, list[str], list[str]]:
    """A function for each distinct kernel, and the lines that call them."""
    parameters = Parameters()
    parts = dict[str, str]()
    lines = list[str]()
    first = 0
    for writer in writers:
        own = writer.parameters
        end = first + (writer.kernel.grid or 0)
        name = parts.setdefault(_function("{part}", ["program", *own.names], writer.lines), f"part_{len(parts)}")
        parameters.sizes |= own.sizes
        arguments = [*map(parameters.pointer, own.buffers), *own.sizes, *map(parameters.value, own.values)]
        lines.append(f"{'elif' if lines else 'if'} program < {end}:")
        lines.append(f"{INDENT}{name}({', '.join([f'program - {first}', *arguments])})")
        first = end
    return parameters, [text.replace("{part}", name) for text, name in parts.items()], lines


def _function(name: str, parameters: Iterable[str], lines: Iterable[str]) -> str:
    return f"\n{INDENT}".join([f"@triton.jit\ndef {name}({', '.join(parameters)}):", *lines]) + "\n"


def _grid(kernels: Sequence[Kernel]) -> str:
    if kernels[0].grid is not None:
        return str(sum(kernel.grid or 0 for kernel in kernels))
    (kernel,) = kernels
    blocks = f"({numel(kernel.rows)} + {kernel.row_block - 1}) // {kernel.row_block}"
    return f"{blocks} * {kernel.splits}" if kernel.splits > 1 else blocks
