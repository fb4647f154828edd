"""Whatever a function reads from outside may change between calls, and the next call sees it."""

import abc
import bisect
import collections
import contextvars
import copy
import dataclasses
import decimal
import enum
import functools
import inspect
import itertools
import math
import operator
import re
import sys
import threading
import types
import typing
import weakref

import numpy as np
import pytest
import torch
from conformance.judging import assert_like_eager, compiles_like_eager, falls_back_like_eager

X = torch.arange(3.0)


@dataclasses.dataclass(frozen=True, order=True)
class Key:
    value: float


Pair = collections.namedtuple("Pair", "left right")

# Each reads a list of three numbers in another way.
LIST_READERS = {
    "index": lambda v: v[1],
    "negative index": lambda v: v[-2],
    "slice": lambda v: v[1:][0],
    "unpacking": lambda v: (lambda a, b, c: b)(*v),
    "starred": lambda v: [*v, 1][1],
    "sorted": lambda v: sorted(v, key=lambda item: -item)[0],
    "min": lambda v: min(v, key=abs) + max(v),
    "reduce": lambda v: functools.reduce(operator.mul, v),
    "prod": lambda v: math.prod(v) + math.fsum(v),
    "contains": lambda v: 7.0 in v,
    "index of": lambda v: v.index(max(v)) + v.count(7.0),
    "equality": lambda v: v == [1.0, 7.0, 3.0],
    "ordering": lambda v: v < [1.0, 5.0],
    "concatenation": lambda v: (v + v)[4] + (v * 2)[1],
    "copy": lambda v: copy.copy(v)[1] + copy.deepcopy(v)[1] + v.copy()[1],
    "reversed": lambda v: list(reversed(v))[1],
    "zip": lambda v: sum(i * a * b for i, (a, b) in enumerate(zip(v, v[1:]))),
    "map": lambda v: sum(filter(None, map(float, v))),
    "itertools": lambda v: list(itertools.accumulate(itertools.chain(v, v)))[-1],
    "chain": lambda v: sum(itertools.islice(itertools.chain.from_iterable([v, v]), 2)),
    "groupby": lambda v: len([k for k, _ in itertools.groupby(v, key=lambda item: item > 5)]),
    "itemgetter": lambda v: operator.itemgetter(1)(v),
    "bisect": lambda v: bisect.bisect(v, 2.5),
    "set": lambda v: len({*v, 7.0}),
    "counter": lambda v: collections.Counter(v)[7.0],
    "deque": lambda v: collections.deque(v, maxlen=2)[0],
    "dict": lambda v: dict(zip("abc", v))["b"] + len(dict.fromkeys([*v, 7.0])),
    "repr": lambda v: float(repr(v).split(",")[1]),
    "f-string": lambda v: float(f"{v[1]:.1f}") + len("%s" % (v,)),  # noqa: UP031
    "join": lambda v: float("".join(str(int(item)) for item in v)),
    "namedtuple": lambda v: Pair(*v[:2])._replace(left=0)._asdict()["right"],
    "dataclass": lambda v: dataclasses.astuple(dataclasses.replace(Key(0), value=v[1]))[0],
    "hashed object": lambda v: len({Key(v[1]), Key(7.0)}) + (Key(v[1]) < Key(5.0)),
    "tensor": lambda v: torch.tensor(v).sum(),
    "numpy": lambda v: float(np.sqrt(np.prod(v))),
    "numpy array": lambda v: torch.from_numpy(np.cumsum(np.array(v, dtype=np.float32))),
}


@pytest.mark.parametrize("reader", LIST_READERS)
def test_a_list_changed_in_place(reader):
    def case(compile):
        values, seen = [1.0, 2.0, 3.0], []
        f = compile(lambda x: x + LIST_READERS[reader](values))
        for values[1] in (2.0, 7.0, 2.0, 4.0):
            seen.append(f(X))
        return seen

    assert_like_eager(case)


DICT_READERS = {
    "get": lambda d: d.get("b", 9),
    "in": lambda d: ("b" in d) + ("b" in d.keys()),  # noqa: SIM118
    "length": lambda d: len(d) + bool(d),
    "values": lambda d: sum(d.values()),
    "keywords": lambda d: (lambda a=0, b=5: a + b)(**d),
    "merge": lambda d: {"b": 4, **d}["b"] + ({"b": 4} | dict(d))["b"],
    "equality": lambda d: d == {"a": 1},
    "keys as a set": lambda d: len(d.keys() & {"b"}),
    "format": lambda d: len("{a}".format(**d)) + len(str(dict(d))),
    "chain map": lambda d: collections.ChainMap(d, {"b": 8})["b"],
    "proxy": lambda d: types.MappingProxyType(dict(d)).get("b", 6),
    "deep copy": lambda d: len(copy.deepcopy(d)),
}


