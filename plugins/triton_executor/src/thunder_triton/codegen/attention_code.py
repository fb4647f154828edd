"""Attention for a few queries as Triton source. A program walks over blocks of keys with an online softmax."""

from __future__ import annotations

from collections.abc import Sequence

import torch

from thunder_loops import Access, Extent
from thunder_triton.codegen import operations
from thunder_triton.codegen.indexing import INDENT, Parameters
from thunder_triton.schedule.attention import AttentionKernel, padded

_FLOAT = torch.float32


class AttentionWriter:
    """Writes an attention kernel's body into `lines`, which read the variable `program`."""

    checks_indices = False

    def __init__(self, kernel: AttentionKernel, is_wide: bool) -> None:
        self.kernel, self.parameters = kernel, Parameters()
        self.loaded = {access.buffer for access in kernel.reads}
        self._step = kernel.step
        self._widening = ".to(tl.int64)" if is_wide else ""
        step = kernel.step
        (block,) = kernel.column_blocks
        keys = self.parameters.size(step.keys)
        bound = f"tl.full((), {keys}, tl.int64)" if is_wide else keys
        queries = padded(step.shape[2])
        self.lines = [
            f"split = program % {kernel.splits}",
            f"head = program // {kernel.splits} % {step.shape[1]}",
            f"batch = program // {kernel.splits * step.shape[1]}",
            *self._axis("query", step.shape[2]),
            *self._axis("feature", step.features),
            *self._axis("column", step.shape[3]),
            f"q = {self._load(step.query, 'query', 'feature')}",
            # Finite, so that the difference from it is never NaN while all scores are masked out.
            f"largest = tl.broadcast_to({operations.constant(torch.finfo(_FLOAT).min, _FLOAT)}, ({queries}, 1))",
            f"total = tl.zeros(({queries}, 1), tl.float32)",
            f"weighted = tl.zeros(({queries}, {padded(step.shape[3])}), tl.float32)",
            f"for start in range(split * {block}, {bound}, {kernel.splits * block}):",
            *(INDENT + line for line in self._block_of_keys(block)),
            *self._results(),
        ]

    def _axis(self, name: str, extent: Extent, start: str = "", block: int | None = None) -> list[str]:
        lanes = f"tl.arange(0, {block or padded(extent)}){self._widening}"
        return [f"{name} = {start}{lanes}", f"{name}_mask = {name} < {self.parameters.size(extent)}"]

    def _block_of_keys(self, block: int) -> list[str]:
        step = self._step
        dtype = step.query.buffer.dtype
        precision = ', input_precision="ieee"' if dtype is _FLOAT else ""
        lines = [
            *self._axis("key", step.keys, "start + ", block),
            f"k = {self._load(step.key, 'key', 'feature')}",
            f"v = {self._load(step.value, 'key', 'column')}",
            f"scores = tl.dot(q, tl.trans(k){precision}) * {operations.constant(step.scale, _FLOAT)}",
        ]
        if step.mask is not None:
            mask = self._load(step.mask, "query", "key")
            if step.mask.buffer.dtype is torch.bool:
                lines.append(f'scores += tl.where({mask}, 0.0, float("-inf"))')
            else:
                lines.append(f"scores += {operations.cast(mask, step.mask.buffer.dtype, _FLOAT)}")
        return [
            *lines,
            'scores = tl.where(key_mask[None, :], scores, float("-inf"))',
            "new_largest = maximum(largest, tl.reduce(scores, 1, maximum)[:, None])",
            "kept = tl.exp(largest - new_largest)",
            "weights = tl.exp(scores - new_largest)",
            "largest = new_largest",
            "total = total * kept + tl.sum(weights, 1)[:, None]",
            f"weighted = weighted * kept + tl.dot({operations.cast('weights', _FLOAT, dtype)}, v{precision})",
        ]

    def _results(self) -> list[str]:
        both = "query_mask[:, None] & column_mask[None, :]"
        if not self.kernel.partials:
            result = self._step.result
            value = operations.cast("(weighted / tl.where(total == 0, 1.0, total))", _FLOAT, result.buffer.dtype)
            return [f"tl.store({self._address(result, ['query[:, None]', 'column[None, :]'])}, {value}, {both})"]
        largest, total, weighted = self.kernel.partials
        place = ["query[:, None]", "split"]
        return [
            f"tl.store({self._address(largest, place)}, largest, query_mask[:, None])",
            f"tl.store({self._address(total, place)}, total, query_mask[:, None])",
            f"tl.store({self._address(weighted, [*place, 'column[None, :]'])}, weighted, {both})",
        ]

    def _load(self, access: Access, rows: str, columns: str) -> str:
        """A block, with zeros past the end of either axis."""
        address = self._address(access, [f"{rows}[:, None]", f"{columns}[None, :]"])
        return f"tl.load({address}, {rows}_mask[:, None] & {columns}_mask[None, :], 0)"

    def _address(self, access: Access, indices: Sequence[str]) -> str:
        size = self.parameters.size
        terms = [f"{index} * {size(stride)}" for index, stride in zip(["batch", "head", *indices], access.strides)]
        return f"{self.parameters.pointer(access.buffer)} + ({' + '.join([size(access.offset), *terms])})"
