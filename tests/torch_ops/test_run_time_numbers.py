"""Sizes that depend on data, and floats that change, reach operators that have to assume something about them."""

import pytest
import torch
import torch.nn.functional as F
from conformance.judging import assert_like_eager, compiles_like_eager, strict

ON_SELECTED_ROWS = {
    "a slice of one row": lambda rows, x, n: rows[1:].exp().sum(0) + 1,
    "an index of one element": lambda rows, x, n: (x[rows[1:, 0].argsort()] * 2).sin(),
    "squeeze": lambda rows, x, n: rows[1:].squeeze() * 2 + 1,
    "windows": lambda rows, x, n: rows.unfold(0, 2, 1).sin().sum(-1),
    "split": lambda rows, x, n: x.split([n, 6 - n])[1].sin() * 2,
    "select": lambda rows, x, n: x[n - 1] * 2 + 1,
    "a range of floats": lambda rows, x, n: torch.arange(0, n * 0.7).mean() * x,
}
WITH_A_FLOAT = {
    "scale": lambda x, p: F.interpolate(x[None], scale_factor=p).sin() * 2,
    "step": lambda x, p: torch.arange(0, 3, p).sin().mean() * x,
    "a special value": lambda x, p: F.smooth_l1_loss(x, x.flip(0), beta=p) * 2,
    "a valid range": lambda x, p: F.cross_entropy(x, torch.tensor([0, 1, 2]), label_smoothing=p),
    "exponent": lambda x, p: x.abs() ** p + 1,
}


def outcome(function, x, *args):
    try:
        result = function(x, *args)
    except (RuntimeError, ValueError, IndexError) as error:
        return type(error)
    return result, torch.autograd.grad(result.sum(), x)


@pytest.mark.parametrize("executors", [None, ()])
@pytest.mark.parametrize("program", ON_SELECTED_ROWS.values(), ids=ON_SELECTED_ROWS)
def test_sizes_that_depend_on_data(program, executors):
    def case(compile):
        f = compile(lambda x, mask: program(x[mask], x, mask.sum().item()))
        return [outcome(f, torch.randn(6, 3, requires_grad=True), torch.arange(6) < n) for n in (2, 4, 3, 1, 6, 0, 5)]

    assert_like_eager(case, lambda function: strict(function, executors=executors))


@pytest.mark.parametrize("executors", [None, ()])
@pytest.mark.parametrize("program", WITH_A_FLOAT.values(), ids=WITH_A_FLOAT)
def test_floats_that_change(program, executors):
    def case(compile):
        f = compile(program)
        return [outcome(f, torch.randn(3, 3, requires_grad=True), p) for p in (0.4, 0.7, 2.0, 0.0, 1.0, 1.5)]

    assert_like_eager(case, lambda function: strict(function, executors=executors))


@compiles_like_eager
def test_an_opaque_operator_writes_to_two_equal_tensors(compile):
    layer = torch.nn.Linear(4, 4)
    step = compile(torch.optim.AdamW(layer.parameters(), fused=True).step)
    for _ in range(3):
        layer(torch.randn(2, 4)).square().sum().backward()
        step()
    return layer.state_dict()


def test_an_operator_that_had_nothing_to_do_for_one_value():
    drop = strict(lambda x, p: F.dropout(x, p).mean(), cache="symbolic values")
    assert [drop(torch.ones(3), p).item() for p in (0.0, 1.0, 0.0)] == [1, 0, 1]


@compiles_like_eager
def test_an_opaque_operator_with_a_result_for_each_row(compile):
    f = compile(lambda x: torch.unbind_copy(x * 2))
    return [f(torch.ones(rows, 2)) for rows in (2, 3, 4, 2)]


CHECKED = {
    "clamp": lambda x, n: x.clamp(max=n),
    "fill": lambda x, n: x.clone().fill_(n),
    "full": lambda x, n: torch.full((3,), n, dtype=x.dtype),
    "masked_fill": lambda x, n: x.masked_fill(x > 5, n),
    "where": lambda x, n: torch.where(x > 5, x, n),
    "setitem": lambda x, n: (y := x.clone(), y.__setitem__(0, n))[0],
    "alpha": lambda x, n: x.add(x, alpha=n),
    "add": lambda x, n: x + n,
    "compare": lambda x, n: x < n,
    "pow": lambda x, n: x**n,
    "floor_divide": lambda x, n: x // n,
    "remainder": lambda x, n: x % n,
}


@pytest.mark.parametrize(
    ("dtype", "numbers"),
    [
        (torch.uint8, (2, 3, 255, 300, 0, -1, -300)),
        (torch.int32, (2, 3, 2**31, 0, -1)),
        (torch.float16, (2.0, 3.0, 1e5, float("inf"), -1e5)),
        (torch.float32, (2.0, 3.0, 1e39, float("inf"))),
    ],
)
@pytest.mark.parametrize("name", CHECKED)
def test_a_number_that_has_become_symbolic_is_still_checked(name, dtype, numbers):
    def program(x, n):
        return CHECKED[name](x, n) * 1

    def outcome(function, number):
        try:
            return function(torch.tensor([1, 7, 100], dtype=dtype), number)
        except (RuntimeError, OverflowError) as error:
            return str(error)

    jitted = strict(program)
    for number in numbers:
        actual, expected = outcome(jitted, number), outcome(program, number)
        assert type(actual) is type(expected), (number, actual, expected)
        if isinstance(expected, str):
            assert actual == expected
        else:
            torch.testing.assert_close(actual, expected, equal_nan=True, msg=f"{number}: {actual} != {expected}")


@pytest.mark.parametrize(
    ("program", "numbers"),
    [
        (lambda n: torch.zeros(n).ndim, (2, 3, -1)),
        (lambda low: torch.empty(2).uniform_(low, 1.0).ndim, (0.1, 0.2, 5.0)),
    ],
)
def test_a_bad_setting_raises_though_its_result_is_dropped(program, numbers):
    jitted = strict(program)
    assert [jitted(number) for number in numbers[:2]] == [1, 1]
    with pytest.raises(RuntimeError, match=r"non-negative|negative dimension|from=5"):
        jitted(numbers[2])
