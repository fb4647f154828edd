"""Graphs share their memory, and none overwrites another's static outputs."""

import gc
import random
import weakref

import pytest
import torch
from cudagraphs import recording
from cudagraphs.replays import counts, graphed, layer

from thunder_cudagraphs import device, pools


def deep(x, w):
    for _ in range(4):
        x = (x @ w).tanh()
    return x.sum(0)


def weight(where, size=8):
    return torch.nn.Parameter(torch.randn(size, size, device=where) / size**0.5)


def test_training_copies_only_what_the_caller_gives_and_sees(where, copied):
    jitted, w, x = graphed(deep, where), weight(where), torch.randn(16, 8, device=where)
    for _ in range(4):
        copied.clear()
        cotangent = torch.randn(8, device=where)
        torch.testing.assert_close(*(torch.autograd.grad(each(x, w), w, cotangent) for each in (jitted, deep)))
    given = [address for address in copied if address in (x.data_ptr(), cotangent.data_ptr())]
    assert (len(given), len(copied)) == (3, 5)  # x twice and the cotangent; then the result and the gradient
    assert counts(jitted) == counts(jitted, backward=True) == [(1, 3)]


def test_shapes_together_cost_as_much_as_the_largest():
    def peak(all_rows):
        with recording.on_the_cpu() as made:
            jitted, w = graphed(deep, "cpu", cache="symbolic values"), weight("cpu")
            for rows in all_rows * 3:
                x = torch.randn(rows, 8)
                torch.testing.assert_close(*(torch.autograd.grad(each(x, w).sum(), w) for each in (jitted, deep)))
        assert counts(jitted) == counts(jitted, backward=True) == [(len(all_rows), 2 * len(all_rows))]
        (pool,) = made
        return pool.peak

    assert peak([64, 60, 56, 52]) < 1.1 * peak([64])


def test_what_is_saved_outlives_the_jitted_function(where):
    jitted, w, x = graphed(deep, where), weight(where), torch.randn(16, 8, device=where)
    jitted(x, w)
    result = jitted(x, w)
    saved = result.grad_fn.saved_tensors
    values = [tensor.clone() for tensor in saved]
    assert counts(jitted) == [(1, 1)]
    del jitted, result
    gc.collect()
    torch.cuda.empty_cache()
    other = graphed(deep, where)
    for _ in range(3):
        other(x + 1, w)
    torch.testing.assert_close(saved, tuple(values), rtol=0, atol=0)


def test_a_pool_goes_with_its_last_graph():
    with recording.on_the_cpu() as made:
        jitted, w, x = graphed(deep, "cpu"), weight("cpu"), torch.randn(16, 8)
        for _ in range(3):
            jitted(x, w).sum().backward()
        pool = weakref.ref(made.pop())
        del jitted
        gc.collect()
        assert pool() is None


def test_calls_that_overlap_the_last_ones_graph_come_to_an_end_of_capturing(where):
    jitted, w = graphed(deep, where), weight(where)
    for _ in range(20):
        x = torch.randn(16, 8, device=where)
        kept = jitted(x, w)
    torch.testing.assert_close(*(torch.autograd.grad(out.sum(), w) for out in (kept, deep(x, w))))
    ((captures, replays),) = counts(jitted)
    assert captures <= 4 and replays == 19


def test_hooks_on_saved_tensors_get_ordinary_memory(where):
    jitted, w, x, seen = graphed(deep, where), weight(where), torch.randn(16, 8, device=where), []
    with torch.autograd.graph.saved_tensors_hooks(lambda tensor: seen.append(tensor) or tensor, lambda tensor: tensor):
        results = [jitted(x, w) for _ in range(3)]
    assert seen and all(tensor.untyped_storage().resizable() for tensor in seen)
    torch.testing.assert_close(*(torch.autograd.grad(out.sum(), w) for out in (results[-1], deep(x, w))))
    assert counts(jitted) == [(1, 2)]


def test_each_stream_has_its_own_pool(monkeypatch):
    with recording.on_the_cpu() as made:
        jitted, x = graphed(layer, "cpu"), torch.randn(4, 4)
        for stream in [object(), object()] * 3:
            monkeypatch.setattr(device, "current_stream", lambda where, stream=stream: stream)
            torch.testing.assert_close(jitted(x, x), layer(x, x))
        monkeypatch.undo()
    assert (len(made), counts(jitted)) == (2, [(2, 4)])


def branching(x, w):
    y = (x @ w).sin() @ w
    return deep(y, w) if x[0, 0] > 0 else deep(y * 2, w)


def check_random_schedule(where, seed):
    """Forward and backward passes of several functions and shapes, in any order."""
    choices, w = random.Random(seed), weight(where)
    programs = [(each, graphed(each, where, cache="symbolic values")) for each in (deep, layer, branching)]
    pending, seen = [], []
    for _ in range(120):
        if len(pending) > choices.randrange(4):
            got, want = pending.pop(choices.randrange(len(pending)))
            is_retained = choices.random() < 0.2
            seen.append([torch.autograd.grad(out.sum(), w, retain_graph=is_retained) for out in (got, want)])
            pending += [(got, want)] * is_retained
        else:
            x = torch.randn(choices.choice([3, 16]), 8, device=where)
            program, jitted = choices.choice(programs)
            pending.append((jitted(x, w), program(x, w)))
            seen.append(pending[-1])
    for got, want in seen:
        torch.testing.assert_close(got, want, rtol=1e-4, atol=1e-4)
    assert counts(programs[0][1])[0][1] > counts(programs[0][1])[0][0]


@pytest.mark.parametrize("seed", range(3))
def test_any_order_of_calls_gives_eagers_results(where, seed):
    check_random_schedule(where, seed)


def test_the_recording_shows_a_replay_over_static_outputs(monkeypatch):
    monkeypatch.setattr(pools.Pool, "outputs_in_use", lambda pool: set())
    with recording.on_the_cpu(), pytest.raises(AssertionError, match="not close"):
        check_random_schedule("cpu", 0)
