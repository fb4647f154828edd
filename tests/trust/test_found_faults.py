"""What random programs have found, in its smallest form."""

import pytest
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


def assert_same_gradient(program, x, **options):
    def gradient(function):
        leaf = x.clone().requires_grad_()
        return torch.autograd.grad(function(leaf).sum(), leaf)

    torch.testing.assert_close(gradient(strict(program, **options)), gradient(program), equal_nan=True)


@pytest.mark.parametrize("extreme", [torch.max, torch.min, torch.amax])
@pytest.mark.parametrize("values", [[1, torch.nan, 3, torch.nan], [3, 1, 3, 1]])
def test_the_gradient_of_an_extreme_with_ties_or_nans(extreme, values):
    assert_same_gradient(lambda x: extreme(x * 2), torch.tensor(values, dtype=torch.float32))


def test_the_gradient_of_a_broadcast_from_a_computed_size_of_one():
    assert_same_gradient(lambda x: x.chunk(2, 1)[-1] * x, torch.rand(2, 3), cache="symbolic values")


def test_a_write_through_data_leaves_the_pieces_of_a_split_usable():
    def program(x):
        piece = x.chunk(2)[1]
        x.data.sub_(1)
        return piece[1:] * 2

    assert_same_gradient(program, torch.rand(6))


@pytest.mark.parametrize(
    "maybe_view",
    [
        lambda x: x[:, ::3].reshape(-1),
        lambda x: x[:, :4].flatten(),
        lambda x: x[:, :4].ravel(),
        lambda x: x[:, :4].contiguous(),
        lambda x: x[3:].T.contiguous(),
        lambda x: x.T.reshape(x.shape),
        lambda x: x[3:] if x[3:].T.is_contiguous() else x.clone(),
    ],
)
def test_a_copy_becomes_a_view_at_the_sizes_where_it_does_in_eager(maybe_view):
    def program(x):
        maybe_view(x).add_(1)

    jitted = strict(program, cache="symbolic values")
    for shape in ((5, 7), (6, 2), (6, 4), (4, 7), (7, 7), (5, 8)):
        ours, theirs = torch.zeros(shape), torch.zeros(shape)
        jitted(ours)
        program(theirs)
        assert torch.equal(ours, theirs), shape
