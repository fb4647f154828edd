"""What `jit` returns is copied, pickled, bound and recognised as what it was given."""

import abc
import copy
import functools
import gc
import inspect
import pickle

import pytest
import torch
from support import strict
from torch import nn
from torch.nn.utils import parametrize

import thunder

X = torch.arange(3.0)
COPIERS = {"deepcopy": copy.deepcopy, "pickle": lambda value: pickle.loads(pickle.dumps(value))}
each_copier = pytest.mark.parametrize("copier", COPIERS.values(), ids=COPIERS)


def double(x):
    return x * 2


@thunder.jit
def decorated(x):
    return x * 3


class Scale:
    def __init__(self, factor):
        self.factor = factor

    def __call__(self, x):
        return x * self.factor


class Scaled(nn.Module):
    def __init__(self):
        super().__init__()
        self.weight = nn.Parameter(torch.ones(3))

    def forward(self, x):
        return x * self.weight


def scale_by(module, x):
    return x * module.weight


def is_compiled(jitted):
    return thunder.compile_data(jitted).fallback == "error" and bool(thunder.last_traces(jitted))


@each_copier
@pytest.mark.parametrize("target", [double, Scale(2), functools.partial(torch.mul, other=2), Scale(2).__call__])
def test_a_callable_is_copied_with_its_options(copier, target):
    jitted = strict(target, executors=["cpu"])
    jitted(X)
    twin = copier(jitted)
    assert twin(X).tolist() == [0, 2, 4]
    assert is_compiled(twin)


@each_copier
def test_a_decorated_function_is_its_own_copy(copier):
    assert copier(decorated) is decorated


HOLDERS = {
    "a method": lambda model: setattr(model, "step", strict(model.forward)),
    "its own forward": lambda model: vars(model).update(dict.fromkeys(("forward", "step"), strict(model.forward))),
    "a partial": lambda model: setattr(model, "step", strict(functools.partial(scale_by, model))),
    "its own wrapper": lambda model: vars(model).update(step=strict(model)),
}


@each_copier
@pytest.mark.parametrize("install", HOLDERS.values(), ids=HOLDERS)
def test_a_copy_of_a_module_runs_on_its_own_weights(copier, install):
    model = Scaled()
    install(model)
    model.step(X)
    twin, step = copier(model), copier(model.step)
    nn.init.constant_(model.weight, 5)
    nn.init.constant_(twin.weight, 7)
    assert [each(X)[1].item() for each in (model.step, twin.step, twin, step)] == [5, 7, 7, 1]
    assert is_compiled(twin.step)


@each_copier
def test_a_copy_of_a_module_that_was_compiled_in_place_and_copies_every_attribute(copier):
    model = thunder.jit(nn.RNN(3, 2), inplace=True)
    before, twin = model(X[None])[0], copier(model)
    nn.init.zeros_(model.weight_ih_l0)
    torch.testing.assert_close(twin(X[None])[0], before)


def test_a_shallow_copy_has_attributes_of_its_own():
    model = strict(Scaled())
    twin = copy.copy(model).eval()
    assert (model.training, twin.training, twin.weight is model.weight) == (True, False, True)


def test_only_what_bound_before_binds():
    class Holder:
        factor = 4
        function = strict(lambda self, x: x * self.factor)
        static = staticmethod(strict(double))
        of_the_class = classmethod(strict(lambda cls, x: x * cls.factor))
        instance, method, builtin = strict(Scale(2)), strict(Scale(2).__call__), strict(torch.neg)

    def use(holder):
        names = "function static of_the_class instance method builtin"
        return [getattr(holder, name)(X)[1] for name in names.split()]

    assert use(Holder()) == strict(use)(Holder()) == [4, 2, 4, 2, 2, -1]


def test_inspection_and_attributes():
    scale = Scale(2)
    function, method, instance = strict(double), strict(scale.__call__), strict(scale)
    assert inspect.isfunction(function) and function.__name__ == "double"
    assert inspect.ismethod(method) and method.__self__ is scale
    assert str(inspect.signature(function)) == str(inspect.signature(method)) == "(x)"
    instance.factor += 1
    assert (scale.factor, instance(X)[1]) == (3, 3)


