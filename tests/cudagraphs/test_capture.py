"""What is asked of PyTorch around a capture. With no device this checks the order of our calls, and nothing of CUDA."""

import contextlib
import gc
import threading
from unittest import mock

import pytest
import torch

from thunder_cudagraphs import device, private
from thunder_cudagraphs.waits import run_noting_waits

CPU = torch.device("cpu")


@pytest.fixture
def log(monkeypatch):
    events = []

    @contextlib.contextmanager
    def graph(graph, pool, **options):
        events.append(f"begin in {pool}" + " in inference mode" * torch.is_inference_mode_enabled())
        try:
            yield
        finally:
            events.append("end")

    for name in ("device", "stream", "current_stream"):
        monkeypatch.setattr(torch.cuda, name, mock.MagicMock())
    monkeypatch.setattr(torch.cuda, "graph", graph)
    monkeypatch.setattr(torch.cuda, "CUDAGraph", lambda: mock.Mock(reset=lambda: events.append("destroy")))
    monkeypatch.setattr(torch.cuda, "graph_pool_handle", lambda: "another pool")
    monkeypatch.setattr(torch.cuda, "is_current_stream_capturing", lambda: False)
    monkeypatch.setattr(device, "_side_stream", lambda where: None)
    monkeypatch.setattr(private, "clear_cublas_workspaces", lambda: events.append("clear"))
    monkeypatch.setattr(private, "stop_allocating_to", lambda pool, where: events.append(f"leave {pool}"))
    return events


def test_only_the_function_runs_in_the_callers_modes(log):
    def modes():
        return torch.is_inference_mode_enabled(), torch.is_grad_enabled(), gc.isenabled()

    with torch.inference_mode():
        assert device.capture(modes, CPU, "pool")[1] == (True, False, False)
    assert log == ["clear", "begin in pool", "end", "clear", "destroy"]
    assert gc.isenabled()


def test_a_graph_that_is_dropped_during_a_capture_is_destroyed_after_it(log):
    held = [device.capture(list, CPU, "pool")[0]]
    log.clear()
    held.append(device.capture(held.clear, CPU, "pool"))
    assert log == ["clear", "begin in pool", "end", "destroy", "clear"]


def test_a_failed_capture_is_left(log):
    with pytest.raises(ZeroDivisionError):
        device.capture(lambda: 1 / 0, CPU, "pool")
    assert log == ["clear", "begin in pool", "end", "leave pool", "begin in another pool", "end", "clear"]
    assert gc.isenabled()


X = torch.arange(4.0)
WAITING = {
    "item": lambda: X[0].item(),
    "nonzero": X.nonzero,
    "a mask": lambda: X[X > 1],
    "a write through a mask": lambda: X.index_put((X > 1,), X[:2]),
    "a copy to another device": lambda: X.to("meta"),
    "repeats": lambda: X.repeat_interleave(X.long()),
}


@pytest.mark.parametrize("function", WAITING.values(), ids=WAITING)
def test_a_wait_is_noted(function):
    assert len(run_noting_waits(function)[1]) == 1


def test_other_operators_and_other_threads_are_not():
    def function():
        thread = threading.Thread(target=X[0].item)
        thread.start()
        thread.join()
        return X[X.long()].double().repeat_interleave(2).sum()

    assert run_noting_waits(function) == (12, [])


@pytest.mark.gpu
def test_pytorch_works_after_a_capture_that_waited():
    x, where = torch.ones(4, device="cuda"), torch.device("cuda", torch.cuda.current_device())
    with pytest.raises(RuntimeError):
        device.capture(lambda: torch.rand_like(x).sum().item(), where, device.new_pool())
    assert torch.rand(3, device="cuda").isfinite().all()
    torch.cuda.empty_cache()
    reserved = torch.cuda.memory_reserved()
    torch.empty(1 << 28, dtype=torch.uint8, device="cuda")
    torch.cuda.empty_cache()
    assert torch.cuda.memory_reserved() == reserved


@pytest.mark.gpu
def test_a_product_keeps_its_workspace_when_another_graph_goes():
    a = torch.randn(32768, 64, dtype=torch.bfloat16, device="cuda")
    want = a.T @ a  # few results and a long sum, for which cuBLAS uses its workspace
    (kept, got), dropped = (device.capture(lambda: a.T @ a, a.device, device.new_pool()) for _ in range(2))
    del dropped
    torch.cuda.empty_cache()
    bystanders = [torch.zeros(1 << 23, device="cuda") for _ in range(8)]
    kept.replay()
    torch.testing.assert_close(got, want)
    assert not any(each.any() for each in bystanders)
