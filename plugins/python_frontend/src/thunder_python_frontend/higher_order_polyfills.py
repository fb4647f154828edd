"""Python versions of PyTorch's operators that take functions, which eager hands to Dynamo.

These check the arguments and flatten the trees. The flat `choose`, `repeat`, `fold` and `attend` have handlers.
After an error the call runs again as Python, so the user reads PyTorch's own message.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from thunder_python_frontend.private import tree_flatten, tree_unflatten

Step = Callable[..., list[Any]]

_SCAN_RESTORES_ITS_AXIS = torch.__version__ >= "2.11"  # 2.10 leaves it first in the results


def _require(holds: bool, what: str, kind: type[Exception] = RuntimeError) -> None:
    if not holds:
        raise kind(f"Expected {what}")


def _are_tensors(values: Sequence[Any]) -> bool:
    return all(isinstance(value, Tensor) for value in values)


def choose(predicate: Tensor, if_true: Step, if_false: Step) -> list[Any]:
    """Call one of two functions."""
    return if_true() if predicate else if_false()


def choose_by_sample(predicate: Tensor, if_true: Step, if_false: Step) -> list[Any]:
    """Call both functions, since the samples of a `vmap` may differ in which they need."""
    holds = predicate.reshape(()).bool()
    return [torch.where(holds, first, second) for first, second in zip(if_true(), if_false(), strict=True)]


def cond(pred: Any, true_fn: Callable[..., Any], false_fn: Callable[..., Any], operands: Any = ()) -> Any:
    """Do what `torch.cond` does."""
    if isinstance(pred, (bool, int, float)):
        return true_fn(*operands) if pred else false_fn(*operands)
    _require(isinstance(pred, Tensor) and pred.numel() == 1, "a predicate of one element")
    _require(isinstance(operands, (tuple, list)) and _are_tensors(tree_flatten(operands)[0]), "tensors as operands")
    structures = []

    def flat(branch: Callable[..., Any]) -> list[Any]:
        leaves, structure = tree_flatten(branch(*operands))
        structures.append(structure)
        return leaves

    results = choose(pred, lambda: flat(true_fn), lambda: flat(false_fn))
    _require(structures[0] == structures[-1], "results of one structure from both branches")
    return tree_unflatten(results, structures[0])


def repeat(step: Step, holds: Any, values: Sequence[Any]) -> list[Any]:
    """Repeat `step`, which gives the condition for the next step and then the new values, while that `holds`."""
    return repeat_in_python(step, holds, values)


def repeat_on_tensors(step: Step, holds: Tensor, values: Sequence[Tensor]) -> list[Any] | None:
    """As `repeat`, in one line. It gives `None` if `step` cannot be a subprogram."""
    return repeat_in_python(step, holds, values)


def with_ints_as_tensors(step: Step, holds: Any, values: Sequence[Any]) -> list[Any] | None:
    """Call `repeat_on_tensors`, with each counter held in a tensor from one step to the next."""
    if not isinstance(holds, Tensor):
        return None
    are_ints = [type(value) is int for value in values]

    def packed(values: Sequence[Any]) -> list[Any]:
        return [torch.full((), value, device="cpu") if type(value) is int else value for value in values]

    def unpacked(values: Sequence[Any]) -> list[Any]:
        return [value.item() if is_int else value for value, is_int in zip(values, are_ints)]

    results = repeat_on_tensors(lambda *values: packed(step(*unpacked(values))), holds, packed(values))
    return None if results is None else unpacked(results)


def repeat_in_python(step: Step, holds: Any, values: Sequence[Any]) -> list[Any]:
    """As `repeat`, for the tracer to unroll."""
    values = [value.clone() if isinstance(value, Tensor) else value for value in values]
    while holds:
        holds, *values = step(*values)
    return list(values)


def while_loop(cond_fn: Callable[..., Any], body_fn: Callable[..., Any], carried_inputs: Any) -> Any:
    """Do what `torch.while_loop` does."""
    leaves, structure = tree_flatten(carried_inputs)
    _require(all(isinstance(leaf, (Tensor, int)) for leaf in leaves), "tensors and ints as the carried inputs")
    structures = []

    def condition(values: list[Any]) -> Any:
        holds = cond_fn(*tree_unflatten(values, structure))
        is_flag = isinstance(holds, Tensor) and holds.ndim == 0 and holds.dtype is torch.bool
        _require(is_flag or isinstance(holds, bool), "a boolean scalar from cond_fn")
        return holds

    def step(*values: Any) -> list[Any]:
        new_values, new_structure = tree_flatten(body_fn(*tree_unflatten(list(values), structure)))
        structures.append(new_structure)
        return [condition(new_values), *new_values]

    results = repeat(step, condition(leaves), leaves)
    return tree_unflatten(results, structures[0] if structures else structure)


def fold(step: Step, values: Sequence[Tensor], sequences: Sequence[Tensor]) -> list[Any]:
    """Call `step` on the values and on each item of the sequences. Give the last values, and the stacked rest."""
    return fold_in_python(step, values, sequences)


def fold_in_python(step: Step, values: Sequence[Tensor], sequences: Sequence[Tensor]) -> list[Any]:
    """As `fold`, for the tracer to unroll."""
    outputs = []
    for items in zip(*sequences):
        results = step(*values, *items)
        outputs.append(results[len(values) :])
        values = results[: len(values)]
    return [*values, *(None if items[0] is None else torch.stack(items) for items in zip(*outputs))]


def _scan(combine_fn: Callable[..., Any], init: Any, xs: Any, dim: int, reverse: bool) -> tuple[Any, Any]:
    values, structure = tree_flatten(init)
    sequences, item_structure = tree_flatten(xs)
    _require(_are_tensors(values) and _are_tensors(sequences), "only tensors to scan with")
    _require(-sequences[0].ndim <= dim < sequences[0].ndim, "an axis of the sequences", IndexError)
    dim %= sequences[0].ndim
    _require(
        all(each.ndim > dim and each.shape[dim] == sequences[0].shape[dim] > 0 for each in sequences), "one length"
    )
    sequences = [each.movedim(dim, 0).flip(0) if reverse else each.movedim(dim, 0) for each in sequences]
    structures = []

    def step(*leaves: Tensor) -> list[Any]:
        count = len(values)
        before = tree_unflatten(list(leaves[:count]), structure)
        after, output = combine_fn(before, tree_unflatten(list(leaves[count:]), item_structure))
        new_values, new_structure = tree_flatten(after)
        _require(new_structure == structure, "a carry of the structure of init")
        outputs, output_structure = tree_flatten(output)
        structures.append(output_structure)
        return [*new_values, *outputs]

    def restored(stack: Any) -> Any:
        if stack is None:
            return None
        stack = stack.flip(0) if reverse else stack
        return stack.movedim(0, dim) if _SCAN_RESTORES_ITS_AXIS and 0 < dim < stack.ndim else stack

    results = fold(step, values, sequences)
    stacks = [restored(stack) for stack in results[len(values) :]]
    return tree_unflatten(results[: len(values)], structure), tree_unflatten(stacks, structures[0])


def scan(combine_fn: Callable[..., Any], init: Any, xs: Any, *, dim: int = 0, reverse: bool = False) -> Any:
    """Do what PyTorch's `scan` does."""
    if not tree_flatten(xs)[0]:
        return init, []
    _require(bool(tree_flatten(init)[0]) and isinstance(reverse, bool), "initial values, and a bool for reverse")
    return _scan(combine_fn, init, xs, dim, reverse)


