"""`use_cudagraphs=True`, against a recording on the CPU and against CUDA."""

import copy
import warnings

import pytest
import torch
import torch.nn.functional as F
from cudagraphs import recording
from gpu.relabelling import compile_for_cuda
from support import strict

import thunder
from thunder_cudagraphs import device, private, replaying


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def where(request):
    if request.param == "cuda":
        yield "cuda"
    else:
        with recording.on_the_cpu():
            yield "cpu"


def graphed(program, where, **options):
    """The recording sees only PyTorch's own operators."""
    return thunder.jit(
        program, **{"fallback": "error", "executors": () if where == "cpu" else None, **options}, use_cudagraphs=True
    )


def graphs(jitted, backward=False):
    trace = (thunder.last_backward_traces if backward else thunder.last_traces)(jitted)[-1]
    return [line.sym.python_impl for line in trace.body if line.sym.name.startswith("cudagraph")]


def counts(jitted, backward=False):
    return [(graph.captures, graph.replays) for graph in graphs(jitted, backward)]


def layer(x, w):
    return (x @ w).tanh() @ w + 1


def test_results_stay_valid_after_later_calls(where):
    jitted = graphed(layer, where)
    calls = [torch.randn(2, 4, 4, device=where).unbind() for _ in range(5)]
    torch.testing.assert_close([jitted(*args) for args in calls], [layer(*args) for args in calls])
    assert counts(jitted) == [(1, 4)]
    assert "cudagraphs" in {operation.executor for operation in thunder.explain(jitted).forward}


def test_training_with_two_forwards_before_each_backward(where):
    model = torch.nn.Sequential(torch.nn.Linear(4, 8), torch.nn.LayerNorm(8), torch.nn.GELU(), torch.nn.Linear(8, 2))
    model, reference = model.to(where), copy.deepcopy(model).to(where)
    jitted = graphed(model, where)
    for _ in range(4):
        batches = torch.randn(2, 3, 4, device=where)
        for each in (jitted, reference):
            (each(batches[0]) * each(batches[1])).sum().backward()
            torch.optim.SGD(each.parameters(), lr=0.1).step()
        torch.testing.assert_close(
            *([p.grad for p in each.parameters()] for each in (model, reference)), rtol=1e-4, atol=1e-5
        )
    assert (counts(jitted), counts(jitted, backward=True)) == ([(1, 7)], [(1, 7)])


def test_parameters_are_not_copied_until_they_move(where, monkeypatch):
    copied, copy_each = [], private.copy_each
    monkeypatch.setattr(
        private, "copy_each", lambda to, sources: copied.extend(map(id, sources)) or copy_each(to, sources)
    )
    w, x = torch.nn.Parameter(torch.randn(4, 4, device=where), requires_grad=False), torch.randn(4, 4, device=where)
    jitted, olds = graphed(layer, where), []
    for _ in range(3):
        w.add_(1)
        torch.testing.assert_close(jitted(x, w), layer(x, w))
    assert (id(x) in copied, id(w) in copied) == (True, False)
    for _ in range(4):
        olds.append(w.data)
        w.data = torch.randn(4, 4, device=where)
        torch.testing.assert_close(jitted(x, w), layer(x, w))
    assert counts(jitted) == [(2, 6)]


@pytest.mark.parametrize("is_same_tensor", [True, False])
def test_each_call_writes_once(where, is_same_tensor):
    def program(cache, x):
        cache[1:3] += x @ x
        return cache.sum(0) @ x

    jitted, x, caches = graphed(program, where), torch.eye(2, device=where), [torch.zeros(4, 2, device=where)]
    for step in range(1, 6):
        caches += [] if is_same_tensor else [caches[-1].clone()]
        version = caches[-1]._version
        assert jitted(caches[-1], x).tolist() == [step, step]
        assert caches[-1].tolist() == [[0, 0], [step, 0], [0, step], [0, 0]]
        assert caches[-1]._version > version
    assert counts(jitted)[0][1] == 4


def test_results_keep_their_strides_and_aliasing(where):
    def program(x, repeated, gaps):
        y = (x @ x).T + repeated * gaps
        return y, y[1], x.T, (y @ y).argmax(0)

    jitted = graphed(program, where)
    for _ in range(3):
        x = torch.randn(4, 4, device=where)
        args = x, torch.randn(4, device=where).expand(4, 4), torch.randn(4, 8, device=where)[:, ::2]
        got, want = jitted(*args), program(*args)
        torch.testing.assert_close(got, want, check_stride=True)
        assert (got[1].data_ptr(), got[2].data_ptr()) == (got[0][1].data_ptr(), x.data_ptr())
    assert counts(jitted) == [(1, 2)]


