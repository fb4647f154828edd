"""A write to part of an argument touches only that part, costs only that much, and is made once."""

import contextlib

import pytest
import torch
import torch.nn.functional as F
from support import assert_like_eager, leaf, strict

import thunder
from thunder_core import tensors_among
from thunder_core.pytree import tree_leaves

ROWS = 300
WRITES = {
    "slice": lambda buffer, at, x: buffer[1, 5:6].copy_(x),
    "in place": lambda buffer, at, x: buffer[1, 5].add_(x[0]),
    "augmented": lambda buffer, at, x: buffer[1].__setitem__(5, buffer[1][5].add_(1)),
    "index": lambda buffer, at, x: buffer.__setitem__((1, at), x),
    "transposed": lambda buffer, at, x: buffer.transpose(0, 1)[:, 1].index_copy_(0, at, x),
    "flattened": lambda buffer, at, x: buffer.view(-1, 8)[ROWS:].index_add_(0, at, x, alpha=2),
    "scatter": lambda buffer, at, x: buffer[1].scatter_add_(0, at.expand(1, 8), x),
    "opaque": lambda buffer, at, x: buffer[1].index_fill_(0, at, 3.0),
    "opaque reduction": lambda buffer, at, x: buffer[1].scatter_reduce_(0, at.expand(1, 8), x, "sum"),
    "mask": lambda buffer, at, x: buffer[1].masked_fill_((torch.arange(ROWS) == at)[:, None], 3.0),
    "mask subscript": lambda buffer, at, x: buffer[1].__setitem__(torch.arange(ROWS) == at, 3.0),
    "diagonal": lambda buffer, at, x: buffer[1, 5:7].diagonal(7).fill_(3.0),
    "data": lambda buffer, at, x: buffer.data[1, 5].mul_(3),
}


@torch.library.custom_op("stores::meanwhile", mutates_args=())
def meanwhile(x: torch.Tensor) -> torch.Tensor:
    """What another thread might do at this point of a call."""
    for action in ACTIONS:
        action()
    return x.clone()


meanwhile.register_fake(torch.empty_like)
ACTIONS = []


@contextlib.contextmanager
def beside(action):
    ACTIONS.append(action)
    try:
        yield
    finally:
        ACTIONS.pop()


def arguments():
    return torch.ones(2, ROWS, 8), torch.tensor([5]), torch.full((1, 8), 2.0)


@pytest.mark.parametrize("executors", [(), None])
@pytest.mark.parametrize("name", WRITES)
def test_other_rows_are_left_alone_on_either_branch(name, executors):
    def program(buffer, at, x, sign):
        WRITES[name](buffer, at, x)
        total = buffer[1, 4:7].sum(0)
        result = meanwhile(total)
        return result * 2 if total.sum() * sign > 0 else result - 1

    jitted, (buffer, at, x), expected = strict(program, executors=executors), arguments(), arguments()[0]
    for count, sign in enumerate(map(torch.tensor, (1, -1, 1, 1)), 2):
        with beside(lambda count=count: buffer.numpy()[1, 9].fill(count)):
            result = jitted(buffer, at, x, sign)
        torch.testing.assert_close(result, program(expected, at, x, sign))
        expected[1, 9] = count
        assert torch.equal(buffer, expected)


def largest_temporary(jitted):
    trace = thunder.last_traces(jitted)[-1]
    outs = tensors_among([out for line in trace.body if not line.is_view for out in line.flat_proxy_outs])
    return max((out.numel() for out in outs), default=0)


@pytest.mark.parametrize("name", WRITES)
def test_a_write_copies_no_more_than_it_touches(name):
    def program(buffer, at, x):
        WRITES[name](buffer, at, x)
        return F.embedding(at, buffer[1]) + buffer[1, 5]

    assert largest_temporary(assert_like_eager(program, *arguments(), executors=())) <= ROWS


def test_the_layers_of_a_cache_are_written_in_place_before_a_branch():
    def program(cache, position, key):
        for layer in range(3):
            cache[:, layer, position] = key
            key = (key @ cache[:, layer, :16].mT).softmax(-1) @ cache[:, layer, :16]
        return key if key.isfinite().all() else -key

    cache = torch.randn(2, 3, ROWS, 8)
    assert largest_temporary(assert_like_eager(program, cache, torch.tensor([5]), torch.randn(2, 1, 8))) < ROWS


