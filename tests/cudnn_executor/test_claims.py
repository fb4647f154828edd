"""What cuDNN is asked for, and what goes to `sdpa`. Where it is installed, it builds every graph that is claimed."""

import pytest
import torch
import torch.nn.functional as F
from cudnn_executor.without_a_device import HAS_CUDNN
from gpu.relabelling import compile_for_cuda, on_cpu, pretended_gpu
from support import leaf
from torch.nn.attention import SDPBackend, sdpa_kernel

import thunder
from thunder_cudnn import graphs, library

needs_cudnn = pytest.mark.skipif(not HAS_CUDNN, reason="cuDNN's frontend is not installed: tox -e cudnn")
BOTH = ["cudnn_sdpa_fwd", "cudnn_sdpa_bwd"]


def inputs(dtype=torch.bfloat16, size=16, value_size=None, queries=8, keys=8, key_heads=4, training=True):
    shapes = (2, 4, queries, size), (2, key_heads, keys, size), (2, key_heads, keys, value_size or size)
    return [leaf(*shape, dtype=dtype).requires_grad_(training) for shape in shapes]


def compiled(*args, jit=None, **options):
    def program(*tensors):
        return F.scaled_dot_product_attention(*tensors, **options)

    return compile_for_cuda(program, *args, executors=["cudnn", "sdpa"], **jit or {})


CLAIMED = {
    "plain": (inputs(), {}),
    "causal": (inputs(torch.float16, keys=24), {"is_causal": True, "scale": 0.2}),
    "dropout": (inputs(), {"dropout_p": 0.125}),
    "grouped": (inputs(key_heads=2), {"enable_gqa": True}),
    "two sizes of head": (inputs(value_size=32), {}),
    "boolean mask": ([*inputs(), torch.ones(8, 8, dtype=torch.bool).tril()], {}),
    "padding mask": ([*inputs(), torch.zeros(2, 1, 1, 8, dtype=torch.bfloat16)], {}),
    "rows that are not aligned": ([t.detach()[..., :16].requires_grad_() for t in inputs(size=17)], {}),
}


@pytest.mark.parametrize("name", CLAIMED)
def test_claimed(name):
    args, options = CLAIMED[name]
    assert compiled(*args, **options).names("cudnn") == BOTH
    assert compiled(*(arg.detach() for arg in args), **options).names("cudnn") == BOTH[:1]


DECLINED = {
    "only float16 and bfloat16": (inputs(torch.float32), {}),
    "multiple of 8 features": (inputs(size=12), {}),
    "more than one key": (inputs(keys=1), {}),
    "needs a gradient": ([*inputs(), leaf(8, 8, dtype=torch.bfloat16)], {}),
    "multiple of 8 keys": ([*inputs(keys=5), torch.ones(8, 5, dtype=torch.bool)], {}),
    "a multiple of 1/16": (inputs(), {"dropout_p": 0.1}),
    "no dropout for one query": (inputs(queries=1), {"dropout_p": 0.5}),
    "NaN gradients": ([*inputs(keys=64), torch.ones(8, 64, dtype=torch.bool)], {}),
    "NaN gradients for these lengths": (inputs(queries=1), {}),
    "refused by PyTorch": ([t.detach().mT.contiguous().mT.requires_grad_() for t in inputs()], {}),
    "symbolic": (inputs(), {"jit": {"cache": "symbolic values"}}),
}


@pytest.mark.parametrize("reason", DECLINED)
def test_sdpa_takes_what_it_declines(reason):
    args, options = DECLINED[reason]
    program = compiled(*args, **options)
    assert (program.names("cudnn"), len(program.names("sdpa"))) == ([], 2)
    if "gradient" not in reason:
        assert reason in "".join(compiled(*(arg.detach() for arg in args), **options).reasons("cudnn"))


@pytest.mark.parametrize(
    ("version", "length", "dropout_p", "is_taken"),
    [(91002, 128, 0.5, True), (91002, 200, 0.0, False), (91301, 128, 0.5, False), (91501, 200, 0.5, True)],
)
def test_the_faults_of_older_versions_are_avoided(monkeypatch, version, length, dropout_p, is_taken):
    monkeypatch.setattr("cudnn_executor.without_a_device.CUDNN_VERSION", version)
    monkeypatch.setattr(library, "backend_version", lambda: version)
    program = compiled(*inputs(queries=length, keys=length), dropout_p=dropout_p)
    assert program.names("cudnn") == (BOTH if is_taken else [])


def test_more_batches_than_a_grid_holds_are_refused():
    q = torch.zeros(65536, 1, 2, 8, dtype=torch.bfloat16)
    assert "65535" in "".join(compiled(q, q, q).reasons("cudnn"))


def test_deterministic_mode_rules_out_its_backward():
    torch.use_deterministic_algorithms(True)
    try:
        assert compiled(*inputs()).names("cudnn") == []
    finally:
        torch.use_deterministic_algorithms(False)


