"""Every rank makes the same collectives in the same order, on the one group that it was given."""

import inspect

import pytest
import torch
import torch.distributed as dist
from distributed.training import STRATEGIES, Model, counting, each_strategy, lines, three_ranks, train, two_ranks
from support import strict
from torch import nn

import thunder
from thunder.distributed import FSDPType, fsdp, full_state_dict, prims
from thunder_cudagraphs import device


class Routed(nn.Module):
    """Each layer is a bucket. A route is the order in which they run."""

    def __init__(self, communicates=False):
        super().__init__()
        torch.manual_seed(0)
        self.layers, self.communicates = nn.ModuleList(nn.Linear(6, 6) for _ in range(4)), communicates

    def forward(self, x, route):
        for index in route:
            x = self.layers[index](x).tanh()
        return prims.all_reduce(x) if self.communicates else x * self.layers[0].bias


ROUTES = [(0, 1, 2, 3), (3, 2, 1, 0), (1,)]
PROGRAMS = {
    "one call": lambda model, x, route: model(x, route),
    "two calls": lambda model, x, route: model(model(x, route).sin(), route),
    "a collective after it": lambda model, x, route: prims.all_reduce(model(x, route).sin()).cos(),
    "a collective in it": lambda model, x, route: model(x, route),
}


@three_ranks
@pytest.mark.parametrize("name", PROGRAMS)
def test_ranks_that_take_different_ways(world, name):
    rank, program, communicates = dist.get_rank(), PROGRAMS[name], name == "a collective in it"
    reference = Routed(communicates)
    model = fsdp(Routed(communicates), FSDPType.ZERO3, bucket_size_in_mb=170 / 2**20)
    x, jitted = torch.randn(64, 6) + rank, strict(program)
    for runs_as_python in (False, rank == 2):
        model.zero_grad(), reference.zero_grad()
        with counting() as started:
            (program if runs_as_python else jitted)(model, x, ROUTES[rank]).sum().backward()
        orders = [None] * world
        dist.all_gather_object(orders, started)
        assert orders == [started] * world
        program(reference, x, ROUTES[rank]).sum().backward()
        for shard, whole in zip(model.parameters(), reference.parameters()):
            mean = prims.all_reduce(torch.zeros_like(whole) if whole.grad is None else whole.grad) / world
            torch.testing.assert_close(shard.grad, mean.chunk(world)[rank], rtol=1e-4, atol=1e-4)


@two_ranks
def test_ranks_that_agree_reduce_between_their_gathers(world):
    layers = nn.Sequential(*(nn.Linear(6, 6) for _ in range(6)))
    out = strict(fsdp(layers, FSDPType.ZERO3, bucket_size_in_mb=170 / 2**20))(torch.randn(4, 6)).sum()
    with counting() as started:
        out.backward()
    kinds = "".join("R" if "reduce" in name else "G" for name in started)
    assert kinds.count("R") == 6 and kinds.count("RG") >= 3


def assert_trains_in(group, strategy):
    ranks = dist.get_process_group_ranks(group)
    torch.manual_seed(dist.get_global_rank(group, 0))
    reference = Model()
    torch.manual_seed(dist.get_rank())
    model = strict(STRATEGIES[strategy](Model(), process_group=group))
    train(model, [dist.get_rank()])
    train(reference, ranks)
    torch.testing.assert_close(full_state_dict(model), dict(reference.state_dict()))


@three_ranks
@each_strategy
@pytest.mark.skipif("sort_ranks" not in inspect.signature(dist.new_group).parameters, reason="groups are sorted")
def test_a_group_whose_ranks_are_not_sorted(world, strategy):
    assert_trains_in(dist.new_group([2, 0, 1], sort_ranks=False), strategy)


@three_ranks
def test_members_that_belong_to_different_numbers_of_groups(world):
    first, _ = dist.new_group([0, 1]), dist.new_group([1, 2])
    if dist.get_rank() != 2:
        assert_trains_in(first, "zero3")


@two_ranks
def test_no_graph_holds_a_line_that_reads_parameters_unseen(world):
    model = strict(fsdp(nn.Linear(6, 6), FSDPType.ZERO3), executors=(), use_cudagraphs=True)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(device, "DEVICE_TYPE", "cpu")
        patch.setattr(device, "current_stream", lambda where: None)
        model(torch.randn(4, 6)).sum().backward()
    backward = thunder.last_backward_traces(model)[-1]
    assert {"pack_own_shards", "cudagraph_0"} <= set(lines(backward))
