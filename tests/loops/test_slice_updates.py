"""Tensors that are filled, read and summed slice by slice."""

import pytest
import torch
from hypothesis import Phase, given, seed, settings
from hypothesis import strategies as st
from loops.test_planning import loops_of, plan_of
from support import strict

SIZE = 16
slices = st.tuples(st.integers(0, SIZE - 1), st.integers(1, 4)).map(lambda s: slice(s[0], min(sum(s), SIZE)))
steps = st.lists(st.tuples(st.sampled_from(["write", "add", "read", "read all"]), slices, st.booleans()), max_size=12)


@seed(0)
@settings(max_examples=25, deadline=None, database=None, phases=[Phase.generate])
@given(steps)
def test_any_order_of_slices_gives_eagers_bits_and_gradients(steps):
    def program(x):
        table, seen = x * -0.0, x.sum()
        for kind, part, is_column in steps:
            at = (slice(None), part) if is_column else part
            if kind == "write":
                table[at] = x[at] + seen
            elif kind == "add":
                table = table + torch.nn.functional.pad(-x[part] * 0, (0, 0, part.start, SIZE - part.stop))
            else:
                seen = (table[at] if kind == "read" else table).clone().amax() / 2
        return table * 1, seen * 1

    x = (torch.randperm(SIZE * SIZE) - 99.0).view(SIZE, SIZE).requires_grad_()
    got, want = strict(program)(x), program(x)
    torch.testing.assert_close([*got, got[0].signbit()], [*want, want[0].signbit()], rtol=0, atol=0)
    torch.testing.assert_close(*(torch.autograd.grad(table.sum() + seen, x) for table, seen in (got, want)))


def filled(x):
    out = torch.zeros_like(x)
    for t in range(len(x)):
        out[t] = out[t - 1] * 0.9 + x[t]
    return out


def summed(x):
    return sum(torch.nn.functional.pad(x[t : t + 1].sin(), (0, 0, t, len(x) - t - 1)) for t in range(len(x)))


@pytest.mark.parametrize("program", [filled, summed])
def test_each_step_costs_its_own_slice(program):
    x = torch.randn(150, 64)
    assert sum(loop.iterations for loop in loops_of(plan_of(program, x))) <= 3 * x.numel()
