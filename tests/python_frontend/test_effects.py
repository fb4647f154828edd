"""Side effects happen once per call and in order, and objects that a call makes come out as eager's do."""

import collections
import contextlib
import dataclasses
import functools
import io
import logging
import random
import threading
import types
import warnings

import numpy as np
import pytest
import torch
from conformance.judging import assert_like_eager, compiles_like_eager, falls_back_like_eager, strict

import thunder

X = torch.arange(3.0)


def _extend_in_place(items):
    items += [len(items)]


def _assign_slice(items):
    items[:1] = items[-2:]
    del items[-1]


WRITERS = {
    "list insert": (lambda: [3, 1], lambda v: v.insert(0, v[-1] + 1)),
    "list sort": (lambda: [3, 1], lambda v: (v.append(-len(v)), v.sort(key=abs), v[0])),
    "list reverse": (lambda: [3, 1, 2], lambda v: (v.reverse(), v[0])),
    "list remove": (lambda: [1, 2, 1, 1], lambda v: (v.remove(1), v.copy())),
    "list +=": (list, _extend_in_place),
    "list slice": (lambda: [1, 2, 3], _assign_slice),
    "list clear": (lambda: [1], lambda v: (v.clear(), v.extend(range(2)), len(v))),
    "dict setdefault": (dict, lambda d: d.setdefault("log", []).append(len(d))),
    "dict update": (lambda: {"a": 1}, lambda d: (d.update(b=d["a"], a=d["a"] + 1), list(d))),
    "dict popitem": (lambda: dict.fromkeys("abcd", 1), lambda d: d.popitem()),
    "ordered dict": (lambda: collections.OrderedDict(a=1, b=2), lambda d: d.move_to_end(next(iter(d)))),
    "default dict": (lambda: collections.defaultdict(list), lambda d: d[len(d) % 2].append(1)),
    "counter": (collections.Counter, lambda c: (c.update("aab"), c.most_common(1))),
    "set": (set, lambda s: (s.add(len(s)), s.discard(0), 1 in s)),
    "deque": (lambda: collections.deque(maxlen=2), lambda q: (q.append(len(q)), q.rotate(), list(q))),
}


@pytest.mark.parametrize("writer", WRITERS)
def test_writes_to_containers(writer):
    make, write = WRITERS[writer]

    def case(compile):
        state = make()
        f = compile(lambda x: (x + 1, write(state)))
        return [f(X) for _ in range(3)], state

    assert_like_eager(case)


@compiles_like_eager
def test_attributes_slots_cells_and_classes(compile):
    class Slotted:
        __slots__ = ("last", "total")
        calls = 0

    state, steps = Slotted(), 0
    state.total = torch.zeros(3)

    def fn(x):
        nonlocal steps
        steps += 1
        Slotted.calls += 2
        state.total = state.total + x * steps
        if hasattr(state, "last"):
            del state.last
        else:
            state.last = Slotted.calls
        return state.total

    f = compile(fn)
    return [f(X) for _ in range(5)], steps, Slotted.calls, state.last


@compiles_like_eager
def test_two_paths_to_one_object(compile):
    def fn(x, first, second, left, right):
        first.gain = 5
        left.append(1)
        return x * second.gain + len(right)

    f, seen = compile(fn), []
    for shared in (False, True, False):
        first, left = types.SimpleNamespace(gain=1), []
        seen.append(f(X, first, first if shared else types.SimpleNamespace(gain=1), left, left if shared else []))
    return seen


@compiles_like_eager
def test_cached_property(compile):
    class Table:
        @functools.cached_property
        def values(self):
            return X * 2

    table = Table()
    f = compile(lambda x: x + table.values)
    return f(X), f(X + 1), vars(table)


@compiles_like_eager
def test_objects_that_outlive_the_call(compile):
    @dataclasses.dataclass(slots=True)
    class Node:
        value: torch.Tensor
        parent: object = None

    def fn(x):
        y, shared = x * 2, []
        y.note = "doubled"
        node = Node(y)
        node.parent = node
        kinds = {1}, frozenset({2}), collections.deque([y], 4), collections.defaultdict(list, a=[y]), ValueError(3)
        return node, lambda z: z + y, functools.partial(torch.add, y), shared, shared, kinds, x.shape, slice(1)

    f, seen = compile(fn), []
    for x in (X, X + 1):
        node, closure, partial, first, second, kinds, *rest = f(x)
        seen.append((node.value.note, node.parent is node, closure(X), partial(X), first is second, repr(kinds), rest))
    return seen


