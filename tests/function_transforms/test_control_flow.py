"""`torch.cond`, `while_loop` and `scan` compile to one entry, whichever way their data goes."""

import pytest
import torch
from support import assert_like_eager, leaf, names, runners, strict
from torch import nn
from torch._higher_order_ops import map as map_rows
from torch._higher_order_ops import scan

import thunder
from thunder_core import FallbackError
from thunder_core.testing import observe


def assert_same(jitted, reference, *args):
    torch.testing.assert_close(observe(jitted, args, {}), observe(reference, args, {}), rtol=1e-4, atol=1e-4)


def line_named(jitted, name):
    return next(line for line in thunder.last_traces(jitted)[0].body if line.sym.name == name)


def test_many_conditions_share_one_entry():
    def gated(x, weight, choose):
        for number in range(6):
            x = choose(x[number] > 0, lambda x: (x @ weight).sin() * 2, lambda x: x.cos() - 0.5, (x,))
        return x

    def in_python(predicate, if_true, if_false, operands):
        return (if_true if predicate else if_false)(*operands)

    jitted = strict(lambda x, weight: gated(x, weight, torch.cond), executors=[])
    for _ in range(12):
        assert_same(jitted, lambda x, weight: gated(x, weight, in_python), leaf(6), leaf(6, 6))
    assert thunder.cache_misses(jitted) == 1
    assert "def true_fn(" in str(thunder.last_traces(jitted)[0])


def test_a_branch_is_fused_and_the_other_does_not_run():
    def lookup(table, index):
        in_range = lambda: {"row": table[index].exp() * 2 + 1, "count": index + 1}  # noqa: E731
        return torch.cond(index.max() < len(table), in_range, lambda: {"row": table[:2] * 0, "count": index * 0})

    jitted = strict(lookup)
    for index in ([0, 2], [1, 9]):
        assert_same(jitted, lookup, torch.randn(3, 4), torch.tensor(index))
    branch = line_named(jitted, "cond").args[0].compiled.jitted
    assert "cpu" in runners(thunder.last_traces(branch)[-1])


def test_a_loop_runs_as_long_as_its_data_says():
    def halved(x, rate):
        step = lambda count, x: (count + 1, x * rate)  # noqa: E731
        return torch.while_loop(lambda count, x: x.abs().max() > 1, step, (torch.tensor(0), x))

    def in_python(x, rate):
        count, x = torch.tensor(0), x * 1
        while x.abs().max() > 1:
            count, x = count + 1, x * rate
        return count, x

    jitted = strict(halved)
    rate = torch.tensor(0.5, requires_grad=True)
    for size in (2, 30, 1000, 7, 1e6, 90, 3e4, 500, 11, 5e5):
        assert_same(jitted, in_python, (torch.randn(5) * size + size).requires_grad_(), rate)
    assert thunder.cache_misses(jitted) == 1
    assert_same(jitted, halved, torch.zeros(5), rate.detach())


def test_what_a_loop_captures_gets_the_gradient_of_every_step():
    def power(base):
        return torch.while_loop(lambda n, x: n < 3, lambda n, x: (n + 1, x * base), (torch.tensor(0), torch.ones(())))[
            1
        ]

    base = torch.tensor(2.0, requires_grad=True)
    strict(power, executors=[])(base).backward()
    assert base.grad == 12


def test_python_can_read_what_a_loop_gives():
    def steps(x):
        count, _ = torch.while_loop(lambda n, x: x.sum() < 50, lambda n, x: (n + 1, x * 2), (torch.tensor(0), x))
        return x.repeat(int(count))

    assert_like_eager(steps, torch.ones(3), executors=[])


def test_a_counter_may_be_an_int():
    def doubled(x):
        return torch.while_loop(lambda n, x: n < 3, lambda n, x: (n + 1, x * 2), (0, x))

    count, x = strict(doubled)(torch.ones(2))
    assert count == 3 and x.tolist() == [8, 8]
    halved = strict(lambda x: torch.while_loop(lambda n, x: x.sum() > 1, lambda n, x: (n + 1, x / 2), (0, x)))
    assert [halved(torch.tensor([2.0**n]))[0] for n in range(12)] == list(range(12))
    assert thunder.cache_misses(halved) == 1


