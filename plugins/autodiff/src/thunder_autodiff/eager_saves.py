"""What eager saves for the operators whose grad rules here would save something else.

It matters only for arguments and results of the call, since the caller can overwrite those before backward. Eager then
raises, or reads the new values if the write went through `.data`.
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Set

from thunder_core import BoundSymbol, Storage, Tag, TensorProxy, tensors_among
from thunder_core.ir.sizes import known_equal
from thunder_prims.prims.views import view_strides
from thunder_torch_ops import ops

DIFFERENTIATED_AT_INPUTS = frozenset(
    (
        ops.addcdiv, ops.addcmul, ops.binary_cross_entropy_with_logits, ops.cross, ops.dist, ops.fmax, ops.fmin,
        ops.frozen_batch_norm, ops.getitem, ops.glu, ops.hardshrink, ops.hardswish, ops.huber_loss, ops.lerp,
        ops.logaddexp2, ops.mish, ops.mse_loss, ops.nan_to_num, ops.nanmean, ops.nansum, ops.nll_loss, ops.prelu,
        ops.sinc, ops.smooth_l1_loss, ops.soft_margin_loss, ops.take, ops.threshold, ops.var, ops.var_mean,
    )
)  # fmt: skip
"""Composites that eager differentiates from their inputs alone, with none of their decomposition's intermediates."""

DIFFERENTIATED_AT_RESULT = frozenset((ops.exp, ops.exp2, ops.expm1, ops.reciprocal, ops.rsqrt, ops.sqrt, ops.tan))
"""Those whose derivative eager takes from the result, also where that is rounded from a float32 one."""

_NORMS = (ops.dist, ops.linalg_norm, ops.norm, ops.vector_norm)
_CHECK_THEIR_INPUT = frozenset(
    (
        ops.avg_pool1d, ops.avg_pool2d, ops.avg_pool3d, ops.gather, ops.max_pool1d, ops.max_pool2d, ops.max_pool3d,
        ops.nll_loss, ops.take, ops.take_along_dim, ops.var_mean,
    )
)  # fmt: skip


def saved_but_unread(line: BoundSymbol) -> list[TensorProxy]:
    """The tensors that eager saves for a line and that our rules do not read. Autograd still checks their versions."""
    operands = tensors_among(line.flat_proxy_args)
    results = tensors_among(line.flat_proxy_outs)
    if line.sym in _CHECK_THEIR_INPUT or (
        line.sym is ops.pad and {"reflect", "replicate"} & set(_string_arguments(line))
    ):
        return operands[:1]
    if line.sym in (ops.index_add, ops.index_copy):
        return [source for source in operands[2:] if source.requires_grad]
    if line.sym in _NORMS:
        return results
    if line.sym is ops.sgn:
        return operands + results
    return []


def is_left_to_pytorch(line: BoundSymbol, exposed: Set[Storage]) -> bool:
    """Whether what eager saves for a line is too intricate to follow, and the caller could tell.

    `exposed` is the memory of the call's arguments and results. Such a line keeps PyTorch's own graph.
    """
    operands = tensors_among(line.flat_proxy_args)
    if line.sym in (ops.matmul, ops.linear):
        return any(operand.storage in exposed for operand in _operands_that_may_be_copied(line))
    if line.sym is ops.tensordot:
        return any(operand.storage in exposed for operand in operands)
    if line.sym is ops.instance_norm:  # with given statistics
        is_intricate = any(part.sym is ops.frozen_batch_norm for part in line.subsymbols)
    else:
        is_intricate = line.sym in _NORMS and any(isinstance(arg, float) and math.isinf(arg) for arg in line.flat_args)
    return is_intricate and operands[0].storage in exposed


def _operands_that_may_be_copied(line: BoundSymbol) -> Iterator[TensorProxy]:
    """Eager multiplies matrices or one batch of them. It saves a copy of an operand that it cannot view as that."""
    left, right = next(leaf for leaf in line.leaves() if Tag.MATMUL in leaf.tags).args[:2]
    if left.ndim > 2 and right.ndim > 2:
        batch = line.output.shape[:-2]
        for operand in (left, right):
            is_broadcast = not known_equal(math.prod(operand.shape[:-2]), math.prod(batch))
            if is_broadcast or view_strides(operand, (math.prod(operand.shape[:-2]), *operand.shape[-2:])) is None:
                yield operand
    elif left.ndim > 2 and view_strides(left, (math.prod(left.shape[:-1]), left.shape[-1])) is None:
        yield left
    elif right.ndim > 2:  # it is transposed first
        yield right


def _string_arguments(line: BoundSymbol) -> list[str]:
    return [arg for arg in line.flat_args if isinstance(arg, str)]
