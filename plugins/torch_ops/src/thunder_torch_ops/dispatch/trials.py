"""Finds the metadata of an operator's results by running it on stand-ins: once for equal arguments, and small."""

from __future__ import annotations

import math
from collections.abc import Hashable, Sequence
from typing import Any

import attrs
import torch

from thunder_core.ir import layout
from thunder_core.pytree import tree_leaves, tree_map
from thunder_torch_ops import private
from thunder_torch_ops.dispatch.calls import AtenCall, has_plain_memory, tensors_in
from thunder_torch_ops.dispatch.draws import drawing_from
from thunder_torch_ops.dispatch.overlay import Geometry
from thunder_torch_ops.dispatch.zeros import Zeros

_KEPT_SIZE = 8  # a size up to this one is tried as it is

# Besides the pointwise operators: those that only compare sizes, and give each result sizes of their arguments.
_SHRINKABLE = frozenset(
    """
    sum nansum mean prod amax amin max min argmax argmin any all var std var_mean std_mean linalg_vector_norm logsumexp
    cumsum _softmax _log_softmax _softmax_backward_data _log_softmax_backward_data _to_copy copy_ fill_ zero_ flip tril
    triu masked_fill_ mm bmm addmm baddbmm index index_select gather embedding index_put_ index_add_ index_copy_
    index_fill_ scatter_ scatter_add_ uniform_ normal_ bernoulli_ empty zeros ones full rand randn new_empty new_zeros
    new_ones new_full empty_like zeros_like ones_like full_like rand_like randn_like _fused_adam_ _fused_adamw_
    """.split()  # noqa: SIM905
)


@attrs.frozen
class Argument:
    """A result that is the call's tensor at this position."""

    position: int


@attrs.frozen
class Fresh:
    """A result in new memory."""

    geometry: Geometry
    device: torch.device


@attrs.frozen
class Outcome:
    """`result` has an `Argument` or a `Fresh` for each tensor. `resized` are written tensors, by position."""

    result: Any
    resized: dict[int, Geometry]
    only_makes_views: bool = False


def outcome_of(call: AtenCall, before: Sequence[Geometry], result: Any) -> Outcome:
    """Describe the result of a call that has run. `before` is how its tensors lay until then."""
    tensors = call.tensors
    positions = {id(tensor): position for position, tensor in enumerate(tensors)}
    memory = set(map(private.storage_identity, tensors))

    def describe(leaf: Any) -> Any:
        if not isinstance(leaf, torch.Tensor):
            return leaf
        return Argument(positions[id(leaf)]) if id(leaf) in positions else Fresh(Geometry.of(leaf), leaf.device)

    written = [positions[id(tensor)] for tensor in call.written]
    resized = {at: Geometry.of(tensors[at]) for at in written if Geometry.of(tensors[at]) != before[at]}
    results = tensors_in(result)
    only_views = bool(results) and not written and all(private.storage_identity(each) in memory for each in results)
    return Outcome(tree_map(describe, result), resized, only_views)


class Trials:
    """The outcomes of the calls that have been tried."""

    def __init__(self, zeros: Zeros) -> None:
        self._zeros = zeros
        self._outcomes: dict[Hashable, Outcome | None] = {}

    def outcome(self, call: AtenCall) -> Outcome | None:
        """`None` if stand-ins cannot tell: the call raised for them, or gave something other than tensors."""
        shared = _sharing_written_memory(call)
        key = call.operator, _signature(call.arguments), shared
        if key not in self._outcomes:
            self._outcomes[key] = (None if shared else self._shrunk(call)) or self._at_full_size(call)
        return self._outcomes[key]

    def _at_full_size(self, call: AtenCall) -> Outcome | None:
        written: dict[int, torch.UntypedStorage] = {}
        for tensor in call.written:
            memory = private.storage_identity(tensor)
            users = (other for other in call.tensors if private.storage_identity(other) == memory)
            nbytes = max(Geometry.of(user).nbytes for user in users)
            written[memory] = torch.empty(nbytes, dtype=torch.uint8, device=tensor.device).untyped_storage()

        def stand_in(tensor: torch.Tensor) -> torch.Tensor:
            geometry = Geometry.of(tensor)
            storage = written.get(private.storage_identity(tensor))
            if storage is not None:
                return geometry.on(storage).fill_(_filling(call, tensor))
            if not _filling(call, tensor) and self._zeros.has_room(geometry.nbytes, tensor.device):
                return geometry.on(self._zeros.storage(geometry.nbytes, tensor.device))
            return _filled(call, tensor, geometry)

        try:
            return _tried(call.map(stand_in))
        except Exception:
            return None

    def _shrunk(self, call: AtenCall) -> Outcome | None:
        """Each large size is replaced by a small one that compares in the same way with the others."""
        name = call.schema.name
        if not (torch.Tag.pointwise in call.operator.tags or name in _SHRINKABLE or name.startswith("_foreach_")):
            return None
        shapes = [call.arguments.get("size", ()), *(tensor.shape for tensor in call.tensors)]
        large = sorted({size for shape in shapes for size in shape if size > _KEPT_SIZE})
        if not large:
            return None
        small = {size: number for number, size in enumerate(large, _KEPT_SIZE + 1)}
        real = {number: size for size, number in small.items()}

        def grown(leaf: Any) -> Any:
            return attrs.evolve(leaf, geometry=_scaled(leaf.geometry, real)) if isinstance(leaf, Fresh) else leaf

        if "size" in call.arguments:
            call = call.replace(size=[small.get(size, size) for size in call.arguments["size"]])
        try:
            outcome = _tried(call.map(lambda tensor: _filled(call, tensor, _scaled(Geometry.of(tensor), small))))
            if outcome is None or outcome.resized or outcome.only_makes_views:
                return None
            return Outcome(tree_map(grown, outcome.result), {})
        except Exception:
            return None


