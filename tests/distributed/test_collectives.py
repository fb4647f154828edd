import pytest
import torch
import torch.distributed as dist
from distributed.training import counting, final_lines, lines, two_ranks
from support import strict

import thunder
from thunder.distributed import prims
from thunder.distributed.prims import DistributedReduceOps


def of_rank(rank, seed=0):
    return torch.randn(6, 6, generator=torch.Generator().manual_seed(10 * seed + rank)).T


# Each collective, and what it gives a rank as plain arithmetic on the tensors of all.
COLLECTIVES = {
    "all_reduce": (lambda x, **k: prims.all_reduce(x, DistributedReduceOps.SUM, **k), lambda xs, rank: sum(xs)),
    "all_reduce avg": (lambda x, **k: prims.all_reduce(x, dist.ReduceOp.AVG, **k), lambda xs, rank: sum(xs) / len(xs)),
    "all_gather": (lambda x, **k: prims.all_gather(x, **k), lambda xs, rank: torch.cat(xs)),
    "all_gather dim": (lambda x, **k: prims.all_gather(x, dim=-1, **k), lambda xs, rank: torch.cat(xs, 1)),
    "all_gather 0-d": (lambda x, **k: prims.all_gather(x.sum(), **k), lambda xs, rank: torch.stack(xs).sum((1, 2))),
    "reduce_scatter": (lambda x, **k: prims.reduce_scatter(x, **k), lambda xs, rank: sum(xs).chunk(len(xs))[rank]),
    "reduce_scatter avg": (
        lambda x, **k: prims.reduce_scatter(x, "avg", dim=1, **k),
        lambda xs, rank: sum(xs).chunk(len(xs), 1)[rank] / len(xs),
    ),
    "broadcast": (lambda x, **k: prims.broadcast(x, 1, **k), lambda xs, rank: xs[1] + 0 * xs[0]),
}


@pytest.mark.parametrize("do_async", [pytest.param(False, marks=pytest.mark.sweep), True])
def test_values_and_gradients_compiled_and_not(world, do_async):
    rank = dist.get_rank()
    for name, (collective, formula) in COLLECTIVES.items():

        def program(x, group, collective=collective):
            result = collective(x * 2, group=group, do_async=do_async)
            return (result.wait() if do_async else result).sin() * (group.rank() + 1)

        everyones = [of_rank(other).requires_grad_() for other in range(world)]
        expected = [formula([x * 2 for x in everyones], other).sin() * (other + 1) for other in range(world)]
        grads = torch.autograd.grad(sum(y.sum() for y in expected), everyones, materialize_grads=True)
        jitted = strict(program)
        for function in (program, jitted):
            x = of_rank(rank).requires_grad_()
            y = function(x, dist.group.WORLD)
            y.sum().backward()
            torch.testing.assert_close((y, x.grad, x), (expected[rank], grads[rank], of_rank(rank)), atol=1e-4, rtol=0)
        forward, backward = final_lines(jitted)
        assert forward.index(name.split()[0]) < forward.index("wait")
        assert backward.count("wait") == 1


