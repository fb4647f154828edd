"""Matrix products."""

from __future__ import annotations

import math
import string
from collections.abc import Sequence
from typing import Any

from thunder_core import Tag, TensorProxy
from thunder_prims import clang, prims
from thunder_prims.dtypes import is_inexact
from thunder_torch_ops.definition import adapt, language, opaque_if, real_only, resolve, torch_symbol, widened
from thunder_torch_ops.ops.binary import is_constant


@torch_symbol("matmul", "linalg.matmul")
def matmul(input: TensorProxy, other: TensorProxy) -> TensorProxy:
    return prims.matmul(input, other)


language.functions[resolve("torch.Tensor.__matmul__")] = language.methods["__matmul__"] = matmul
adapt(lambda self, other: matmul(other, self), "Tensor.__rmatmul__")


@torch_symbol()
def mm(input: TensorProxy, mat2: TensorProxy) -> TensorProxy:
    return prims.matmul(input, mat2)


@torch_symbol()
def bmm(input: TensorProxy, mat2: TensorProxy) -> TensorProxy:
    return prims.matmul(input, mat2)


@torch_symbol()
def mv(input: TensorProxy, vec: TensorProxy) -> TensorProxy:
    return prims.matmul(input, vec)


@torch_symbol()
def dot(input: TensorProxy, tensor: TensorProxy) -> TensorProxy:
    return clang.sum(widened(input) * widened(tensor), dtype=widened(input).dtype).convert(input.dtype)


@torch_symbol("linalg.vecdot")
def vecdot(x: TensorProxy, y: TensorProxy, *, dim: int = -1) -> TensorProxy:
    return clang.sum(x.conj() * y, dim)


@torch_symbol("outer", "ger")
def outer(input: TensorProxy, vec2: TensorProxy) -> TensorProxy:
    return clang.unsqueeze(input, 1) * vec2


@torch_symbol("F.linear")
def linear(input: TensorProxy, weight: TensorProxy, bias: TensorProxy | None = None) -> TensorProxy:
    return prims.linear(input, weight, bias)


def _scaled_sum(input: TensorProxy, product: TensorProxy, beta: Any, alpha: Any) -> TensorProxy:
    opaque_if(is_constant(beta, 0) or not is_inexact(input.dtype), "beta=0, which ignores NaN, or integers")
    product = product if is_constant(alpha, 1) else product * alpha
    return product + (input if is_constant(beta, 1) else input * beta)


@torch_symbol()
def addmm(input: TensorProxy, mat1: TensorProxy, mat2: TensorProxy, *, beta: Any = 1, alpha: Any = 1) -> TensorProxy:
    if is_constant(beta, 1) and is_constant(alpha, 1) and input.ndim == 1 and input.shape[0] == mat2.shape[1]:
        return prims.linear(mat1, clang.swap_axes(mat2, 0, 1), input)
    return _scaled_sum(input, prims.matmul(mat1, mat2), beta, alpha)


@torch_symbol()
def addmv(input: TensorProxy, mat: TensorProxy, vec: TensorProxy, *, beta: Any = 1, alpha: Any = 1) -> TensorProxy:
    return _scaled_sum(input, prims.matmul(mat, vec), beta, alpha)


@torch_symbol()
def addr(input: TensorProxy, vec1: TensorProxy, vec2: TensorProxy, *, beta: Any = 1, alpha: Any = 1) -> TensorProxy:
    return _scaled_sum(input, outer.meta(vec1, vec2), beta, alpha)


@torch_symbol()
def baddbmm(
    input: TensorProxy, batch1: TensorProxy, batch2: TensorProxy, *, beta: Any = 1, alpha: Any = 1
) -> TensorProxy:
    return _scaled_sum(input, prims.matmul(batch1, batch2), beta, alpha)


@torch_symbol("linalg.multi_dot")
def multi_dot(tensors: Sequence[TensorProxy]) -> TensorProxy:
    """Describe the result. It is not decomposed, because PyTorch picks the cheapest order."""
    return TensorProxy(like=tensors[0], shape=(*tensors[0].shape[:-1], *tensors[-1].shape[1:]))


