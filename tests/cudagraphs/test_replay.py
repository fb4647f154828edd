"""`use_cudagraphs=True`, against a recording on the CPU and against CUDA."""

import concurrent.futures
import copy
import warnings

import pytest
import torch
import torch.nn.functional as F
from cudagraphs.replays import counts, graphed, graphs, layer
from gpu.relabelling import compile_for_cuda
from support import strict

import thunder
from thunder_core import FloatProxy
from thunder_cudagraphs import device, replaying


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
    assert (counts(jitted), counts(jitted, backward=True)) == ([(2, 6)], [(2, 6)])


def test_parameters_are_used_where_they_are(where, copied):
    weights = [torch.nn.Parameter(torch.randn(4, 4, device=where), requires_grad=False) for _ in range(3)]
    jitted, x = graphed(layer, where), torch.randn(4, 4, device=where)
    for w in weights * 3:
        w.add_(1)
        torch.testing.assert_close(jitted(x, w), layer(x, w))
    assert x.data_ptr() in copied
    assert not {w.data_ptr() for w in weights} & set(copied)
    assert counts(jitted) == [(3, 6)]


def test_a_large_input_is_not_copied_until_it_moves(where, copied):
    def program(table, at):
        return table[at].tanh() @ table[:512]

    jitted, at = graphed(program, where), torch.tensor([3, 500], device=where)
    tables = torch.randn(3, 512, 512, device=where)
    for table in [tables[0]] * 3 + [*tables[1:]] * 2:
        torch.testing.assert_close(jitted(table, at), program(table, at))
    assert [copied.count(table.data_ptr()) for table in tables] == [0, 2, 2]
    assert counts(jitted) == [(2, 6)]


def test_a_copy_of_an_argument_is_aligned_like_it(where):
    seen, ex = [], thunder.extend.OperatorExecutor("looking")
    sine = ex.register_operator("sine", like=thunder.torch.sin, fn=lambda x: seen.append(x.data_ptr() % 32) or x.sin())
    ex.register_implementation(thunder.torch.sin, sine)
    jitted, flat = graphed(lambda x: x.sin() @ x, where, executors=[ex]), torch.randn(20, device=where)
    for offset in (1, 0, 1, 0, 1):
        x = flat[offset : offset + 16].view(4, 4)
        torch.testing.assert_close(jitted(x), x.sin() @ x)
    assert (seen, counts(jitted)) == ([4, 0, 4, 0], [(2, 3)])


@pytest.mark.parametrize(("is_same_tensor", "replays"), [(True, 5), (False, 2)])
def test_each_call_writes_once(where, is_same_tensor, replays, monkeypatch):
    def program(cache, x):
        cache[1:3] += x @ x
        return cache.sum(0) @ x

    monkeypatch.setattr(replaying, "MAX_KINDS", 2)
    jitted, x, caches = graphed(program, where), torch.eye(2, device=where), [torch.zeros(4, 2, device=where)]
    for step in range(1, 7):
        caches += [] if is_same_tensor else [caches[-1].clone()]
        version = caches[-1]._version
        assert jitted(caches[-1], x).tolist() == [step, step]
        assert caches[-1].tolist() == [[0, 0], [step, 0], [0, step], [0, 0]]
        assert caches[-1]._version > version
    assert counts(jitted) == [(1, replays)]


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


def test_sizes_have_graphs_of_their_own_up_to_a_limit(where, monkeypatch):
    monkeypatch.setattr(replaying, "MAX_GRAPHS", 2)
    jitted, w = graphed(layer, where, cache="symbolic values"), torch.randn(2, 2, device=where)
    for rows in [3, 5, 7] * 3:
        x = torch.rand(rows, 2, device=where)
        torch.testing.assert_close(jitted(x, w), layer(x, w))
    assert (thunder.cache_misses(jitted), counts(jitted)) == (1, [(2, 4)])


FLOATS, INTEGERS = [2.0, 0.0, -0.0, 0.3, 1e300, -7.5], [2, 3, 7, 2**31, 5, 2**40]
WITH_A_NUMBER = {
    "a factor": (lambda x, k: 1 / ((x @ x) * k), FLOATS),
    "arithmetic on the host": (lambda x, k: (x @ x).sin() @ x / (k * 2 + 1) - k, FLOATS),
    "alpha": (lambda x, k: torch.add(x @ x, x, alpha=k), FLOATS[:4]),
    "a bound": (lambda x, k: (x @ x).clamp(min=k), FLOATS[:4]),
    "a filling": (lambda x, k: (x @ x).masked_fill(x > 0.5, k) + torch.full_like(x, k), FLOATS[:4]),
    "bfloat16": (lambda x, k: (x @ x).bfloat16() * k, FLOATS),
    "an integer": (lambda x, k: (x @ x).long() + k * 3, INTEGERS),
}


@pytest.mark.parametrize(("program", "numbers"), WITH_A_NUMBER.values(), ids=WITH_A_NUMBER)
def test_one_graph_serves_every_value_of_a_number(where, program, numbers):
    jitted, x = graphed(program, where, cache="symbolic values"), torch.rand(3, 3, device=where)
    for number in numbers:
        torch.testing.assert_close(jitted(x, number), program(x, number), check_stride=True)
    assert (thunder.cache_misses(jitted), counts(jitted)) == (1, [(1, len(numbers) - 1)])


