"""Random tensor programs, each with inputs for several calls.

Inputs are small multiples of 1/4, so most steps are exact in any order. Those that round are tracked: a program
without any must equal eager bit for bit, and no step that could magnify a rounding is given a rounded value.
"""

import dataclasses
import math
import re
import warnings

import torch
import torch.nn.functional as F
from trust.tensor_steps import random_step

SIZES = (0, 1, 1, 2, 2, 3, 3, 4, 5, 7, 8, 9, 13, 15, 16, 17, 31, 32, 33, 63, 64, 65, 67, 131)
FLOATING = (torch.float32,) * 6 + (torch.float64, torch.float64, torch.bfloat16, torch.float16)
DTYPES = FLOATING * 2 + (torch.int64, torch.int32, torch.int16, torch.int8, torch.uint8, torch.bool)
SPECIAL = torch.tensor([math.nan, math.inf, -math.inf, -0.0])
MAX_INPUT, MAX_ELEMENTS, MAX_MAGNITUDE, GRID = 2000, 10_000, 500, 64
NAMESPACE = {"torch": torch, "F": F}


@dataclasses.dataclass(frozen=True)
class Layout:
    """An input, as a view of one of the call's buffers. `axes` says which of the call's sizes each axis has."""

    buffer: int
    axes: tuple[int | None, ...]
    order: tuple[int, ...]
    steps: tuple[int, ...]
    offset: int

    def place(self, sizes):
        shape = [1 if axis is None else sizes[axis] for axis in self.axes]
        strides, span = [0] * len(shape), 1
        for dim in self.order:
            strides[dim] = span * self.steps[dim]
            span *= max(shape[dim] * self.steps[dim], 1)
        return shape, strides, span


@dataclasses.dataclass(frozen=True)
class Buffer:
    dtype: torch.dtype
    is_special: bool
    history: str | None  # "leaf", or "computed" so that it may be written


@dataclasses.dataclass(frozen=True)
class Call:
    layouts: list[Layout]
    buffers: list[Buffer]
    sizes: list[int]
    seed: int

    def make(self):
        """Fresh inputs, the buffers that they are views of, and the leaves of autograd behind those."""
        generator = torch.Generator().manual_seed(self.seed)
        buffers, leaves = [], []
        for number, buffer in enumerate(self.buffers):
            count = 4 + max((each.place(self.sizes)[2] for each in self.layouts if each.buffer == number), default=0)
            values = torch.randint(-8, 9, (count,), generator=generator)
            values = values / 4 if buffer.dtype.is_floating_point else values % 5 - 2 * buffer.dtype.is_signed
            if buffer.is_special and buffer.dtype.is_floating_point:
                picks = torch.randint(24, (count,), generator=generator)
                values = torch.where(picks < len(SPECIAL), SPECIAL[picks % len(SPECIAL)], values)
            values = values.to(buffer.dtype)
            if buffer.history and buffer.dtype.is_floating_point:
                leaves.append(values.requires_grad_())
                values = values.clone() if buffer.history == "computed" else values
            buffers.append(values)
        views = {
            each: buffers[each.buffer].as_strided(*each.place(self.sizes)[:2], each.offset) for each in self.layouts
        }
        return [views[each] for each in self.layouts], buffers, leaves


@dataclasses.dataclass(frozen=True)
class Program:
    source: str
    cache: str
    calls: list[Call]
    roundings: list[float]  # for each call, the error that rounding may bring, or 0
    gradient_roundings: list[float]

    def function(self, **more):
        namespace = NAMESPACE | more
        exec(self.source, namespace)
        return namespace["program"]

    def __str__(self):
        calls = (
            [(x.dtype, tuple(x.shape), x.stride(), x.requires_grad) for x in call.make()[0]] for call in self.calls
        )
        return "\n".join([self.source, f"cache={self.cache!r}", str(self.calls[0].buffers), *map(str, calls)])


class Unsuitable(Exception):
    """Eager's result of a step is undefined, or too sensitive to compare."""


def memory_of(tensor):
    return tensor.untyped_storage()._cdata


def overlaps_itself(tensor):
    places = torch.arange(tensor.untyped_storage().nbytes() + 1).as_strided(tensor.shape, tensor.stride())
    return len(places.unique()) < tensor.numel()


