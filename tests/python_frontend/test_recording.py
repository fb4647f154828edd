"""Tracing leaves the caller's tensors and generators alone, and computes only what Python asks for."""

import pytest
import torch
import torch.nn.functional as F

from thunder_python_frontend.private import has_saved_tensor_hooks, is_in_checkpoint
from thunder_python_frontend.recording.recorder import Recorder
from thunder_torch_ops import private
from thunder_torch_ops.dispatch.overlay import BLOCK, Geometry, Overlay


def traced(program, *tensors):
    with Recorder() as recorder:
        for tensor in tensors:
            recorder.add_input(tensor, "x")
        return program(lambda function, *args, **kwargs: recorder.call(function, args, kwargs), *tensors)


@pytest.mark.parametrize("rows", [4, 4000])
def test_a_write_is_seen_by_the_trace_and_never_made(rows):
    def program(call, table, index):
        call(torch.Tensor.add_, call(torch.Tensor.__getitem__, table, 1), 2)
        call(torch.Tensor.index_fill_, table, 0, index, 5)
        total = call(torch.Tensor.item, call(torch.sum, table))
        assert not table.numpy().any()
        return total.value

    table = torch.zeros(rows, 16)
    assert traced(program, table, torch.tensor([3])) == 7 * 16
    assert table._version == 0


def test_the_trace_sees_the_numbers_that_the_call_will_draw():
    def program(call):
        call(torch.randn, 5)
        number = call(torch.Tensor.item, call(torch.rand, ()))
        assert torch.equal(torch.get_rng_state(), state)
        return number.value

    state = torch.get_rng_state()
    assert traced(program) == (torch.randn(5), torch.rand(()))[1].item()


def test_an_operator_runs_once_for_equal_arguments_and_small():
    def program(call, x, weight):
        for _ in range(20):
            x = call(torch.tanh, call(F.linear, x, weight))

    def watch(operator, args, kwargs):
        if private.base_name(operator) in ("mm", "tanh"):
            sizes.append(args[0].numel())
        return operator(*args, **kwargs)

    sizes, x = [], torch.ones(512, 512)
    with private.AtenWatcher(watch):
        traced(program, x, x.clone())
    assert len(sizes) == 2 and max(sizes) < 200


def test_a_tensor_too_large_for_memory_can_be_traced():
    def program(call, x):
        return call(torch.sum, call(torch.sub, call(torch.unsqueeze, x, 1), x), 1).shape

    assert traced(program, torch.ones(1 << 21)) == (1 << 21,)


@pytest.mark.parametrize("view", [lambda x: x[5], lambda x: x[:, 7], lambda x: x.T[3:900:5, 2:], lambda x: x[-1, -1]])
def test_an_overlay_holds_what_was_fetched(view):
    original = torch.arange(100 * (BLOCK // 4 + 3.0)).view(100, -1)
    overlay, geometry = Overlay(original.untyped_storage()), Geometry.of(view(original))
    overlay.fetch(geometry)
    copy = geometry.on(overlay.storage)
    assert torch.equal(copy, view(original))
    copy.fill_(-1)
    overlay.fetch(geometry)
    assert (copy == -1).all() and (original >= 0).all()


def test_hooks_on_saved_tensors_are_seen():
    with torch.autograd.graph.save_on_cpu():
        assert has_saved_tensor_hooks() and not is_in_checkpoint()
    assert not has_saved_tensor_hooks()
