"""A lowered program is data: it has a key, and it can be saved and loaded."""

import gc
import logging
import random
import types
import weakref

import pytest
import torch
from support import leaf, runners, strict
from torch import nn

import thunder
from thunder_core import store
from thunder_core.runtime import disk_cache
from thunder_python_frontend.frontend import PythonTracer

HISTORY = []


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm, self.up, self.down = nn.LayerNorm(8), nn.Linear(8, 16), nn.Linear(16, 8)
        self.register_buffer("calls", torch.zeros(()))

    def forward(self, x):
        HISTORY.append(x.shape[0])
        self.calls += 1
        hidden = self.down(nn.functional.gelu(self.up(self.norm(x))))
        return {"sum": x + hidden, "sorted": hidden.sort().values}


@pytest.fixture(autouse=True)
def only_installed_rules(monkeypatch):
    monkeypatch.setattr("thunder_autodiff.rulebook._registered", {})


@pytest.fixture
def disk(tmp_path, monkeypatch):
    monkeypatch.setenv("THUNDER_CACHE_DIR", str(tmp_path))
    monkeypatch.setenv("THUNDER_SAVE_PROGRAMS", "1")
    monkeypatch.setattr(disk_cache, "FEWEST_LINES", 0)
    return lambda: sorted((tmp_path / store.PROGRAMS).glob("*/*"))


def loads(jitted):
    return thunder.compile_stats(jitted).loads


def forbid_tracing(monkeypatch):
    monkeypatch.setattr(PythonTracer, "acquire", lambda *args: pytest.fail("it traced"))


def gradients(model, x, keys):
    result = model(x)
    return torch.autograd.grad(sum(result[key].square().sum() for key in keys), [x, *model.parameters()])


@pytest.mark.parametrize("keys", [("sum", "sorted"), ("sorted",)])
def test_a_saved_program_runs_on_another_instance(tmp_path, monkeypatch, keys):
    first, x = strict(Block()), leaf(4, 8)
    gradients(first, x, ("sum", "sorted"))
    thunder.save_program(first, tmp_path / "block")
    forbid_tracing(monkeypatch)
    model = Block()
    second = strict(model)
    thunder.load_program(second, tmp_path / "block")
    HISTORY.clear()
    torch.testing.assert_close(gradients(second, x, keys), gradients(model, x, keys))
    assert HISTORY == [4, 4] and model.calls == 2
    assert "cpu" in runners(thunder.last_traces(second)[-1])
    assert list(map(str, thunder.last_traces(second))) == list(map(str, thunder.last_traces(first)))


def test_the_key_follows_the_program_and_survives_saving(tmp_path):
    def key(model, x, saved=None):
        jitted = strict(model)
        if saved:
            thunder.load_program(jitted, saved)
        jitted(x)
        if not saved:
            thunder.save_program(jitted, tmp_path / "last")
        return thunder.last_lowered(jitted).key

    x = torch.randn(4, 8)
    usual = key(Block(), x)
    assert key(Block(), x, tmp_path / "last") == key(Block(), x) == usual
    assert key(Block(), x[:3]) != usual != key(Block().requires_grad_(False), x)


def test_a_lowered_program_has_its_kernels_and_its_text():
    jitted = strict(scaled)
    jitted(leaf(64))
    lowered = thunder.last_lowered(jitted)
    assert [trace.name for trace in lowered.traces] == ["prologue", "scaled", "backward"]
    assert len(lowered.fusion_specs) == 2 and all("define" in spec.kernels[0].source for spec in lowered.fusion_specs)
    assert lowered.as_text().count("= cpu_fusion_0(") == 2


def scale(x):
    return x * 2


def scaled(x):
    return scale(x).sin()


def test_a_stale_or_foreign_file_is_refused(tmp_path, monkeypatch):
    jitted, path = strict(scaled), tmp_path / "program"
    jitted(torch.ones(3))
    thunder.save_program(jitted, path)
    with pytest.raises(thunder.CannotLoad, match="other options"):
        thunder.load_program(strict(scaled, lossy_casts=True), path)
    with pytest.raises(thunder.CannotLoad, match=r"the jitted function.* has changed"):
        thunder.load_program(strict(scale), path)
    monkeypatch.setattr(scale, "__code__", (lambda x: x * 3).__code__)
    with pytest.raises(thunder.CannotLoad, match=r"scale.* has changed"):
        thunder.load_program(strict(scaled), path)
    path.write_bytes(path.read_bytes()[:-9])
    with pytest.raises(thunder.CannotLoad, match="damaged"):
        thunder.load_program(strict(scaled), path)


def test_a_function_with_the_same_code_and_other_globals_has_its_own_answer(disk):
    strict(scaled)(torch.ones(3))
    twin = types.FunctionType(scaled.__code__, {"__name__": __name__, "scale": torch.neg})
    torch.testing.assert_close(strict(twin)(torch.ones(3)), -torch.ones(3).sin())