def test_the_branch_not_taken_gives_zeros_and_may_have_another_size():
    assert_like_eager(lambda a, b: torch.cond(a.sum() < 99, lambda: a * 2, lambda: b * 3), leaf(3), leaf(3))
    assert_like_eager(lambda a: torch.cond(a.sum() < 99, lambda: a[:2] * 2, lambda: a * 3), torch.randn(3))


@pytest.mark.parametrize("options", [{}, {"dim": 1, "reverse": True}])
def test_scan_is_one_line_for_any_length(options):
    cell = nn.Linear(4, 4)

    def step(state, x):
        hidden = torch.tanh(cell(state["hidden"]) + x)
        return {"hidden": hidden}, (hidden * 2, hidden.sum(0))

    def recurrent(hidden, xs):
        return scan(step, {"hidden": hidden}, xs, **options)

    jitted = strict(recurrent, executors=[])
    for length in (3, 5, 40):
        args = leaf(2, 4), leaf(2, length, 4) if options else leaf(length, 2, 4)
        if length == 3:
            torch.testing.assert_close(observe(jitted, args, {}, cell), observe(recurrent, args, {}, cell))
        assert jitted(*args)[1][0].shape == ((length, 2, 4) if torch.__version__ < "2.11" else args[1].shape)
    assert thunder.cache_misses(jitted) == 2
    assert names(thunder.last_traces(jitted)[0]).count("scan") == 1


def test_map():
    rows = strict(lambda xs, y: map_rows(lambda x, y: (x * y).cumsum(0), xs, y))
    assert_same(rows, lambda xs, y: (xs * y).cumsum(1), leaf(3, 4), leaf(4))


def test_gradients_of_and_inside_a_scan():
    def descend(x, rates):
        step = lambda x, rate: (x - rate * torch.func.grad(lambda x: x.sin().sum())(x), x.sum())  # noqa: E731
        return scan(step, x, rates)[0]

    def in_python(x, rates):
        for rate in rates:
            x = x - rate * x.cos()
        return x

    def penalty(loop):
        return lambda x, rates: torch.autograd.grad(loop(x, rates).square().sum(), x, create_graph=True)[0]

    def plain(x, rates):
        return scan(lambda x, rate: (x - rate * x.cos(), x.sum()), x, rates)[0]

    args = leaf(3), leaf(4)
    assert_same(strict(descend, executors=[]), in_python, *args)
    assert_same(strict(penalty(plain), executors=[]), penalty(in_python), *args)
    assert_same(penalty(strict(plain, executors=[])), penalty(in_python), *args)
    slope = strict(torch.func.grad(lambda x, rates: plain(x, rates).square().sum()), executors=[])
    assert_same(slope, penalty(in_python), *args)


def test_each_sample_takes_its_own_branch():
    function = torch.vmap(lambda x: torch.cond(x.sum() > 0, torch.sin, torch.cos, (x,)))
    x = torch.randn(8, 3)
    torch.testing.assert_close(strict(function)(x), torch.where(x.sum(1, keepdim=True) > 0, x.sin(), x.cos()))


def test_nested():
    def collatz(n):
        step = lambda n, count: (torch.cond(n % 2 == 0, lambda: n // 2, lambda: 3 * n + 1), count + 1)  # noqa: E731
        return torch.while_loop(lambda n, count: n != 1, step, (n, torch.zeros_like(n)))[1]

    jitted = strict(collatz)
    assert [int(jitted(torch.tensor(n))) for n in (1, 6, 27)] == [0, 8, 111]
    assert thunder.cache_misses(jitted) == 1


def test_each_step_draws_its_own_numbers():
    draws = strict(lambda xs: scan(lambda total, x: (total + x, x + torch.rand(())), xs[0] * 0, xs)[1])
    assert len(draws(torch.zeros(9)).unique()) == 9


def test_a_branch_that_writes_outside_is_left_to_pytorch():
    with pytest.raises(FallbackError, match="true_fn writes to a tensor"):
        strict(lambda x: torch.cond(x.sum() > 0, lambda: x.add_(1) * 2, lambda: x * 3))(torch.ones(2))


def test_unlike_branches_raise_eagers_error():
    def function(x):
        return torch.cond(x.sum() > 0, lambda: x * 2, lambda: x.long())

    with pytest.raises(Exception) as expected:
        function(torch.ones(2))
    with pytest.raises(expected.type):
        thunder.jit(function)(torch.ones(2))
