"""A compiled region: a few lines of generated Python that allocate the outputs and launch the kernel."""

from __future__ import annotations

import functools
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import torch

from thunder_core import Region
from thunder_core.layout import may_overlap_itself
from thunder_cpu import guard_zones, torch_private
from thunder_cpu.kernel_code import write_kernel
from thunder_cpu.outgrowing import outgrown_conditions, without_products
from thunder_cpu.pool import MIN_BYTES, pool, with_room
from thunder_cpu.runtime import DTYPE_CODES, Argument, Earlier, Status, TensorArgument, make_builtin
from thunder_cpu.target import host
from thunder_loops import Extent, Plan, plan_region
from thunder_loops.extents import estimate, value_of
from thunder_loops.printing import format_tuple
from thunder_loops.signature import Tensor

MAX_VARIANTS = 16

Fusion = Callable[..., tuple[torch.Tensor, ...]]


class BadIndex(IndexError, RuntimeError):
    """Eager raises one or the other, depending on the operator."""


_ERRORS: dict[int, Callable[[], Exception]] = {
    Status.OUT_OF_MEMORY: lambda: RuntimeError("not enough memory for a fused kernel's temporaries"),
    Status.BAD_INDEX: lambda: BadIndex("index out of range in self"),
    Status.ZERO_DIVISOR: lambda: RuntimeError("ZeroDivisionError"),
    Status.STRAY_WRITE: lambda: AssertionError("a fused kernel wrote into a guard zone, which is a bug in Thunder"),
}


def _name_of(dtype: torch.dtype) -> str:
    return str(dtype).replace(".", "_")


_DTYPES = {
    _name_of(dtype): dtype for dtype in DTYPE_CODES
}  # as globals, because an attribute of `torch` is slow to read


def compile_fusion(region: Region, arguments: Sequence[Any] | None = None) -> Fusion:
    """The function has its loops in `source`, and their code in `llvm_ir`.

    With `arguments`, it is for their very integers and strides, in place of what the region's proxies say.
    """
    plan = plan_region(region, arguments)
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
    code = write_kernel(plan, keys, host())
    passed = [*(number.name for number in numbers), *map(str, extents), *(tensor.buffer.name for tensor in tensors)]
    python = _write_launch(plan, len(region.inputs), passed)
    kernel = make_builtin(code.source, kinds, code.runs_long)
    namespace: dict[str, Any] = {
        **_DTYPES,
        "kernel": guard_zones.guarded(kernel) if guard_zones.are_enabled() else kernel,
        "empty": torch_private.empty_strided,
        "pooled": pool.empty,
        "with_room": with_room,
        "mark_written": torch_private.mark_written,
        "recover": _Recovery(region, plan),
    }
    exec(compile(python, f"<{region.name}>", "exec"), namespace)
    fusion = namespace["fusion"]
    fusion.source, fusion.llvm_ir = f"{python}\n\n# The kernel:\n\n{plan}\n", code.source
    return fusion


def _write_launch(plan: Plan, count: int, passed: Sequence[str]) -> str:
    signature = plan.signature
    parameters = ", ".join(f"a{position}" for position in range(count))
    lines = [f"{number.name} = {number.expression}" for number in signature.numbers.values()]
    if signature.positive:
        lines.append(f"if {' or '.join(f'{size} < 1' for size in signature.positive)}:")
        lines.append(f"    return recover.specialized({parameters})")
    if conditions := outgrown_conditions(plan):
        lines.append(f"if {' or '.join(conditions)}:")
        lines.append(f"    return recover.without_products({parameters})")
    lines += [f"{tensor.buffer.name} = {_allocation(tensor)}" for tensor in signature.outputs]
    lines.append(f"if status := kernel({', '.join(passed)}):")
    numbers = format_tuple(number.name for number in signature.numbers.values())
    lines.append(f"    return recover(status, fusion, {numbers}, {parameters})")
    if written := _written_inputs(plan):
        lines.append(f"mark_written({format_tuple(f'a{position}' for position in written)})")
    lines.append(f"return {format_tuple(tensor.buffer.name for tensor in signature.outputs)}")
    return "\n    ".join([f"def fusion({parameters}):", *lines])