@pytest.mark.parametrize("scheduler_comes_first", [False, True])
def test_a_scheduler_for_a_compiled_step(scheduler_comes_first):
    weight = nn.Parameter(torch.zeros(1))
    optimizer = torch.optim.SGD([weight], 1.0)
    schedule = torch.optim.lr_scheduler.StepLR(optimizer, 1, 0.5) if scheduler_comes_first else None
    optimizer.step = strict(optimizer.step)
    schedule = schedule or torch.optim.lr_scheduler.StepLR(optimizer, 1, 0.5)
    weight.grad = torch.ones(1)
    for _ in range(3):
        optimizer.step()
        schedule.step()
    assert (weight.item(), thunder.compile_stats(optimizer.step).calls) == (-1.75, 3)


@each_copier
def test_a_hook_is_given_the_module_that_it_was_registered_on(copier):
    original = Scaled()
    jitted, seen = strict(original), []
    handles = [each.register_forward_hook(lambda module, *_: seen.append(module)) for each in (jitted, original)]
    for _ in range(2):
        jitted(X)
    assert list(map(id, seen)) == [id(jitted), id(original)] * 2
    for handle in handles:
        handle.remove()
    jitted.register_forward_pre_hook(note_module)
    twin = copier(jitted)
    twin(X)
    assert twin.noted[0] is twin and "noted" not in vars(original)


def note_module(module, args):
    module.noted = [module]


def test_the_wrapper_and_the_original_are_one_key():
    original = Scaled()
    jitted = strict(original)
    assert {original: 1}[jitted] == {jitted: 1}[original] == 1
    assert jitted != strict(Scaled())
    assert strict(lambda table, x: x * table[jitted])({original: 2}, X)[1] == 2
    assert strict(lambda: [p + 1 for p in nn.Sequential.parameters(jitted)])()[0].tolist() == [2, 2, 2]


@pytest.mark.parametrize("base", [type, abc.ABCMeta])
def test_the_originals_class_hears_nothing(base):
    heard = []

    class Registering(base):
        def __new__(cls, name, *args, **kwargs):
            heard.append(name)
            return super().__new__(cls, name, *args, **kwargs)

    class Base(Scaled, metaclass=Registering):
        __slots__ = ("size",)

        def __init_subclass__(cls, *, tag):
            heard.append(tag)

        def __del__(self):
            heard.append("gone")

    class Net(Base, tag="net"):
        pass

    model = Net()
    model.size = 3
    jitted = strict(model)
    assert (jitted(X)[1], jitted.size, isinstance(jitted, Base), jitted.__class__) == (1, 3, True, Net)
    del jitted
    gc.collect()
    assert heard == ["Base", "Net", "net"]


def test_a_parametrization_of_the_wrapper_is_the_originals():
    original = Scaled()
    jitted = strict(original)
    jitted(X)
    parametrize.register_parametrization(jitted, "weight", nn.Sigmoid())
    for each in (jitted, jitted.forward, original):
        torch.testing.assert_close(each(X), X * torch.ones(3).sigmoid())
    parametrize.remove_parametrizations(jitted, "weight", leave_parametrized=False)
    assert (type(original), jitted(X).tolist()) == (Scaled, X.tolist())


def test_a_forward_that_is_replaced_in_the_class(monkeypatch):
    jitted = strict(Scaled())
    jitted.forward(X)
    monkeypatch.setattr(Scaled, "forward", lambda self, x: -x)
    assert jitted.forward(X)[1] == jitted(X)[1] == -1


@pytest.mark.filterwarnings("ignore:.*torch.jit.*deprecated")
@pytest.mark.parametrize(
    "convert", [torch.jit.script, lambda model: torch.jit.trace(model, X), torch.fx.symbolic_trace]
)
def test_modules_that_pytorch_has_made(convert):
    model = nn.Sequential(nn.Linear(3, 3), nn.Tanh())
    jitted = thunder.jit(convert(model))
    for each in (jitted, jitted.forward, copy.deepcopy(jitted)):
        torch.testing.assert_close(each(X), model(X))
    assert list(jitted.state_dict()) == list(model.state_dict())
