"""Cuts the scores of an attention into tiles, and leaves out the keys that a mask hides from a whole tile."""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

import torch

ROWS = 128  # queries in a tile
BLOCK = 32  # keys that are kept or left out together
TILE_SCORES = 1 << 19  # more than these are split among tiles, if the batch and the heads allow


class Tile(NamedTuple):
    """Some queries, with all the keys that they may attend to. `heads` counts those of the keys."""

    batch: slice
    heads: slice
    rows: slice
    columns: slice | torch.Tensor


class Problem(NamedTuple):
    """The sizes of an attention. `group` heads of the queries share each of the keys' `heads`."""

    batch: int
    heads: int
    group: int
    queries: int
    keys: int


def _pieces(size: int, step: int) -> list[slice]:
    return [slice(start, min(start + step, size)) for start in range(0, size, step)]


def _largest_divisor(size: int, limit: int) -> int:
    """Equal pieces share one compiled kernel."""
    return next(step for step in range(max(min(size, limit), 1), 0, -1) if size % step == 0)


def _columns(visible: torch.Tensor, keys: int, device: torch.device) -> slice | torch.Tensor | None:
    """The keys in the `visible` blocks. A range is read in place, so it may take in a few that are hidden."""
    blocks = visible.nonzero()[:, 0]
    if not len(blocks):
        return None
    first, last = int(blocks[0]), int(blocks[-1])
    if 4 * (last + 1 - first) <= 5 * len(blocks):
        return slice(first * BLOCK, min((last + 1) * BLOCK, keys))
    positions = (blocks[:, None] * BLOCK + torch.arange(BLOCK, device="cpu")).flatten()
    return positions[positions < keys].to(device)


def _width(columns: slice | torch.Tensor) -> int:
    return int(columns.stop - columns.start) if isinstance(columns, slice) else len(columns)


def plan_tiles(
    problem: Problem, visible_keys: Callable[[slice], torch.Tensor] | None, device: torch.device
) -> list[Tile]:
    """The tiles that have any visible score.

    `visible_keys(rows)` says which keys those queries see, by batch and query head. Either axis may have size 1.
    """
    batch, heads, group, queries, keys = problem
    if batch * heads * group * queries * keys <= TILE_SCORES:
        return [Tile(slice(0, batch), slice(0, heads), slice(0, queries), slice(0, keys))]
    strips = []
    for rows in _pieces(queries, ROWS):
        if visible_keys is None:
            strips.append(Tile(slice(0, batch), slice(0, heads), rows, slice(0, keys)))
        else:
            strips += _strips(problem, rows, visible_keys(rows), device)
    if not strips:
        return []
    room = TILE_SCORES // (group * min(queries, ROWS) * max(_width(strip.columns) for strip in strips))
    head_step = _largest_divisor(_width(strips[0].heads), room)
    batch_step = _largest_divisor(_width(strips[0].batch), room // head_step)
    return [
        strip._replace(batch=slice(b, b + batch_step), heads=slice(h, h + head_step))
        for strip in strips
        for b in range(strip.batch.start, strip.batch.stop, batch_step)
        for h in range(strip.heads.start, strip.heads.stop, head_step)
    ]


def _strips(problem: Problem, rows: slice, visible: torch.Tensor, device: torch.device) -> list[Tile]:
    padded = torch.nn.functional.pad(visible, (0, -problem.keys % BLOCK))
    group = problem.group if visible.shape[1] > 1 else 1
    blocks = padded.view(len(visible), -1, group, padded.shape[-1] // BLOCK, BLOCK).any((2, 4)).cpu()
    batches = _pieces(problem.batch, problem.batch // blocks.shape[0])
    heads = _pieces(problem.heads, problem.heads // blocks.shape[1])
    found = [
        (batch, head, _columns(row, problem.keys, device))
        for batch, of_batch in zip(batches, blocks)
        for head, row in zip(heads, of_batch)
    ]
    return [Tile(batch, head, rows, columns) for batch, head, columns in found if columns is not None]