def _allocation(tensor: Tensor) -> str:
    count, dtype = tensor.buffer.size, tensor.buffer.dtype
    layout = f"{format_tuple(tensor.shape)}, {format_tuple(tensor.strides)}, {_name_of(dtype)}"
    if 0 in tensor.shape or estimate(count) * dtype.itemsize < MIN_BYTES:
        return f"empty({layout})"
    return f"pooled({layout}, {count if isinstance(count, int) else f'with_room({count})'})"


def _written_inputs(plan: Plan) -> list[int]:
    written = {access.buffer for stage in plan.stages for access in stage.writes}
    return [position for position, tensor in plan.signature.inputs.items() if tensor.buffer in written]


class _Recovery:
    """The slow path, for calls that raise and for arguments that are not as the trace predicted."""

    def __init__(self, region: Region, plan: Plan) -> None:
        self._region = region
        self._signature = plan.signature
        self._written = _written_inputs(plan)
        self._variants: dict[Hashable, Fusion] = {}

    def __call__(
        self, status: int, fusion: Fusion, numbers: Sequence[Any], *arguments: Any
    ) -> tuple[torch.Tensor, ...]:
        if status != Status.MISMATCH:
            raise _ERRORS[status]()
        values = {number.name: value for number, value in zip(self._signature.numbers.values(), numbers)}
        fixed = list(arguments)
        for position, tensor in self._signature.inputs.items():
            shape, strides = (tuple(value_of(n, values) for n in some) for some in (tensor.shape, tensor.strides))
            given = arguments[position]
            self._check(position, given, shape, tensor.buffer.dtype)
            has_strides = all(size == 1 or a == b for size, a, b in zip(shape, strides, given.stride()))
            if 0 in shape or (has_strides and torch_private.is_plain(given)):
                continue
            if not has_strides and (self._written or may_overlap_itself(shape, strides)):
                return self.specialized(*arguments)
            with torch.no_grad():
                fixed[position] = _copy(given, strides)
        if all(new is old for new, old in zip(fixed, arguments)):
            raise RuntimeError(f"{self._region.name} cannot read the memory of its arguments")
        outputs = fusion(*fixed)
        with torch.no_grad():
            for position in self._written:
                if fixed[position] is not arguments[position]:
                    arguments[position].copy_(fixed[position])
        return outputs

    @functools.cached_property
    def without_products(self) -> Fusion:
        return without_products(self._region)

    def specialized(self, *arguments: Any) -> tuple[torch.Tensor, ...]:
        """Run code that is made for these very sizes and strides."""
        key = tuple(a.stride() if isinstance(a, torch.Tensor) else a if isinstance(a, int) else None for a in arguments)
        if (variant := self._variants.get(key)) is None:
            if len(self._variants) >= MAX_VARIANTS:
                self._variants.clear()
            variant = self._variants[key] = compile_fusion(self._region, arguments)
        return variant(*arguments)

    def _check(self, position: int, given: Any, shape: tuple[int, ...], dtype: torch.dtype) -> None:
        if isinstance(given, torch.Tensor) and (given.shape, given.dtype, given.device.type) == (shape, dtype, "cpu"):
            return
        found = (
            f"{given.dtype} {tuple(given.shape)} on {given.device}" if isinstance(given, torch.Tensor) else type(given)
        )
        name = self._region.inputs[position].name
        raise RuntimeError(f"{self._region.name} was compiled for {name} to be {dtype} {shape} on cpu, and got {found}")


def _copy(tensor: torch.Tensor, strides: tuple[int, ...]) -> torch.Tensor:
    """A plain tensor. Along a stride of 0 the original repeats one element too, and it is copied once."""
    copy = torch_private.empty_strided(tuple(tensor.shape), strides, tensor.dtype)
    once = tuple(slice(None) if stride else slice(1) for stride in strides)
    copy[once].copy_(tensor[once])
    return copy