def map_rows(f: Callable[..., Any], xs: Any, *args: Any) -> Any:
    """Do what PyTorch's `map` does."""
    return _scan(lambda nothing, row: (nothing, f(row, *args)), (), xs, 0, False)[1]


def attend(query: Tensor, key: Tensor, value: Tensor, score_mod: Any, mask_mod: Any, scale: float) -> list[Tensor]:
    """Give the attention, the logarithm of each row's total weight, and each row's largest score."""
    raise NotImplementedError("Only the tracer calls this")


def flex_attention(
    query: Tensor, key: Tensor, value: Tensor, score_mod: Any = None, block_mask: Any = None, scale: Any = None,
    enable_gqa: bool = False, return_lse: bool = False, kernel_options: Any = None, *, return_aux: Any = None,
) -> Any:  # fmt: skip
    """Do what PyTorch's `flex_attention` does. The `kernel_options` are for its own kernels."""
    from torch.nn.attention.flex_attention import AuxOutput

    _require(query.ndim == key.ndim == value.ndim == 4, "tensors of 4 axes", NotImplementedError)
    batch, heads, queries, features = query.shape
    _require(query.device == key.device == value.device and key.dtype == value.dtype, "one device", ValueError)
    _require(key.dtype == query.dtype or key.itemsize < query.itemsize, "one dtype", ValueError)
    _require(key.shape[3] == features and key.shape[:3] == value.shape[:3], "matching sizes", ValueError)
    _require(heads == key.shape[1] or (enable_gqa and heads % key.shape[1] == 0), "matching heads", ValueError)
    if batch != key.shape[0]:
        _require(block_mask is not None and len(block_mask.kv_num_blocks) == batch, "one batch size", ValueError)
        _require(key.shape[0] == 1, "batches that broadcast")
    if block_mask is not None and tuple(block_mask.BLOCK_SIZE) != (1 << 30, 1 << 30):
        _require(tuple(block_mask.seq_lengths) == (queries, key.shape[2]), "a block mask of these lengths", ValueError)
    _require(not (return_lse and return_aux is not None), "only one of return_lse and return_aux", ValueError)
    wants_largest = return_aux is not None and return_aux.max_scores
    _require(not (wants_largest and query.is_cpu), "another device for max_scores", NotImplementedError)
    if torch.is_autocast_enabled(query.device.type):
        dtype = torch.get_autocast_dtype(query.device.type)
        query, key, value = (each if each.dtype is torch.float64 else each.to(dtype) for each in (query, key, value))
    mask_mod = None if block_mask is None else block_mask.mask_mod
    scale = 1 / math.sqrt(features) if scale is None else scale
    out, log_total, largest = attend(query, key, value, score_mod, mask_mod, scale)
    if return_aux is not None:
        return out, AuxOutput(log_total if return_aux.lse else None, largest if wants_largest else None)
    return (out, log_total) if return_lse else out