def test_a_value_that_only_another_branch_reads_is_kept():
    def program(buffer, x):
        old = buffer[0].clone()
        buffer[0] = x
        return old if buffer[:2].sum() < 0 else x

    jitted, buffer = strict(program), torch.zeros(4, 2)
    jitted(buffer, torch.ones(2))
    assert jitted(buffer, -torch.ones(2)).tolist() == [1, 1]


@pytest.mark.parametrize("seen", [False, True])
@pytest.mark.parametrize("name", WRITES)
def test_an_error_after_a_write_reaches_the_programs_handler(name, seen):
    def program(buffer, at, x, index, log):
        log.append(buffer[1, 5].sum() if seen else 0)
        WRITES[name](buffer, at, x)
        WRITES[name](buffer, at, x + 1)
        try:
            return buffer[1][index].sum()
        except IndexError:
            return -buffer[1, 5].sum()

    def run(function):
        tensors, log = arguments(), []
        return [function(*tensors, torch.tensor([index]), log) for index in (5, ROWS, 5)], tensors, log

    jitted = thunder.jit(program)
    torch.testing.assert_close(run(jitted), run(program))
    assert "computation raised" in str(*thunder.compile_stats(jitted).fallbacks)


@pytest.mark.parametrize("name", ["index", "flattened", "scatter", "opaque", "opaque reduction"])
def test_a_write_that_raises_follows_the_earlier_ones_and_precedes_the_later(name):
    def program(buffer, at, x, counts):
        counts[0] += 1
        WRITES[name](buffer, at, x)
        counts[1] = counts[0]

    jitted, (buffer, at, x), counts = strict(program), arguments(), torch.zeros(2)
    jitted(buffer, at, x, counts)
    before = buffer.clone()
    with pytest.raises((IndexError, RuntimeError), match=r"out of (bounds|range)"):
        jitted(buffer, torch.tensor([ROWS]), x, counts)
    assert counts.tolist() == [2, 1] and torch.equal(buffer, before)


def test_an_error_after_a_write_to_overlapping_arguments():
    def program(a, b, index):
        a.add_(1)
        try:
            return b[index]
        except IndexError:
            return -b[:1]

    jitted, x = thunder.jit(program), torch.zeros(4)
    assert [jitted(x[:3], x[1:], torch.tensor([index])).item() for index in (0, 9, 0)] == [1, -2, 3]


def test_a_custom_operator_writes_in_place_and_once():
    calls = []

    @torch.library.custom_op("stores::fill", mutates_args=("keys", "values"))
    def fill(x: torch.Tensor, keys: torch.Tensor, values: torch.Tensor) -> None:
        calls.append(keys.data_ptr())
        keys[0], values[0] = x, -x

    def program(x, keys, values):
        fill(x, keys, values)
        return keys[0] - values[0]

    keys = torch.zeros(ROWS, 2)
    assert strict(program)(torch.ones(2), keys, torch.zeros(ROWS, 2)).tolist() == [2, 2]
    assert calls == [keys.data_ptr()]


@pytest.mark.parametrize(
    "program",
    [
        lambda x: x[1:].copy_(x[:-1] * 2).sum(),
        lambda x: (x.__setitem__(0, x[1]), x.__setitem__(1, x[2] + x[0]), x.__setitem__(2, x[0]), x.sum())[-1],
        lambda x: (x[0].add_(1), x.mul_(2), x[1].zero_(), x.sum())[-1],
    ],
)
def test_stores_of_the_arguments_own_elements(program):
    assert_like_eager(program, torch.randn(ROWS, 40))


def test_a_partial_write_with_a_gradient():
    def program(buffer, x):
        buffer[1] = meanwhile(buffer[2]) * x
        return buffer[:2].square().sum()

    buffer, x = torch.ones(3, 2), leaf(2)
    with beside(lambda: buffer.numpy()[2].fill(7)):
        (strict(program)(buffer, x) + buffer.sum()).backward()
    assert buffer[2].tolist() == [7, 7]
    torch.testing.assert_close(x.grad, 7 + 98 * x.detach())


