"""The shape of plans: how often memory is crossed. The CPU executor's tests check what they compute."""

import torch
import torch.nn.functional as F
from torch import randn

import thunder
from thunder_core import Decline, FusionExecutor
from thunder_cpu.target import CPU
from thunder_loops import Nest, can_lower, plan_region, structure_of


class Recorder(FusionExecutor):
    """Looks at regions, and leaves them to the next executor."""

    def __init__(self):
        super().__init__("recorder")
        self.regions = []

    def can_fuse(self, line):
        return can_lower(line)

    def compile_region(self, region):
        self.regions.append(region)
        return Decline("it only looks")


def region_of(program, *arguments):
    recorder = Recorder()
    thunder.jit(program, executors=[recorder], fallback="error")(*arguments)
    (region,) = recorder.regions
    return region


def plan_of(program, *arguments):
    return plan_region(region_of(program, *arguments), target=CPU)


def loops_of(plan):
    return [loop for part in plan.parts if isinstance(part, Nest) for loop in part.loops]


def count(plan, op):
    return sum(instruction.op == op for loop in loops_of(plan) for instruction in loop.instructions)


def temporaries(plan):
    return [buffer for buffer in plan.buffers if buffer.is_temporary]


def test_pointwise_work_on_dense_tensors_is_one_flat_loop():
    plan = plan_of(lambda a, b: (a.sin() + b, a.sin() - b), randn(4, 5, 6), randn(4, 5, 6))
    assert [loop.extents for loop in loops_of(plan)] == [(120,)]
    assert count(plan, "sin") == 1


def test_a_plan_prints_as_python():
    assert str(plan_of(lambda x, bias: (x + bias).sum(1), randn(7, 9), randn(9))) == (
        "for i0, i1 in grid(7, 9):\n"
        "    v0 = a0[9*i0 + i1]\n"
        "    v1 = a1[i1]\n"
        "    v2 = add(v0, v1)\n"
        "    out0[i0] = sum(v2)"
    )


def test_softmax_takes_turns_on_each_row_and_computes_exp_once():
    plan = plan_of(lambda x: x.softmax(-1), randn(6, 10, 50))
    assert [part.rows for part in plan.parts] == [(60,)]
    assert count(plan, "exp") == 1


def test_what_needs_a_column_sum_waits_for_all_rows():
    plan = plan_of(lambda x: x - x.sum(0), randn(100, 50))
    assert [[loop.extents for loop in part.loops] for part in plan.parts] == [[(100, 50)], [(100, 50)]]


def test_row_sums_and_column_sums_share_a_pass():
    (loop,) = loops_of(plan_of(lambda x: (x.exp().sum(0), x.exp().sum(1)), randn(100, 50)))
    assert [store.access.strides for store in loop.stores] == [(0, 1), (1, 0)]


def test_reading_through_cat_cuts_the_loop_and_stores_nothing():
    plan = plan_of(lambda x: x + torch.cat([-x[:, 8:], x[:, :8]], 1), randn(10, 16))
    assert ([loop.extents for loop in loops_of(plan)], temporaries(plan)) == ([(10, 8)], [])


def test_reading_through_pad_stores_nothing():
    assert temporaries(plan_of(lambda x: F.pad(x, (1, 0))[:, :-1] - x, randn(10, 16))) == []


def test_reading_through_reshape_factors_an_axis():
    plan = plan_of(lambda x, y: x.T.flatten() + y, randn(6, 10), randn(60))
    assert ([loop.extents for loop in loops_of(plan)], temporaries(plan)) == ([(10, 6)], [])


def test_a_costly_value_is_computed_before_it_is_broadcast():
    plan = plan_of(lambda x, scale: x * scale.exp(), randn(100, 50), randn(50))
    assert [loop.extents for loop in loops_of(plan) if any(i.op == "exp" for i in loop.instructions)] == [(50,)]


def test_a_short_last_axis_is_unrolled_and_packed():
    plan = plan_of(lambda x: (x[None] - x[:, None]).square().sum(-1), randn(50, 3))
    assert {access.strides[-1] for access in loops_of(plan)[-1].reads} == {0, 1}


def test_writes_at_the_same_index_need_no_temporary():
    def swap(a, b):
        total = a + b
        b.copy_(a * 2)
        a.copy_(total)

    plan = plan_of(swap, randn(50), randn(50))
    assert (len(loops_of(plan)), temporaries(plan)) == (1, [])


def test_a_write_waits_for_reads_at_other_indices():
    plan = plan_of(lambda x: x.copy_(x.flip(0) + 1) is None, randn(50))
    assert (len(plan.parts), len(temporaries(plan))) == (2, 1)


def test_a_product_reads_repeated_heads_where_they_lie():
    plan = plan_of(lambda q, k: q @ k.repeat_interleave(3, 0).mT, randn(6, 2, 8), randn(2, 50, 8))
    assert ([part.extents for part in plan.parts], temporaries(plan)) == ([(2, 3, 2, 50, 8)], [])


def test_a_long_chain_needs_no_deep_recursion():
    def chain(x):
        for _ in range(600):
            x = x.sin() + 1
        return x

    assert count(plan_of(chain, randn(9)), "sin") == 600


def test_structure_ignores_names_and_nothing_else():
    first, renamed, other_number, other_shape = (
        structure_of(region_of(program, randn(size)))
        for program, size in (
            (lambda a: a.sin() * 0.0, 5),
            (lambda b: b.sin() * 0.0, 5),
            (lambda a: a.sin() * -0.0, 5),
            (lambda a: a.sin() * 0.0, 6),
        )
    )
    assert first == renamed
    assert len({first, other_number, other_shape}) == 3
