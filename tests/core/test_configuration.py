import importlib.metadata
import types

import pytest
import torch
from support import runners, strict

import thunder
from thunder import catalog
from thunder_core import ConfigError, GradRule, OperatorExecutor, PluginWarning, hookimpl
from thunder_core.plugins import Registry


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    (tmp_path / "work").mkdir()
    monkeypatch.chdir(tmp_path / "work")
    return tmp_path


def who_runs(**options):
    jitted = strict(lambda x: x.sin() + 1, **options)
    jitted(torch.ones(64))
    return set(runners(thunder.last_traces(jitted)[-1]))


def test_the_nearest_setting_wins(folder, monkeypatch):
    assert who_runs() == {"cpu"}
    (folder / "pyproject.toml").write_text('[tool.thunder]\ndisable = ["cpu"]')
    assert who_runs() == {"torch"}
    (folder / "thunder.toml").write_text('enable = ["cpu"]')
    assert who_runs() == {"cpu"}
    monkeypatch.setenv("THUNDER_DISABLE", "cudnn, cpu")
    assert who_runs() == {"torch"}
    assert who_runs(executors=["cpu"]) == {"cpu"}
    assert who_runs(executors=()) == {"torch"}


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_file_from_windows_reads_as_a_clean_one(folder, encoding, monkeypatch):
    (folder / "other.toml").write_bytes('Disable = ["CPU"]\r\n[Options]\r\nFallback = "WARN"\r\n'.encode(encoding))
    monkeypatch.setenv("THUNDER_CONFIG", str(folder / "other.toml"))
    assert who_runs() == {"torch"}
    assert thunder.compile_data(thunder.jit(abs)).fallback == "warn"


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ('disabel = ["cpu"]', "no key 'disabel'.*'disable'"),
        ('disable = "cpu"', "'disable' must be a list"),
        ('[priority]\ncpu = "high"', "'priority.cpu' must be an integer"),
        ("[options]\nlossy_casts = 1", "'options.lossy_casts' must be a bool"),
        ('[options]\ncache = "often"', "'options.cache' must be one of"),
        ('enable = []\ndisable = ["cpu"\nx', "line 3"),
    ],
)
def test_a_broken_file_is_named_with_the_cause(folder, text, message):
    (folder / "thunder.toml").write_text(text)
    with pytest.raises(ConfigError, match=f"thunder.toml.*{message}"):
        thunder.jit(abs)


def test_an_absent_executor_only_warns(folder):
    (folder / "thunder.toml").write_text('disable = ["cpuu", "nvfuser"]')
    with pytest.warns(PluginWarning, match="'cpuu'.*'cpu'") as caught:
        assert who_runs() == {"cpu"}
    assert all("nvfuser" not in str(warning.message).partition("nearest")[0] for warning in caught)


def test_priority_ranks_executors(folder):
    executor = OperatorExecutor("mine", priority=100)
    sine = executor.register_operator("my_sin", like=thunder.prims.sin, fn=torch.sin)
    executor.register_implementation(thunder.prims.sin, sine)
    thunder.extend.add_default_executor(executor)
    try:
        assert "mine" not in who_runs()
        (folder / "thunder.toml").write_text("[priority]\nmine = 900")
        assert "mine" in who_runs()
    finally:
        thunder.extend.deregister_executor(executor)
    assert thunder.get_executor("mine") is None


def test_compilation_can_be_turned_off(monkeypatch):
    monkeypatch.setenv("THUNDER_JIT", "0")
    assert thunder.jit(abs) is abs


def test_an_unknown_option_warns_with_the_nearest():
    with pytest.warns(UserWarning, match="'lossy_cast'.*'lossy_casts'"):
        thunder.jit(abs, lossy_cast=True)


def plugin(hook, result, **attributes):
    def function():
        return result()

    function.__name__ = hook
    return types.SimpleNamespace(**{hook: hookimpl(function)}, **attributes)


def test_bad_plugins_are_named_and_the_rest_work(monkeypatch):
    def entry_point(name, load):
        return types.SimpleNamespace(name=name, value=name, dist=None, load=load)

    entry_points = [
        entry_point("a_crashes", lambda: 1 / 0),
        entry_point("b_future", lambda: plugin("thunder_executors", list, THUNDER_HOOK_VERSION=2)),
        entry_point("c_good", lambda: plugin("thunder_executors", lambda: [OperatorExecutor("x")])),
        entry_point("d_copycat", lambda: plugin("thunder_executors", lambda: [OperatorExecutor("x")])),
        entry_point("e_raises", lambda: plugin("thunder_executors", lambda: [][0])),
        entry_point("f_misspelt", lambda: plugin("thunder_executers", list)),
    ]
    monkeypatch.setattr(importlib.metadata, "entry_points", lambda group: entry_points)
    registry = Registry()
    with pytest.warns(PluginWarning) as caught:
        registry.discover()
        assert [executor.name for executor in registry.all("thunder_executors")] == ["x"]
    assert sorted(registry.failures) == ["a_crashes", "b_future", "d_copycat", "e_raises", "f_misspelt"]
    assert len(caught) == 5
    registry.register(catalog, "catalog")
    with pytest.raises(ImportError, match="thunder-prims, which is not installed"):
        registry.require_essentials()


def test_two_plugins_with_a_rule_for_one_symbol_are_an_error():
    registry = Registry()
    for name in ("one", "two"):
        registry.register(plugin("thunder_grad_rules", lambda: [GradRule("prims.sin", abs)]), name)
    with pytest.raises(RuntimeError, match=r"'one' and 'two'.*prims\.sin"):
        registry.contributions("thunder_grad_rules")


def test_a_device_that_nothing_fuses_for_warns_once(monkeypatch):
    monkeypatch.setattr(thunder.cpu_executor, "unavailable", lambda: "it needs a newer processor")
    monkeypatch.setattr("thunder_core.executors.ranking._unfused", set())
    with pytest.warns(UserWarning, match="can fuse for cpu(?s:.*)cpu: it needs a newer processor") as caught:
        for function in (torch.sin, torch.cos):
            thunder.jit(function)(torch.ones(2))
    assert len(caught) == 1
