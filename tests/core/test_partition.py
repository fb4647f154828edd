from unittest import mock

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from support import assert_like_eager, names

import thunder
from thunder_core import FUEL_LEVEL, Decline, FallbackWarning, FusionExecutor, Trace
from thunder_core.pipeline.eager import imperative_callable


class Interpreter(FusionExecutor):
    """Fuses all but `cos` and products, and runs a region's primitives in PyTorch."""

    def __init__(self):
        super().__init__("interpreter")
        self.regions = []

    def can_fuse(self, line):
        return Decline("no cosines") if line.sym.name == "cos" else line.sym.name not in ("matmul", "overlaps")

    def compile_region(self, region):
        self.regions.append(region)
        return imperative_callable(Trace().with_body(region.primitives, region.outputs, args=region.inputs))


def regions_of(program, *args, **options):
    executor = Interpreter()
    assert_like_eager(program, *args, executors=[executor], **options)
    return [[line.sym.name for line in region.lines] for region in executor.regions]


X = torch.linspace(-1, 1, 9).view(3, 3)


def test_a_region_never_surrounds_an_unfused_line():
    def program(x):
        y = x.sin()
        return y + y.cos()

    assert regions_of(program, X) == [["sin"], ["add"]]


def test_independent_lines_fuse_across_unrelated_ones():
    def program(a, b):
        return a + b, a.cos(), a - b

    assert regions_of(program, X, X.T) == [["add", "sub"]]
    assert regions_of(program, X, X.T, fusion_type="consecutive") == [["add"], ["sub"]]


def test_work_on_arguments_waits_for_its_reader():
    def program(x, w):
        doubled = w * 2
        return x.exp().cos() + doubled

    assert regions_of(program, X, X.T) == [["exp"], ["mul", "add"]]


def test_views_and_copies_alone_make_no_region():
    assert regions_of(lambda x: x.T.contiguous().view(-1), X) == []


def test_a_view_that_leaves_a_region_is_not_copied():
    jitted = thunder.jit(lambda x: x.exp().T.cos(), executors=[Interpreter()])
    jitted(X)
    assert names(thunder.last_traces(jitted)[-1]) == ["interpreter_fusion_0", "permute", "cos"]


def test_fuel_limits_fusions():
    executor = Interpreter()
    executor.set_fuel(1)
    assert_like_eager(lambda x: x.sin().cos().exp(), X, executors=[executor])
    assert len(executor.regions) == 1
    assert not executor.get_fuel()
    executor.set_fuel(FUEL_LEVEL.UNLIMITED)
    assert executor.get_fuel(10**9)


def test_a_failing_executor_hands_over_with_one_warning():
    class Broken(Interpreter):
        def compile_region(self, region):
            raise ValueError("no kernel")

    def program(x):
        return x.sin().cos().exp()

    with pytest.warns(FallbackWarning, match="no kernel") as caught:
        torch.testing.assert_close(thunder.jit(program, executors=[Broken()])(X), program(X))
    assert len(caught) == 1
    with pytest.raises(thunder.FallbackError, match="no kernel"):
        thunder.jit(program, executors=[Broken()], fallback="error")(X)


STEPS = [
    lambda a, b: a + b,
    lambda a, b: a.cos(),
    lambda a, b: (a @ b).tanh(),
    lambda a, b: a.T,
    lambda a, b: a.mul_(0.5),
    lambda a, b: a.copy_(b.sin()),
    lambda a, b: a.flip(0) - b.sum(0),
    lambda a, b: a[0].add_(b[:, 1].cos()).expand(3, 3) + 0,
    lambda a, b: a.index_add_(0, torch.arange(3), b * 0.5),
]


@settings(max_examples=120, derandomize=True, deadline=None)
@given(st.lists(st.tuples(st.sampled_from(STEPS), st.integers(0, 20), st.integers(0, 20)), min_size=1, max_size=10))
def test_random_programs_with_views_and_writes(steps):
    def program(*values):
        values = list(values)
        for step, first, second in steps:
            values.append(step(values[first % len(values)], values[second % len(values)]))
        return values[-3:]

    with mock.patch("thunder_core.fusion.recompute.SMALLEST", 0):  # so that these small tensors are repeated too
        regions_of(program, X, X.exp(), tolerance=1e-5)


def test_a_later_region_repeats_what_is_cheaper_than_passing_it():
    def program(x, scale):
        scaled = x * scale
        return (scaled + 1).cos() * scaled + x

    x = torch.randn(128, 256)
    assert regions_of(program, x, torch.randn(256)) == [["mul", "add"], ["mul", "mul", "add"]]
    assert regions_of(lambda x, y: program(x, y * 2), x, x + 1)[1] == ["mul", "mul", "mul", "add"]
    assert regions_of(lambda x, y, z: program(x, y * z), x, x + 1, x + 2)[1] == ["mul", "add"]
    assert regions_of(program, x[:2], torch.randn(256))[1] == ["mul", "add"]  # it stays in cache


def test_a_line_is_not_repeated_after_its_argument_is_overwritten():
    def program(x):
        doubled = x * 2
        x.add_(1)
        return (doubled + x).cos() * doubled

    assert_like_eager(program, torch.randn(128, 256))
