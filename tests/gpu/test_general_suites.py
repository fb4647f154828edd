"""The conformance cases and the slice of PyTorch's operator database, on CUDA and through the fusers with no GPU."""

import functools

import pytest
import torch
from conformance import test_cases
from conformance.judging import assert_same, observe
from gpu.fusers import available, fuser_fixture
from opinfo.judge import ENTRIES, judge
from opinfo.test_op_db import SLICE

import thunder

fuser = fuser_fixture(
    [pytest.param(way, marks=pytest.mark.sweep) for way in ("nvfuser-stand-in", "triton-interpreted")]
)

pytestmark = pytest.mark.filterwarnings("ignore")
cases = pytest.mark.parametrize(
    ("label", "case"),
    list(test_cases.cases("aliasing", "autograd", "control", "effects", "guards", "modules", "numerics")),
)
NOT_FOR_CUDA = {
    "numerics.index_out_of_range_raises": "a bad index ends the process's CUDA context, in eager too",
    "control.own_kernel_takes_raw_pointers": "it reads a tensor's memory on the host",
}
SETTINGS = {
    "nvfuser": {"executors": ["sdpa", "nvfuser"], "lossy_casts": False},
    "triton": {"executors": ["sdpa", "triton"]},
    "cudagraphs": {"use_cudagraphs": True, "lossy_casts": False},
}


def check_case(label, case, want, **options):
    fallback = "eager" if label in test_cases.FALL_BACK else "error"
    assert_same(observe(case, functools.partial(thunder.jit, fallback=fallback, **options)), want)


def check_entry(name, **options):
    dtypes = torch.float32, torch.bfloat16, torch.int64
    verdict = judge(ENTRIES[name], dtypes=dtypes, samples=3, other_forms=1, **options)
    assert (verdict.wrong, verdict.refused) == ([], [])


@pytest.mark.gpu
@pytest.mark.parametrize("setting", SETTINGS)
@cases
def test_case_on_cuda(label, case, setting):
    available(setting)
    if label in NOT_FOR_CUDA:
        pytest.skip(NOT_FOR_CUDA[label])
    with torch.device("cuda"):
        try:
            want = observe(case, lambda function: function)
        except (RuntimeError, TypeError) as error:
            pytest.skip(f"the case is written for the CPU: {error}")
        check_case(label, case, want, **SETTINGS[setting])


@pytest.mark.gpu
@pytest.mark.parametrize("setting", ["nvfuser", "triton"])
@pytest.mark.parametrize("name", SLICE)
def test_entry_on_cuda(name, setting):
    available(setting)
    check_entry(name, device="cuda", **SETTINGS[setting])


@cases
def test_case_through_a_fuser(fuser, label, case):
    if label == "effects.threads_share_one_function" and fuser.name == "triton":
        pytest.skip("Triton's interpreter keeps its state in globals")
    if label == "numerics.integer_division_by_zero_raises" and fuser.name == "triton":
        pytest.skip("on a GPU it raises nothing, in eager too")
    check_case(label, case, observe(case, lambda function: function), executors=[fuser.executor], lossy_casts=False)


@pytest.mark.parametrize("name", SLICE)
def test_entry_through_a_fuser(fuser, name):
    check_entry(name, executors=[fuser.executor], lossy_casts=False)
