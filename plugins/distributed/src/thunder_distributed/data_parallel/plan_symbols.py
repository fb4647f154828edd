"""The lines by which a plan takes part in a trace.

The first few stand for all of a module's parameters at once, which is how autodiff sees them. Bucketing then turns
them into the lines for one bucket, around the ordinary collectives.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch

from thunder_core import AnyProxy, Symbol, Tag, TensorProxy
from thunder_core.ir.sizes import Int
from thunder_distributed.collectives.prims import FutureProxy, primitive
from thunder_distributed.data_parallel import uncompiled
from thunder_distributed.data_parallel.buckets import Bucket, ShardedBucket
from thunder_distributed.data_parallel.ordering import Order
from thunder_distributed.data_parallel.plan import Plan, sum_of
from thunder_prims.prims.views import view_of
from thunder_prims.tags import AutogradTag

Proxies = Sequence[TensorProxy]


def _like(tensor: torch.Tensor | TensorProxy, shape: Sequence[Int]) -> TensorProxy:
    return TensorProxy(shape=tuple(shape), dtype=tensor.dtype, device=tensor.device)


def _nothing(*args: Any) -> None:
    return None


def _replicate_meta(plan: Plan, parameters: Proxies) -> Proxies:
    return tuple(view_of(parameter, parameter.shape, parameter.strides) for parameter in parameters)


def _unshard_meta(plan: Plan, shards: Proxies, syncs: bool) -> Proxies:
    return tuple(_like(shard, plan.full_shape(index)) for index, shard in enumerate(shards))


def _reduce_gradients_meta(plan: Plan, members: Sequence[int], grads: Any) -> Proxies:
    return tuple(_like(plan.parameters[index], plan.parameters[index].shape) for index in members)


def _pack_gradients_meta(plan: Plan, bucket: Bucket, grads: Any) -> TensorProxy:
    return _like(bucket.parameters[0], (bucket.rows, bucket.width))


def _unpack_gradients_meta(bucket: Bucket, row: TensorProxy, maybe_missing: Sequence[int]) -> Proxies:
    return tuple(_like(row, parameter.shape) for parameter in bucket.parameters)


def _pack_shards_meta(bucket: ShardedBucket, shards: Proxies) -> TensorProxy:
    return _like(shards[0], (1, sum(bucket.widths)))


def _unpack_parameters_meta(bucket: ShardedBucket, rows: TensorProxy) -> Proxies:
    return tuple(_like(rows, shape) for shape in bucket.shapes)


def _copies_meta(plan: Plan, values: Proxies) -> Proxies:
    return tuple(TensorProxy(like=value) for value in values)


def _copies(plan: Plan, values: Sequence[torch.Tensor]) -> tuple[torch.Tensor, ...]:
    return tuple(value.clone() for value in values)


def _gather_meta(packed: TensorProxy, plan: Plan, order: AnyProxy) -> FutureProxy:
    return FutureProxy(_like(packed, (plan.group.size(), packed.shape[1])))


def _reduce_meta(packed: TensorProxy, bucket: Bucket, order: AnyProxy) -> FutureProxy:
    return FutureProxy(_like(packed, (1, bucket.width)))


def _in_order(name: str, meta: Callable[..., Any], start: Callable[..., Any]) -> Symbol:
    """A collective that an `Order` starts. It prints as the plain one does."""
    symbol = primitive(name, meta, start, Tag.COLLECTIVE)
    symbol.id = f"{symbol.id}_in_order"
    return symbol


track = primitive("track", _nothing, _nothing, Tag.MAY_RAISE)
"""(plan, parameters): the gradients of their later uses are to be reduced. Its tag only keeps it in the trace."""

replicate = primitive("replicate", _replicate_meta, uncompiled.whole_parameters, Tag.VIEW)
unshard = primitive("unshard", _unshard_meta, uncompiled.whole_parameters, Tag.COLLECTIVE)
unshard_unsaved = primitive(
    "unshard_unsaved", _unshard_meta, uncompiled.whole_parameters, Tag.COLLECTIVE, AutogradTag.RECOMPUTE
)
UNSHARDING = (unshard, unshard_unsaved)

end_of_call = primitive("end_of_call", _nothing, _nothing, Tag.MAY_RAISE)
"""(plan): its module returns here. Its tag only keeps it in the trace."""
hand_out = primitive("hand_out", _copies_meta, _copies)
"""(plan, values): what later lines get from a call. Backward cannot compute these again, and so needs no gather yet."""
begin_backward = primitive("begin_backward", _nothing, _nothing, Tag.EFFECT)
"""(plan): the backward of a call starts here."""

reduce_gradients = primitive("reduce_gradients", _reduce_gradients_meta, Plan.reduce, Tag.COLLECTIVE)
keep_gradients = primitive("keep_gradients", _nothing, Plan.keep_gradients, Tag.EFFECT)

pack_gradients = primitive("pack_gradients", _pack_gradients_meta, Plan.pack_gradients, Tag.EFFECT)
unpack_gradients = primitive("unpack_gradients", _unpack_gradients_meta, Bucket.unpack_gradients)
pack_shards = primitive("pack_shards", _pack_shards_meta, ShardedBucket.pack_shards)
pack_own_shards = primitive(
    "pack_own_shards", lambda bucket: _pack_shards_meta(bucket, bucket.parameters), ShardedBucket.pack_own_shards
)
unpack_parameters = primitive("unpack_parameters", _unpack_parameters_meta, ShardedBucket.unpack_parameters)
add_gradients = primitive("add_gradients", lambda first, second: TensorProxy(like=first), sum_of)

agree_on_order = primitive("agree_on_order", lambda plan, needs: AnyProxy("order"), Order, Tag.COLLECTIVE)
gather_in_order = _in_order("all_gather", _gather_meta, lambda packed, plan, order: order.start_gather(packed))
reduce_in_order = _in_order(
    "reduce_scatter", _reduce_meta, lambda packed, bucket, order: order.start_reduction(packed, bucket)
)

after = primitive("after", _nothing, _nothing, Tag.BARRIER)
"""No later line runs before its arguments exist. A fuser would otherwise touch every weight at the start."""