def routed(x, index):
    noise = torch.rand_like(x) + random.random()
    return x[index] + noise[0] if x.sum() > 0 else -x


def test_a_loaded_program_checks_data_and_raises_as_a_traced_one(disk, monkeypatch):
    x, index = torch.ones(3), torch.tensor([1])
    first = strict(routed)
    first(x, index), first(-x, index)
    forbid_tracing(monkeypatch)
    second = strict(routed)
    assert second(-x, index).tolist() == [1, 1, 1] and 1 <= second(x, index).item() <= 3
    assert (loads(second), thunder.cache_misses(second)) == (2, 2)
    with pytest.raises(IndexError):
        second(x, index + 5)


def test_what_was_learnt_about_sizes_is_saved(disk):
    first = strict(scaled)
    first(torch.ones(3)), first(torch.ones(4))
    second = strict(scaled)
    for x in (torch.ones(5), torch.ones(6, dtype=torch.float64), torch.ones(7, dtype=torch.float64)):
        torch.testing.assert_close(second(x), scaled(x))
    assert (loads(second), thunder.cache_misses(second)) == (1, 2)


def test_a_program_with_gradients_is_saved_with_its_backward(disk, monkeypatch):
    x = leaf(64)
    result = strict(scaled)(x)
    assert not disk()
    jitted = strict(scaled)
    jitted(x).sum().backward()
    forbid_tracing(monkeypatch)
    monkeypatch.setattr("thunder_core.Compilation.finish", lambda *args: pytest.fail("it compiled"))
    torch.testing.assert_close(torch.autograd.grad(strict(scaled)(x).sum(), x), torch.autograd.grad(scaled(x).sum(), x))
    assert result.requires_grad


def test_kernels_for_another_processor_are_built_again(disk, monkeypatch):
    strict(scaled)(torch.ones(77))
    gc.collect()
    forbid_tracing(monkeypatch)
    lowered, lower = [], thunder.cpu_executor.lower
    monkeypatch.setattr(thunder.cpu_executor, "target", lambda: "another")
    monkeypatch.setattr(thunder.cpu_executor, "lower", lambda region: lowered.append(region) or lower(region))
    torch.testing.assert_close(strict(scaled)(torch.ones(77)), scaled(torch.ones(77)))
    assert len(lowered) == 1


@pytest.mark.parametrize(
    "damage", [lambda data: data[:-1], lambda data: b"", lambda data: data[:99] + bytes(len(data))]
)
def test_a_damaged_entry_is_a_miss(disk, damage):
    strict(scaled)(torch.ones(3))
    (path,) = disk()
    path.write_bytes(damage(path.read_bytes()))
    jitted = strict(scaled)
    torch.testing.assert_close(jitted(torch.ones(3)), scaled(torch.ones(3)))
    assert loads(jitted) == 0


def test_a_folder_that_others_can_write_to_is_ignored(disk):
    strict(scaled)(torch.ones(3))
    disk()[0].parents[1].chmod(0o777)
    jitted = strict(scaled)
    jitted(torch.ones(3))
    assert loads(jitted) == 0


def test_a_loaded_program_does_not_keep_its_model_alive(disk):
    with torch.no_grad():
        strict(Block())(torch.ones(4, 8))
        model = Block()
        jitted = strict(model)
        jitted(torch.ones(4, 8))
    assert loads(jitted) == 1
    weight = weakref.ref(model.up.weight)
    del model, jitted
    gc.collect()
    assert weight() is None


def halve(trace):
    return trace


UNSAVEABLE = {
    "contents of argument word": (lambda x, word: x * len(word), ["a secret"], {}),
    "contents of argument ids": (lambda x, ids: x + torch.tensor(ids).sum(), [list(range(20))], {}),
    "computes a hash": (lambda x: x * (hash("word") % 7), [], {}),
    "goes through a set": (lambda x: x * len(next(iter({"a", "bb"}))), [], {}),
    "not part of an installed plugin": (scaled, [], {"transforms": [halve]}),
    "report on its tracing": (scaled, [], {"record_history": True}),
}


@pytest.mark.parametrize("reason", UNSAVEABLE)
def test_what_would_not_hold_elsewhere_or_is_private_stays_off_the_disk(disk, caplog, reason):
    function, args, options = UNSAVEABLE[reason]
    with caplog.at_level(logging.INFO, "thunder"):
        torch.testing.assert_close(strict(function, **options)(torch.ones(3), *args), function(torch.ones(3), *args))
    assert not disk() and reason in caplog.text


def test_a_rule_that_is_registered_later_is_not_bypassed(disk):
    x = leaf(3)
    jitted = strict(scaled)
    jitted(x).sum().backward()
    assert disk()

    def flat(a):
        out = thunder.prims.sin(a)
        thunder.core.transforms.put_grad(a, thunder.core.transforms.get_grad(out))
        return out

    thunder.core.transforms.register_grad(thunder.prims.sin, flat)
    assert torch.autograd.grad(strict(scaled)(x).sum(), x)[0].tolist() == [2, 2, 2]
