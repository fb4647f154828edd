"""Random fusible programs against eager, between guard zones.

The numbers are small integers, so that sums are exact in any order and the two must agree closely. More programs:

    THUNDER_TEST_PROGRAMS=2000 THUNDER_TEST_SEED=1 pytest tests/cpu_executor/test_random_programs.py
"""

import math
import os

import pytest
import torch
import torch.nn.functional as F
from cpu_executor.kernel_checks import assert_same_as_eager, fusions
from hypothesis import HealthCheck, Phase, given, note, seed, settings
from hypothesis import strategies as st

import thunder

SIZES = (1, 2, 3, 4, 5, 7, 8, 9, 12, 16, 17, 31, 32, 33, 64, 67, 130, 257, 1000)
DTYPES = (torch.float32,) * 4 + (torch.float64, torch.int64, torch.int32, torch.uint8, torch.bfloat16, torch.float16)
MAX_ELEMENTS = 400_000

UNARY = ("{} * 2", "{} + 1", "{}.abs()", "{}.clamp(1, 3)", "{} % 3", "({} > 1).to({}.dtype)", "{}.contiguous()")
UNARY += ("({}.float().tanh() * 3).round()", "({}.double().clamp(-2, 2).exp()).floor()", "{}.int()", "{}.float()")
BINARY = ("{} + {}", "{} - {}", "({} * {}).clamp(0, 5)", "torch.maximum({}, {})", "torch.where({} > 1, {}, 2)")


def random_tensor(random, shape, dtype):
    """In any order of dimensions, and perhaps with gaps or repeats."""
    order = list(range(len(shape)))
    if random.random() < 0.4:
        random.shuffle(order)
    steps = [random.choice((1,) * 10 + (0, 2, 3)) for _ in shape]
    base = torch.randint(0, 5, [max(shape[dim] * steps[dim], 1) for dim in order]).to(dtype)
    base = base.permute([order.index(dim) for dim in range(len(shape))])
    return base[tuple(slice(None, None, max(step, 1)) for step in steps)].expand(shape)


def random_shape(random):
    while True:
        shape = [random.choice(SIZES) for _ in range(random.choice((1, 2, 2, 2, 3, 3, 4)))]
        if math.prod(shape) <= MAX_ELEMENTS // 2:
            return shape


def refactored(random, shape):
    count, sizes = math.prod(shape), []
    for _ in range(random.randrange(3)):
        sizes.append(random.choice([size for size in range(1, 70) if count % size == 0]))
        count //= sizes[-1]
    sizes.insert(random.randint(0, len(sizes)), count)
    return sizes


def random_expression(random, name, value, other):
    """Python for one more step. It may well be invalid, which eager then says."""
    dim = random.randrange(max(value.ndim, 1))
    size = value.shape[dim] if value.ndim else 1
    dims = sorted(random.sample(range(value.ndim), random.randint(min(value.ndim, 1), value.ndim)))
    start = random.randrange(max(size, 1))
    step = random.choice((1, 1, 2, 3))
    total = f"({name}.float() % 4).sum({dims}, keepdim={random.random() < 0.7})"
    return random.choice(
        [
            *(random.choice(UNARY).format(name, name) for _ in range(3)),
            *(random.choice(BINARY).format(name, other) for _ in range(8)),
            total,
            f"{name} - {total} % 3",
            f"{name} - {name}.{random.choice(('amax', 'amin'))}({dims}, keepdim=True)",
            f"{name}.{random.choice(('argmax', 'argmin'))}({dim}) % 5",
            f"{name}.transpose({dim}, -1)",
            f"{name}.reshape({refactored(random, value.shape)})",
            f"{name}.flatten({dim})",
            f"{name}.unsqueeze({dim})",
            f"{name}.flip({dims})",
            f"{name}.roll({start}, {dim})",
            f"{name}[{':, ' * dim}{start}::{step}]",
            f"{name}[{':, ' * dim}:-1] + {name}[{':, ' * dim}1:]",
            f"{name}.slice_scatter({name}[{':, ' * dim}{start}::{step}] + 1, {dim}, {start}, None, {step})",
            f"{name}.chunk(2, {dim})[-1]",
            f"torch.cat([{name}, {other}], {dim})",
            f"torch.stack([{name}, {name} + 1, {other}], {random.choice((dim, -1))})",
            f"F.pad({name}, {[random.randrange(3) for _ in range(random.choice((2, 4)))]}, value=1)",
            f"{name}.index_select({dim}, torch.arange({random.choice(SIZES[:9])}) * 5 % {name}.shape[{dim}])",
            f"{name}.gather({dim}, {other}.long().abs() % {name}.shape[{dim}])",
            f"({name}.float() % 3) @ ({other}.float() % 3).transpose(-1, -2) % 5",
            f"({name}.float() % 3) @ ({other}.float() % 3) % 5",
        ]
    )


def random_program(random):
    shape, dtype = random_shape(random), random.choice(DTYPES)
    shapes = [shape, shape, [random.choice((size, size, 1)) for size in shape][random.randrange(len(shape)) :]]
    inputs = {f"x{n}": random_tensor(random, shape, dtype) for n, shape in enumerate(shapes)}
    values, lines = dict(inputs), []
    for _ in range(random.randint(3, 24)):
        name, other = random.choice(list(values)[-3:]), random.choice(list(values))
        expression = random_expression(random, name, values[name], other)
        try:
            numel = math.prod(torch.broadcast_shapes(values[name].shape, values[other].shape))
        except RuntimeError:
            numel = 0
        try:
            value = eval(expression, {"torch": torch, "F": F}, values) if numel <= MAX_ELEMENTS else None
        except (RuntimeError, IndexError, ZeroDivisionError):
            continue
        if value is not None and value.numel() <= MAX_ELEMENTS:
            lines.append(f"v{len(values)} = {expression}")
            values[f"v{len(values)}"] = value
    results = [list(values)[-1], *random.sample(list(values), random.randrange(3))]
    fitting = [name for name, value in values.items() if list(value.shape) == shape and name != "x0"]
    if random.random() < 0.3 and 0 not in inputs["x0"].stride():
        lines.append(f"x0.copy_({random.choice(fitting)}.clamp(0, 9))")
    lines.append(f"return {', '.join(f'{name} * 2 + 1' for name in results)},")
    return "\n    ".join(["def program(x0, x1, x2):", *lines]), list(inputs.values())


@pytest.mark.usefixtures("guard_zones")
@pytest.mark.parametrize("cache", ["constant values", "symbolic values"])
@seed(int(os.environ.get("THUNDER_TEST_SEED", 0)))
@settings(
    max_examples=int(os.environ.get("THUNDER_TEST_PROGRAMS", 30)),
    deadline=None,
    database=None,
    phases=[Phase.generate],
    suppress_health_check=list(HealthCheck),
)
@given(random=st.randoms(use_true_random=True))
def test_random_program_matches_eager(cache, random):
    source, inputs = random_program(random)
    note(f"{source}\n{[(x.dtype, x.shape, x.stride()) for x in inputs]}")
    namespace = {"torch": torch, "F": F}
    exec(source, namespace)
    compiled = thunder.jit(namespace["program"], executors=["cpu"], cache=cache, fallback="error")
    assert_same_as_eager(compiled, namespace["program"], *inputs)
    assert fusions(compiled)
