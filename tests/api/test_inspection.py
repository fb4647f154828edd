import dis
import io
import os
import re
import runpy
import shutil
import subprocess
import sys
import time

import pytest
import torch
from rich.console import Console
from support import leaf, names, strict

import thunder
from thunder_core import FusionExecutor, OperatorExecutor, Trace
from thunder_core.pipeline.eager import imperative_callable
from thunder_core.runtime import progress
from thunder_core.testing import check_executor

SCALE = 2.0
LOOKS = [thunder.last_traces, thunder.last_backward_traces, thunder.last_prologue_traces, thunder.last_epilogue_traces]


def program(x):
    y = (x * SCALE).sin()
    return torch.linalg.inv(y @ y).exp()


def matrix():
    return (torch.eye(4) + torch.rand(4, 4) / 9).requires_grad_()


@pytest.mark.parametrize("look", [*LOOKS, thunder.explain, thunder.last_compile_options, thunder.last_interpreter_log])
def test_looking_needs_a_jitted_function_that_has_been_called(look):
    with pytest.raises(TypeError, match="not jitted"):
        look(program)
    with pytest.raises(TypeError, match="not been called"):
        look(thunder.jit(program))


def test_counts_and_settings():
    jitted = strict(program, cache=thunder.CACHE_OPTIONS.CONSTANT_VALUES)
    for _ in range(3):
        jitted(matrix())
    assert (thunder.cache_hits(jitted), thunder.cache_misses(jitted)) == (2, 1)
    assert thunder.cache_option(jitted) == "constant values"
    assert thunder.compile_stats(jitted).last_traces == thunder.last_traces(jitted)
    assert thunder.compile_data(jitted).fn is program
    assert thunder.compile_data(program) is thunder.compile_stats(program) is None


def test_explain_says_who_runs_what_and_why_it_compiled_again(monkeypatch):
    jitted = strict(program)
    jitted(matrix())
    monkeypatch.setitem(globals(), "SCALE", 3.0)
    jitted(matrix())
    explanation = thunder.explain(jitted)
    text = str(explanation)
    assert re.search(r"SCALE was 2.0 and is now 3.0.*\s+test_inspection.py:\d+, in program:  y = \(x \* SCALE\)", text)
    assert re.search(r"torch +inv\w* \(opaque\).*\n +not cpu: ", text)
    assert explanation.forward[0].executor == "cpu" and "sin" in explanation.forward[0].code
    assert explanation.backward


def test_explain_shows_a_fallback():
    jitted = thunder.jit(lambda x: x + time.time())
    jitted(torch.ones(1))
    assert re.search(r"Runs as Python:\n.*time\.time", str(thunder.explain(jitted)))


@pytest.mark.skipif(shutil.which("chromium") is None, reason="needs chromium on the PATH")
def test_the_report_opens_in_a_browser_and_keeps_text_as_text(tmp_path):
    def marked_up(x):
        return program(x) + 1  # </pre><script>document.title = "ran"</script><img src=x id=injected>

    marked_up.__qualname__ = "<b id=injected>name</b>"
    jitted = strict(marked_up)
    jitted(matrix())
    page = thunder.explain(jitted).save(tmp_path / "report.html")
    flags = "--headless --disable-gpu --disable-quic --no-first-run --disable-background-networking"
    flags += " --disable-component-update --disable-sync --dump-dom" + " --no-sandbox" * (os.geteuid() == 0)
    command = ["chromium", *flags.split(), f"--user-data-dir={tmp_path / 'profile'}", page.as_uri()]
    dom = subprocess.run(command, capture_output=True, text=True, check=True, timeout=120).stdout
    assert "<script" not in dom and 'id="injected"' not in dom
    assert "&lt;script&gt;" in dom and "<h1>&lt;b id=injected&gt;" in dom
    assert dom.count("<svg") == 2 and 'class="added"' in dom and "Generated code" in dom


def test_a_trace_is_highlighted_on_a_terminal_and_in_a_notebook():
    trace = thunder.trace()(program, matrix())
    console = Console(file=io.StringIO(), force_terminal=True)
    console.print(trace)
    assert "\x1b[" in console.file.getvalue()
    assert "python\n# Made by" in trace._repr_markdown_()


def test_progress_shows_only_on_a_terminal(monkeypatch):
    class Terminal(io.StringIO):
        def isatty(self):
            return True

    monkeypatch.setattr(progress, "QUIET_SECONDS", 0)
    for stream in (Terminal(), io.StringIO()):
        monkeypatch.setattr(sys, "stderr", stream)
        with progress.progress("model"):
            for _ in range(500 if stream.isatty() else 5):
                time.sleep(0 if stream.getvalue() else 0.01)
        assert ("compiling model" in stream.getvalue()) == stream.isatty()


def test_the_interpreter_log():
    jitted, lines = strict(lambda x: program(x) + 1, record_history=True), []
    jitted(matrix())
    assert {step.location.function for step in thunder.last_interpreter_log(jitted)} >= {"program"}
    assert all(isinstance(item, dis.Instruction) for item in thunder.last_interpreted_instructions(jitted))
    thunder.print_last_interpreter_log(jitted, lines.append, use_colors=False)
    assert any(line.endswith("y = (x * SCALE).sin()") for line in lines) and "\x1b" not in "".join(lines)