def calls_of_pytorch(x):
    world, rank = dist.get_world_size(), dist.get_rank()
    total, largest, root = x * 2, x.clone(), x + rank
    dist.all_reduce(total)
    work = dist.all_reduce(largest[:3], op=dist.ReduceOp.MAX, async_op=True)
    dist.broadcast(root, src=1)
    parts = [torch.empty_like(x) for _ in range(world)]
    dist.all_gather(parts, x)
    joined, part, other = x.new_empty(6 * world, 6), x.new_empty(6 // world, 6), torch.empty_like(x)
    dist.all_gather_into_tensor(joined, x)
    dist.reduce_scatter_tensor(part, x)
    dist.reduce_scatter(other, [x + index for index in range(world)])
    work.wait()
    dist.all_reduce(x)
    return total, largest, root, parts, joined, part, other


def test_pytorchs_calls_trace_to_the_primitives(world):
    jitted = strict(calls_of_pytorch)
    for seed in range(2):
        ours, theirs = (of_rank(dist.get_rank(), seed).contiguous() for _ in range(2))
        torch.testing.assert_close((jitted(ours), ours), (calls_of_pytorch(theirs), theirs))
    names = [name for name in lines(thunder.last_traces(jitted)[-1]) if name in prims.__all__ and name != "wait"]
    assert names == ["all_reduce"] * 2 + ["broadcast"] + ["all_gather"] * 2 + ["reduce_scatter"] * 2 + ["all_reduce"]
    assert thunder.cache_misses(jitted) == 1
    assert "dist.all_reduce(total)" in str(thunder.last_traces(jitted)[-1])


@two_ranks
def test_a_collective_in_a_custom_backward(world):
    from torch.distributed.nn.functional import all_reduce

    jitted = strict(lambda x: all_reduce(x.exp()))
    x = of_rank(dist.get_rank()).requires_grad_()
    (jitted(x) * (dist.get_rank() + 1)).sum().backward()
    torch.testing.assert_close(x.grad, 3 * x.exp())
    assert "all_reduce" in final_lines(jitted)[1]


@two_ranks
def test_no_pass_drops_merges_or_reorders_them(world):
    def program(x):
        first, second = prims.all_reduce(x), prims.all_reduce(x)
        prims.broadcast(x, 0)
        gathered = prims.all_gather(x)
        return gathered.sum() + second + first if dist.get_rank() else x

    jitted = strict(program)
    with counting() as started:  # tracing must start none
        jitted(of_rank(0))
    assert started == ["allreduce", "allreduce", "broadcast", "allgather_base"]


@two_ranks
def test_a_wait_sinks_to_its_first_use(world):
    def program(x, w):
        total = prims.all_reduce(x)
        return torch.cos(torch.add(torch.mm(torch.sin(w), w), total))

    jitted = strict(program, executors=())
    jitted(of_rank(0), of_rank(1))
    assert lines(thunder.last_traces(jitted)[-1]) == ["all_reduce", "sin", "mm", "wait", "add", "cos"]


@two_ranks
def test_a_wait_stays_before_a_write_to_what_is_sent(world):
    def program(x):
        gathered = prims.all_gather(x)
        x[0] = 0
        return gathered

    jitted, x = strict(program, executors=()), of_rank(dist.get_rank()).contiguous()
    torch.testing.assert_close(jitted(x), torch.cat([of_rank(0), of_rank(1)]))
    body = thunder.last_traces(jitted)[-1].body
    assert [line.sym.name for line in body].index("wait") < next(i for i, line in enumerate(body) if line.written)


@two_ranks
def test_a_transform_may_use_futures(world):
    def average(trace):
        with trace.recording() as added:
            future = prims.all_reduce(trace.output, DistributedReduceOps.SUM, None, do_async=True)
            assert isinstance(future, prims.FutureProxy)
            mean = future.wait() / world
        return trace.with_body([*trace.body, *added], mean)

    x = of_rank(dist.get_rank()).requires_grad_()
    mean = strict(lambda x: x.sin(), additional_transforms=[average])(x)
    mean.sum().backward()
    torch.testing.assert_close((mean, x.grad), ((of_rank(0).sin() + of_rank(1).sin()) / 2, x.cos()))


@two_ranks
def test_symbolic_sizes(world):
    jitted = strict(lambda x: prims.reduce_scatter(prims.all_gather(x) * 2) + 1)
    for size in (2, 3, 5, 8):
        x = torch.arange(float(size)) + dist.get_rank()
        torch.testing.assert_close(jitted(x), x * 4 + 1)
    assert thunder.cache_misses(jitted) == 2


def test_another_group_is_another_entry(world):
    jitted = strict(lambda x, group: prims.all_gather(x, group))
    alone, _ = dist.new_subgroups(1)
    assert [len(jitted(torch.ones(2), group)) for group in (None, alone, None)] == [2 * world, 2, 2 * world]


@two_ranks
def test_bad_arguments(world):
    x = torch.ones(3, requires_grad=True)
    cases = [
        (lambda x: prims.reduce_scatter(x), ValueError, "cannot divide axis 0"),
        (lambda x: prims.all_reduce(x, "mean"), ValueError, "no reduction 'mean'"),
        (lambda x: prims.all_gather(x, dim=1), IndexError, "Dimension out of range"),
        (lambda x: prims.broadcast(x, 2), ValueError, "one of the group's ranks"),
        (lambda x: prims.all_reduce(1.0), TypeError, "takes a tensor"),
        (lambda x: prims.all_reduce(x, "sum", "world"), TypeError, "ProcessGroup"),
        (lambda x: prims.wait(x), TypeError, "do_async=True"),
    ]
    for program, kind, message in cases:
        for function in (program, strict(program)):
            with pytest.raises(kind, match=message):
                function(x)
    with pytest.raises(NotImplementedError, match="'max' has no gradient"):
        strict(lambda x: prims.all_reduce(x, "max"))(x).sum().backward()
