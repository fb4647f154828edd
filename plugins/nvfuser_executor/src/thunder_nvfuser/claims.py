"""Which primitives the executor takes."""

from __future__ import annotations

import torch

from thunder_core import BoundSymbol, Decline, Tag, TensorProxy, tensors_among
from thunder_core.ir.proxies import pytype
from thunder_core.ir.sizes import known_equal, known_same_shape
from thunder_nvfuser import pointwise
from thunder_nvfuser.options import option
from thunder_nvfuser.program import DTYPE_NAMES
from thunder_nvfuser.translation import RULES

MAX_RANK = 8
_BEHIND_OPTIONS = {"linear": "nv_enable_linear", "matmul": "nv_enable_matmul", "scatter": "nv_enable_scatter"}


def can_fuse(line: BoundSymbol, device_type: str) -> bool | Decline:
    """Whether nvFuser can take a primitive."""
    name = line.sym.name
    is_attention = str(line.sym.id).startswith("nvfuser.")
    tensors = tensors_among((*line.flat_proxy_args, *line.flat_proxy_outs))
    for tensor in tensors:
        if tensor.device.type != device_type:
            return Decline(f"it runs on CUDA devices, and {tensor.name} is on {tensor.device}")
    is_known = str(line.sym.id).startswith("prims.") and (name in RULES or Tag.POINTWISE in line.sym.tags)
    if not is_known and not is_attention:
        return Decline(f"it has no {name}")
    for tensor in tensors:
        if tensor.dtype not in DTYPE_NAMES or (tensor.dtype is torch.uint64 and not is_attention):
            return Decline(f"it does not take {tensor.dtype}")
        if tensor.ndim > MAX_RANK or any(known_equal(size, 0) for size in tensor.shape):
            return Decline(f"it takes no empty tensor, and none of a rank above {MAX_RANK}")
    if any(pytype(arg) is complex for arg in line.flat_args):
        return Decline("it does not take complex numbers")
    if name in _BEHIND_OPTIONS and not option(_BEHIND_OPTIONS[name]):
        return Decline(f"it takes {name} only with {_BEHIND_OPTIONS[name]}=True")
    problem = _limit_of_operator(line)
    return True if problem is None else Decline(problem)


def _limit_of_operator(line: BoundSymbol) -> str | None:
    name = line.sym.name
    args = line.args
    if name not in RULES:
        dtype = tensors_among(args)[-1].dtype
        if name in pointwise.SHIFTS and not (isinstance(args[1], int) and 0 <= args[1] < 8 * dtype.itemsize):
            return "it shifts only by a constant that is less than the width"
        return None if pointwise.supports(name, dtype) else f"it has no {name} for {dtype}"
    if name in ("slice", "slice_scatter") and not all(known_equal(step, 1) for step in args[-1]):
        return "its slices have no step"
    if name == "var_mean":
        correction = line.kwargs["correction"]
        if not args[1] or not isinstance(correction, (int, float)) or correction < 0 or correction % 1:
            return "its variance needs an axis, and a correction that is a constant count"
    if name in ("take", "take_along_axis", "scatter") and args[0].ndim == 0:
        return "it does not index a tensor of rank 0"
    if name == "scatter" and not (isinstance(args[3], TensorProxy) and known_same_shape(args[2].shape, args[3].shape)):
        return "it scatters only a tensor of the index's shape"
    if name in ("matmul", "linear") and not args[0].dtype.is_floating_point:
        return "it multiplies only matrices of floats"
    return None
