"""Loads a lowered region: the function that launches its kernels, and the slow paths for what those cannot take."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch

from thunder_core import FusionSpec, KernelExecutor, Region
from thunder_core.ir import layout
from thunder_core.pipeline.compilation import compilation_of
from thunder_core.pipeline.handover import Handover
from thunder_loops.ir.printing import format_dtype
from thunder_triton import private
from thunder_triton.codegen.launch_code import python_of
from thunder_triton.codegen.operations import DTYPES
from thunder_triton.lowering import Variant, lower
from thunder_triton.runtime import driver
from thunder_triton.runtime.compiler import Binary
from thunder_triton.schedule.schedules import VECTOR_BYTES

Fusion = Callable[..., tuple[torch.Tensor, ...]]
Layout = tuple[tuple[int, ...], tuple[int, ...]]


class Loader:
    """Makes the fusions of one region. Their results are always aligned, and have the layout that the trace says."""

    def __init__(self, executor: KernelExecutor, region: Region) -> None:
        self.executor = executor
        self.region = region
        self._handover = Handover(executor, region)
        self._device = region.device

    def load(self, spec: FusionSpec, binaries: Sequence[bytes], variant: Variant) -> Fusion:
        """Make the function that launches a spec's kernels.

        It has its text in `source`, and `spec`. `trusting(positions)` gives one that does not check those arguments.
        """
        index = torch.empty(0, device=self._device).get_device() if self._device.index is None else self._device.index
        namespace: dict[str, Any] = {
            **{format_dtype(dtype): dtype for dtype in DTYPES},
            **{f"launch_{n}": driver.load(Binary.from_bytes(binary), index) for n, binary in enumerate(binaries)},
            "device_index": index,
            "empty": private.allocator(),
            "current_stream": private.stream_getter(),
            "increment_version": torch.autograd.graph.increment_version,
            "is_lazy": _is_lazy,
            "fitted": self._fitted,
            "unfused": self._unfused,
            "relaxed": self._relaxer(variant),
        }

        @functools.cache
        def trusting(positions: frozenset[int]) -> Fusion:
            python = python_of(spec.launch, positions)
            defined = dict[str, Any]()
            exec(compile(python, f"<{self.region.name}>", "exec"), namespace, defined)
            fusion: Any = _on_device(defined["fusion"], index) if torch.cuda.device_count() > 1 else defined["fusion"]
            fusion.source = "\n\n".join([*dict.fromkeys(kernel.source for kernel in spec.kernels), python + "\n"])
            fusion.spec = spec
            fusion.trusting = trusting
            return fusion

        return trusting(frozenset())

    def _relaxer(self, variant: Variant) -> Callable[[dict[str, int], dict[str, int]], Fusion]:
        """Make the function that compiles a variant's one successor, which assumes less or is for larger sizes."""
        successor: list[Fusion] = []

        def relaxed(aligned: dict[str, int], sizes: dict[str, int]) -> Fusion:
            if not successor:
                work = functools.partial(self._compile, variant.relaxed(aligned, sizes))
                successor.append(compilation_of(self.region).resume("other sizes", work))
            return successor[0]

        return relaxed

    def _compile(self, variant: Variant) -> Fusion:
        spec = lower(self.region, variant)
        return self.load(spec, [build.result() for build in self.executor.start_builds(spec.kernels)], variant)

    def _unfused(self, layouts: Sequence[Layout], *arguments: Any) -> tuple[torch.Tensor, ...]:
        def conforming(tensor: torch.Tensor, shape: tuple[int, ...], strides: tuple[int, ...]) -> torch.Tensor:
            is_aligned = tensor.data_ptr() % VECTOR_BYTES == 0
            if not tensor.numel() or (is_aligned and _has_layout(tensor, shape, strides)):
                return tensor
            return tensor.new_empty_strided(shape, strides).copy_(tensor)

        results = self._handover.function(*arguments)
        return tuple(conforming(result, *expected) for result, expected in zip(results, layouts, strict=True))

    def _fitted(
        self, tensor: torch.Tensor, shape: tuple[int, ...], strides: tuple[int, ...], dtype: torch.dtype, may_copy: bool
    ) -> torch.Tensor | None:
        """An argument that is not as the trace predicted, in the layout that the kernels address, if it can be."""
        if (tensor.shape, tensor.dtype, tensor.device) != (shape, dtype, self._device):
            return None
        if _has_layout(tensor, shape, strides):
            return tensor
        if not may_copy or not layout.is_dense(shape, strides):
            return None
        return tensor.new_empty_strided(shape, strides).copy_(tensor)


def _on_device(function: Fusion, index: int) -> Fusion:
    """Wrap a fusion so that it runs with this device current. Allocations and launches go to the current device."""
    current_device = private.device_getter()

    def fusion(*arguments: Any) -> tuple[torch.Tensor, ...]:
        if current_device() == index:
            return function(*arguments)
        with torch.cuda.device(index):
            return function(*arguments)

    return fusion


def _has_layout(tensor: torch.Tensor, shape: tuple[int, ...], strides: tuple[int, ...]) -> bool:
    return layout.same_layout(shape, tensor.stride(), strides) and not _is_lazy(tensor)


def _is_lazy(tensor: torch.Tensor) -> bool:
    """Whether a kernel would misread the tensor's memory: it is a negated view, or autograd's zeros without memory."""
    return tensor.is_neg() or not tensor.data_ptr()
