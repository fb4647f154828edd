"""Every benchmark workload, forward and backward, through each GPU library that is installed."""

import pytest
import torch
from cudnn_executor.without_a_device import HAS_CUDNN
from gpu import workloads
from gpu.fusers import NVFUSER, TRITON, fuser_fixture
from gpu.relabelling import compile_for_cuda
from nvfuser_executor.stand_in import HAS_NVFUSER
from triton_executor.without_a_gpu import HAS_TRITON, INTERPRETS

fuser = fuser_fixture(NVFUSER + TRITON)

pytestmark = pytest.mark.parametrize("name", workloads.NAMES)
precisions = pytest.mark.parametrize("autocast", [False, True], ids=["plain", "autocast"])


def compiled(name, autocast, executors, **options):
    program, arguments = workloads.load(name)
    with torch.autocast("cpu", torch.bfloat16, enabled=autocast):
        return compile_for_cuda(program, *arguments, executors=executors, **options)


def fusions_each_way(program, fuser):
    """Those of forward, and of backward if there is one."""
    traces = [[program.forward], *([program.backward] if program.backward else [])]
    lines = ([line for trace in some for line in trace.body if line.sym.is_fusion] for some in traces)
    return [[line.sym.python_impl for line in some if line.sym.executor.name == fuser] for some in lines]


def test_small_sizes_match_eager(fuser, name):
    if name.startswith("model") and name != "model_mlp_train" and fuser.name == "nvfuser" and not HAS_NVFUSER:
        pytest.skip("the large models are left to tox -e nvfuser")
    program, arguments = workloads.load_small(name)
    is_half = any(argument.dtype is torch.bfloat16 for argument in arguments)
    fuser.check(program, *arguments, unfused=None, tolerance=2e-2 if is_half else 1e-4)  # as the benchmark checks


@pytest.mark.skipif(not HAS_NVFUSER, reason="nvFuser is not installed: tox -e nvfuser")
@precisions
def test_nvfuser_defines_every_fusion(name, autocast):
    import nvfuser_direct

    for fusions in fusions_each_way(compiled(name, autocast, ["sdpa", "nvfuser"]), "nvfuser"):
        assert fusions
        for definition in {fusion.definition.real for fusion in fusions}:
            assert definition.validate_definition()[0]
            namespace = {"FusionDefinition": nvfuser_direct.FusionDefinition, "DataType": nvfuser_direct.DataType}
            exec(repr(definition), namespace | {"inf": float("inf")}, namespace)  # nvFuser's own account of it
            with nvfuser_direct.FusionDefinition() as again:
                namespace["nvfuser_fusion"](again)
            assert len(again.fusion.outputs()) == len(definition.fusion.outputs())


@pytest.mark.skipif(not HAS_TRITON or INTERPRETS, reason="it needs Triton's compiler: tox -e triton")
@precisions
def test_triton_compiles_every_kernel_for_sm_90(name, autocast):
    for fusions in fusions_each_way(compiled(name, autocast, ["sdpa", "triton"]), "triton"):
        binaries = [binary for fusion in fusions for binary in fusion.binaries]
        assert binaries and all(b"sm_90" in binary.cubin for binary in binaries)


@pytest.mark.skipif(not HAS_CUDNN, reason="cuDNN's frontend is not installed: tox -e cudnn")
@precisions
def test_cudnn_builds_graphs_or_leaves_attention_to_sdpa(name, autocast):
    program = compiled(name, autocast, ["cudnn", "sdpa"])
    layers = {"model_gpt2_train": 4, "model_llama_train": 4, "model_llama_one_token": 6, "model_bert_query": 6}
    calls = layers.get(name, 0) * (2 if name.endswith("train") else 1)
    is_cudnns = autocast and name != "model_llama_one_token"  # which has a single key
    assert (len(program.run_by("cudnn")), len(program.run_by("sdpa"))) == ((calls, 0) if is_cudnns else (0, calls))