@pytest.mark.parametrize(
    ("backends", "set_priority", "is_taken"),
    [
        ("FLASH_ATTENTION CUDNN_ATTENTION", False, True),
        ("FLASH_ATTENTION CUDNN_ATTENTION", True, False),
        ("CUDNN_ATTENTION FLASH_ATTENTION", True, True),
        ("MATH CUDNN_ATTENTION", True, False),
        ("MATH", False, False),
    ],
)
def test_sdpa_kernel_is_followed(backends, set_priority, is_taken):
    with sdpa_kernel([getattr(SDPBackend, name) for name in backends.split()], set_priority):
        assert compiled(*inputs()).names("cudnn") == (BOTH if is_taken else [])


def test_no_graph_is_built_for_an_empty_sequence():
    """Building its backward would kill the process."""
    assert compiled(*inputs(queries=0)).names("cudnn") == []


@needs_cudnn
@pytest.mark.parametrize(("size", "capability", "forward_only"), [(16, (7, 5), False), (256, (8, 0), True)])
def test_cudnns_own_refusals(size, capability, forward_only):
    training, inference = (
        compiled(*inputs(torch.float16, size, training=flag), jit={"capability": capability}) for flag in (True, False)
    )
    assert (training.names("cudnn"), len(training.names("sdpa"))) == ([], 2)
    assert inference.names("cudnn") == BOTH[:forward_only]
    assert forward_only or "cuDNN has no kernel for it" in "".join(inference.reasons("cudnn"))


@needs_cudnn
def test_a_graph_is_built_once_and_is_given_every_tensor():
    mask, cached = torch.ones(8, 8, dtype=torch.bool), (graphs.forward_graph, graphs.backward_graph)
    problem = compiled(*inputs(), mask, dropout_p=0.125).run_by("cudnn")[0].args[-1]
    with pretended_gpu():
        try:
            forward, backward = (build(problem) for build in cached)
            assert cached[0](problem) is forward
        finally:
            for build in cached:
                build.cache_clear()
    shared = {"query", "key", "value", "bias", "seed", "offset", "out", "statistics"}
    assert (set(forward.tensors), set(backward.tensors) - shared) == (
        shared,
        {"grad", "grad_query", "grad_key", "grad_value"},
    )
    assert tuple(backward.tensors["grad_key"].get_stride()) == problem.key.strides


def test_a_broken_library_hands_over_with_one_warning(monkeypatch):
    def program(q, k, v):
        return F.scaled_dot_product_attention(F.scaled_dot_product_attention(q, k, v), k, v)

    def broken(problem):
        raise OSError("no runtime")

    monkeypatch.setattr("cudnn_executor.without_a_device.HAS_CUDNN", True)
    monkeypatch.setattr(library, "backend_version", lambda: 91900)
    monkeypatch.setattr(graphs, "forward_graph", broken)
    with pytest.warns(thunder.FallbackWarning, match="no runtime") as caught:
        result = compile_for_cuda(program, *inputs(), executors=["cudnn", "sdpa"], fallback="eager")
    assert (len(caught), len(result.names("sdpa"))) == (1, 4)


class WrittenOut:
    """Takes a graph's place: it insists on the problem's layouts, and gives NaN for a row that attends to nothing."""

    def __init__(self, problem):
        self.problem = problem

    def run(self, query, key, value, out, statistics, bias=None, grad=None, **grads):
        for name, tensor in {"query": query, "key": key, "value": value, "out": out, "bias": bias}.items():
            assert tensor is None or (tensor.stride(-1), tensor.shape) == (1, getattr(self.problem, name).shape)
        leaves = [tensor.detach().float().requires_grad_() for tensor in (query, key, value)]
        with torch.enable_grad():
            scores = leaves[0] @ leaves[1].mT * self.problem.scale + (0 if bias is None else bias)
            result = scores.softmax(-1) @ leaves[2]
        results = [result] if grad is None else torch.autograd.grad(result, leaves, grad.float())
        for target, source in zip(grads.values() or [out], results):
            target.copy_(source)


@pytest.mark.parametrize("name", ["masked-out row", "rows that are not aligned"])
def test_the_lines_around_the_graphs_keep_values_and_gradients(monkeypatch, name):
    mask = torch.ones(8, 8, dtype=torch.bool).tril(-1)
    args = [*inputs(), mask] if name == "masked-out row" else CLAIMED[name][0]
    program = compiled(*args)
    monkeypatch.setattr(graphs, "forward_graph", WrittenOut)
    monkeypatch.setattr(graphs, "backward_graph", WrittenOut)
    want = F.scaled_dot_product_attention(*args)
    cotangent = torch.randn_like(want)
    got = on_cpu(program, args, cotangent)
    assert got[0].stride() == want.stride()
    torch.testing.assert_close(got, (want, *torch.autograd.grad(want, args[:3], cotangent)), atol=3e-2, rtol=3e-2)
