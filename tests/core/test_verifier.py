"""The verifier catches a transform that breaks a stage's promises, and the last trace is what runs."""

import pytest
import torch
from support import leaf, names, strict

import thunder
from thunder_core import InvalidTrace, get_grad, transform


def program(x):
    return x.sin().cos()


def changes_a_proxy(trace):
    trace.body[0].output.dtype = torch.float64
    return trace


def changes_the_lines(trace):
    trace.bound_symbols.insert(1, trace.body[0])
    return trace


def repeats_a_line(trace):
    return trace.with_body([trace.body[0], *trace.body])


def mistakes_a_type(trace):
    first, second = trace.body
    return trace.with_body([first, second.swap({first.output.name: first.output.replace(dtype=torch.int64)})])


def loses_a_result(trace):
    first, second = trace.body
    return trace.with_body([first.replace(subsymbols=second.subsymbols), second])


def leaves_a_rule(trace):
    with trace.recording() as lines:
        get_grad(trace.args[0])
    return trace.with_body([*lines, *trace.body])


def adds_an_unclaimed_line(trace):
    with trace.recording() as lines:
        trace.args[0].exp()
    return trace.with_body([*lines, *trace.body])


@pytest.mark.parametrize(
    ("function", "stage", "message"),
    [
        (changes_a_proxy, "additional", "changed the trace that it was given.*float64"),
        (changes_the_lines, "additional", "changed the trace that it was given"),
        (repeats_a_line, "additional", r"sets t\d+ again"),
        (mistakes_a_type, "additional", "which it is not"),
        (loses_a_result, "additional", "does not set"),
        (leaves_a_rule, "passes", "left over from a grad rule"),
        (adds_an_unclaimed_line, "finishing", "no executor runs"),
    ],
)
def test_a_broken_promise_names_the_transform(function, stage, message, monkeypatch):
    monkeypatch.setenv("THUNDER_VERIFY", "1")
    with pytest.raises(InvalidTrace, match=f"{function.__name__}.*{message}"):
        strict(program, transforms=[transform(stage=stage, position="last")(function)])(torch.ones(3))


def test_the_printed_function_has_grad_mode_autocast_and_the_autograd_nodes():
    x, weight = leaf(4, 4), leaf(4, 4)
    jitted = strict(lambda x, weight: (x @ weight).sin())
    with torch.autocast("cpu"):
        expected = torch.autograd.grad(jitted(x, weight).sum(), weight)
        trace = thunder.last_traces(jitted)[-1]
        result = trace.python_callable()(x, weight)
        assert torch.is_autocast_enabled("cpu") and torch.is_grad_enabled()
    assert torch.equal(torch.autograd.grad(result.sum(), weight)[0], expected[0])
    for line in ("torch.set_autocast_enabled('cpu', False)", "torch.set_grad_enabled(False)", "= attach_node("):
        assert line in trace.python()
    assert thunder.compile_stats(jitted).last_entry.computation.definition.source.count("attach_node") == 1


def test_the_journal_is_a_parameter_of_the_printed_function():
    jitted = strict(lambda x: x if torch.rand(()) < 2 else -x)
    jitted(torch.ones(2))
    source = thunder.last_traces(jitted)[-1].python()
    assert "*, journal=None):" in source and "with recording(journal):" in source


@pytest.mark.parametrize("takes_imperative", [False, True])
def test_a_pass_sees_an_imperative_trace_only_if_it_asks(takes_imperative):
    seen = []

    def look(trace, compilation):
        seen.append((names(trace), compilation.executors[-1].name))
        return trace

    x = torch.ones(4)
    looking = transform(stage="passes", takes_imperative=takes_imperative)(look)
    jitted = strict(lambda a, b: a.add_(1) * b, transforms=[looking])
    assert jitted(x, x[:]).tolist() == [4.0] * 4 and thunder.last_traces(jitted)[-1].is_imperative
    assert [(lines[-2:], last) for lines, last in seen] == [(["add_", "mul"], "python")] * takes_imperative


def test_compiling_at_run_time_goes_through_the_compilation():
    jitted = strict(program)
    result = jitted(leaf(3))
    seconds = thunder.compile_stats(jitted).last_lowered.compilation.seconds
    assert "backward" not in seconds
    result.sum().backward()
    assert seconds["backward"] > 0
