"""Flex attention, a tile at a time. Each tile's scores, their functions and their softmax are compiled together.

No pass holds more scores than one tile has. Which keys a tile needs is found from the mask function itself, since
that, and not the `BlockMask`'s lists of blocks, decides eager's result.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import attrs
import torch
from torch import Tensor

from thunder_torch_ops.higher_order.subprograms import CompiledOnDemand, Subprogram, higher_order
from thunder_torch_ops.higher_order.tiling import Problem, Tile, plan_tiles

__all__ = ["Modifications", "flex_attention", "flex_attention_backward", "working_dtype"]

Function = Callable[..., Any]
Positions = tuple[Tensor, Tensor, Tensor, Tensor]  # of the batches, the heads, the queries and the keys

_KEPT_PLANS = 8


def working_dtype(dtype: torch.dtype) -> torch.dtype:
    """The dtype of the scores."""
    return torch.float64 if dtype is torch.float64 else torch.float32


def _on_grid(function: Function, positions: Positions, captured: Sequence[Any], *scores: Tensor) -> Tensor:
    """Apply a function of one score or none, and of its four positions, at every position."""

    def mapped(*scalars: Tensor) -> Any:
        return function(*scalars, *captured)

    for axis in (3, 2, 1, 0):
        axes = [0] * len(scores) + [0 if other == axis else None for other in range(4)]
        mapped = torch.vmap(mapped, tuple(axes))
    return mapped(*scores, *positions)


def _by_key_head(tensor: Tensor, key: Tensor) -> Tensor:
    """Join the rows of the heads that share a head of the keys, so that one product serves them all."""
    return tensor.reshape(tensor.shape[0], key.shape[1], -1, tensor.shape[-1])


def _by_query_head(tensor: Tensor, query: Tensor) -> Tensor:
    return tensor.reshape(query.shape[0], query.shape[1], query.shape[2], tensor.shape[-1])


def _scores(mods: Any, scale: float, positions: Positions, query: Tensor, key: Tensor, captured: Any) -> Tensor:
    score_mod, mask_mod = mods
    dtype = working_dtype(query.dtype)
    scores = _by_query_head(_by_key_head(query.to(dtype), key) @ key.to(dtype).mT, query) * scale
    if score_mod is not None:
        scores = _on_grid(score_mod, positions, captured[0], scores).to(dtype)
    if mask_mod is not None:
        scores = torch.where(_on_grid(mask_mod, positions, captured[1]), scores, -math.inf)
    return scores


def _forward_tile(
    mods: Any, scale: float, positions: Positions, query: Tensor, key: Tensor, value: Tensor, captured: Any
) -> tuple[Tensor, Tensor, Tensor]:
    scores = _scores(mods, scale, positions, query, key, captured)
    largest = scores.detach().amax(-1, keepdim=True)
    is_hidden = largest == -math.inf  # such a row attends to nothing, and gives zeros
    weights = (scores - torch.where(is_hidden, 0, largest)).exp()
    total = torch.where(is_hidden, 1, weights.sum(-1, keepdim=True))
    out = _by_query_head(_by_key_head(weights, key) @ value.to(weights.dtype), query) / total
    return out.to(query.dtype), (largest + total.log()).squeeze(-1), largest.squeeze(-1)


def _backward_tile(
    mods: Any, scale: float, positions: Positions, query: Tensor, key: Tensor, value: Tensor, captured: Any,
    wanted: Sequence[int], log_total: Tensor, grad: Tensor, shift: Tensor,
) -> tuple[Tensor, ...]:  # fmt: skip
    """The gradients of the queries, the keys, the values, and what the score function captures at `wanted`."""

    def scores_of(query: Tensor, key: Tensor, *variables: Tensor) -> Tensor:
        given = dict(zip(wanted, variables))
        of_scores = [given.get(position, each) for position, each in enumerate(captured[0])]
        return _scores(mods, scale, positions, query, key, (of_scores, captured[1]))

    dtype = log_total.dtype
    variables = [captured[0][position] for position in wanted]
    scores, pull_back = torch.func.vjp(scores_of, query.to(dtype), key.to(dtype), *variables)[:2]
    weights = (scores - torch.where(log_total == -math.inf, 0, log_total)[..., None]).exp()
    rows = _by_key_head(grad.to(dtype), key)
    for_value = (_by_key_head(weights, key).mT @ rows).sum_to_size(value.shape)
    for_weights = _by_query_head(rows @ value.to(dtype).mT, query)
    for_query, for_key, *for_captured = pull_back(weights * (for_weights - shift[..., None]))
    return for_query, for_key, for_value, *for_captured


def _visible_keys(mask_mod: Function, positions: Positions, captured: Sequence[Any]) -> Tensor:
    return _on_grid(mask_mod, positions, captured).to(torch.uint8).amax(2) != 0


@attrs.frozen(eq=False, slots=False)
class Modifications:
    """The traces of a score function and of a mask function, for one score each, and the kernels made from them."""

    score_mod: Subprogram | None
    mask_mod: Subprogram | None
    options: dict[str, Any]

    @property
    def subprograms(self) -> list[Subprogram | None]:
        return [self.score_mod, self.mask_mod]

    def __reduce__(self) -> tuple[Any, ...]:
        return Modifications, (self.score_mod, self.mask_mod, self.options)

    def _kernel(self, tile: Function) -> CompiledOnDemand:
        mods = tuple(None if mod is None else mod.function for mod in self.subprograms)
        return CompiledOnDemand(functools.partial(tile, mods), self.options)

    @functools.cached_property
    def forward(self) -> CompiledOnDemand:
        return self._kernel(_forward_tile)

    @functools.cached_property
    def backward(self) -> CompiledOnDemand:
        return self._kernel(_backward_tile)

    @functools.cached_property
    def _visible(self) -> CompiledOnDemand:
        assert self.mask_mod is not None
        return CompiledOnDemand(functools.partial(_visible_keys, self.mask_mod.function), self.options)

    @functools.cached_property
    def _plans(self) -> dict[Any, list[Tile]]:
        return {}

    def tiles(self, problem: Problem, positions: Positions, captured: Sequence[Any]) -> list[Tile]:
        """The tiles to compute. They are remembered, unless the mask reads a tensor, which may have changed."""
        device = positions[0].device
        key = None if any(isinstance(each, Tensor) for each in captured) else (problem, device, *captured)
        plan = self._plans.get(key)
        if plan is None:
            visible = None if self.mask_mod is None else functools.partial(self._seen_by, positions, captured)
            plan = plan_tiles(problem, visible, device)
            if len(self._plans) >= _KEPT_PLANS:
                self._plans.clear()
            if key is not None:
                self._plans[key] = plan
        return plan

    def _seen_by(self, positions: Positions, captured: Sequence[Any], rows: slice) -> Tensor:
        assert self.mask_mod is not None
        batches, heads = (positions[axis][:1] if axis in self.mask_mod.unread else positions[axis] for axis in (0, 1))
        visible: Tensor = self._visible((batches, heads, positions[2][rows], positions[3]), captured)
        return visible


def _tiles(mods: Modifications, query: Tensor, key: Tensor, captured: Any) -> Iterator[tuple[Positions, Any, Any]]:
    """For each tile, its positions, and where it lies among the queries and among the keys."""
    batch, heads, queries, _ = query.shape
    group = heads // key.shape[1]
    problem = Problem(batch, key.shape[1], group, queries, key.shape[2])
    b, h, m, n = (torch.arange(size, device=query.device) for size in (batch, heads, queries, key.shape[2]))
    for tile in mods.tiles(problem, (b, h, m, n), captured[1]) if math.prod(problem) else ():
        own_heads = slice(tile.heads.start * group, tile.heads.stop * group)
        positions = b[tile.batch], h[own_heads], m[tile.rows], n[tile.columns]
        of_keys = tile.batch if len(key) > 1 else slice(None), tile.heads, tile.columns
        yield positions, (tile.batch, own_heads, tile.rows), of_keys


def run_flex_attention(
    mods: Modifications, query: Tensor, key: Tensor, value: Tensor, scale: float, captured: Any, order: Sequence[int]
) -> list[Tensor]:
    """Give the attention, the logarithm of each row's total weight, and each row's largest score.

    `captured` has what the score function reads, and then what the mask function does.
    """
    outermost_first = list(reversed(order))
    shape = (*query.shape[:3], value.shape[-1])
    out = query.new_zeros([shape[axis] for axis in outermost_first]).permute([*map(outermost_first.index, range(4))])
    statistics = [query.new_full(shape[:3], -math.inf, dtype=working_dtype(query.dtype)) for _ in range(2)]
    for positions, rows, columns in _tiles(mods, query, key, captured):
        found = mods.forward(scale, positions, query[rows], key[columns], value[columns], captured)
        for result, part in zip((out, *statistics), found):
            result[rows] = part
    return [out, *statistics]


def run_flex_attention_backward(
    mods: Modifications, query: Tensor, key: Tensor, value: Tensor, scale: float, captured: Any, wanted: Sequence[int],
    out: Tensor, log_total: Tensor, grad: Tensor, grad_log_total: Tensor | None,
) -> list[Tensor]:  # fmt: skip
    """Give contiguous gradients, as `_backward_tile` lists them. Each tile's scores are computed again."""
    dtype = log_total.dtype
    shift = torch.linalg.vecdot(grad.to(dtype), out.to(dtype))
    shift = shift if grad_log_total is None else shift - grad_log_total
    operands = [query, key, value, *(captured[0][position] for position in wanted)]
    totals = [each.new_zeros(each.shape, dtype=torch.promote_types(each.dtype, dtype)) for each in operands]
    for positions, rows, columns in _tiles(mods, query, key, captured):
        tile = query[rows], key[columns], value[columns], captured, wanted, log_total[rows], grad[rows], shift[rows]
        places = (rows, columns, columns, *[...] * len(wanted))
        for total, place, part in zip(totals, places, mods.backward(scale, positions, *tile)):
            total[place] += part
    return [total.to(operand.dtype) for total, operand in zip(totals, operands)]


flex_attention = higher_order(run_flex_attention)
flex_attention.constant_outputs = (2,)
flex_attention_backward = higher_order(run_flex_attention_backward)
