"""What PyTorch's profiler sees of a compiled program."""

import json

import pytest
import torch
from support import leaf, strict

import thunder
from thunder_core.ir.functions import TWIN
from thunder_core.ir.watching import is_watched
from thunder_core.runtime.jit import compiler_of


def ranges_of(call):
    with torch.profiler.profile() as profile:
        call()
    return [event.name for event in profile.events() if event.name.startswith("thunder::")]


def test_a_profiler_is_noticed():
    with torch.profiler.profile():
        assert is_watched()
    assert not is_watched()


@pytest.mark.skipif(not torch.profiler.itt.is_available(), reason="this build of PyTorch has no ITT")
def test_a_tool_that_takes_ranges_is_noticed():
    with torch.autograd.profiler.emit_itt():  # it starts as `emit_nvtx` does, and needs no GPU
        assert is_watched()
    assert not is_watched()


def test_fusions_and_library_calls_have_their_source_lines():
    def program(x):
        y = x.sin() * 2
        return torch.linalg.inv(y + 1)

    first, second = (f"test_watching.py:{program.__code__.co_firstlineno + n}" for n in (1, 2))
    jitted, x = strict(program), leaf(8, 8)
    for _ in range(2):  # the first call compiles under the profiler
        ranges = ranges_of(lambda: jitted(x).sum().backward())
        assert ranges[:2] == [
            f"thunder::cpu_fusion(sin, mul, add), at {first}, {second}",
            f"thunder::inv_with_graph, at {second}",
        ]
        assert any(name.startswith("thunder::cpu_fusion") and f"backward of {first}" in name for name in ranges)
    assert thunder.cache_misses(jitted) == 1


def test_equal_regions_have_their_own_lines():
    def program(x):
        y = torch.sort(x.sin() * 2).values
        return torch.sort(y.sin() * 2).values

    jitted = strict(program)
    ranges = ranges_of(lambda: jitted(torch.randn(64)))
    assert len({line.sym.python_impl for line in thunder.last_traces(jitted)[-1].body if line.sym.is_fusion}) == 1
    assert len({name for name in ranges if "cpu_fusion(sin, mul)" in name}) == 2


def test_the_twin_runs_only_under_a_profiler():
    jitted, x = strict(lambda x: x[x > 0].sin() * 2), torch.randn(64)
    expected = jitted(x)
    computation = compiler_of(jitted).entries[0].executable.computation
    assert TWIN not in vars(computation)
    with torch.profiler.profile():
        torch.testing.assert_close(jitted(x), expected)
    vars(computation)[TWIN] = None
    jitted(x)
    assert vars(computation)[TWIN] is None


def test_an_error_under_a_profiler_is_eagers():
    def program(table, rows, log):
        log.append("before")
        return table[rows].sin()

    jitted, log = strict(program), []
    with torch.profiler.profile(), pytest.raises(IndexError, match="index 7 is out of bounds"):
        jitted(torch.ones(3), torch.tensor([7]), log)
    assert log == ["before"]


def test_a_files_name_cannot_break_the_exported_trace(tmp_path):
    scope = {}
    exec(compile("def program(x):\n    return x.sin() * 2", 'a"b\\c.py', "exec"), scope)
    jitted = strict(scope["program"])
    with torch.profiler.profile() as profile:
        jitted(torch.ones(4))
    profile.export_chrome_trace(str(tmp_path / "trace.json"))
    names = [event.get("name") for event in json.loads((tmp_path / "trace.json").read_text())["traceEvents"]]
    assert "thunder::cpu_fusion(sin, mul), at a b c.py:2" in names
