import pytest
import torch
from support import leaf, names, strict

import thunder
from thunder import prims
from thunder.core.trace import TraceCtx, from_trace, is_tracing, tracectx
from thunder_core import PluginWarning, TensorProxy, transform
from thunder_core.pipeline.transforms import schedule


def mlp(hidden, weight):
    up = torch.nn.functional.linear(hidden, weight)
    return up * up.sigmoid()


def test_a_trace_has_the_users_names_and_lines():
    jitted = strict(mlp)
    jitted(torch.randn(40, 3), torch.randn(50, 3))
    first, last = (thunder.last_traces(jitted)[index] for index in (0, -1))
    assert [line.sym.name for line in first.bound_symbols[:2]] == ["unpack_trivial"] * 2
    assert first.bound_symbols[-1].sym.id == prims.PrimIDs.RETURN
    assert "def mlp(hidden, weight):" in first.python()
    assert "  up = torch.nn.functional.linear(hidden, weight)\n" in last.python()  # the source line, in a comment
    assert last.python().startswith("# Made by: free_dead_tensors")


def test_every_stage_runs_and_prints_the_same_each_time():
    args = torch.randn(4, 3), torch.randn(5, 3)
    texts = []
    for _ in range(2):
        jitted = strict(mlp)
        jitted(*args)
        texts.append([trace.python() for trace in thunder.last_traces(jitted)])
    assert texts[0] == texts[1]
    for trace in thunder.last_traces(jitted):
        torch.testing.assert_close(trace.python_callable()(*args), mlp(*args))


def test_an_unclaimed_trace_can_be_jitted_again():
    args = leaf(4, 3), leaf(5, 3)
    again = strict(thunder.trace()(mlp, *args).python_callable())
    torch.testing.assert_close(again(*args), mlp(*args))
    assert names(thunder.last_traces(again)[0]) == ["linear", "sigmoid", "mul"]


def test_a_trace_can_be_written_by_hand():
    trace = TraceCtx()
    with tracectx(trace):
        assert is_tracing()
        a = TensorProxy("a", shape=(2,), dtype=torch.float32, device="cpu")
        trace.args = (a,)
        prims.python_return(torch.sin(a) + 1)
    assert not is_tracing()
    assert from_trace(trace).bound_symbols == []
    run = thunder.common.transform_for_execution(trace, [])[-1].python_callable()
    torch.testing.assert_close(run(torch.zeros(2)), torch.ones(2))


def test_a_patch_of_torch_does_not_reach_a_compiled_program(monkeypatch):
    jitted = strict(lambda x: x + 1, executors=())
    jitted(torch.ones(2))
    monkeypatch.setattr(torch, "add", lambda *args: None)
    assert jitted(torch.ones(2)).tolist() == [2, 2]


@pytest.mark.parametrize("key", ["a'b", 'a"b', "new\nline", "lambda", "torch", "größe", "", "0", "x); import os; ("])
def test_names_are_data(key):
    module = torch.nn.Module()
    module._parameters[key] = torch.nn.Parameter(torch.ones(2))
    jitted = strict(lambda batch: {key: batch[key] * module._parameters[key]})
    assert jitted({key: torch.full((2,), 3.0)})[key].tolist() == [3, 3]
    for trace in (*thunder.last_traces(jitted), *thunder.last_backward_traces(jitted)):
        compile(trace.python(), "trace", "exec")


def named(name, **order):
    def function(trace):
        return trace

    function.__name__ = name
    return "passes", transform(stage="passes", **order)(function)


def test_transforms_are_ordered_by_their_constraints():
    members = [named("c", after=["b", "absent"]), named("b"), named("a", before=["b"])]
    with pytest.warns(PluginWarning, match="c is ordered against 'absent', which is not in the stage"):
        assert [member.name for member in schedule(members)["passes"]] == ["a", "b", "c"]


def test_a_position_orders_transforms_that_do_not_know_each_other():
    members = [named("z", position="last"), named("m"), named("a", position="first"), named("l", before=["m"])]
    assert [member.name for member in schedule(members)["passes"]] == ["a", "l", "m", "z"]


def test_a_cycle_of_transforms_names_its_members():
    with pytest.raises(ValueError, match=r"(first -> second|second -> first)"):
        schedule([named("first", after=["second"]), named("second", after=["first"]), named("other")])


def test_a_transform_that_breaks_a_trace_is_named():
    def careless(trace):
        return trace.with_body(trace.body[1:])

    with pytest.raises(RuntimeError, match=r"made by careless.*not set"):
        strict(mlp, transforms=[careless])(torch.randn(4, 3), torch.randn(5, 3))


def test_the_three_kinds_of_transform_see_their_stages():
    seen = {}

    class Early(thunder.core.transforms.EarlyTransform):
        def transform_traces(self, prologue, computation, epilogue, *, executors_list):
            seen["early"] = prologue.name, names(computation)
            return prologue, computation, epilogue

    class Swap(thunder.core.transforms.AdditionalTransform):
        def transform_trace(self, trace, *, executors_list):
            swapped = (
                trace.rewrite(line, thunder.torch.cos) if line.sym.name == "sin" else [line] for line in trace.body
            )
            return trace.with_body(line for lines in swapped for line in lines)

    class Late(thunder.core.transforms.PostOptimizationTransform):
        def transform_trace(self, trace, *, executors_list):
            seen[trace.name] = all(line.sym.executor for line in trace.body if line.flat_proxy_outs)
            return trace

    transforms = {"early_transforms": [Early()], "transforms": [Swap()], "post_optimization_transforms": [Late()]}
    jitted, x = strict(lambda x: x.sin(), **transforms), leaf(3)
    jitted(x).sum().backward()
    torch.testing.assert_close(x.grad, -x.detach().sin())
    assert seen.pop("early")[1] == ["sin"]
    assert len(seen) == 2 and all(seen.values())
    assert len(thunder.list_transforms(jitted)) == 3


def test_a_shape_error_has_eagers_type_and_the_users_line():
    with pytest.raises(RuntimeError, match="shapes cannot be multiplied") as caught:
        strict(mlp)(torch.randn(4, 3), torch.randn(5, 2))
    assert "up = torch.nn.functional.linear" in str(caught.traceback[-1].statement)


def test_a_traced_call_keeps_its_signature():
    def program(unused, pair, scale, *, named):
        return pair[1] * scale - pair[0]["x"] + named

    def arguments():
        return torch.randn(2), [{"x": torch.randn(2)}, torch.randn(2)], 3

    trace = thunder.trace()(program, *arguments(), named=torch.randn(2))
    assert [line.sym.name for line in trace.bound_symbols].count("unpack_trivial") == 4
    args, named = arguments(), torch.randn(2)
    for again in (trace.python_callable(), strict(trace.python_callable())):
        torch.testing.assert_close(again(*args, named=named), program(*args, named=named))


def test_primitives_take_numbers():
    prims = thunder.prims
    program = strict(lambda a, b: (prims.div(a, b), prims.add(a, 0.1), prims.convert_element_type(2.5, int)))
    assert program(-7, 2) == (-3, -7 + 0.1, 2)


def test_a_jitted_function_knows_that_it_is_traced():
    assert strict(lambda: thunder.core.trace.is_tracing())() and not thunder.core.trace.is_tracing()
