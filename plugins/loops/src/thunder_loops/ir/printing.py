"""Loops as text that reads like Python."""

from __future__ import annotations

from collections.abc import Iterable, Sequence

import torch

from thunder_loops.ir.extents import Extent
from thunder_loops.ir.loops import Access, Instruction, Matmul, Step, Sweep

__all__ = ["format_dtype", "format_tuple"]


def format_tuple(items: Iterable[object]) -> str:
    """The items as a Python tuple."""
    parts = list(map(str, items))
    return f"({parts[0]},)" if len(parts) == 1 else f"({', '.join(parts)})"


def format_dtype(dtype: torch.dtype) -> str:
    """The name of the global that holds a dtype in generated code. An attribute of `torch` is slow to read."""
    return str(dtype).replace(".", "_")


def format_step(step: Step) -> str:
    """A loop, a matmul or a sweep as text."""
    if isinstance(step, Matmul):
        result, left, right = (_element(access) for access in (step.result, step.left, step.right))
        taps = f"  # and over {len(step.taps)} taps" if len(step.taps) > 1 else ""
        prologue = "".join(f"# As the matmul needs it\n{format_step(loop)}\n" for loop in step.prologue)
        return f"{prologue}{_header(step.extents)}\n    {result} = sum({left} * {right}){taps}"
    if isinstance(step, Sweep):
        source, result = map(_element, (step.source, step.result))
        if step.index is None:
            return f"{_header(step.extents)}\n    {result} = sum({source}, up to i{step.axis})"
        result = f"{result[:-1]} + {step.index_stride}*{_element(step.index)}]"
        return f"{_header(step.extents)}\n    {result} {'+=' if step.adds else '='} {source}"
    lines = [f"v{number} = {_expression(instruction)}" for number, instruction in enumerate(step.instructions)]
    for access, value, combine in step.stores:
        lines.append(f"{_element(access)} = " + (f"{combine}(v{value})" if combine else f"v{value}"))
    return "\n    ".join([_header(step.extents), *lines])


def _header(extents: Sequence[Extent]) -> str:
    indices = ", ".join(f"i{axis}" for axis in range(len(extents))) or "_"
    return f"for {indices} in grid({', '.join(map(str, extents))}):"


def _expression(instruction: Instruction) -> str:
    op, dtype, operands, attribute = instruction
    if op == "load":
        return _element(attribute, operands)
    if op in ("constant", "parameter"):
        return str(attribute)
    arguments = [f"v{operand}" for operand in operands] + ([] if attribute is None else [str(attribute)])
    return f"{str(dtype).removeprefix('torch.') if op == 'cast' else op}({', '.join(arguments)})"


def _element(access: Access, gathered: Sequence[int] = ()) -> str:
    terms = [(stride, f"i{axis}") for axis, stride in enumerate(access.strides)]
    terms += [(stride, f"v{index}") for (stride, _), index in zip(access.gathered, gathered)]
    parts = [index if stride == 1 else f"{stride}*{index}" for stride, index in terms if stride != 0]
    if access.offset != 0 or not parts:
        parts.append(str(access.offset))
    return f"{access.buffer.name}[{' + '.join(parts)}]"
