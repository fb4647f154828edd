import copy
import functools
import gc
import os
import signal
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from support import callees_of, strict
from torch import nn
from trust.children import Child

import thunder
from thunder_core import is_tracing

THREADS = 8


@pytest.fixture
def together():
    """Runs a function in 8 threads that start at once and switch often."""
    interval, start = sys.getswitchinterval(), threading.Barrier(THREADS)

    def run(function):
        with ThreadPoolExecutor(THREADS) as pool:
            return list(pool.map(lambda number: (start.wait(60), function(number))[1], range(THREADS)))

    sys.setswitchinterval(1e-5)
    yield run
    sys.setswitchinterval(interval)


def small_model():
    return nn.Sequential(nn.Linear(6, 9), nn.GELU(), nn.LayerNorm(9), nn.Linear(9, 4))


def test_threads_compile_and_call_one_module_in_their_own_modes(together):
    model = small_model()
    jitted, limit = strict(model), sys.getrecursionlimit()

    def work(number):
        for rows in (2, 3 + number, 2):
            x = torch.full((rows, 6), number / 8)
            with torch.set_grad_enabled(number % 2 == 0), torch.autocast("cpu", enabled=number == 3):
                actual, expected = jitted(x), model(x)
                assert actual.requires_grad == expected.requires_grad == torch.is_grad_enabled()
            torch.testing.assert_close(actual, expected, **({"atol": 0.02, "rtol": 0} if number == 3 else {}))

    together(work)
    assert thunder.cache_misses(jitted) <= 6
    assert sys.getrecursionlimit() == limit


def test_threads_compile_the_backward_passes_of_one_entry_at_once(together):
    def program(x):
        hidden = x
        for _ in range(6):
            hidden = (hidden * x).tanh().softmax(-1) + hidden
        return hidden.sin() * 2, hidden.exp() + x, hidden.cos().square()

    jitted = strict(program, executors=())
    jitted(torch.ones(5, 7, dtype=torch.float64, requires_grad=True))

    def gradient(function, number):
        x = torch.linspace(-1, number, 35, dtype=torch.float64).reshape(5, 7).requires_grad_()
        used = [result for bit, result in enumerate(function(x)) if (number % 7 + 1) >> bit & 1]
        return torch.autograd.grad(used, x, [x.detach()] * len(used))

    torch.testing.assert_close(together(lambda n: gradient(jitted, n)), [gradient(program, n) for n in range(THREADS)])


def test_threads_take_their_own_branches_and_lose_no_effect(together):
    log = []

    def program(x, number):
        log.append(number)
        return x * 2 if x.sum() > 0 else x - 1

    jitted = strict(program)

    def work(number):
        for call in range(50):
            x = torch.full((3,), (-1.0) ** (number + call))
            assert torch.equal(jitted(x, number), x * 2 if x[0] > 0 else x - 1)

    together(work)
    assert sorted(log) == sorted([*range(THREADS)] * 50)


def test_threads_in_a_fallback_share_its_callees(together):
    model = small_model()

    def program(x):
        os.times()
        return model(x)

    jitted, x = thunder.jit(program), torch.randn(2, 6)
    torch.testing.assert_close(together(lambda number: jitted(x + number)), [model(x + n) for n in range(THREADS)])
    assert [thunder.compile_stats(callee).calls for callee in callees_of(jitted)] == [THREADS]


def first_calls_of_a_process():
    def work(number):
        start.wait(60)
        x = torch.randn(4, 5, requires_grad=True)
        strict(lambda x: (x * number).tanh().sum())(x).backward()
        torch.testing.assert_close(x.grad, number * (1 - (x * number).tanh() ** 2))

    sys.setswitchinterval(1e-4)
    start = threading.Barrier(THREADS)
    with ThreadPoolExecutor(THREADS) as pool:
        return len(list(pool.map(work, range(THREADS))))


def test_threads_make_the_first_calls_of_a_process():
    assert Child(first_calls_of_a_process).result() == THREADS


def augment(x):
    return (x - x.mean()) * 2 + 1


def load_with_forked_workers():
    torch.set_num_threads(2)
    jitted, large = strict(augment), torch.randn(1 << 20)
    jitted(large)  # so the pool of threads exists, and is gone in the workers
    items = [large, torch.randn(3, 5), large * 2, torch.randn(7).double()]
    loader = torch.utils.data.DataLoader(
        items, None, num_workers=2, collate_fn=jitted, multiprocessing_context="fork", timeout=100
    )
    torch.testing.assert_close([*loader, jitted(large)], [*map(augment, items), augment(large)])


def test_the_workers_of_a_data_loader_run_and_compile_it():
    Child(load_with_forked_workers).result()


