"""An executor that lowers, builds and loads."""

import threading

import pytest
import torch

import thunder
from thunder_core import FusionSpec, KernelExecutor, KernelSpec
from thunder_core.testing import claimed_lines


class Unary(KernelExecutor):
    """Its kernels are the names of a chain of PyTorch's functions."""

    def __init__(self, while_building=lambda: None):
        super().__init__("unary")
        self.built, self.while_building = [], while_building

    def can_fuse(self, line):
        return line.sym.name in ("sin", "cos", "exp")

    def lower(self, region):
        return FusionSpec((KernelSpec(" ".join(line.sym.name for line in region.primitives)),))

    def build(self, kernel):
        self.while_building()
        self.built.append(kernel.source)
        return kernel.source.encode()

    def load(self, spec, binaries, region):
        def fusion(x):
            for name in binaries[0].decode().split():
                x = getattr(torch, name)(x)
            return (x,)

        return fusion


def program(x):
    return ((x.sin().cos() * 2).exp() * 3).sin().cos()


def run(executor, **options):
    jitted, x = thunder.jit(program, executors=[executor], **{"fallback": "error", **options}), torch.randn(5)
    torch.testing.assert_close(jitted(x), program(x))
    return len(claimed_lines(jitted, "unary"))


@pytest.fixture(autouse=True)
def empty_store(tmp_path, monkeypatch):
    monkeypatch.setenv("THUNDER_CACHE_DIR", str(tmp_path))


def test_equal_kernels_are_built_once_and_then_come_from_the_disk():
    first, second = Unary(), Unary()
    assert (run(first), sorted(first.built)) == (3, ["exp", "sin cos"])
    assert (run(second), second.built) == (3, [])


def test_the_regions_of_a_trace_are_built_at_the_same_time(monkeypatch):
    monkeypatch.setattr("thunder_core.executors.kernels._thread_count", lambda: 2)
    both = threading.Barrier(2)
    assert run(Unary(lambda: both.wait(60))) == 3


def test_a_failed_build_goes_to_the_next_executor_and_is_not_stored():
    with pytest.warns(thunder.FallbackWarning, match="unary failed to compile a region .ZeroDivisionError"):
        assert run(Unary(lambda: 1 / 0), fallback="eager") == 0
    assert run(Unary()) == 3
