"""A long prologue skips the guards on what has not been written to, and still sees every change."""

import gc
import inspect
import subprocess
import sys
import threading
import types
import weakref

import pytest
import torch
from conformance.judging import strict
from torch import nn

import thunder
from thunder.core.transform_common import EarlyTransform
from thunder_core.runtime.jit import compiler_of
from thunder_python_frontend.guards import cache, watch


def make_model():
    mode = "add"

    def shift(x, amount=1.0, *, gain=1.0):
        return (x + amount if mode == "add" else x - amount) * gain

    class Block(nn.Module):
        scale = 1.0

        def __init__(self):
            super().__init__()
            self.linear, self.flip, self.options, self.steps = nn.Linear(2, 2), False, {"bias": 0.0}, [torch.sin]

        def forward(self, x):
            x = shift(self.steps[0](self.linear(x))) * self.scale + self.options["bias"]
            return -x if self.flip else x

    return nn.Sequential(*(Block() for _ in range(6))).requires_grad_(False), shift


class Negated(nn.Linear):
    def forward(self, x):
        return -super().forward(x)


CHANGES = {
    "attribute": lambda block, shift: setattr(block, "flip", True),
    "through __dict__": lambda block, shift: vars(block).update(scale=2.0),
    "__dict__": lambda block, shift: setattr(block, "__dict__", vars(block) | {"flip": True}),
    "class attribute": lambda block, shift: setattr(type(block), "scale", 2.0),
    "class": lambda block, shift: setattr(block.linear, "__class__", Negated),
    "dict": lambda block, shift: block.options.update(bias=1.0),
    "list": lambda block, shift: block.steps.insert(0, torch.cos),
    "submodule": lambda block, shift: setattr(block, "linear", nn.Identity()),
    "parameter": lambda block, shift: setattr(block.linear, "bias", nn.Parameter(torch.ones(2), False)),
    "data": lambda block, shift: setattr(block.linear.weight, "data", torch.randn(2, 2).T),
    "hook": lambda block, shift: block.register_forward_hook(lambda module, args, output: output * 2),
    "defaults": lambda block, shift: setattr(shift, "__defaults__", (2.0,)),
    "keyword defaults": lambda block, shift: shift.__kwdefaults__.update(gain=2.0),
    "cell": lambda block, shift: setattr(shift.__closure__[0], "cell_contents", "subtract"),
}


@pytest.fixture
def watches(monkeypatch):
    """What each look at a watch found."""
    assert watch.is_available()
    answers, is_unchanged = [], watch.Watch.is_unchanged
    monkeypatch.setattr(watch.Watch, "is_unchanged", lambda self: answers.append(is_unchanged(self)) or answers[-1])
    return answers


@pytest.mark.parametrize("change", CHANGES)
def test_a_change_is_seen(change, watches):
    (model, shift), x = make_model(), torch.randn(2)
    f = strict(model, executors=())
    before = [f(x) for _ in range(3)]
    assert watches == [True, True]
    CHANGES[change](model[5], shift)
    assert not torch.equal(model(x), before[0])
    torch.testing.assert_close(f(x), model(x))


def test_the_last_stage_is_what_runs_and_shows_the_cached_guards():
    model, _ = make_model()
    f = strict(model, executors=())
    f(torch.ones(2))
    plain, last = thunder.last_prologue_traces(f)
    assert inspect.getsource(compiler_of(f).entries[0].prologue) == inspect.getsource(last.python_callable())
    assert "cached_guards(self)" in str(last) and "cached_guards" not in str(plain)
    assert "guards_of_Block(self_5)" in str(last) and "#   if type(self_0) is not Block: return None" in str(plain)


def test_a_prologue_that_a_transform_changes_runs_as_it_is():
    class Renaming(EarlyTransform):
        def transform_traces(self, prologue, computation, epilogue, *, executors_list):
            return prologue.with_body(prologue.body), computation, epilogue

    model, _ = make_model()
    f = strict(model, executors=(), early_transforms=[Renaming()])
    torch.testing.assert_close(f(torch.ones(2)), model(torch.ones(2)))
    stages = thunder.last_prologue_traces(f)
    assert len(stages) == 2 and "cached_guards" not in str(stages[-1])


