"""Loads a lowered region: the function that launches its kernel, and the slow path for what that cannot take."""

from __future__ import annotations

import functools
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import torch

from thunder_core import Executor, FusionSpec, KernelExecutor, Region
from thunder_core.executors.ranking import get_always_executors
from thunder_core.ir.layout import may_overlap_itself
from thunder_core.pipeline.compilation import compilation_of
from thunder_cpu import private
from thunder_cpu.lowering import lower, plan_for
from thunder_cpu.runtime import guard_zones
from thunder_cpu.runtime.launcher import DTYPE_CODES, Status, make_builtin
from thunder_cpu.runtime.pool import pool
from thunder_loops.ir.printing import format_dtype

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


def load_fusion(
    executor: KernelExecutor, for_large_matmuls: Executor, spec: FusionSpec, objects: Sequence[bytes], region: Region
) -> Fusion:
    """Make the function that runs a region's kernel.

    It has its loops in `source`, and their code in `llvm_ir`. `for_large_matmuls` fuses the region again, should
    symbolic sizes make a matmul too large for it.
    """
    kernel = make_builtin(executor, spec, objects)
    kernel = guard_zones.guarded(kernel) if guard_zones.are_enabled() else kernel
    namespace: dict[str, Any] = {
        **{format_dtype(dtype): dtype for dtype in DTYPE_CODES},
        "kernel": kernel,
        "empty": private.empty_strided,
        "pooled": pool.empty,
        "mark_written": private.mark_written,
        "recover": _Recovery(executor, for_large_matmuls, spec, region),
    }
    exec(compile(spec.launch["python"], f"<{region.name}>", "exec"), namespace)
    fusion = namespace["fusion"]
    fusion.source = f"{spec.launch['python']}\n\n# The kernel:\n\n{spec.launch['loops']}\n"
    fusion.llvm_ir = "\n\n".join(kernel.source for kernel in spec.kernels)
    return fusion


def in_pieces(for_large_matmuls: Executor, region: Region) -> Fusion:
    """The region as several fusions, with PyTorch's matmuls and attention between them."""
    return compilation_of(region).recompile("larger matmuls", region, [for_large_matmuls, *get_always_executors()])


class _Recovery:
    """The slow path, for calls that raise and for arguments that are not as the trace predicted."""

    def __init__(self, executor: KernelExecutor, for_large_matmuls: Executor, spec: FusionSpec, region: Region) -> None:
        self._for_large_matmuls = for_large_matmuls
        self._executor = executor
        self._launch = spec.launch
        self._region = region
        self._written = spec.launch["written"]
        self._variants: dict[Hashable, Fusion] = {}
        self._retuned: dict[Hashable, Fusion] = {}

    def __call__(
        self, status: int, fusion: Fusion, numbers: Sequence[Any], *arguments: Any
    ) -> tuple[torch.Tensor, ...]:
        if status != Status.MISMATCH:
            raise _ERRORS[status]()
        fixed = list(arguments)
        for position, (shape, strides) in self._layouts(*numbers).items():
            given = arguments[position]
            self._check(position, given, shape)
            has_strides = all(size == 1 or a == b for size, a, b in zip(shape, strides, given.stride()))
            if 0 in shape or (has_strides and private.is_plain(given)):
                continue
            if position in self._written and not private.is_plain(given):
                return self._unfused(*arguments)  # copying it out and back would write every element
            if not has_strides and (self._written or may_overlap_itself(shape, strides)):
                return self.specialized(*arguments)
            with torch.no_grad():
                fixed[position] = _copy(given, strides)
        if all(new is old for new, old in zip(fixed, arguments)):
            raise RuntimeError(f"{self._region.name} cannot read the memory of its arguments")
        return fusion(*fixed)

    @functools.cached_property
    def _unfused(self) -> Fusion:
        """The region as calls of PyTorch."""
        return compilation_of(self._region).recompile("a special tensor", self._region, get_always_executors())

    @functools.cached_property
    def _layouts(self) -> Callable[..., dict[int, tuple[tuple[int, ...], tuple[int, ...]]]]:
        return eval(self._launch["layouts"])

    @functools.cached_property
    def without_matmuls(self) -> Fusion:
        return in_pieces(self._for_large_matmuls, self._region)

    def specialized(self, *arguments: Any) -> tuple[torch.Tensor, ...]:
        """Run code that is made for these very sizes and strides, or PyTorch's if they keep changing."""
        key = tuple(a.stride() if isinstance(a, torch.Tensor) else a if isinstance(a, int) else None for a in arguments)
        if (variant := self._variants.get(key)) is None:
            if len(self._variants) >= MAX_VARIANTS:
                return self._unfused(*arguments)
            work = functools.partial(self._compile_for, arguments)
            variant = self._variants[key] = compilation_of(self._region).resume("other strides", work)
        return variant(*arguments)

    def retuned(self, reasons: Hashable, numbers: Sequence[Any], *arguments: Any) -> tuple[torch.Tensor, ...]:
        """Run code for any sizes, whose tiles were chosen for the first call that came for the same `reasons`."""

        def compile_for_these_sizes() -> Fusion:
            plan = plan_for(self._region, examples={f"n{position}": n for position, n in enumerate(numbers)})
            return self._executor.compile_spec(lower(plan, len(arguments), is_retuned=True), self._region)

        if reasons not in self._retuned:
            self._retuned[reasons] = compilation_of(self._region).resume("other tiles", compile_for_these_sizes)
        return self._retuned[reasons](*arguments)

    def _compile_for(self, arguments: Sequence[Any]) -> Fusion:
        return self._executor.compile_spec(lower(plan_for(self._region, arguments), len(arguments)), self._region)

    def _check(self, position: int, given: Any, shape: tuple[int, ...]) -> None:
        proxy: Any = self._region.inputs[position]
        name = proxy.name
        dtype = proxy.dtype
        if isinstance(given, torch.Tensor) and (given.shape, given.dtype, given.device.type) == (shape, dtype, "cpu"):
            return
        found = (
            f"{given.dtype} {tuple(given.shape)} on {given.device}" if isinstance(given, torch.Tensor) else type(given)
        )
        raise RuntimeError(f"{self._region.name} was compiled for {name} to be {dtype} {shape} on cpu, and got {found}")


def _copy(tensor: torch.Tensor, strides: tuple[int, ...]) -> torch.Tensor:
    """Copy a tensor into a plain one with these strides. Along a stride of 0 only one element is copied."""
    copy = private.empty_strided(tuple(tensor.shape), strides, tensor.dtype)
    once = tuple(slice(None) if stride else slice(1) for stride in strides)
    copy[once].copy_(tensor[once])
    return copy
