"""What random programs have found, in its smallest form."""

import torch
from support import strict

from thunder_core.testing import claimed_lines


def test_a_write_to_one_input_leaves_another_part_of_its_base_usable_for_backward():
    def program(written, other):
        written.div_(3)
        return other * other

    def gradient(function):
        leaf = torch.arange(4.0).requires_grad_()
        base = leaf.clone()
        result = function(base[:2], base[2:])
        return torch.autograd.grad(result.sum() + base.sum(), leaf)

    torch.testing.assert_close(gradient(strict(program)), gradient(program))


def test_a_region_with_an_input_that_it_does_not_read_and_whose_strides_are_symbolic():
    def program(x):
        zeros = torch.zeros_like(x)
        return (zeros.flip([0, 1, 2]) + zeros.short()).abs(), 1 - zeros.short()

    jitted = strict(program, cache="symbolic values")
    for rows, columns in ((31, 64), (16, 4)):
        x = torch.ones(rows, 2 * columns, 3, dtype=torch.int32)[:, :columns, :1]
        torch.testing.assert_close(jitted(x), program(x))
    assert claimed_lines(jitted, "cpu")