def fork_during_a_compilation(stage):
    parent, has_begun, may_end = os.getpid(), threading.Event(), threading.Event()

    def pause(trace):
        if os.getpid() == parent and (trace.name == "backward") == (stage == "backward"):
            has_begun.set()
            may_end.wait(100)
        return trace

    def step():
        x = torch.arange(5.0).requires_grad_()
        torch.testing.assert_close(*(torch.autograd.grad(f(x).square().sum(), x) for f in (jitted, augment)))

    jitted = strict(augment, post_optimization_transforms=[pause])
    with ThreadPoolExecutor(1) as pool:
        compiling = pool.submit(step)
        assert has_begun.wait(100)
        if (child := os.fork()) == 0:
            signal.alarm(60)
            try:
                step()
                os._exit(0)
            finally:
                os._exit(1)
        may_end.set()
        compiling.result()
    return os.waitpid(child, 0)[1]


@pytest.mark.parametrize("stage", ["forward", "backward"])
def test_a_fork_while_another_thread_compiles(stage):
    assert Child(fork_during_a_compilation, stage).result() == 0


class Stateful(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm, self.calls, self.log = nn.BatchNorm1d(3), 0, []

    def forward(self, x):
        self.calls += 1
        self.log.append(self.calls)
        with torch.no_grad(), torch.autocast("cpu"):
            x.mul_(2)
            noise = torch.rand(3) * 0
        return self.norm(x + noise).square()


def state_of(model, x):
    modes = torch.is_grad_enabled(), torch.is_autocast_enabled("cpu"), torch.is_inference_mode_enabled(), is_tracing()
    tensors = [tensor.tolist() for tensor in (x, *model.state_dict().values(), torch.get_rng_state())]
    return model.calls, list(model.log), x._version, modes, sys.getrecursionlimit(), tensors


def functions_started(function, interrupt_at=None):
    """The names of the Python functions that a call starts, with Ctrl-C at the start of one of them."""
    started = []

    def profile(frame, event, argument):
        if event == "call":
            started.append(frame.f_code.co_qualname)
            if len(started) - 1 == interrupt_at:
                raise KeyboardInterrupt

    sys.setprofile(profile)
    try:
        function()
    finally:
        sys.setprofile(None)
    return started


def try_interrupts(count):
    """At `count` moments of a compilation, or else at every moment at which it undoes what tracing did."""
    original, data = Stateful(), torch.randn(4, 3)
    options = {} if count else {"executors": ()}
    gc.disable()  # Python ignores an interrupt in a finalizer
    for _ in range(2):  # the first time loads and rewrites more
        started = functions_started(functools.partial(strict(copy.deepcopy(original), **options), data.clone()))
    if count:
        moments = range(1, started.index("Compiler._keep") * 9 // 10, len(started) // count)
    else:
        moments = range(started.index("Activation.end"), started.index("Attempt.has_succeeded"))
    interrupts = 0
    for moment in moments:
        model, x = copy.deepcopy(original), data.clone()
        jitted, before = strict(model, **options), state_of(model, x)
        try:
            functions_started(functools.partial(jitted, x), moment)
            continue
        except KeyboardInterrupt:
            interrupts += 1
        assert state_of(model, x) == before, f"in {started[moment]}"
        if count:
            torch.testing.assert_close(jitted(x), copy.deepcopy(original)(data.clone()))
            assert (model.calls, model.log, int(model.norm.num_batches_tracked)) == (1, [1], 1)
    assert interrupts > len(moments) * 0.7


@pytest.mark.parametrize("count", [12, pytest.param(400, marks=pytest.mark.sweep)])
def test_ctrl_c_at_any_moment_of_a_compilation_changes_nothing(count):
    Child(try_interrupts, count).result(timeout=3000)


def test_ctrl_c_while_tracing_is_being_undone_changes_nothing():
    Child(try_interrupts, None).result()


def test_ctrl_c_while_a_backward_is_compiled(request):
    inherited = signal.signal(signal.SIGINT, signal.default_int_handler)  # a shell's background job ignores it
    request.addfinalizer(lambda: signal.signal(signal.SIGINT, inherited))

    def interrupt_once(trace):
        if trace.name == "backward" and interrupts:
            signal.raise_signal(interrupts.pop())
        return trace

    interrupts, x = [signal.SIGINT], torch.randn(5, requires_grad=True)
    jitted = strict(augment, post_optimization_transforms=[interrupt_once])
    with pytest.raises(KeyboardInterrupt):
        jitted(x).square().sum().backward()
    torch.testing.assert_close(*(torch.autograd.grad(f(x).square().sum(), x) for f in (jitted, augment)))
