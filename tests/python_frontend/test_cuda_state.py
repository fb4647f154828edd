"""What an entry guards of CUDA's state. With no device, that state is pretended."""

import pytest
import torch
from support import strict

import thunder
from thunder_python_frontend import private


@pytest.fixture
def cuda(monkeypatch):
    state = {"device": 0, "capturing": False}
    monkeypatch.setattr(torch.cuda, "is_initialized", lambda: True)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 2)
    monkeypatch.setattr(torch.cuda, "is_current_stream_capturing", lambda: state["capturing"])
    monkeypatch.setattr(private, "current_cuda_device", lambda: state["device"])
    return state


def test_each_current_device_has_an_entry(cuda):
    jitted = strict(lambda x: x + 1)
    for device in (0, 1, 0, 1):
        cuda["device"] = device
        jitted(torch.ones(2))
    assert (thunder.cache_misses(jitted), thunder.cache_hits(jitted)) == (2, 2)


def test_nothing_is_traced_during_the_callers_capture(cuda):
    jitted = thunder.jit(lambda x: x.add_(1))
    compiled, other = torch.zeros(2), torch.zeros(3)
    jitted(compiled)
    cuda["capturing"] = True
    jitted(other)
    assert "while a CUDA graph is being captured" in str(thunder.explain(jitted))
    assert thunder.last_traces(jitted) == []
    jitted(compiled)
    assert thunder.last_traces(jitted)
    cuda["capturing"] = False
    jitted(other)
    assert thunder.last_traces(jitted)
    assert (compiled.tolist(), other.tolist()) == ([2, 2], [2, 2, 2])


@pytest.mark.gpu
def test_a_tensor_is_made_on_the_current_device():
    if torch.cuda.device_count() < 2:
        pytest.skip("needs two CUDA devices")
    jitted = strict(lambda: torch.ones(3, device="cuda") * 2)
    for index in (0, 1, 0):
        with torch.cuda.device(index):
            assert jitted().device.index == index


@pytest.mark.gpu
def test_a_miss_during_the_callers_capture_records_each_operator_once():
    jitted, x, graph = thunder.jit(lambda x: x.add_(1)), torch.zeros(4, device="cuda"), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        jitted(x)
    graph.replay()
    assert x.tolist() == [1] * 4