def standard_basis(tensors: Sequence[Tensor], tensor_numels: Sequence[int], chunk_size: int | None = None) -> Any:
    """Yield the rows of an identity matrix in chunks, each split and shaped like `tensors`, as Jacobians need."""
    total = sum(tensor_numels)
    step = chunk_size or total or 1
    for first in range(0, total or 1, step):
        rows = min(step, total - first)
        parts = []
        offset = first
        for tensor, count in zip(tensors, tensor_numels):
            part = tensor.new_zeros(rows, count)
            part.diagonal(offset).fill_(1)
            parts.append(part.view(rows, *tensor.shape))
            offset -= count
        yield tuple(parts)


# A subprogram is traced in its turn, and may have these operators' lines.


def _closed(subprogram: Any, captured: Sequence[Any]) -> Any:
    return None if subprogram is None else lambda *args: subprogram.function(*args, *captured)


def cond_line(if_true: Any, if_false: Any, predicate: Tensor, captured: Any, orders: Any) -> list[Any]:
    """Stand for the line of `cond`."""
    return choose(predicate, _closed(if_true, captured), _closed(if_false, captured))


def while_loop_line(step: Any, holds: Tensor, carried: Any, captured: Any, orders: Any) -> list[Any]:
    """Stand for the line of `while_loop`."""
    return repeat(_closed(step, captured), holds, carried)


def scan_line(step: Any, carried: Any, sequences: Any, captured: Any, orders: Any) -> list[Any]:
    """Stand for the line of `scan`."""
    return fold(_closed(step, captured), carried, sequences)


def flex_attention_line(
    mods: Any, query: Tensor, key: Tensor, value: Tensor, scale: float, captured: Any, order: Any
) -> list[Tensor]:
    """Stand for the line of `flex_attention`."""
    return attend(query, key, value, _closed(mods.score_mod, captured[0]), _closed(mods.mask_mod, captured[1]), scale)
