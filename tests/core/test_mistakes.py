"""Bad options, and mistakes in plugins."""

import functools
import importlib.util
import logging
import types

import pytest
import torch
from cudagraphs import recording
from support import runners, strict

import thunder
from thunder_core import Executor, OperatorExecutor, PluginWarning, hookimpl
from thunder_core.executors import ranking
from thunder_core.plugins import Registry, registry

X = torch.ones(4)


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("disable_torch_autograd", "false"),
        ("inplace", "no"),
        ("use_rematerialization", 0.0),
        ("lossy_casts", [True]),
        ("nv_enable_options", "fast_math"),
        ("transforms", print),
        ("executors", 3),
        ("executors", [3]),
    ],
)
def test_an_option_of_the_wrong_type_is_named(name, value):
    with pytest.raises(TypeError, match=name):
        thunder.jit(torch.sin, **{name: value})


@pytest.mark.parametrize(
    ("name", "ours"), [("fullgraph", 'fallback="error"'), ("dynamic", 'cache="symbolic'), ("mode", "use_cudagraphs")]
)
def test_an_option_of_torch_compile_gets_our_spelling(name, ours):
    with pytest.warns(UserWarning, match=ours):
        thunder.jit(torch.sin, **{name: True})


@pytest.mark.parametrize(("disabled", "runner"), [("", "cudagraphs"), ("cudagraphs", "torch")])
def test_graphs_can_be_disabled(disabled, runner, monkeypatch):
    monkeypatch.setenv("THUNDER_DISABLE", disabled)
    with recording.on_the_cpu():
        jitted = strict(lambda x: x.sin().cos(), executors=(), use_cudagraphs=True)
        jitted(X)
    assert set(runners(thunder.last_traces(jitted)[-1])) == {runner}


def test_a_deleted_working_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    tmp_path.rmdir()
    jitted = strict(lambda x: x.sin() * 2 + 1)
    torch.testing.assert_close(jitted(X), X.sin() * 2 + 1)
    assert "test_mistakes.py" in str(thunder.explain(jitted))


def implementing(named):
    executor = OperatorExecutor("mine")
    executor.register_implementation(named, executor.register_operator("seven", like="torch.sin", fn=lambda x: x * 7))
    return executor


@pytest.mark.parametrize(
    ("named", "function"),
    [
        (torch.sin, torch.Tensor.sin),
        (torch.Tensor.sin, torch.sin),
        ("torch.Tensor.sin", torch.sin),
        (torch.special.bessel_j0, torch.special.bessel_j0),
        ("torch.special.bessel_j0", torch.special.bessel_j0),
    ],
)
def test_an_implementation_for_any_name_of_an_operator(named, function):
    assert strict(function, executors=[implementing(named)])(X).tolist() == [7] * 4


@pytest.mark.parametrize(("named", "nearest"), [("torch.sine", "'torch.sin'"), ("prims.sine", "'prims.sin'")])
def test_an_implementation_for_no_operator(named, nearest):
    with pytest.raises(ValueError, match=f"'mine'.*nearest valid one is {nearest}"):
        implementing(named)


@pytest.fixture
def imported_with_a_mistake(tmp_path):
    """An executor whose module makes the mistake while it is imported, when not all operators need be known."""
    path = tmp_path / "mistaken.py"
    path.write_text("executor = implementing('torch.sine')")
    spec = importlib.util.spec_from_file_location("mistaken", path)
    module = importlib.util.module_from_spec(spec)
    module.implementing = implementing
    spec.loader.exec_module(module)
    return module.executor


def test_such_a_mistake_in_an_import_is_found_by_jit(imported_with_a_mistake):
    with pytest.raises(ValueError, match=r"'mine'.*nearest valid one is 'torch.sin'"):
        thunder.jit(torch.sin, executors=[imported_with_a_mistake])


def test_an_installed_executor_with_such_a_mistake_is_left_out(monkeypatch, imported_with_a_mistake):
    installed = ranking.installed_executors() | {"mine": imported_with_a_mistake}
    monkeypatch.setattr(ranking, "installed_executors", lambda: installed)
    with pytest.warns(PluginWarning, match="'torch.sine'"):
        torch.testing.assert_close(strict(torch.sin)(X), X.sin())


def test_a_transform_is_given_the_executors_only_if_it_takes_them():
    seen = []

    def with_a_local(trace):
        executors_list = "local"
        seen.append(executors_list)
        return trace

    @functools.wraps(with_a_local)
    def decorated(*args, **kwargs):
        return with_a_local(*args, **kwargs)

    def taking(label, trace, executors_list):
        seen.append((label, executors_list[0].name))
        return trace

    strict(torch.sin, executors=(), transforms=[with_a_local, decorated, functools.partial(taking, "partial")])(X)
    assert seen == ["local", "local", ("partial", "torch")]


def plugin_with(name, **options):
    module = types.ModuleType(name)
    module.thunder_executors = hookimpl(**options)(lambda: [Executor(name)])
    return module


def test_tryfirst_and_trylast_order_what_plugins_contribute():
    plugins = Registry()
    for name, options in [("last", {"trylast": True}), ("a", {}), ("first", {"tryfirst": True}), ("b", {})]:
        plugins.register(plugin_with(name, **options), name)
    assert [executor.name for executor in plugins.all("thunder_executors")] == ["first", "a", "b", "last"]


@pytest.mark.parametrize("kind", ["wrapper", "hookwrapper"])
def test_a_wrapper_of_a_hook_is_refused(kind):
    class Wrapping:
        @hookimpl(**{kind: True})
        def thunder_executors(self):
            return (yield)

    plugins = Registry()
    with pytest.raises(ValueError, match="thunder_executors is a wrapper"):
        plugins.register(Wrapping(), "wrapping")
    assert plugins.all("thunder_executors") == []


@pytest.mark.parametrize("fallback", ["eager", "warn"])
def test_a_kernel_that_raises_gives_one_warning_that_names_its_plugin(fallback, monkeypatch):
    def kernel(x):
        raise OSError(f"no library for {x.sum().item()}")

    executor = OperatorExecutor("broken")
    executor.register_implementation(torch.sin, executor.register_operator("sine", like="torch.sin", fn=kernel))
    monkeypatch.setitem(registry().contributions("thunder_executors"), "broken", ("theirs", executor))
    jitted = thunder.jit(lambda x: x.sin() + 1, fallback=fallback)
    with pytest.warns(thunder.FallbackWarning, match="'broken' of the plugin 'theirs' raised OSError") as caught:
        for x in (X, X * 2, X * 3):
            torch.testing.assert_close(jitted(x), x.sin() + 1)
    assert len(caught) == 1


def test_a_bug_in_a_decomposition_is_shown_and_fails_our_tests(monkeypatch):
    monkeypatch.setattr(thunder.torch.sin, "meta", lambda input: undefined)  # noqa: F821
    with pytest.raises(pytest.fail.Exception, match="NameError"):
        strict(torch.sin)(X)
    monkeypatch.setattr(logging.getLogger("thunder.decompositions"), "handlers", [])
    jitted = strict(torch.sin)
    torch.testing.assert_close(jitted(X), X.sin())
    assert "not decomposed: a bug in Thunder's decomposition raised NameError" in str(thunder.explain(jitted))
