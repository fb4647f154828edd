"""Every settable attribute and every kind of hook that PyTorch offers is modelled, guarded or refused.

The lists are read from PyTorch, so one that a new version adds fails here until it has a scenario.
"""

import contextlib
import re

import pytest
import torch
from torch import nn
from torch.autograd.graph import Node, get_gradient_edge

import thunder

pytestmark = pytest.mark.filterwarnings("ignore")


class Scene:
    """A module, an argument that is a leaf and one that is not, and a log for hooks to write to."""

    def __init__(self, compile, engine):
        torch.manual_seed(0)
        self.layer, self.leaf, self.log, self.kept = nn.Linear(3, 3), torch.randn(2, 3, requires_grad=True), [], []
        self.inside = lambda hidden: None
        self.engine, self.jitted = engine, compile(self.program)

    def program(self, x):
        hidden = self.layer(x)
        self.inside(hidden)
        loss = (hidden.sin() * x).sum()
        if self.engine == "backward inside":
            return loss.backward()
        return torch.autograd.grad(loss, x)[0] if self.engine == "grad inside" else loss

    def step(self, x):
        result = self.jitted(x)
        if self.engine == "backward outside":
            result.backward()
        retained = x.grad if x.is_leaf or x.retains_grad else None
        seen = [result, retained, self.leaf.grad, self.layer.weight.grad, self.layer.weight]
        return [value if value is None else value.detach().clone() for value in seen], torch.tensor(self.log)

    def hook(self, *args, **kwargs):
        """It serves as any kind, and logs what it is given."""
        leaves = [leaf for arg in args for leaf in (arg if isinstance(arg, (tuple, list)) else [arg])]
        self.log.append(float(sum(leaf.detach().sum() for leaf in leaves if isinstance(leaf, torch.Tensor))))


def outcome(compile, engine, where, change):
    scene = Scene(compile, engine)
    seen = [scene.step(scene.leaf if where == "leaf" else scene.leaf * 2)]
    with contextlib.ExitStack() as cleanup:
        x = scene.leaf if where == "leaf" else scene.leaf * 2
        if where == "inside":
            scene.inside = lambda hidden: change(scene, hidden)
        try:
            handle = None if where == "inside" else change(scene, scene.layer.weight if where == "weight" else x)
            cleanup.callback(getattr(handle, "remove", list))
            seen.append(scene.step(x))
        except (RuntimeError, TypeError, AttributeError):
            seen.append(None)
    return seen


def assert_like_eager(where, change):
    for engine in ("backward outside", "backward inside", "grad inside"):
        expected = outcome(lambda program: program, engine, where, change)
        torch.testing.assert_close(outcome(thunder.jit, engine, where, change), expected)


def is_settable(name):
    try:
        setattr(torch.ones(1, requires_grad=True), name, object())
    except AttributeError as error:
        return "not writable" not in str(error)
    except (RuntimeError, TypeError):
        pass
    return True


VALUES = {
    "data": lambda scene, tensor: tensor.detach() * 3,
    "grad": lambda scene, tensor: torch.ones_like(tensor),
    "_grad": lambda scene, tensor: torch.ones_like(tensor),
    "grad_dtype": lambda scene, tensor: torch.float64,
    "requires_grad": lambda scene, tensor: False,
    "_grad_fn": lambda scene, tensor: None,
    "_backward_hooks": lambda scene, tensor: {0: scene.hook},
    "_post_accumulate_grad_hooks": lambda scene, tensor: {0: scene.hook},
    "volatile": lambda scene, tensor: True,
    "names": lambda scene, tensor: [None] * tensor.ndim,
    "real": lambda scene, tensor: torch.ones_like(tensor),
    "imag": lambda scene, tensor: torch.ones_like(tensor),
}
FIELDS = [name for name, field in vars(torch.Tensor.__base__).items() if type(field).__name__ == "getset_descriptor"]
PLACES = ["leaf", "weight", "result of an operator", "inside"]


@pytest.mark.parametrize("where", PLACES)
@pytest.mark.parametrize("name", [name for name in FIELDS if is_settable(name)])
def test_a_settable_attribute_of_a_tensor(name, where):
    assert name in VALUES, f"Tensor.{name} can be set, and nothing shows that compiled code heeds it"
    assert_like_eager(where, lambda scene, tensor: setattr(tensor, name, VALUES[name](scene, tensor)))


def registrations(owner):
    return [name for name in dir(owner) if re.fullmatch(r"register_\w*hook", name)]


@pytest.mark.parametrize("where", PLACES)
@pytest.mark.parametrize("name", [*registrations(torch.Tensor), "retain_grad"])
def test_a_hook_on_a_tensor(name, where):
    assert_like_eager(where, lambda scene, tensor: getattr(tensor, name)(*[scene.hook] * (name != "retain_grad")))


@pytest.mark.parametrize("where", PLACES)
@pytest.mark.parametrize("name", registrations(Node))
def test_a_hook_on_a_node(name, where):
    def register(scene, tensor):
        scene.kept.append(get_gradient_edge(tensor).node)
        # Only what arrives at the node: a compiled one stands for several of eager's, and has other inputs.
        return getattr(scene.kept[-1], name)(lambda *gradients: scene.hook(gradients[-1]))

    assert_like_eager(where, register)


@pytest.mark.parametrize("name", registrations(nn.Module))
def test_a_hook_on_a_module(name):
    assert_like_eager("leaf", lambda scene, tensor: getattr(scene.layer, name)(scene.hook))


@pytest.mark.parametrize("name", registrations(nn.modules.module))
def test_a_hook_on_every_module(name):
    assert_like_eager("leaf", lambda scene, tensor: getattr(nn.modules.module, name)(scene.hook))


@pytest.mark.parametrize("where", PLACES)
@pytest.mark.parametrize("name", registrations(torch.autograd.graph))
def test_a_hook_on_several_tensors(name, where):
    assert_like_eager(where, lambda scene, tensor: getattr(torch.autograd.graph, name)([tensor], scene.hook))
