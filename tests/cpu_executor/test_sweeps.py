"""Scatters and scans stay in their region."""

import pytest
import torch
import torch.nn.functional as F
from cpu_executor.kernel_checks import assert_same_as_eager, check
from support import assert_like_eager, runners

import thunder

pytestmark = pytest.mark.usefixtures("guard_zones")

DTYPES = [torch.float32, torch.float64, torch.bfloat16, torch.int32]


def whole_numbers(shape, dtype):
    return torch.randint(-2, 3, shape).to(dtype)


@pytest.mark.usefixtures("each_width")
@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("shape", [(37,), (5, 19, 3), (130, 301)])
def test_scans(shape, dtype):
    x = whole_numbers(shape, dtype)
    check(lambda x: [(x * 2).cumsum(dim) + 1 for dim in range(x.ndim)], x)


def test_a_long_scan_keeps_its_small_terms():
    x = torch.full((2, 100_000), 0.1)
    check(lambda x: x.abs().cumsum(1), x, rtol=1e-7, atol=0)


@pytest.mark.usefixtures("each_width")
@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("dim", [0, 1])
@pytest.mark.parametrize("shape", [(7, 21), (150, 333)])
def test_scatters(shape, dim, dtype):
    def program(x, source, repeating, distinct, spread):
        added = torch.index_add(x, dim, repeating, source * 2)
        copied = torch.index_copy(x, dim, distinct, source)
        return added + 1, copied, torch.scatter_add(x, dim, spread, source), x.scatter(dim, spread, 5)

    size = shape[dim]
    x, source = whole_numbers(shape, dtype), whole_numbers(shape, dtype)
    check(
        program, x, source, torch.randint(size, (size,)), torch.randperm(size), torch.randint(size, (shape[0] - 1, 9))
    )


def test_a_bad_index_raises_as_in_eager():
    def program(x, index):
        return torch.index_add(x, 0, index, x * 2).relu()

    compiled = check(program, torch.randn(3, 4), torch.tensor([0, 0, 2]))
    with pytest.raises(RuntimeError, match="index 3 is out of bounds"):
        compiled(torch.randn(3, 4), torch.tensor([0, 3, 2]))


def test_symbolic_sizes():
    def program(x, index):
        return torch.index_add(x, 0, index, x.cumsum(0)).cumsum(1)

    compiled = thunder.jit(program, cache="symbolic values", fallback="error")
    for rows, columns in ((5, 7), (300, 400), (2, 33)):
        assert_same_as_eager(
            compiled, program, whole_numbers((rows, columns), torch.float32), torch.randint(rows, (rows,))
        )
    assert thunder.cache_misses(compiled) == 1


@pytest.mark.parametrize("padding_idx", [None, 3])
def test_the_gradient_of_tied_embeddings_is_one_kernel(padding_idx):
    def program(ids, table):
        return F.linear(F.embedding(ids, table, padding_idx).tanh(), table).square().mean()

    table = torch.randn(50, 24, requires_grad=True)
    compiled = assert_like_eager(program, torch.randint(6, (4, 9)), table, tolerance=1e-4)
    backward = thunder.last_backward_traces(compiled)[-1]
    assert runners(backward).count("cpu") == 1 and "embedding_backward" not in [line.sym.name for line in backward.body]