def test_another_module_as_the_argument():
    (first, _), x = make_model(), torch.randn(2)
    second = nn.Sequential(*(type(first[0])() for _ in first)).requires_grad_(False)
    f = strict(lambda model, x: model(x), executors=())
    for model in (first, first, second, second, first):
        torch.testing.assert_close(f(model, x), model(x))
    assert thunder.cache_misses(f) == 1


def test_a_removed_layer_is_freed(watches):
    model, _ = make_model()
    f = strict(model, executors=())
    f(torch.ones(2)), f(torch.ones(2))
    weight = weakref.ref(model[5].linear.weight)
    del model[5]
    gc.collect()
    assert watches == [True] and weight() is None


def test_constant_writes_stop_the_watching(monkeypatch):
    model, _ = make_model()
    f, made, remember = strict(model, executors=()), [], cache.CachedGuards._remember
    monkeypatch.setattr(cache.CachedGuards, "_remember", lambda *args: made.append(remember(*args)))
    for model.step in range(100):
        f(torch.ones(2))
    assert len(made) < 12 and thunder.cache_misses(f) == 1


def watching(*objects):
    made = watch.Watch(objects, lambda _: None)
    assert all(map(watch.can_watch, objects)) and made.is_unchanged() and made.is_unchanged()
    return made


@pytest.mark.parametrize(
    "write",
    [
        lambda table: table.update({"a": 1}),
        lambda table: table.__ior__({"a": 1}),
        lambda table: table.setdefault("a"),
        lambda table: table.__init__({"a": 1}),
    ],
)
@pytest.mark.parametrize("contents", [{}, {"b": 0}])
def test_every_way_to_fill_a_dict_is_seen(write, contents):
    table = dict(contents)
    made = watching(table)
    write(table)
    assert not made.is_unchanged()


def test_a_store_is_seen_after_python_has_specialized_it():
    class Counter:
        pass

    def store(counter, value):
        counter.value = value

    for value in range(1000, 1200):
        store(Counter(), value)
    counter = Counter()
    for value in range(1000, 1200):
        made = watching(counter, vars(counter))
        store(counter, value)
        assert not made.is_unchanged()


def test_a_write_to_another_watchs_dict_changes_nothing():
    ours, theirs = {"a": 1}, {"a": 1}
    first, second = watching(ours), watching(theirs)
    theirs["a"] = 2
    assert first.is_unchanged() and not second.is_unchanged()
    ours["a"] = 2
    assert not second.is_unchanged() and not first.is_unchanged()


def test_contents_that_move_to_another_cell_are_seen():
    full, empty = types.CellType("a"), types.CellType()
    made = watching(full, empty)
    del full.cell_contents
    empty.cell_contents = "a"
    assert not made.is_unchanged()


@pytest.mark.parametrize(("name", "equal"), [("__defaults__", (1.0,)), ("__kwdefaults__", {"b": 1.0})])
def test_equal_defaults_are_not_the_same(name, equal):
    def function(a=1, *, b=1):
        pass

    made = watching(function)
    setattr(function, name, equal)
    assert not made.is_unchanged()


def test_a_watch_runs_no_code_of_the_object():
    class Secretive:
        def __getattribute__(self, name):
            raise AssertionError(name)

    secretive = Secretive()
    made = watching(secretive)
    secretive.__dict__ = {}
    assert not made.is_unchanged()


def test_no_thread_misses_its_own_write():
    missed = []

    def work():
        table = {"a": -1}
        for value in range(2000):
            made = watching(table)
            table["a"] = value
            missed.append(made.is_unchanged())

    interval, threads = sys.getswitchinterval(), [threading.Thread(target=work) for _ in range(4)]
    sys.setswitchinterval(1e-6)
    try:
        for thread in threads:
            thread.start()
        for thread in threads:
            thread.join()
    finally:
        sys.setswitchinterval(interval)
    assert missed == [False] * 8000


def test_watched_dicts_may_be_freed_while_an_exception_unwinds_and_at_exit():
    program = """
import sys
from thunder_python_frontend.guards import watch

def watched():
    table = {"a": 1}
    assert watch.Watch([table], print).is_unchanged()
    return table

try:
    [watched(), 1 / 0]
except ZeroDivisionError:
    print("caught")
assert watch.is_available() and "torch._dynamo" not in sys.modules
kept = watch.Watch([globals(), vars(sys), vars(watch)], print)
"""
    done = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    assert (done.returncode, done.stdout, done.stderr) == (0, "caught\n", "")