@pytest.mark.parametrize(
    "gather",
    [
        lambda x, at: x[at][:1] * 2 + 1,
        lambda x, at: x.gather(0, at)[0].exp() + 1,
        lambda x, at: (F.embedding(at, x[:, None]).sin() + 1)[:1].sum(),
        lambda x, at: x[at][at[:1]] * 2 + 1,
        lambda x, at: (at % (99 - at))[:1] * 2 + 1,
    ],
)
def test_a_bad_index_raises_though_its_row_is_dropped(gather):
    jitted, x = strict(gather), torch.arange(4.0)
    assert torch.allclose(*tree_leaves([f(x, torch.tensor([0, 1])) for f in (jitted, gather)]))
    with pytest.raises((IndexError, RuntimeError), match=r"out of (bounds|range)|ZeroDivision"):
        jitted(x, torch.tensor([0, 99]))


@pytest.mark.parametrize("autocast", [False, True])
def test_a_custom_operator_with_a_result_writes_in_place(autocast):
    @torch.library.custom_op(f"stores::exchange{autocast}", mutates_args=("buffer",))
    def exchange(buffer: torch.Tensor, x: torch.Tensor) -> torch.Tensor:
        pointers.append(buffer.data_ptr())
        old, buffer[0] = buffer[0].clone(), x
        return old

    exchange.register_fake(lambda buffer, x: torch.empty_like(x))

    def program(buffer, x, index):
        old = exchange(buffer, x)
        try:
            return old + buffer[index]
        except IndexError:
            return -old

    jitted, buffer, pointers = thunder.jit(program), torch.zeros(ROWS), []
    with torch.autocast("cpu", enabled=autocast):
        results = [
            jitted(buffer, torch.tensor(x), torch.tensor([i])).item() for x, i in ((1.0, 0), (2.0, ROWS), (4.0, 0))
        ]
    assert results == [1, -1, 6] and pointers.count(buffer.data_ptr()) == 3


def views_of_views(steps, start):
    def program(x):
        view = root = start(x)
        for _ in range(steps):
            view = view[1:].T[None][0]
            view[0] += view[1]
        return root * 2, view

    return program


@pytest.mark.parametrize("start", [lambda x: x, lambda x: x * 1, lambda x: x.data])
def test_writes_along_a_chain_of_views_take_lines_in_proportion(start):
    def longest_trace(steps):
        program = views_of_views(steps, start)
        jitted, ours, theirs = strict(program), *(torch.arange(900.0).view(30, 30)[2:, ::2] for _ in range(2))
        results, expected = jitted(ours), program(theirs)
        torch.testing.assert_close((results, ours), (expected, theirs), check_stride=True)
        assert results[1].storage_offset() == expected[1].storage_offset()
        assert not thunder.last_traces(jitted)[-1].is_imperative
        return max(len(trace.body) for trace in thunder.last_traces(jitted))

    few, some, many = map(longest_trace, (8, 12, 16))
    assert many - some <= some - few


@pytest.mark.parametrize("cache", ["constant values", "symbolic values"])
def test_gradients_through_writes_along_a_chain_of_views(cache):
    def gradient(function, size):
        leaf = torch.linspace(0, 1, size * size).view(size, size).requires_grad_()
        return torch.autograd.grad(sum(result.square().sum() for result in function(leaf)), leaf)

    program = views_of_views(7, lambda x: x * 1)
    jitted = strict(program, cache=cache)
    for size in (8, 9):
        torch.testing.assert_close(gradient(jitted, size), gradient(program, size))


def test_a_large_table_is_updated_in_place_before_a_branch():
    def program(table, at, x):
        table[at] += x
        return x * 2 if table[at].sum() * x[0, 0] > 0 else x - 1

    jitted, at = thunder.jit(program), torch.tensor([5])
    table, expected = torch.zeros(2, 40_000, 8)
    for value in (9.0, 1.0, -1.0, -1.0, -1.0, 1.0, 1.0, -1.0, -1.0):
        x = torch.full((1, 8), value)
        assert torch.equal(jitted(table, at, x), program(expected, at, x)) and torch.equal(table, expected)
        assert largest_temporary(jitted) <= 8
    assert thunder.cache_hits(jitted) == 4  # each call that goes the way of the one before, once that is compiled