@torch_symbol("torch._grouped_mm", "F.grouped_mm", tags=[Tag.MAY_RAISE])
def grouped_mm(
    a: TensorProxy, b: TensorProxy, offs: Any = None, bias: Any = None, out_dtype: Any = None
) -> TensorProxy:
    # A 2-d operand is cut into groups at `offs`. With two of them, it is the inner axis that is cut.
    groups = (offs.shape[0],) if a.ndim == b.ndim == 2 else (a.shape[0],) if a.ndim == b.ndim else ()
    return TensorProxy(like=a, shape=(*groups, a.shape[-2], b.shape[-1]), dtype=out_dtype)


@torch_symbol("torch._scaled_mm", tags=[Tag.NOT_DIFFERENTIABLE])
def scaled_mm(
    a: TensorProxy, b: TensorProxy, scale_a: Any, scale_b: Any, bias: Any = None, scale_result: Any = None,
    out_dtype: Any = None, use_fast_accum: bool = False,
) -> TensorProxy:  # fmt: skip
    return TensorProxy(like=a, shape=(a.shape[0], b.shape[1]), dtype=out_dtype)


Labelled = tuple[TensorProxy, str]


@torch_symbol("torch.einsum")
def einsum(equation: str, *operands: Any) -> TensorProxy:
    """Contracts from left to right, each pair as one batched product."""
    tensors = operands[0] if len(operands) == 1 and isinstance(operands[0], (tuple, list)) else operands
    real_only(*tensors)
    opaque_if(
        len({tensor.dtype for tensor in tensors}) > 1 or not is_inexact(tensors[0].dtype), "mixed or exact dtypes"
    )
    terms, result = _parse_equation(equation, tensors)
    current: Labelled = tensors[0], terms[0]
    for position in range(1, len(terms)):
        current = _contract(current, (tensors[position], terms[position]), result + "".join(terms[position + 1 :]))
    return _arranged(_summed_except(current, result), result)


def _parse_equation(equation: str, tensors: Sequence[TensorProxy]) -> tuple[list[str], str]:
    inputs, arrow, result = equation.replace(" ", "").partition("->")
    terms = inputs.split(",")
    widths = [tensor.ndim - len(term) + 3 if "..." in term else 0 for term, tensor in zip(terms, tensors, strict=True)]
    spare = string.digits[: max(widths)]
    terms = [term.replace("...", spare[len(spare) - width :]) for term, width in zip(terms, widths)]
    opaque_if(any(len(set(term)) != tensor.ndim for term, tensor in zip(terms, tensors)), "a repeated label")
    once = sorted(label for label in inputs if label.isalpha() and inputs.count(label) == 1)
    return terms, result.replace("...", spare) if arrow else spare + "".join(once)


def _summed_except(operand: Labelled, keep: str) -> Labelled:
    tensor, labels = operand
    dims = [axis for axis, label in enumerate(labels) if label not in keep]
    return clang.sum(tensor, dims) if dims else tensor, "".join(label for label in labels if label in keep)


def _arranged(operand: Labelled, order: str) -> TensorProxy:
    return clang.permute(operand[0], [operand[1].index(label) for label in order])


def _contract(left: Labelled, right: Labelled, keep: str) -> Labelled:
    left, right = _summed_except(left, keep + right[1]), _summed_except(right, keep + left[1])
    left_sizes, right_sizes = (dict(zip(labels, tensor.shape)) for tensor, labels in (left, right))
    shared = [label for label in left[1] if label in right[1]]
    opaque_if(any(left_sizes[label] != right_sizes[label] for label in shared), "broadcasting")
    batch, inner = ("".join(label for label in shared if (label in keep) == kept) for kept in (True, False))
    rows, columns = ("".join(label for label in labels if label not in shared) for _, labels in (left, right))
    sizes = left_sizes | right_sizes

    def as_matrices(operand: Labelled, *groups: str) -> TensorProxy:
        shape = [math.prod(sizes[label] for label in group) for group in groups]
        return clang.reshape(_arranged(operand, "".join(groups)), shape)

    a = as_matrices(left, batch, rows, inner)
    b = as_matrices(right, batch, inner, columns)
    labels = batch + rows + columns
    return clang.reshape(prims.matmul(a, b) if inner else a * b, [sizes[label] for label in labels]), labels
