"""What random programs have found, in its smallest form."""

import pytest
import torch
from support import strict

import thunder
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


def test_an_alias_that_is_stored_to_itself_between_inputs_that_overlap():
    def program(x, y):
        x += 1
        y.narrow(0, 1, 1)[0:] *= -1

    ours, theirs = torch.ones(12), torch.ones(12)
    for function, base in ((strict(program), ours), (program, theirs)):
        function(base, base.view(2, 6)[:, :3])
    assert torch.equal(ours, theirs)


def made_without_grad(x):
    with torch.no_grad():
        return x[1:]


@pytest.mark.parametrize(
    "unwritable",
    [lambda leaf: leaf[1:], lambda leaf: (leaf * 1).split([1, 3])[1], lambda leaf: made_without_grad(leaf * 1)],
)
@pytest.mark.parametrize("is_compiled_already", [False, True])
def test_a_write_that_autograd_refuses_leaves_the_other_inputs_as_in_eager(unwritable, is_compiled_already):
    def program(before, view, after):
        before += 1
        view.mul_(2)
        after += 1

    jitted, leaf = strict(program), torch.ones(4, requires_grad=True)
    if is_compiled_already:
        jitted(torch.zeros(2), (leaf * 1)[1:], torch.zeros(2))
    before, after = torch.zeros(2), torch.zeros(2)
    with pytest.raises(RuntimeError, match=r"view.*(in-place|inplace)"):
        jitted(before, unwritable(leaf), after)
    assert (before.tolist(), after.tolist()) == ([1, 1], [0, 0])


@pytest.mark.parametrize("count", [1, 2, 5, 40])
@pytest.mark.parametrize(
    "program",
    [
        lambda x: x.half().erf().sum(),
        lambda x: x.float().half().sum(),
        lambda x: (x * 2).half(),
        lambda x: x.half().digamma().sum(),
    ],
)
def test_float64_is_rounded_to_float16(program, count):
    x, jitted = torch.linspace(1, 3, count, dtype=torch.float64), strict(program)
    torch.testing.assert_close(jitted(x), program(x))
    assert claimed_lines(jitted, "cpu")


def doubled(grad):
    return None if grad is None else grad * 2


@pytest.mark.parametrize("view", [lambda x: x[:2], lambda x: x.chunk(1)[0], lambda x: x.view(2, 2)])
def test_a_hook_on_a_view_that_is_returned(view):
    def program(x):
        result = view(x)
        result.register_hook(doubled)
        return result

    assert_same_gradient(program, torch.arange(4.0))


@pytest.mark.parametrize(
    "made",
    [lambda x: (x * 1)[1:], lambda x: x * 1, lambda x: torch.nn.functional.linear(x, torch.eye(2), torch.ones(2))],
)
def test_a_hook_on_a_tensor_that_is_then_written(made):
    def program(x):
        y = made(x)
        y.register_hook(doubled)
        before = y * 5
        return before + y.mul_(3)

    assert_same_gradient(program, torch.arange(8.0).view(2, 2, 2))


@pytest.mark.parametrize("watch", [lambda view: view.register_hook(doubled), torch.Tensor.retain_grad])
@pytest.mark.parametrize("calls", [(True, False), (False, True, False)])
def test_a_write_to_an_input_that_is_a_view_with_a_hook(watch, calls):
    def program(x):
        before = x * 5
        x.mul_(3)
        return before + x

    def gradients(function, is_watched):
        leaf = torch.arange(4.0).requires_grad_()
        view = (leaf * 1)[1:]
        if is_watched:
            watch(view)
        function(view).sum().backward()
        return leaf.grad, view.grad if view.retains_grad else None

    jitted = strict(program)
    for is_watched in calls:
        torch.testing.assert_close(gradients(jitted, is_watched), gradients(program, is_watched))
        assert thunder.last_traces(jitted)[-1].is_imperative == is_watched


@pytest.mark.filterwarnings("ignore:Using torch.cross without")
@pytest.mark.parametrize("shape", [(3, 3), (2, 3, 3), (4, 3)])
def test_cross_takes_the_first_axis_of_three_and_linalg_cross_the_last(shape):
    a, b = torch.randn(2, *shape, generator=torch.Generator().manual_seed(0))
    ours = strict(lambda a, b: (thunder.torch.cross(a, b), a.cross(b), torch.linalg.cross(a, b)))(a, b)
    torch.testing.assert_close(ours, (torch.cross(a, b), a.cross(b), torch.linalg.cross(a, b)))
