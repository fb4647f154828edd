"""The layers that a jitted module's methods call run compiled."""

import contextlib
import copy
import gc
import inspect
import pickle
import sys
import threading
import time
import weakref

import pytest
import torch
from support import strict
from torch import nn
from torch.utils.checkpoint import checkpoint, checkpoint_sequential

import thunder


@contextlib.contextmanager
def python_linears():
    """Collect the calls of `nn.Linear.forward` that this thread runs as Python."""
    calls, code = [], nn.Linear.forward.__code__
    sys.setprofile(lambda frame, event, _: event == "call" and frame.f_code is code and calls.append(frame))
    try:
        yield calls
    finally:
        sys.setprofile(None)


def apply(layer, x):
    return layer(x)


class Sampler:
    def __init__(self, net):
        self.net = net

    def __call__(self, x):
        return self.step(x)

    def step(self, x):
        return self.net(x)


class Head(nn.Module):
    def __init__(self):
        super().__init__()
        self.out = nn.Linear(4, 4)

    def score(self, x):
        return self.out(x)


class Base(nn.Module):
    def inherited(self, x):
        return self.net(x)


class Model(Base):
    def __init__(self):
        super().__init__()
        self.net = nn.Sequential(nn.Linear(4, 4), nn.Tanh(), nn.Linear(4, 4))
        self.layers = nn.ModuleList([nn.Linear(4, 4), nn.Linear(4, 4)])
        self.head = Head()

    def __getattr__(self, name):
        return self.head.score if name == "forwarded" else super().__getattr__(name)

    def direct(self, x, scale: float = 1.0):
        """Call a part."""
        time.time()
        return self.net(x) * scale

    def inherited(self, x):
        return super().inherited(x)

    @torch.enable_grad()
    def decorated(self, x):
        return self.direct(x)

    def by_forward(self, x):
        return self.net.forward(x) + self.net.__call__(x)

    def in_a_comprehension(self, x):
        return sum([layer(x) for layer in self.layers]) + sum(layer(x) for layer in self.layers)

    def through_helpers(self, x):
        return apply(self.net, x) + Sampler(self.net)(x) + (lambda: self.net(x))() + sum(map(self.net, x))

    def method_of_a_part(self, x):
        return self.head.score(x)

    def sliced(self, x):
        return self.net[:2](x)

    def checkpointed(self, x):
        x = checkpoint(lambda x: self.net(x), checkpoint(self.net, x, use_reentrant=False), use_reentrant=False)
        return checkpoint_sequential(self.net, 2, x, use_reentrant=False)

    def streamed(self, x):
        yield self.net(x)

    def with_a_guest(self, guest, x):
        return guest(self.net(x))


METHODS = "direct inherited decorated by_forward in_a_comprehension through_helpers method_of_a_part forwarded sliced"


@pytest.mark.parametrize("name", [*METHODS.split(), "checkpointed", "streamed"])
def test_parts_run_compiled(name):
    def run(model):
        model.zero_grad()
        out = sum(getattr(model, name)(x))
        out.sum().backward()
        return out, [p.grad for p in model.parameters()]

    model, x = Model(), torch.randn(2, 4)
    jitted, expected = strict(model, executors=()), run(model)
    run(jitted)
    with python_linears() as calls:
        actual = run(jitted)
    torch.testing.assert_close(actual, expected)
    assert not calls


def test_the_original_stays_as_it_was_even_while_a_method_runs():
    class Waiting(Model):
        def wait(self, x):
            self.net(x), entered.set(), done.wait()

    model, x, entered, done = Waiting(), torch.ones(4), threading.Event(), threading.Event()
    before = [(type(part), dict(vars(part))) for part in model.modules()]
    thread = threading.Thread(target=strict(model).wait, args=(x,))
    thread.start()
    entered.wait(60)
    with python_linears() as calls:
        model.direct(x)
    during = [(type(part), dict(vars(part))) for part in model.modules()]
    done.set(), thread.join()
    assert len(calls) == 2 and during == before


def test_a_module_that_is_no_part_is_left_alone():
    jitted, guest = strict(Model()), nn.Linear(4, 4)
    with python_linears() as calls:
        jitted.with_a_guest(guest, torch.ones(4))
    assert [frame.f_locals["self"] for frame in calls] == [guest]


def test_explain_and_errors_cover_parts():
    class Clock(nn.Module):
        def forward(self, x):
            return x * (time.time() > 0)

    model, x = Model(), torch.ones(4)
    jitted = thunder.jit(model)
    jitted.with_a_guest(abs, x), jitted.method_of_a_part(x)
    model.layers[0] = Clock()
    jitted.in_a_comprehension(x)
    explanation = thunder.explain(jitted)
    assert explanation.name == "Sequential" and "self.head.out" in explanation.parts
    assert "time() cannot be replayed" in explanation.fallbacks[0]
    with pytest.raises(thunder.FallbackError, match="Clock"):
        strict(model).in_a_comprehension(x)


def test_methods_look_like_the_originals():
    model, x = Model(), torch.ones(4)
    jitted = strict(model)
    assert inspect.ismethod(jitted.direct) and jitted.direct.__code__ is Model.direct.__code__
    assert inspect.signature(jitted.direct) == inspect.signature(model.direct)
    assert (jitted.direct.__doc__, jitted.direct.__name__) == ("Call a part.", "direct")
    for twin in (copy.deepcopy(jitted.direct), pickle.loads(pickle.dumps(jitted.direct))):
        torch.testing.assert_close(twin(x), model.direct(x))


def test_a_method_is_inlined_into_a_jitted_caller():
    jitted, x = strict(Model()), torch.ones(4)
    outer = strict(lambda x: jitted.inherited(x) + jitted.forwarded(x))
    torch.testing.assert_close(outer(x), jitted._model.inherited(x) + jitted.head.score(x))
    assert thunder.compile_stats(jitted).calls == 0


def test_a_replaced_part_is_freed_and_its_successor_compiled():
    jitted, x = strict(Model()), torch.ones(4)
    jitted.direct(x)
    old = weakref.ref(jitted.net)
    jitted.net = nn.Linear(4, 4)
    gc.collect()
    with python_linears() as calls:
        out = jitted.direct(x)
    torch.testing.assert_close(out, jitted.net(x))
    assert old() is None and not calls
