"""Who runs what, when GPT-2 and Llama train on a GPU under bfloat16 autocast."""

import functools
import importlib.util
import subprocess
import sys

import pytest
import torch
from gpu import workloads
from gpu.relabelling import compile_for_cuda
from support import strict

import thunder
from thunder_core import names_in
from thunder_core.executors.ranking import installed_executors

LAYERS = 4
MODELS = {
    "model_gpt2_train": ({"var_mean", "tanh", "exp"}, {"layer_norm_backward"}),
    "model_llama_train": ({"rsqrt", "exp"}, {"silu_backward"}),
}
# The scatter of an embedding's gradient, and transformers' test for packed sequences.
NOT_FUSIBLE = {"embedding_backward", "cumsum", "item"}


@pytest.fixture
def compiled(monkeypatch):
    def compile(name, disabled):
        monkeypatch.setenv("THUNDER_DISABLE", disabled)
        program, arguments = small(name)
        with torch.autocast("cpu", torch.bfloat16):
            return compile_for_cuda(program, *arguments)

    return compile


small = functools.cache(workloads.load_small)


def operators(fusions):
    def within(line):
        return {line.sym.name}.union(*map(within, line.subsymbols))

    return set().union(*map(within, fusions))


@pytest.mark.parametrize("name", MODELS)
@pytest.mark.parametrize(
    ("disabled", "attention", "fuser"),
    [
        ("", ("cudnn", "cudnn_sdpa_fwd", "cudnn_sdpa_bwd"), "nvfuser"),
        ("cudnn,nvfuser", ("sdpa", "sdpfa_gradfwd", "sdpfa_bwd"), "triton"),
    ],
    ids=["cudnn and nvfuser", "sdpa and triton"],
)
def test_attention_and_everything_between_the_products_is_claimed(compiled, name, disabled, attention, fuser):
    program, (attender, forward, backward) = compiled(name, disabled), attention
    assert program.names(attender) == [forward] * LAYERS + [backward] * LAYERS
    assert {line.args[0].dtype for line in program.run_by(attender)} == {torch.bfloat16}
    scattered = {line.output.name for line in program.run_by("torch") if line.sym.name == "embedding_backward"}
    for line in program.left_to_torch():  # tied weights add a lone line to the scatter
        assert line.sym.name in NOT_FUSIBLE or (line.sym.name == "add" and scattered & names_in(line.args)), line
    for expected, trace in zip(MODELS[name], (program.forward, program.backward[-1])):
        assert expected <= operators(line for line in trace.body if line.sym.executor is installed_executors()[fuser])
    assert {line.sym.executor.name for line in program.lines} == {attender, fuser, "torch"}


@pytest.mark.skipif(torch.cuda.is_available(), reason="there is a CUDA device")
def test_explain_says_why_an_executor_is_unavailable():
    jitted = strict(lambda x: x.sin() + 1, use_cudagraphs=True)
    jitted(torch.ones(2))
    absent = thunder.explain(jitted).absent
    for name in ("nvfuser", "cudnn", "triton", "cudagraphs"):
        assert "pip install" in absent[name] or "needs an NVIDIA GPU" in absent[name]
    assert (thunder.nvfuser_executor, thunder.cudnn_executor, thunder.triton_executor) == (None, None, None)


def test_the_ranking_and_the_public_names():
    from thunder.executors import cudnnex, nvfuserex, sdpaex

    ranked = cudnnex.cudnn_ex, sdpaex.sdpa_ex, nvfuserex.nvfuserex, installed_executors()["triton"]
    assert [(ex.name, ex.priority) for ex in ranked] == [
        ("cudnn", 500),
        ("sdpa", 400),
        ("nvfuser", 300),
        ("triton", 250),
    ]
    assert thunder.sdpa_executor is sdpaex.sdpa_ex is sdpaex.sdpea_bwd.executor
    assert (nvfuserex.nvfuser_version() is None) == (importlib.util.find_spec("nvfuser_direct") is None)


def test_compiling_for_the_cpu_loads_no_gpu_library():
    code = "import sys, torch, thunder; thunder.jit(lambda x: x.sin() + 1)(torch.ones(2)); print(*sys.modules)"
    loaded = subprocess.run([sys.executable, "-c", code], check=True, capture_output=True, text=True).stdout.split()
    unwanted = {"triton", "thunder_triton.codegen.kernel_code"}
    assert unwanted.union(() if torch.cuda.is_available() else ("cudnn", "nvfuser_direct")).isdisjoint(loaded)