@pytest.mark.parametrize("kind", [dict, collections.OrderedDict, collections.Counter, collections.UserDict])
@pytest.mark.parametrize("reader", DICT_READERS)
def test_a_dict_changed_in_place(reader, kind):
    def case(compile):
        options = kind(a=1)
        f = compile(lambda x: x + DICT_READERS[reader](options))
        seen = [f(X)]
        options["b"] = 2
        seen.append(f(X))
        del options["b"]
        return seen, f(X)

    assert_like_eager(case)


@compiles_like_eager
def test_descriptors_and_metaclasses(compile):
    class Doubled:
        def __get__(self, instance, owner):
            return owner.base * 2

    class Meta(type):
        def __call__(cls):
            return cls.base

        def __getitem__(cls, index):
            return cls.base + index

    class Settings(metaclass=Meta):
        base, doubled = 1, Doubled()

    f, seen = compile(lambda x: x + Settings() + Settings[1] * Settings.doubled), []
    for Settings.base in (1, 3, 5):
        seen.append(f(X))
    return seen


@compiles_like_eager
def test_class_and_bases_replaced(compile):
    class Root:
        pass

    class Small(Root):
        gain = 1

    class Large(Root):
        gain = 5

    class Child(Small):
        pass

    child = Child()
    f = compile(lambda x: x * child.gain + isinstance(child, Large))
    seen = [f(X)]
    Child.__bases__ = (Large,)
    seen.append(f(X))
    child.__class__ = Small
    return seen, f(X)


@compiles_like_eager
def test_special_methods_of_user_objects(compile):
    class Scale:
        gain = 2

        def __rmul__(self, other):
            return other * self.gain

        def __bool__(self):
            return self.gain > 2

        def __index__(self):
            return self.gain % 3

        def __float__(self):
            return self.gain / 2

        def __getitem__(self, index):
            return (self.gain, 1)[index]

        def __format__(self, spec):
            return "a" * self.gain

        def __getattr__(self, name):
            return self.gain + len(name)

    scale, seen = Scale(), []
    f = compile(lambda x: (x * scale, not scale, "abc"[scale], float(scale), list(scale), f"{scale}", scale.other))
    for scale.gain in (2, 3, 4):
        seen.append(f(X))
    return seen


@compiles_like_eager
def test_abstract_base_class_registration(compile):
    class Marked(abc.ABC):  # noqa: B024
        pass

    class Thing:
        pass

    f = compile(lambda x, thing: x + isinstance(thing, Marked | None) + isinstance([x], typing.Sequence))
    before = f(X, Thing())
    Marked.register(Thing)
    return before, f(X, Thing())


@compiles_like_eager
def test_context_variable_thread_local_and_weak_reference(compile):
    class Box:
        gain = 2

    variable, local, box = contextvars.ContextVar("gain", default=1), threading.local(), Box()
    reference = weakref.ref(box)
    f = compile(lambda x: x * variable.get() + getattr(local, "shift", 0) + getattr(reference(), "gain", 9))
    seen = [f(X)]
    variable.set(4)
    seen.append(f(X))
    local.shift = 3
    seen.append(f(X))
    del box
    return seen, f(X)


@compiles_like_eager
def test_module_replaced_in_sys_modules(compile):
    def fn(x):
        from thunder_test_settings import GAIN

        return x * GAIN

    f, seen = compile(fn), []
    for gain in (2, 3):
        sys.modules["thunder_test_settings"] = module = types.ModuleType("thunder_test_settings")
        module.GAIN = gain
        seen.append(f(X))
    del sys.modules["thunder_test_settings"]
    return seen


@compiles_like_eager
def test_builtin_shadowed_by_a_global(compile):
    namespace = {}
    exec("def fn(x): return x + abs(-2)", namespace)
    f = compile(namespace["fn"])
    before = f(X)
    namespace["abs"] = lambda value: 10
    return before, f(X)


@compiles_like_eager
def test_tensor_method_patched(compile):
    f = compile(lambda x: x.sinh())
    before = f(X)
    torch.Tensor.sinh = lambda x: x * 3
    try:
        return before, f(X)
    finally:
        del torch.Tensor.sinh


