"""A call of an ATen operator, and what its schema says about the memory that it touches."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import attrs
import torch

from thunder_core.pytree import tree_leaves, tree_map
from thunder_torch_ops import private

__all__ = ["AtenCall", "Selection", "has_plain_memory"]

Selection = Callable[[torch.Tensor], torch.Tensor]
"""Picks some elements from any tensor that has the shape of a certain argument."""

_NORMS_THAT_UPDATE = (
    "native_batch_norm", "cudnn_batch_norm", "miopen_batch_norm", "batch_norm_update_stats",
    "batch_norm_gather_stats", "batch_norm_gather_stats_with_counts",
)  # fmt: skip


@attrs.frozen
class Schema:
    name: str
    parameters: tuple[str, ...]
    written: tuple[str, ...]
    has_results: bool
    is_view: bool  # it makes views or changes a tensor's metadata, and so touches no element
    is_custom: bool
    is_seeded: bool


@functools.cache
def schema_of(operator: Any) -> Schema:
    name = private.base_name(operator)
    written = private.written_arguments(operator)
    is_custom = operator.namespace not in ("aten", "prims")
    changes_metadata = torch.Tag.inplace_view in operator.tags and not name.startswith("resize")
    return Schema(
        name,
        tuple(private.parameter_types(operator)),
        written=() if changes_metadata else tuple(written),
        has_results=private.has_results(operator),
        is_view=not is_custom and (operator.is_view or changes_metadata),
        is_custom=is_custom,
        is_seeded=torch.Tag.nondeterministic_seeded in operator.tags and "backward" not in name,
    )


@attrs.frozen(eq=False)
class AtenCall:
    """`arguments` are by name. Those that have their default value may be missing."""

    operator: Any
    schema: Schema
    arguments: dict[str, Any]

    @staticmethod
    def of(operator: Any, args: Any, kwargs: dict[str, Any]) -> AtenCall:
        schema = schema_of(operator)
        return AtenCall(operator, schema, dict(zip(schema.parameters, args)) | kwargs)

    def run(self) -> Any:
        return self.operator(**self.arguments)

    def replace(self, **arguments: Any) -> AtenCall:
        return AtenCall(self.operator, self.schema, self.arguments | arguments)

    def map(self, function: Callable[[Any], Any], kind: type = torch.Tensor) -> AtenCall:
        """The call with `function` applied to each argument of this kind."""
        arguments = tree_map(lambda leaf: function(leaf) if isinstance(leaf, kind) else leaf, self.arguments)
        return AtenCall(self.operator, self.schema, arguments)

    @property
    def tensors(self) -> list[torch.Tensor]:
        return tensors_in(self.arguments)

    @property
    def written_names(self) -> tuple[str, ...]:
        if self.schema.name in _NORMS_THAT_UPDATE and self.arguments.get("training", True):
            return (*self.schema.written, "running_mean", "running_var")  # their schemas leave this out
        return self.schema.written

    @property
    def written(self) -> list[torch.Tensor]:
        return tensors_in([self.arguments.get(name) for name in self.written_names])

    @property
    def is_random(self) -> bool:
        if not self.schema.is_seeded or self.schema.name == "_fused_sdp_choice":
            return False
        return "dropout_p" not in self.schema.parameters or bool(self.arguments.get("dropout_p"))

    @property
    def is_effect(self) -> bool:
        """Whether it is a custom operator that can only have been called for what it does elsewhere."""
        return self.schema.is_custom and not self.schema.has_results and not self.schema.written

    @property
    def device(self) -> torch.device:
        tensors = self.tensors
        return self.arguments.get("device") or (tensors[0].device if tensors else torch.device("cpu"))

    def selection(self, tensor: Any) -> Selection | None:
        """For the argument that an index applies to, the elements that the call touches. `None` means all."""
        parameter, select = _INDEXED.get(self.schema.name, (None, None))
        if select is None or self.arguments.get(parameter or "") is not tensor:
            return None
        if sum(leaf is tensor for leaf in tree_leaves(self.arguments)) > 1:
            return None
        return functools.partial(select, **{name: self.arguments[name] for name in _INDEXES & self.arguments.keys()})


def has_plain_memory(tensor: torch.Tensor) -> bool:
    return tensor.layout is torch.strided and not (tensor.is_nested or tensor.is_quantized or private.is_zero(tensor))


def tensors_in(tree: Any) -> list[torch.Tensor]:
    return [leaf for leaf in tree_leaves(tree) if isinstance(leaf, torch.Tensor)]


def _by_subscripts(tensor: torch.Tensor, indices: Any) -> torch.Tensor:
    selected: torch.Tensor = torch.ops.aten.index.Tensor(tensor, indices if isinstance(indices, list) else [indices])
    return selected


def _along_an_axis(tensor: torch.Tensor, dim: int, index: torch.Tensor) -> torch.Tensor:
    return _by_subscripts(tensor, [None] * (dim % max(tensor.ndim, 1)) + [index])


def _gathered(tensor: torch.Tensor, dim: int, index: torch.Tensor) -> torch.Tensor:
    return tensor.gather(dim, index)


def _by_position(tensor: torch.Tensor, index: torch.Tensor) -> torch.Tensor:
    return tensor.take(index)


_INDEXES = {"dim", "index", "indices"}
_ALONG_AN_AXIS = ("index_select", "index_add_", "index_copy_", "index_fill_", "index_reduce_")

_SELECTIONS: tuple[tuple[tuple[str, ...], str, Callable[..., torch.Tensor]], ...] = (
    (("index", "index_put_", "_index_put_impl_", "embedding_renorm_"), "self", _by_subscripts),
    (_ALONG_AN_AXIS, "self", _along_an_axis),
    (("gather", "scatter_", "scatter_add_", "scatter_reduce_"), "self", _gathered),
    (("take", "put_"), "self", _by_position),
    (("embedding",), "weight", _by_subscripts),
)
_INDEXED = {name: (parameter, select) for names, parameter, select in _SELECTIONS for name in names}