@pytest.mark.parametrize(("record_history", "count"), [(False, 1), (True, 2)])
def test_the_full_log_has_each_visit(record_history, count):
    jitted = strict(lambda x: program(x) + program(x), record_history=record_history)
    jitted(matrix())
    assert sum("SCALE" in step.location.text for step in thunder.last_interpreter_log(jitted)) == count


def test_used_and_unused_options(capsys):
    with pytest.warns(UserWarning, match="no_such_option"):
        jitted = strict(program, use_rematerialization=False, no_such_option=1)
    jitted(matrix())
    thunder.last_compile_options(jitted)
    used, unused = capsys.readouterr().out.split("Unused")
    assert "use_rematerialization=False, by thunder_autodiff" in used and "no_such_option=1" in unused


def test_an_edited_file_runs_in_place_of_the_program(tmp_path):
    path, x = tmp_path / "program.py", torch.ones(2)
    thunder.set_execution_callback_file(path)
    try:
        jitted = strict(lambda x: x + 1, executors=())
        assert jitted(x).tolist() == [2, 2]
        path.write_text(path.read_text().replace("torch.add(x, 1)", "torch.add(x, 5)"))
        assert jitted(x).tolist() == [6, 6]
    finally:
        thunder.set_execution_callback_file(None)
    assert jitted(x).tolist() == [2, 2]


def test_examine(capsys):
    found = thunder.examine.examine(program, matrix())
    assert found["torch.sin"] == "decomposed" and found["torch.linalg.inv"].startswith("opaque")
    assert "torch.linalg.inv" in capsys.readouterr().out


def test_the_older_and_the_functional_spellings():
    x = leaf(3)
    compiled = thunder.compile(torch.sigmoid, executors_list=[thunder.pytorch_executor], only_execute_prims=True)
    torch.testing.assert_close(compiled(x.detach()), x.detach().sigmoid())
    assert names(thunder.last_traces(compiled)[-1]) == ["neg", "exp", "add", "reciprocal"]
    torch.testing.assert_close(thunder.functional.jit(lambda x: thunder.sin(x) + 1, fallback="error")(x), x.sin() + 1)
    with pytest.warns(FutureWarning, match="executors="):
        thunder.jit(abs, executors_list=[])


def test_languages():
    a, b = torch.tensor([7, -7]), torch.tensor([2, 2])
    assert strict(lambda a, b: a / b, langctx="prims")(a, b).tolist() == [3, -3]
    assert strict(lambda a, b: (a // b, a.maximum(0.5)), langctx="clang")(a, b)[0].tolist() == [3, -4]
    assert strict(lambda a: thunder.torch.cumprod(thunder.torch.abs(a), 0))(a).tolist() == [7, 49]


class WrongCosine(FusionExecutor):
    """Fuses pointwise primitives, and takes a cosine for a sine."""

    def can_fuse(self, line):
        return "pointwise" in line.tags

    def compile_region(self, region):
        lines = [line.replace(sym=thunder.prims.sin) if line.sym.name == "cos" else line for line in region.primitives]
        return imperative_callable(Trace().with_body(lines, region.outputs, args=region.inputs))


def chain(x):
    for function in (torch.exp, torch.tanh, torch.cos, torch.sin, torch.cos):
        x = function(x).cumsum(0) / 4
    return x


def test_bisect_names_the_first_wrong_fusion_and_reproduces_it(tmp_path):
    executor, script = thunder.extend.register_executor(WrongCosine("wrong")), tmp_path / "repro.py"
    try:
        culprit = thunder.bisect(thunder.jit(chain, executors=[executor]), torch.rand(4), script=script)
        assert (culprit.executor, culprit.number) == ("wrong", 3)
        assert "cos" in [line.sym.name for line in culprit.fusion.subsymbols]
        with pytest.raises(AssertionError, match="not close"):
            runpy.run_path(str(script))
    finally:
        thunder.extend.deregister_executor(executor)
    assert thunder.bisect(chain, torch.rand(4), script=script) is None


def test_check_executor_notices_wrong_values_and_idleness():
    check_executor("cpu", chain, leaf(4))
    with pytest.raises(AssertionError, match="not close"):
        check_executor(WrongCosine("wrong"), chain, torch.rand(4))
    with pytest.raises(AssertionError, match="claimed no line"):
        check_executor(WrongCosine("wrong"), torch.linalg.inv, torch.eye(2))


def test_explain_shows_a_decline_when_a_fuser_takes_the_line():
    executor = OperatorExecutor("picky")
    operator = executor.register_operator("picky_sin", like="torch.sin", fn=torch.sin)
    executor.register_implementation("torch.sin", operator, checker=lambda x: thunder.Decline("it wants a matrix"))

    def program(x):
        y = (x * 2).sin()
        return y + 1

    jitted = strict(program, executors=[executor, "cpu"])
    jitted(torch.randn(64))
    explanation = thunder.explain(jitted)
    (fusion,) = explanation.forward
    reason = f"it wants a matrix (sin at test_inspection.py:{program.__code__.co_firstlineno + 1})"
    assert (fusion.executor, fusion.declined) == ("cpu", {"picky": reason})
    assert f"not picky: {reason}" in str(explanation)