def test_backward_takes_a_number_from_the_device_too(where):
    def program(x, k):
        return ((x @ x) * k).tanh()

    jitted, x = graphed(program, where, cache="symbolic values"), torch.rand(3, 3, device=where, requires_grad=True)
    for k in (0.1, 0.2, 0.3, 0.4):
        torch.testing.assert_close(*(torch.autograd.grad(each(x, k).sum(), x) for each in (jitted, program)))
    assert counts(jitted) == counts(jitted, backward=True) == [(1, 3)]


def test_an_exponent_has_a_graph_for_each_value(where):
    def program(x, k):
        return (x @ x) ** k

    jitted, x = graphed(program, where, cache="symbolic values"), torch.rand(3, 3, device=where)
    for k in [0.5, 1.5] * 3:
        torch.testing.assert_close(jitted(x, k), program(x, k))
    assert counts(jitted) == [(2, 4)]


@pytest.mark.parametrize("fuser", ["triton", "nvfuser"])
def test_a_fusion_reads_the_number_from_the_device(fuser):
    compiled = compile_for_cuda(
        lambda x, k: ((x @ x) * k + 1).tanh(), torch.rand(8, 8), 0.5,
        executors=[fuser], cache="symbolic values", use_cudagraphs=True,
    )  # fmt: skip
    scalar, graph = compiled.lines
    assert scalar.sym.name == "device_scalar"
    assert [line.sym.executor.name for line in graph.subsymbols] == ["torch", fuser]
    assert not any(isinstance(arg, FloatProxy) for arg in graph.args)


SETTINGS = {
    "TF32": (torch.set_float32_matmul_precision, "high", "highest"),
    "TF32 in cuDNN": (lambda on: setattr(torch.backends.cudnn, "allow_tf32", on), False, True),
    "determinism": (torch.use_deterministic_algorithms, True, False),
    "benchmarks": (lambda on: setattr(torch.backends.cudnn, "benchmark", on), True, False),
    "accumulation": (lambda on: setattr(torch.backends.cuda.matmul, "allow_fp16_accumulation", on), True, False),
}


@pytest.mark.parametrize(("switch", "changed", "default"), SETTINGS.values(), ids=SETTINGS)
def test_a_graph_is_not_replayed_under_other_settings(where, switch, changed, default, monkeypatch):
    # Importing PyTorch's testing utilities, as other tests do, freezes cuDNN's flags for the process.
    monkeypatch.setitem(torch.backends.ContextProp.__set__.__globals__, "flags_frozen", lambda: False)
    jitted, x = graphed(lambda x: (x + 1).sum(0), where), torch.ones(4, 4, device=where)
    switch(default)
    jitted(x), jitted(x)
    (run,) = graphs(jitted)
    switch(changed)
    try:
        jitted(x)
    finally:
        switch(default)
    assert run.replays == 1
    jitted(x)
    assert (run.captures, run.replays) == (1, 2)


def test_a_thread_captures_only_what_it_has_run_itself(where):
    jitted, x = graphed(layer, where), torch.randn(4, 4, device=where)

    def on_a_new_thread(calls):
        with concurrent.futures.ThreadPoolExecutor(1) as thread:
            torch.testing.assert_close(list(thread.map(jitted, [x] * calls, [x] * calls)), [layer(x, x)] * calls)
        return counts(jitted)

    assert [on_a_new_thread(calls) for calls in (1, 1, 2, 1)] == [[(0, 0)], [(0, 0)], [(1, 1)], [(1, 2)]]


def test_validation_in_inference_mode_comes_before_training(where):
    jitted, x, w = graphed(layer, where), torch.randn(4, 4, device=where), torch.randn(4, 4, device=where)
    with torch.inference_mode():
        results = [jitted(x + 0, w) for _ in range(3)]
        torch.testing.assert_close(results, [layer(x, w)] * 3)
    assert results[-1].is_inference() and counts(jitted) == [(1, 2)]
    w.requires_grad_()
    for _ in range(3):
        torch.testing.assert_close(*(torch.autograd.grad(each(x, w).sum(), w) for each in (jitted, layer)))
    assert counts(jitted) == [(1, 2)]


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


def test_a_capture_that_keeps_failing_is_reported_once(where, monkeypatch):
    monkeypatch.setattr(device, "capture", lambda *args: 1 / 0)
    jitted, x = graphed(layer, where, fallback="eager"), torch.randn(4, 4, device=where)
    with pytest.warns(thunder.FallbackWarning, match="cudagraphs failed") as caught:
        torch.testing.assert_close([jitted(x, x) for _ in range(7)], [layer(x, x)] * 7)
    assert len(caught) == 1


def test_a_failed_capture_is_tried_again_in_another_pool(where, monkeypatch):
    pools, capture = [], device.capture

    def failing_once(function, where, pool):
        pools.append(pool)
        return capture(function, where, pool) if len(pools) > 1 else 1 / 0

    jitted, other, x = graphed(layer, where), graphed(layer, where), torch.randn(4, 4, device=where)
    other(x, x), other(x, x)
    monkeypatch.setattr(device, "capture", failing_once)
    torch.testing.assert_close([each(x, x) for each in (jitted, other) * 4], [layer(x, x)] * 8)
    assert (counts(jitted), counts(other), len(set(pools))) == ([(1, 2)], [(1, 5)], 2)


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
