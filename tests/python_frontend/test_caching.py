"""When a function compiles again, when it stops, and what its cache keeps alive."""

import gc
import math
import threading
import weakref

import pytest
import torch
from conformance.judging import strict
from torch import nn

import thunder


def misses(fn, calls, **options):
    """How often `fn` compiles over these calls, each of which has to match eager."""
    f = strict(fn, **options)
    for args in calls:
        torch.testing.assert_close(f(*args), fn(*args))
    return thunder.cache_misses(f)


def rows(*counts):
    return [(torch.randn(count, 4),) for count in counts]


def test_a_hundred_learning_rates():
    calls = [(torch.randn(3), torch.randn(3), 0.1 * 0.95**step) for step in range(100)]
    assert misses(lambda w, g, lr: w - lr * g / math.sqrt(1 - lr**2) if lr > 0 else w, calls) == 2


def test_a_step_counter():
    calls = [(torch.randn(3), step) for step in range(1, 40)]
    assert misses(lambda x, step: x * min(1.0, step / 10) / (1 - 0.9**step) + step % 4, calls) == 2


def test_sizes_in_arithmetic_and_new_tensors():
    def fn(x):
        n, width = x.shape
        causal = torch.ones(n, n).tril() / n**0.5
        return (causal @ x).view(2 * n, width // 2)[1 : n + 1] + torch.arange(len(x))[:, None]

    assert misses(fn, rows(*range(3, 15))) == 2


def test_slices_with_run_time_bounds():
    table = torch.randn(20, 4)
    assert misses(lambda x, start: x + table[start : start + len(x)], [(*rows(n)[0], n + 2) for n in range(2, 9)]) == 2


def test_strides_that_change():
    calls = [(torch.randn(3, width)[:, -2:],) for width in range(4, 12)]
    assert misses(lambda x: x.sin() + 1, calls) == 2


def test_sizes_zero_and_one_have_their_own_entries():
    assert misses(lambda x: x.squeeze() * 2, rows(3, 4, 1, 0, 5, 1, 0)) == 4


def test_a_branch_on_a_size_is_a_guard():
    assert misses(lambda x: x.sin() if len(x) > 6 else x.cos(), rows(2, 3, 4, 8, 9, 5, 10)) == 3


def test_sizes_that_were_equal_come_apart():
    calls = [(torch.randn(a), torch.randn(b)) for a, b in ((2, 2), (3, 3), (4, 5), (7, 2), (6, 6))]
    assert misses(lambda a, b: a[:, None] * b, calls) == 3


def test_a_size_looks_like_an_int():
    def fn(x):
        n = x.shape[0]
        return x * (isinstance(n, int) + (type(n) is int) + isinstance(x.shape[:1] + (1,), torch.Size))  # noqa: RUF005

    assert misses(fn, rows(2, 3, 4)) == 2


def test_a_loop_over_a_size_specialises():
    assert misses(lambda x: sum(x[i] for i in range(len(x))), rows(2, 3, 4, 3)) == 3


@pytest.mark.parametrize(
    ("cache", "expected"), [("auto", 2), ("constant values", 3), ("symbolic values", 1), ("no caching", 4)]
)
def test_cache_modes(cache, expected):
    calls = [(torch.randn(n, 9), k) for n, k in ((2, 0.5), (3, 1.5), (4, 2.5), (4, 2.5))]
    assert misses(lambda x, k: x * k, calls, cache=cache) == expected


def test_same_input_checks_only_tensors():
    f, x = strict(lambda x, k: x * k, cache="same input"), torch.ones(2)
    assert (f(x, 2).tolist(), f(x, 3).tolist(), f(torch.ones(1), 4).tolist()) == ([2, 2], [2, 2], [4])


def test_fresh_objects_and_closures_hit():
    class Options:
        def __init__(self):
            self.gain = 2

    def scaler(k):
        return lambda x: x * k

    assert misses(lambda x, o, g: g(x) * o.gain, [(torch.randn(2), Options(), scaler(3)) for _ in range(3)]) == 1


def test_recompiling_ends():
    f = thunder.jit(lambda x, name: x + len(name))
    for length in range(50):
        assert f(torch.zeros(()), "a" * length) == length
    assert thunder.cache_misses(f) == 33
    assert "keeps changing" in thunder.compile_stats(f).fallbacks[0].reason


def test_it_says_why_it_compiled_again():
    model = nn.Sequential(nn.Dropout(0.5))
    f = strict(model)
    f(torch.ones(2))
    model.eval()
    f(torch.ones(2))
    f(torch.ones(3))
    first, second = thunder.compile_stats(f).recompilations
    assert first.startswith("self.0.training was True and is now False")
    assert second.startswith("argument input.shape was [2] and is now [?]")


def test_the_cache_keeps_nothing_alive():
    f = strict(lambda module, x, scale: scale(module(x)))
    module, x, gain = nn.Linear(2, 2), torch.ones(2), torch.ones(2)
    references = [weakref.ref(value) for value in (module, module.weight, x, gain)]
    gc.disable()
    try:
        f(module, x, lambda y, gain=gain: y * gain)
        del module, x, gain
        assert [reference() for reference in references] == [None] * 4
    finally:
        gc.enable()


def test_threads_share_entries():
    f, start, results = strict(lambda x: x * 2), threading.Barrier(8), []

    def work():
        start.wait()
        results.append(f(torch.ones(2)).tolist())

    threads = [threading.Thread(target=work) for _ in range(8)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert (results, thunder.cache_misses(f)) == ([[2, 2]] * 8, 1)


def test_a_long_reason_to_recompile_shows_the_difference():
    jitted, x = thunder.jit(lambda **tensors: sum(tensors.values())), torch.ones(2)
    jitted(input_ids=x, position_ids=x, encoder_states=x, return_dict=x, output_hidden_states=x)
    jitted(input_ids=x, position_ids=x, mask=x, encoder_states=x, return_dict=x, output_hidden_states=x)
    assert "'mask'" in thunder.compile_stats(jitted).recompilations[0]
