"""The lines of a prologue and an epilogue are typed values, which print as Python and survive pickling."""

import types
import warnings

import numpy as np
import pytest
import torch
from support import strict
from torch import nn

import thunder
from thunder_core.saving.pickling import Reader, Writer
from thunder_python_frontend.codegen import script
from thunder_python_frontend.codegen.sources import Item
from thunder_python_frontend.guards.conditions import ArgumentsAre, ValueIs
from thunder_python_frontend.guards.tensors import TensorsMatch

SETTINGS = {"scale": 2.0}


def reloaded(value, root, new_root):
    writer = Writer(root, (), {})
    data = writer.write(value)
    return Reader(new_root, writer.references).read(data)


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.linear, self.calls, self.table = nn.Linear(3, 3), [], np.arange(3.0, dtype=np.float32)

    @property
    def gain(self):
        return SETTINGS["scale"]

    @staticmethod
    def shift(x, amount=1.0):
        return x + amount

    def forward(self, x):
        self.calls.append(f"a call on {x.shape[0]} rows")
        warnings.warn("a warning", stacklevel=1)
        offset = torch.from_numpy(self.table)
        return types.SimpleNamespace(y=self.shift(self.linear(x)) * self.gain + offset)


class Deep(nn.Sequential):
    def __init__(self):
        super().__init__(*(nn.Linear(3, 3) for _ in range(8)))


def test_lines_hold_typed_guards():
    f = strict(lambda x, rate: x * rate)
    f(torch.ones(2), 3)
    prologue = thunder.last_prologue_traces(f)[0]
    guards = {type(line.args[0]): line.args[0] for line in prologue.body if line.sym is script.CHECK}
    assert (guards[ArgumentsAre].positional, guards[ArgumentsAre].keywords) == (2, ())
    assert guards[ValueIs].expected == 3
    assert [(spec.shape, spec.dtype) for spec in guards[TensorsMatch].specs] == [((2,), torch.float32)]
    assert Item(prologue.args[0], 1) in [line.args[0] for line in prologue.body if line.sym is script.UNPACK]
    assert "if type(rate) is not int or rate != 3: return None" in str(prologue)


@pytest.mark.filterwarnings("ignore:a warning")
@pytest.mark.parametrize("stage", [0, -1])
@pytest.mark.parametrize("make", [Block, Deep])
def test_a_reloaded_prologue_guards_another_instance(make, stage, monkeypatch):
    model, other, x = make(), make(), torch.ones(2, 3)
    f = strict(model, executors=())
    f(x)
    prologue = reloaded(thunder.last_prologue_traces(f)[stage], model, other).python_callable()
    with torch.autocast("cpu"):
        assert prologue((x,), {}) is None
    for wrong in (torch.ones(3, 3), x.double(), torch.ones(3, 2).T, x.clone().requires_grad_()):
        assert prologue((wrong,), {}) is None
    inputs, _ = prologue((x,), {})
    assert set(map(id, other.parameters())) <= set(map(id, inputs))
    assert prologue((torch.ones(3, 3),), {}) is None
    monkeypatch.setattr(nn.Linear, "forward", lambda self, x: x)
    assert prologue((x,), {}) is None


def test_a_reloaded_epilogue_has_the_effects():
    model, other, x = Block(), Block(), torch.ones(2, 3)
    f = strict(model, executors=())
    with pytest.warns(UserWarning, match="a warning"):
        f(x)
    traces = thunder.last_prologue_traces(f)[-1], thunder.last_epilogue_traces(f)[-1]
    prologue, epilogue = (trace.python_callable() for trace in reloaded(traces, model, other))
    with pytest.warns(UserWarning, match="a warning") as caught:
        result = epilogue((x,), *prologue((x,), {})[1])
    assert result.y is x and other.calls == model.calls == ["a call on 2 rows"]
    assert caught[0].filename == __file__


def test_a_guard_on_an_address_is_not_pickled():
    key = types.SimpleNamespace()
    f = strict(lambda x, key: x + id(key) % 7)
    f(torch.ones(2), key)
    with pytest.raises(thunder.CannotSave, match=r"id\(\)"):
        reloaded(thunder.last_prologue_traces(f)[0], f.__wrapped__, f.__wrapped__)


CLASS_CHANGES = {
    "own attribute": lambda base, cls: setattr(cls, "scale", 3.0),
    "attribute of a base": lambda base, cls: setattr(base, "scale", 3.0),
    "bases": lambda base, cls: setattr(cls, "__bases__", (type("Other", (), {"scale": 3.0}),)),
}


@pytest.mark.parametrize("change", CLASS_CHANGES)
def test_a_change_to_a_class_is_seen(change):
    base = type("Base", (), {"scale": 2.0})
    cls = type("Settings", (base,), {})
    f, x = strict(lambda x, settings: x * settings.scale), torch.ones(2)
    f(x, cls())
    base.unrelated = True
    f(x, cls())
    assert thunder.cache_misses(f) == 1
    CLASS_CHANGES[change](base, cls)
    assert f(x, cls()).tolist() == [3.0, 3.0]