@compiles_like_eager
def test_pattern_matching(compile):
    def fn(x, command):
        match command:
            case {"scale": float(gain), **rest}:
                return x * gain + len(rest)
            case Key(value) | Pair(value, _):
                return x + value
            case [first, *_]:
                return x - first
        return x

    f = compile(fn)
    return [f(X, c) for c in ({"scale": 2.0}, {"scale": 3.0, "a": 1}, Key(4), Pair(5, 6), [7], "other")]


@compiles_like_eager
def test_enums_flags_and_subclasses_of_values(compile):
    class Level(enum.IntEnum):
        LOW, HIGH = 1, 2

    class Access(enum.Flag):
        READ, WRITE = 1, 2

    class Name(str):
        pass

    f = compile(lambda x, level, access, name: x * level + (Access.READ in access) + len(name) + Level(2).value)
    return f(X, Level.LOW, Access.READ, Name("a")), f(X, Level.HIGH, Access.WRITE, Name("abc"))


@compiles_like_eager
def test_numpy_scalars_and_arrays_as_arguments(compile):
    f, table = compile(lambda x, k, t: (k * x + torch.as_tensor(t)) * t[1]), np.ones(3, dtype=np.float32)
    before = f(X, np.float64(2), table)
    table[1] = 5
    return before, f(X, np.float64(3), table)


@compiles_like_eager
def test_introspection_dispatch_and_patterns(compile):
    @functools.singledispatch
    def weight(value):
        return 1

    weight.register(str)(lambda value: len(re.findall("a+", value)))
    f = compile(lambda x, g, v: x * len(inspect.signature(g).parameters) + weight(v))
    return f(X, lambda a: 0, 3), f(X, lambda a, b: 0, "a aa")


@compiles_like_eager
def test_objects_as_keys(compile):
    class Tag:
        pass

    a, b = Tag(), Tag()
    table = {a: 2, b: 3}
    f = compile(lambda x, p, q: x * table[p] + len({p, q}) + ([p] == [q]))
    return f(X, a, b), f(X, b, a), f(X, a, a)


@compiles_like_eager
def test_names_are_data(compile):
    names = ["a b", "it's\n", 'x"); raise SystemExit #', "class", "größe", "{0}", "args", "type"]
    holder = types.SimpleNamespace(**dict.fromkeys(names, X))
    layers = torch.nn.ModuleDict({name: torch.nn.Linear(3, 3) for name in names[:6]})

    def fn(**keywords):
        for name in names:
            setattr(holder, name, getattr(holder, name) + keywords[name])
        return {name: layer(getattr(holder, name)) for name, layer in layers.items()}

    f = compile(fn)
    return [f(**dict.fromkeys(names, X + 1)) for _ in range(2)], vars(holder)


@compiles_like_eager
def test_default_device(compile):
    f = compile(lambda: torch.ones(2).device.type)
    before = f()
    with torch.device("meta"):
        return before, f()


@falls_back_like_eager
def test_a_file(compile):
    def fn(x):
        with open(__file__) as file:
            return x + len(file.readline())

    return compile(fn)(X)


@falls_back_like_eager
def test_a_refusal_that_the_program_swallows(compile):
    ticks = itertools.count()

    def fn(x):
        try:
            return x + next(ticks)
        except BaseException:
            return x

    f = compile(fn)
    return [f(X) for _ in range(3)]


@falls_back_like_eager
def test_an_error_on_data_that_the_program_catches(compile):
    def fn(x, index):
        try:
            return x[index]
        except IndexError:
            return x[:1]

    f = compile(fn)
    return f(X, torch.tensor([7])), f(X, torch.tensor([1]))


@compiles_like_eager
def test_immutable_objects_that_c_code_reads(compile):
    f = compile(lambda x, amount, match: x * float(amount) + int(match.group()))
    start = (decimal.Decimal(1), re.match(r"\d", "1"))
    changed = (decimal.Decimal(2), re.match(r"\d", "5"))
    return [f(X, *start), *(f(X, *start[:i], changed[i], *start[i + 1 :]) for i in range(2))]


@compiles_like_eager
def test_class_methods_that_are_kept_in_variables(compile):
    class Halved(torch.autograd.Function):
        forward = staticmethod(lambda ctx, x: x * 2)
        backward = staticmethod(lambda ctx, grad: grad / 2)

    apply, chain, x = Halved.apply, itertools.chain.from_iterable, torch.ones(2, requires_grad=True)
    result = compile(lambda x: apply(x) * sum(chain([[1], [2]])))(x)
    return result, torch.autograd.grad(result.sum(), x)
