"""What people do around a compiled program on a GPU, and where the plugins and their libraries may disagree.

Each case has a process of its own, since a failed one can spoil its CUDA context.
"""

import functools
import importlib
import warnings

import pytest
from conformance.judging import assert_like_eager
from trust.children import Child

import thunder

CASES = [
    (module, name.removeprefix("case_"))
    for module in ("gpu.cases_around", "gpu.cases_libraries")
    for name in vars(importlib.import_module(module))
    if name.startswith("case_")
]
SETTINGS = {"default": {}, "graphs": {"use_cudagraphs": True}, "triton": {"executors": ["triton"], "fallback": "error"}}


def settings_for(name):
    kind = name.partition("_")[0]
    return (
        [kind] if kind in SETTINGS else ["default"] if kind in ("sdpa", "cudnn", "nvfuser") else ["default", "graphs"]
    )


def check(module, name, setting):
    warnings.simplefilter("ignore")
    case = getattr(importlib.import_module(module), f"case_{name}")
    assert_like_eager(case, functools.partial(thunder.jit, **SETTINGS[setting]))


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("module", "name", "setting"), [(module, name, setting) for module, name in CASES for setting in settings_for(name)]
)
def test_case(module, name, setting):
    if name in ("lora_adapters", "callers_graph_around_transformers"):
        pytest.importorskip("peft" if name == "lora_adapters" else "transformers")
    Child(check, module, name, setting).result(timeout=120)
