"""What eager saves for the operators whose grad rules here would save something else.

It matters only for arguments and results of the call, since the caller can overwrite those before backward. Eager then
raises, or reads the new values if the write went through `.data`.
"""

from __future__ import annotations

from thunder_core import BoundSymbol, TensorProxy, tensors_among
from thunder_torch_ops import ops

DIFFERENTIATED_AT_INPUTS = frozenset(
    (
        ops.addcdiv, ops.addcmul, ops.binary_cross_entropy_with_logits, ops.cross, ops.dist, ops.fmax, ops.fmin,
        ops.getitem, ops.glu, ops.hardshrink, ops.hardswish, ops.huber_loss, ops.lerp, ops.logaddexp2, ops.mish,
        ops.mse_loss, ops.nan_to_num, ops.nanmean, ops.nansum, ops.nll_loss, ops.prelu, ops.sinc, ops.smooth_l1_loss,
        ops.soft_margin_loss, ops.take, ops.threshold, ops.var, ops.var_mean,
    )
)  # fmt: skip
"""Composites that eager differentiates from their inputs alone, with none of their decomposition's intermediates."""

DIFFERENTIATED_AT_RESULT = frozenset((ops.exp, ops.exp2, ops.expm1, ops.reciprocal, ops.rsqrt, ops.sqrt, ops.tan))
"""Those whose derivative eager takes from the result, also where that is rounded from a float32 one."""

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
    if line.sym in (ops.dist, ops.linalg_norm, ops.norm, ops.vector_norm):
        return results
    if line.sym is ops.sgn:
        return operands + results
    return []


def _string_arguments(line: BoundSymbol) -> list[str]:
    return [arg for arg in line.flat_args if isinstance(arg, str)]
