"""`vmap`, `jvp` and their nestings give eager's results for every operator of PyTorch's own database."""

import random

import pytest
import torch
from opinfo.judge import ENTRIES
from opinfo.transforms import judge
from support import leaf, strict

# Under `fallback="error"` some transform of these raises. By default it runs as ordinary Python, with eager's result.
REFUSED = {
    "resize_": "changes the memory of an argument",
    "resize_as_": "changes the memory of an argument",
    "normal": "its derivative would draw again",
    "nn.functional.rrelu": "its derivative would draw again",
    "nn.functional.fractional_max_pool2d": "its derivative would draw again",
    "nn.functional.fractional_max_pool3d": "its derivative would draw again",
    "nn.functional.linear_cross_entropy.chunked": "a custom operator under jvp",
    "nn.functional.linear_cross_entropy.chunked_none": "a custom operator under jvp",
    "linspace.tensor_overload": "PyTorch's batching rule fails under a dispatch mode",
    "logspace.tensor_overload": "PyTorch's batching rule fails under a dispatch mode",
    "as_strided.partial_views": "PyTorch fails an assertion of its own",
}
# An operand that no gradient reaches gets zeros, where eager gives `None`.
ZEROS_FOR_NONE = {
    "nn.functional.cosine_embedding_loss",
    "nn.functional.hinge_embedding_loss",
    "nn.functional.linear_cross_entropy.chunked",
    "linalg.householder_product",
}
WRONG_IN_EAGER = {"select_scatter"}

NAMES = sorted(ENTRIES.keys() - WRONG_IN_EAGER)
SLICE = random.Random(1).sample(sorted(set(NAMES) - REFUSED.keys()), 25)


def check(name, **options):
    verdict = judge(ENTRIES[name], samples=2, **options)
    assert [text for text in verdict.wrong if name not in ZEROS_FOR_NONE or "expected None" not in text] == []
    assert name in REFUSED or verdict.refused == []


@pytest.mark.parametrize("name", SLICE)
def test_slice(name):
    check(name, executors=[])


@pytest.mark.sweep
@pytest.mark.parametrize("name", NAMES)
def test_entry(name):
    check(name)


def test_select_scatter_has_the_gradient_of_its_samples():
    """Eager's batching rule multiplies the gradient of the source by the length of the axis."""
    source = leaf(2, 3)
    strict(torch.vmap(lambda row: torch.select_scatter(torch.zeros(4, 3), row, 0, 1)))(source).sum().backward()
    assert source.grad.eq(1).all()