def test_sizes_and_numbers_have_graphs_of_their_own_up_to_a_limit(where, monkeypatch):
    def program(x, scale):
        return 1 / ((x.T @ x) * scale)

    monkeypatch.setattr(replaying, "MAX_GRAPHS", 4)
    jitted = graphed(program, where, cache="symbolic values")
    for rows, scale in [(3, 2.0), (5, 2.0), (3, 0.0), (3, -0.0), (7, 0.5)] * 3:
        x = torch.rand(rows, 2, device=where)
        torch.testing.assert_close(jitted(x, scale), program(x, scale))
    assert (thunder.cache_misses(jitted), counts(jitted)) == (1, [(4, 8)])


def test_each_replay_draws_new_numbers_and_a_seed_repeats_them(where):
    def run(function):
        torch.manual_seed(5)
        return torch.stack([function(x) for _ in range(4)])

    def program(x):
        return F.dropout(x @ x, 0.5) * 2

    x, jitted = torch.ones(16, 16, device=where), graphed(program, where)
    warming, replayed = run(jitted), run(jitted)
    assert len(warming.unique(dim=0)) == 4
    assert torch.equal(warming, replayed)
    assert counts(jitted) == [(1, 7)]


def test_no_graph_reaches_across_a_branch_on_data(where):
    def program(x):
        y = (x @ x).sin() @ x
        return (y @ y) * 2 if y.sum() > 0 else (y @ x) - 1

    jitted = graphed(program, where)
    for sign in (1, -1) * 3:
        x = sign * (torch.rand(3, 3, device=where) / 3 + 0.1)
        torch.testing.assert_close(jitted(x), program(x))
    assert [captures for captures, _ in counts(jitted)] == [1, 1]


def test_sizes_that_depend_on_data_stay_outside(where):
    def program(x):
        y = (x @ x).sin() @ x
        return y[y > 0].sum()

    jitted = graphed(program, where)
    for _ in range(4):
        x = torch.randn(5, 5, device=where)
        torch.testing.assert_close(jitted(x), program(x))
    assert counts(jitted)[0] == (1, 3)


def test_an_operator_that_waits_for_the_device_is_run_uncaptured(where):
    ex = thunder.extend.OperatorExecutor("waiting")
    scaled = ex.register_operator("scaled", like=thunder.torch.sin, fn=lambda x: x * x.sum().item())
    ex.register_implementation(thunder.torch.sin, scaled)
    jitted = graphed(lambda x: (x @ x).sin(), where, executors=[ex], fallback="eager")
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        for value in (1.0, 2.0, 3.0):
            assert jitted(torch.full((1, 1), value, device=where)).item() == value**4
    assert [(w.category, "wait for the device" in str(w.message)) for w in caught] == [(thunder.FallbackWarning, True)]
    assert counts(jitted) == [(0, 0)]


def test_a_failed_capture_is_reported_once(where, monkeypatch):
    monkeypatch.setattr(device, "capture", lambda function, where: 1 / 0)
    jitted, x = graphed(layer, where, fallback="eager"), torch.randn(4, 4, device=where)
    with pytest.warns(thunder.FallbackWarning, match="cudagraphs failed") as caught:
        torch.testing.assert_close([jitted(x, x) for _ in range(4)], [layer(x, x)] * 4)
    assert len(caught) == 1


def test_cpu_tensors_are_never_captured():
    jitted, x = strict(layer, use_cudagraphs=True, executors=()), torch.randn(4, 4)
    torch.testing.assert_close(jitted(x, x), layer(x, x))
    assert graphs(jitted) == []


@pytest.mark.parametrize(("dtype", "captured"), [(torch.bfloat16, True), (torch.float32, False)])
def test_attention_with_its_random_state_on_the_host_stays_outside(dtype, captured):
    def program(x):
        x = x @ x @ x
        return F.scaled_dot_product_attention(x, x, x, dropout_p=0.1) @ x @ x

    x = torch.randn(2, 2, 8, 8, dtype=dtype, requires_grad=True)
    compiled = compile_for_cuda(program, x, executors=["sdpa"], use_cudagraphs=True)
    assert compiled.names("sdpa") == ([] if captured else ["sdpea_gradfwd", "sdpea_bwd"])
    assert len(compiled.run_by("cudagraphs")) == (2 if captured else 4)


def test_waits_are_told_from_other_warnings(monkeypatch):
    modes = []
    monkeypatch.setattr(torch.cuda, "get_sync_debug_mode", lambda: 0)
    monkeypatch.setattr(torch.cuda, "set_sync_debug_mode", modes.append)
    with pytest.warns(UserWarning) as passed_on, device._noting_waits() as waits:
        warnings.warn("called a synchronizing CUDA operation", stacklevel=1)
        warnings.warn("something else", stacklevel=1)
    assert (modes, len(waits), [str(w.message) for w in passed_on]) == ([1, 0], 1, ["something else"])
