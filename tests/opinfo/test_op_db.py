"""Every operator of PyTorch's own database gives eager's values, strides, gradients and errors."""

import random

import pytest
import torch
from opinfo.judge import ENTRIES, judge
from opinfo.variations import differences

# Under `fallback="error"` these raise. By default they run as ordinary Python, with eager's result.
REFUSED = {
    "sparse.sampled_addmm": "takes sparse tensors",
    "sparse.mm.reduce": "takes sparse tensors",
    "to_sparse": "gives a sparse tensor",
    "resize_": "changes the memory of an argument",
    "resize_as_": "changes the memory of an argument",
}
SLICE = random.Random(0).sample(sorted(ENTRIES.keys() - REFUSED.keys()), 60)


def check(name, **options):
    verdict = judge(ENTRIES[name], **options)
    assert verdict.wrong == []
    assert bool(verdict.refused) == (name in REFUSED), verdict.refused[:3]
    return verdict


@pytest.mark.parametrize("name", SLICE)
def test_slice(name):
    check(name, dtypes=(torch.float32, torch.bfloat16, torch.int64), samples=3, other_forms=1)


@pytest.mark.sweep
@pytest.mark.parametrize("name", ENTRIES)
def test_entry(name):
    check(name)


@pytest.mark.sweep
@pytest.mark.parametrize("name", [name for name, op in ENTRIES.items() if op.supports_dtype(torch.complex128, "cpu")])
def test_complex_entry(name):
    assert judge(ENTRIES[name], dtypes=(torch.complex128,), samples=4, other_forms=1).wrong == []


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("name", [pytest.param(n, marks=() if n in SLICE[:15] else pytest.mark.sweep) for n in ENTRIES])
def test_an_entry_is_never_stale(name):
    assert list(differences(ENTRIES[name])) == []


@pytest.mark.sweep
def test_hundreds_of_entries_need_no_opaque_symbol():
    verdicts = (
        judge(op, dtypes=(torch.float32, torch.int64), samples=5, other_forms=0, executors=())
        for op in ENTRIES.values()
    )
    assert sum(verdict.compared > 0 and verdict.opaque == 0 for verdict in verdicts) >= 300


def test_few_entries_are_refused():
    assert len(REFUSED) <= 0.02 * len(ENTRIES)