def _tried(call: AtenCall) -> Outcome | None:
    if call.is_random:
        call = drawing_from(call, torch.Generator(call.device))
    before = list(map(Geometry.of, call.tensors))
    result = call.run()
    has_tensors = any(isinstance(leaf, torch.Tensor) for leaf in tree_leaves(result))
    if not all(map(has_plain_memory, tensors_in(result))) or not (has_tensors or call.written):
        return None
    return outcome_of(call, before, result)


def _filling(call: AtenCall, tensor: torch.Tensor) -> int:
    """Zero is a valid index, and one a valid divisor and probability."""
    if tensor.is_floating_point():
        return int(call.is_random and "dropout_p" not in call.schema.parameters)
    return int(torch.Tag.pointwise in call.operator.tags or "divide" in call.schema.name)


def _filled(call: AtenCall, like: torch.Tensor, geometry: Geometry) -> torch.Tensor:
    count = geometry.nbytes // geometry.dtype.itemsize
    memory = torch.full((count,), _filling(call, like), dtype=geometry.dtype, device=like.device)
    return geometry.on(memory.untyped_storage())


def _scaled(geometry: Geometry, sizes: dict[int, int]) -> Geometry:
    """With other sizes, and the same order of axes, gaps and broadcasts. Raises for a size that is not provided for."""
    shape = tuple(size if size <= _KEPT_SIZE else sizes[size] for size in geometry.shape)
    axes = [axis for axis, stride in enumerate(geometry.strides) if stride]
    if layout.may_overlap_itself(*([values[axis] for axis in axes] for values in (geometry.shape, geometry.strides))):
        raise ValueError("no other sizes overlap in the same way")
    strides = [0] * len(shape)
    spans = {1: 1}  # of the axes so far, before and after
    for axis in sorted(axes, key=lambda axis: (geometry.strides[axis], geometry.shape[axis])):
        stride = geometry.strides[axis]
        strides[axis] = spans.setdefault(stride, max(spans.values()) + 1)
        spans.setdefault(stride * max(geometry.shape[axis], 1), strides[axis] * max(shape[axis], 1))
    return geometry._replace(shape=shape, strides=tuple(strides), offset=0)


def _sharing_written_memory(call: AtenCall) -> tuple[tuple[int, int, int], ...]:
    """Where the arguments lie that share memory with a written one, since PyTorch refuses some overlaps."""
    written = set(map(private.storage_identity, call.written))
    users: dict[int, list[tuple[int, torch.Tensor]]] = {}
    for position, tensor in enumerate(call.tensors if written else ()):
        if (memory := private.storage_identity(tensor)) in written:
            users.setdefault(memory, []).append((position, tensor))
    places = []
    for (first, anchor), *others in users.values():
        if any(Geometry.of(other) != Geometry.of(anchor) for _, other in others):
            places += [(first, at, int(other.storage_offset() - anchor.storage_offset())) for at, other in others]
    return tuple(places)


def _signature(value: Any) -> Hashable:
    if isinstance(value, torch.Tensor):
        return value.dtype, value.device, value.shape, value.stride(), value.is_conj(), value.is_neg()
    if isinstance(value, (list, tuple)):
        return tuple(map(_signature, value))
    if isinstance(value, dict):
        return tuple((name, _signature(item)) for name, item in value.items())
    if isinstance(value, float) and math.isnan(value):
        return "nan"
    return (type(value), value) if isinstance(value, Hashable) else object()
