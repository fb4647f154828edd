import pytest
import torch
import torch.nn.functional as F
from support import assert_like_eager, leaf, names, strict

import thunder
from thunder_core import Tag


def last_trace(program, *args, **options):
    return thunder.last_traces(assert_like_eager(program, *args, executors=(), **options))[-1]


def test_dead_and_repeated_lines_go():
    def program(x):
        x.cos()
        return x.sin() * x.sin()

    assert names(last_trace(program, torch.randn(3))) == ["sin", "mul"]


def test_equal_numbers_of_other_types_do_not_merge():
    last_trace(lambda x: ((x + 1) * 2, (x + 1.0) * 2, 1 / (x * 0.0), 1 / (x * -0.0)), torch.arange(1, 4))


def test_an_unused_line_still_raises():
    def program(x, index):
        x[index]
        return x + 1

    jitted = strict(program)
    jitted(torch.ones(3), torch.tensor([1]))
    with pytest.raises(IndexError):
        jitted(torch.ones(3), torch.tensor([3]))


def test_a_tensor_is_freed_after_its_last_use():
    trace = last_trace(lambda x: x.sin().cos().exp().tanh(), torch.randn(3))
    assert [line.sym.name for line in trace.body] == ["sin", "cos", "del", "exp", "del", "tanh"]


def test_functionalized_code_writes_only_at_its_end():
    def program(x):
        y = x.cos()
        y[0].add_(1)
        x.mul_(y)
        return x.sum()

    jitted = assert_like_eager(program, torch.randn(2, 3))
    trace = next(trace for trace in thunder.last_traces(jitted) if trace.provenance == "functionalize")
    assert [Tag.WRITE in line.tags for line in trace.body].index(True) == len(trace.body) - 1


@pytest.mark.parametrize("executors", [(), None])
@pytest.mark.parametrize("update", ["index_copy_", "slice", "index_put_"])
def test_a_cache_is_updated_in_place(update, executors):
    def program(cache, position, value):
        if update == "slice":
            cache[:, 5:6] = value
        elif update == "index_copy_":
            cache.index_copy_(1, position, value)
        else:
            cache[:, position] = value
        return (cache * 2).sum(1)

    jitted = assert_like_eager(program, torch.randn(2, 64), torch.tensor([5]), torch.randn(2, 1), executors=executors)
    trace = next(trace for trace in thunder.last_traces(jitted) if trace.provenance == "reinplace")
    assert not {"index_copy", "index_put", "slice_scatter"} & {
        leaf.sym.name for line in trace.body for leaf in line.leaves()
    }


def test_an_update_stays_a_copy_while_the_old_value_is_read():
    def program(x, index):
        y = x.exp()
        return y.index_add(0, index, x) + y

    assert "index_add" in names(last_trace(program, torch.randn(3), torch.tensor([0, 0, 1])))


def test_writes_before_an_exception_are_kept():
    def program(counter, table, index):
        counter.add_(1)
        return table[index] * 2

    jitted, counter = strict(program), torch.zeros(2)
    jitted(counter, torch.ones(3), torch.tensor([0]))
    with pytest.raises(IndexError):
        jitted(counter, torch.ones(3), torch.tensor([7]))
    assert counter.tolist() == [2, 2]


def test_overwriting_a_tensor_keeps_its_place_in_the_graph():
    assert_like_eager(lambda x: (x * 2).zero_() + (x * 3).copy_(torch.ones(3)), leaf(3))


def test_a_change_of_an_arguments_shape_is_replayed():
    assert_like_eager(lambda x: x.t_().unsqueeze_(0) + 1, torch.randn(2, 3))


def test_casts_that_change_no_value_collapse():
    assert names(last_trace(lambda x: x.float().double().half().sin(), torch.randn(3).half())) == ["sin"]


def test_a_narrowing_cast_keeps_its_rounding_unless_told_otherwise():
    def program(x):
        return x.half().float() + 0

    x = torch.tensor([2049.0])
    assert strict(program)(x).item() == 2048
    assert strict(program, lossy_casts=True)(x).item() == 2049


def test_dropout_fuses_and_is_seedable():
    jitted, x = strict(lambda x: F.dropout(x.exp(), 0.25) + 0), torch.zeros(40_000)
    torch.manual_seed(1)
    first, second = jitted(x), jitted(x)
    torch.manual_seed(1)
    assert torch.equal(jitted(x), first) and not torch.equal(first, second)
    assert names(thunder.last_traces(jitted)[-1]) == ["philox_seed", "cpu_fusion_0"]
    assert first.unique().tolist() == pytest.approx([0, 4 / 3])
    assert (first == 0).float().mean().item() == pytest.approx(0.25, abs=0.01)


def test_fused_normal_numbers_are_normal():
    samples = strict(lambda x: x + torch.randn_like(x))(torch.zeros(100_000))
    moments = [samples.pow(power).mean().item() for power in (1, 2, 4)]
    assert moments == pytest.approx([0, 1, 3], abs=0.08)


def test_philox_is_the_published_generator_in_every_executor():
    def draw(seed):
        return thunder.prims.uniform_philox((1000,), seed) + 0

    # Random123's known answer for a counter and a key of zeros starts with 0x6627e8d5.
    assert strict(draw, executors=())(torch.tensor(0))[0].item() == 0x6627E8 / 2**24
    seed = torch.tensor(-(2**62) - 12345)
    assert torch.equal(strict(draw, executors=["cpu"])(seed), strict(draw, executors=())(seed))
