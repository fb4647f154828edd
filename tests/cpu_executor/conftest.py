import pytest
import torch

from thunder_cpu import processor


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


@pytest.fixture
def fresh_kernels(monkeypatch):
    """Compile anew, though an equal region may be alive somewhere."""
    monkeypatch.setattr("thunder_loops.structure_of", lambda region: object())


@pytest.fixture
def guard_zones(monkeypatch, fresh_kernels):
    monkeypatch.setenv("THUNDER_CPU_GUARD_ZONES", "1")


@pytest.fixture(params=[bits for bits in (128, 256, 512) if bits <= 8 * processor.host().vector_bytes])
def each_width(request, monkeypatch, fresh_kernels):
    monkeypatch.setenv("THUNDER_CPU_VECTOR_BITS", str(request.param))
    processor.host.cache_clear()
    yield
    processor.host.cache_clear()