@compiles_like_eager
def test_an_object_is_not_initialised_again(compile):
    made = []

    class Result:
        def __init__(self, value):
            made.append(self)
            self.value = value

    f = compile(lambda x: Result(x + 1))
    results = [f(X), f(X)]
    return [result is kept for result, kept in zip(results, made, strict=True)], results[1].value


@compiles_like_eager
def test_printing_shows_values_as_they_were(compile):
    def fn(x, history):
        y = x + 1
        history.append(len(x))
        print(y, history, {"y": y}, sep=" | ", end="!\n")
        y.mul_(2)
        print("%.2f and {:.1f}".format(y.sum()) % y.max().item(), f"{y!r} {x.shape} {len(x):03d}" + ".")
        return y

    f, history = compile(fn), []
    with contextlib.redirect_stdout(io.StringIO()) as text:
        outputs = [f(torch.arange(float(n)), history) for n in (2, 3, 4)]
    return outputs, text.getvalue()


@compiles_like_eager
def test_logging_and_warnings_name_their_line(compile):
    records, logger = [], logging.Logger("case", logging.INFO)
    logger.addHandler(handler := logging.Handler())
    handler.emit = lambda record: records.append((record.getMessage(), record.lineno, record.funcName))

    def deprecated():
        warnings.warn("old", DeprecationWarning, stacklevel=2)

    def fn(x):
        logger.info("sum is %.1f", x.sum())
        logger.debug("hidden")
        deprecated()
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            deprecated()
        return x + 1

    f = compile(fn)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        f(X), f(X + 1)
    return records, [(warning.filename, warning.lineno) for warning in caught]


@compiles_like_eager
def test_python_random(compile):
    def fn(x):
        activation = random.choice([torch.sin, torch.cos])
        y = activation(x) * random.gauss(0, 1) + random.choice([1, 2, 3])
        return y.roll(random.randrange(3)) if random.random() < 0.5 else y, random.sample(range(9), 2)

    f = compile(fn)
    return [f(X) for _ in range(8)], random.random()


@compiles_like_eager
def test_inference_mode_inside(compile):
    y, same = compile(torch.inference_mode()(lambda x: (x * 2, x)))(torch.ones(2, requires_grad=True))
    return y, y.is_inference(), same.is_inference()


@compiles_like_eager
def test_update_through_data_and_grad(compile):
    def step(w, x):
        (w * x).square().sum().backward()
        w.data -= 0.1 * w.grad
        w.grad = None

    f, w = compile(step), torch.ones(3, requires_grad=True)
    return [f(w, X) for _ in range(3)], w, w.grad


@falls_back_like_eager
def test_a_write_to_a_numpy_array(compile):
    counts = np.zeros(2)

    def fn(x):
        counts[0] += 1
        return x * float(counts[0])

    f = compile(fn)
    return [f(X) for _ in range(3)], counts.tolist()


@falls_back_like_eager
def test_a_generator_that_outlives_the_call(compile):
    events = []

    def rows(x):
        try:
            yield from x * 2
        finally:
            events.append("closed")

    return list(compile(rows)(X)), events


@falls_back_like_eager
def test_a_counter_under_a_lock(compile):
    lock, counts = threading.Lock(), {"calls": 0}

    def fn(x):
        with lock:
            counts["calls"] += 1
        return x + 1

    f = compile(fn)
    return f(X), f(X), counts


def test_appending_does_not_recompile():
    history = []
    f = strict(lambda x: history.append(x.sum()))
    for _ in range(5):
        f(X)
    assert (len(history), thunder.cache_misses(f)) == (5, 1)


def test_an_interrupt_while_tracing_changes_nothing():
    state, x = {"calls": 0, "interrupt": True}, torch.zeros(2)

    def fn(x):
        state["calls"] += 1
        x.add_(1)
        torch.set_grad_enabled(False)
        if state["interrupt"]:
            raise KeyboardInterrupt
        torch.set_grad_enabled(True)
        return x * 2

    f = strict(fn)
    with pytest.raises(KeyboardInterrupt):
        f(x)
    assert (state["calls"], x.tolist(), torch.is_grad_enabled()) == (0, [0, 0], True)
    state["interrupt"] = False
    assert (f(x).tolist(), state["calls"]) == ([2, 2], 1)
