"""3x3 convolutions by Winograd's method, which takes 16 multiplications for a 2x2 tile of results instead of 36.

Tiles of the image, and the weights, are transformed to 16 *points*. At each point the convolution is a matrix product
over the channels, and the products are transformed back. See Lavin and Gray, "Fast algorithms for convolutional neural
networks". Larger tiles would save more, and lose digits.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import NamedTuple

from thunder_cpu.processor import Processor
from thunder_cpu.products import pitch_for, repeated_product, tile_product
from thunder_cpu.routines import Job
from thunder_cpu.stages import Stage, block_length, within_task
from thunder_cpu.tiling import jobs_for, tile_loop
from thunder_loops import Access, Buffer, Convolution, Extent, Loop, Product, Store
from thunder_loops.axes import in_memory_order
from thunder_loops.extents import dense_strides, estimate, product
from thunder_loops.ir import Body, copy_loop

Matrix = Sequence[Sequence[float]]

# Each takes one axis of a tile to four points. Its transpose takes them back.
IMAGE: Matrix = ((1, 0, -1, 0), (0, 1, 1, 0), (0, -1, 1, 0), (0, 1, 0, -1))
WEIGHTS: Matrix = ((1, 0, 0), (0.5, 0.5, 0.5), (0.5, -0.5, 0.5), (0, 0, 1))
OUTPUT: Matrix = ((1, 0), (1, 1), (1, -1), (0, -1))
POINTS = 16

# A task's points then stay in cache. The weights' gradient has more to do once a task, and so wants larger ones.
TILES_IN_A_TASK = 64
TILES_IN_A_SUM = 160
MIN_TASKS = 8


def tile_convolution(step: Convolution, processor: Processor) -> list[Stage]:
    return (_weight_gradient if step.gives_weights else _convolution)(step, processor)


def _convolution(step: Convolution, processor: Processor) -> list[Stage]:
    _, outputs, inputs, _, _ = step.extents
    split = _split(step, TILES_IN_A_TASK, vector=2 * processor.vector_bytes // step.image.buffer.dtype.itemsize)
    weights = _points(step, outputs, inputs)
    image, result = _points(step, inputs, split.capacity), _points(step, outputs, split.capacity)
    steps = (
        _transform(IMAGE, split.tiles(step.image, inputs), split.spread(image)),
        _product(weights, image, result, (outputs, split.tiles_in_task, inputs)),
        _transform(_transposed(OUTPUT), split.spread(result), split.tiles(step.output, outputs)),
    )
    filters = _Tiles(weights.shape, step.weights._replace(strides=step.weights.strides[:2]), *step.weights.strides[2:])
    before = tile_loop(_transform(WEIGHTS, filters, weights.tiles()), processor)
    return [*before, *split.stages(steps, [image, result], processor)]


def _weight_gradient(step: Convolution, processor: Processor) -> list[Stage]:
    """Each task gives the gradient for its own tiles, and those are added at the end."""
    _, outputs, inputs, _, _ = step.extents
    split = _split(step, TILES_IN_A_SUM, vector=1)
    weights = _points(step, outputs, inputs)
    image, grad = _points(step, split.capacity, inputs), _points(step, outputs, split.capacity)
    shape = (*split.tasks, 3, 3, outputs, inputs)
    parts = Access(Buffer("parts", step.image.buffer.dtype, product(shape)), dense_strides(shape))
    own = within_task(parts, split.depth, 1) if split.depth else parts
    filters = _Tiles(weights.shape, own._replace(strides=own.strides[-2:]), *own.strides[-4:-2])
    steps = (
        _transform(IMAGE, split.tiles(step.image, inputs), split.spread(image.transposed())),
        _transform(OUTPUT, split.tiles(step.output, outputs), split.spread(grad)),
        _product(grad, image, weights, (outputs, inputs, split.tiles_in_task)),
        _transform(_transposed(WEIGHTS), weights.tiles(), filters),
    )
    each_output, each_input, down, across = step.weights.strides
    total = step.weights._replace(strides=(down, across, each_output, each_input, 0))
    terms = parts._replace(strides=(*parts.strides[-4:], product(shape[-4:])))
    after = tile_loop(copy_loop((*shape[-4:], product(split.tasks)), terms, total, "sum"), processor)
    return [*split.stages(steps, [image, grad, weights], processor), *after]


class _Tiles(NamedTuple):
    """A small square for each iteration of a loop: its first element, and the steps to the next row and column."""

    extents: tuple[Extent, ...]
    corner: Access
    down: Extent
    across: Extent

    def at(self, row: int, column: int) -> Access:
        return self.corner._replace(offset=self.corner.offset + row * self.down + column * self.across)


class _Points(NamedTuple):
    """A matrix for each point. They lie `plane` apart."""

    shape: tuple[Extent, ...]
    matrix: Access
    plane: Extent

    @property
    def pitch(self) -> Extent:
        return self.matrix.strides[0]

    def transposed(self) -> _Points:
        return _Points(self.shape[::-1], self.matrix._replace(strides=self.matrix.strides[::-1]), self.plane)

    def tiles(self) -> _Tiles:
        return _Tiles(self.shape, self.matrix, 4 * self.plane, self.plane)


def _points(step: Convolution, rows: Extent, columns: Extent) -> _Points:
    pitch = pitch_for(columns)
    plane = rows * pitch + 16  # or the 16 would compete for one set of the cache
    buffer = Buffer("points", step.image.buffer.dtype, POINTS * plane)
    return _Points((rows, columns), Access(buffer, (pitch, 1)), plane)


def _product(left: _Points, right: _Points, result: _Points, extents: tuple[Extent, ...]) -> Product:
    return Product(
        (POINTS, *extents),
        left.matrix._replace(strides=(left.plane, left.pitch, 0, 1)),
        right.matrix._replace(strides=(right.plane, 0, 1, right.pitch)),
        result.matrix._replace(strides=(result.plane, result.pitch, 1, 0)),
    )


class _Split(NamedTuple):
    """Tiles lie along `(image, row, column)`. The first `depth` axes are the grid, and a task has `block` of its last.

    With a depth of 0 there are too few tiles for that, and each step is a stage of its own.
    """

    extents: tuple[Extent, int, int]
    depth: int
    block: int

    @property
    def tasks(self) -> tuple[Extent, ...]:
        *whole, cut = self.extents[: self.depth] or (1,)
        return *whole, math.ceil(estimate(cut) / self.block)

    @property
    def in_task(self) -> tuple[Extent, ...]:
        if not self.depth:
            return self.extents
        return block_length(self.extents[self.depth - 1], self.block), *self.extents[self.depth :]

    @property
    def tiles_in_task(self) -> Extent:
        return product(self.in_task)

    @property
    def capacity(self) -> Extent:
        """The most tiles that a task has."""
        return self.block * product(self.extents[self.depth :])

    def tiles(self, images: Access, channels: Extent) -> _Tiles:
        each_image, each_channel, down, across = images.strides
        corner = images._replace(strides=(each_image, 2 * down, 2 * across, each_channel))
        corner = within_task(corner, self.depth, self.block) if self.depth else corner
        return _Tiles((*self.in_task, channels), corner, down, across)

    def spread(self, points: _Points) -> _Tiles:
        """Points with a row for each channel and a column for each tile, over the axes that `tiles` has."""
        each_channel, each_tile = points.matrix.strides
        strides = (*(each_tile * step for step in dense_strides(self.in_task)), each_channel)
        corner = points.matrix._replace(strides=strides)
        return points.tiles()._replace(extents=(*self.in_task, points.shape[0]), corner=corner)

    def stages(self, steps: Sequence[Loop | Product], scratch: Sequence[_Points], processor: Processor) -> list[Stage]:
        stages: list[Stage] = []
        jobs: list[Job] = []
        for step in steps:
            if not self.depth:
                stages += tile_loop(step, processor) if isinstance(step, Loop) else tile_product(step, processor)
            else:
                jobs += jobs_for(step, processor) if isinstance(step, Loop) else [repeated_product(step, processor)]
        work = product(self.extents) * POINTS * estimate(scratch[0].plane)
        buffers = [points.matrix.buffer for points in scratch]
        return stages or [Stage(jobs, work, self.extents[: self.depth], self.block, scratch=buffers)]


def _split(step: Convolution, wanted: int, vector: int) -> _Split:
    """Tasks of about `wanted` tiles, which come close to filling their last vector."""
    batch, _, _, height, width = step.extents
    extents = batch, estimate(height) // 2, estimate(width) // 2

    def cost(split: _Split) -> float:
        tiles = estimate(split.capacity)
        computed = estimate(product(split.tasks)) * math.ceil(tiles / vector) * vector
        return computed * (1 + 0.1 * abs(math.log2(tiles / wanted)))

    splits = [_Split(extents, 2, rows) for rows in range(1, extents[1] + 1)]
    if not isinstance(batch, int):  # it may grow, and then all the points at once would need too much memory
        return min(splits, key=cost)
    splits += [_Split(extents, 1, images) for images in range(1, wanted) if batch % images == 0]
    best = min(splits, key=cost)
    return best if estimate(product(best.tasks)) >= MIN_TASKS else _Split(extents, 0, 1)


def _transposed(matrix: Matrix) -> Matrix:
    return list(zip(*matrix))


def _transform(matrix: Matrix, source: _Tiles, destination: _Tiles) -> Loop:
    """The loop of `destination = matrix @ source @ matrix.T`."""
    body, dtype = Body(), source.corner.buffer.dtype

    def weighted_sum(factors: Sequence[float], values: Sequence[int]) -> int:
        total = None
        for factor, value in sorted((pair for pair in zip(factors, values) if pair[0]), reverse=True):
            if abs(factor) != 1:
                value = body.add("mul", dtype, [value, body.add("constant", dtype, (), abs(factor))])
            if total is None:
                total = value if factor > 0 else body.add("neg", dtype, [value])
            else:
                total = body.add("add" if factor > 0 else "sub", dtype, [total, value])
        assert total is not None
        return total

    places = range(len(matrix[0]))
    tile = [[body.load(source.at(row, column)) for column in places] for row in places]
    for _ in range(2):
        tile = [[weighted_sum(factors, values) for values in tile] for factors in matrix]
    stores = (Store(destination.at(i, j), value) for i, row in enumerate(tile) for j, value in enumerate(row))
    return in_memory_order(body.loop(source.extents, stores))