class Rehearsal:
    """Runs a call's steps in eager PyTorch, and keeps account of rounding."""

    def __init__(self, call, steps=()):
        self.values = {f"x{number}": tensor for number, tensor in enumerate(call.make()[0])}
        self.rounded = set()
        self.magnitude, self.epsilon, self.has_raised = 4.0, 0.0, False
        for tensor in self.values.values():
            self._note_dtype(tensor)
        for kind, line in steps:
            self.run(kind, line)

    def _note_dtype(self, tensor):
        if tensor.is_floating_point():
            self.epsilon = max(self.epsilon, torch.finfo(tensor.dtype).eps)

    def run(self, kind, line):
        if self.has_raised:
            return
        names = list(dict.fromkeys(re.findall(r"\b[xv]\d+\b", line)))
        target, operands = names[0], [self.values[name] for name in names[not kind.writes :]]
        is_rounded = any(memory_of(operand) in self.rounded for operand in operands)
        is_finite = all(operand.isfinite().all() for operand in operands)
        if (is_rounded and (kind.needs_exact or (len(operands) > 1 and not is_finite))) or (
            kind.needs_finite and not is_finite
        ):
            raise Unsuitable
        shares = len({memory_of(operand) for operand in operands}) < len(operands)
        if kind.writes and (shares or overlaps_itself(operands[0]) or line.count(f"{target})") > ("out=" in line)):
            raise Unsuitable
        if (
            math.prod(operand.numel() for operand in operands) > 200 * MAX_ELEMENTS
            and operands[0].shape != operands[-1].shape
        ):
            raise Unsuitable
        try:
            exec(line, NAMESPACE, self.values)
        except (RuntimeError, IndexError, TypeError, ValueError):
            self.has_raised = True
            return
        try:
            for value in self.values.values():
                value.view_as(value)
        except RuntimeError:  # autograd now forbids any use of one of several views that an operator made
            raise Unsuitable from None
        result = self.values[target]
        if result.numel() > MAX_ELEMENTS:
            raise Unsuitable
        finite = result.detach().double().nan_to_num(0, 0, 0)
        largest = float(finite.abs().max()) if finite.numel() else 0
        if largest > MAX_MAGNITUDE:
            raise Unsuitable
        self.magnitude = max(self.magnitude, largest)
        self._note_dtype(result)
        is_coarse = result.is_floating_point() and largest * GRID * torch.finfo(result.dtype).eps > 2 and "sum" in line
        if result.is_floating_point() and (kind.rounds or is_rounded or is_coarse or (finite * GRID).frac().any()):
            self.rounded.add(memory_of(result))


def random_calls(random):
    rank, count = random.choice((0, 1, 1, 2, 2, 2, 2, 3, 3, 4)), random.randint(1, 3)

    def sizes():
        chosen = random.choices(SIZES, k=rank)
        return chosen if math.prod(max(size, 1) for size in chosen) <= MAX_INPUT else sizes()

    def layout(number):
        axes = [axis if number == 0 or random.random() < 0.8 else None for axis in range(rank)]
        axes = axes[random.randint(0, rank) :] if number and random.random() < 0.2 else axes
        order = random.sample(range(len(axes)), len(axes)) if random.random() < 0.4 else range(len(axes))[::-1]
        steps = [random.choice((1,) * 12 + (0, 2, 3)) for _ in axes]
        buffer = random.randrange(number + 1) if random.random() < 0.3 else number
        return Layout(buffer, tuple(axes), tuple(order), tuple(steps), random.choice((0, 0, 1, 3)))

    usual, histories = random.choice(DTYPES), random.choice(([None], [None, "leaf", "computed"], ["computed"]))
    dtypes = [usual if random.random() < 0.75 else random.choice(DTYPES) for _ in range(count)]
    buffers = [Buffer(dtype, random.random() < 0.25, random.choice(histories)) for dtype in dtypes]
    layouts, first = [layout(number) for number in range(count)], sizes()
    cache = random.choice(("constant values",) * 5 + ("symbolic values",) * 4 + ("auto",))
    calls = [Call(layouts, buffers, first, random.getrandbits(31))]
    for _ in range(2 if cache == "auto" else 1):
        if random.random() < 0.15:  # the same shapes in other memory, which may overlap where it did not
            layouts = [dataclasses.replace(each, buffer=random.randrange(count)) for each in layouts]
        calls.append(Call(layouts, buffers, first if cache == "constant values" else sizes(), random.getrandbits(31)))
    return cache, calls


def random_program(random):
    cache, calls = random_calls(random)
    steps, wanted = [], random.randint(2, 9)
    rehearsals = [Rehearsal(call) for call in calls]
    for _ in range(6 * wanted):
        values = rehearsals[0].values
        name, other = random.choice(list(values)[-3:]), random.choice(list(values))
        name = random.choice(list(values)) if random.random() < 0.3 else name
        kind, line = random_step(random, name, other, values[name].shape)
        line = line if kind.writes else f"v{len(steps)} = {line}"
        had_raised = [rehearsal.has_raised for rehearsal in rehearsals]
        try:
            with warnings.catch_warnings(action="ignore"):
                for rehearsal in rehearsals:
                    rehearsal.run(kind, line)
            # A later call may raise where the first does not, but then it tests nothing further.
            if rehearsals[0].has_raised or (had_raised != [r.has_raised for r in rehearsals] and random.random() < 0.9):
                raise Unsuitable
            steps.append((kind, line))
        except Unsuitable:
            with warnings.catch_warnings(action="ignore"):
                rehearsals = [Rehearsal(call, steps) for call in calls]
        if len(steps) == wanted:
            break
    names = list(rehearsals[0].values)
    mentions = re.findall(r"\bv\d+\b", " ".join(line for _, line in steps))
    unread = [name for name in names[:-1] if mentions.count(name) == 1 and random.random() < 0.85]  # or they are dead
    results = [names[-1], *unread, *random.choices(names, k=random.randrange(2))]
    header = f"def program({', '.join(name for name in names if name.startswith('x'))}):"
    source = "\n    ".join([header, *(line for _, line in steps), f"return {', '.join(results)},"])
    errors = [len(steps) * rehearsal.epsilon * rehearsal.magnitude * 4 for rehearsal in rehearsals]
    return Program(source, cache, calls, [error * bool(r.rounded) for error, r in zip(errors, rehearsals)], errors)
