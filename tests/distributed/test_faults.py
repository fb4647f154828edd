import datetime
import os
import time
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from distributed.training import (
    STRATEGIES,
    Model,
    assert_trains_like,
    batch,
    counting,
    each_strategy,
    make,
    two_ranks,
    wrapped,
)
from support import strict
from torch import nn

import thunder
from thunder.distributed import FSDPType, column_parallel, ddp, fsdp, prims
from thunder_core.runtime import budget


@pytest.mark.parametrize(
    "use",
    [
        ddp,
        fsdp,
        lambda model: column_parallel(model, ["up"]),
        lambda model: prims.all_reduce(model.offset),
        lambda model: strict(lambda x: prims.all_gather(x))(model.offset),
    ],
)
def test_a_missing_group_says_how_to_start_one(use):
    with pytest.raises(RuntimeError, match=r"torchrun.*init_process_group"):
        use(Model())


class Branching(Model):
    """Its second branch uses a layer that the first does not."""

    def forward(self, tokens, targets):
        x = self.hidden(tokens)
        if tokens[0, 0] % 2:
            x = x * self.unused(x[..., :2]).sum(-1, keepdim=True).tanh()
        return self.loss(x, targets)


def parting(step, rank):
    """Both take one branch. Then the second rank's check fails, and then the first's."""
    tokens, targets = batch(step, rank)
    tokens[0, 0] = [(0, 0), (0, 1), (1, 0), (0, 0), (1, 1)][step][rank]
    return tokens, targets


@two_ranks
@each_strategy
def test_ranks_that_take_different_branches(world, strategy):
    reference, model = make(Branching)
    model = wrapped(model, strategy, jit=strict)
    assert_trains_like(reference, model, batch=parting, steps=range(5))
    stats = thunder.compile_stats(model)
    assert (stats.cache_misses, stats.fallbacks) == (2, [])


class Logging(Model):
    def forward(self, tokens, targets):
        if dist.is_initialized() and dist.get_rank() == 1:
            self.started = time.time()
        return super().forward(tokens, targets)


@each_strategy
def test_one_rank_falls_back_alone(world, strategy):
    reference, model = make(Logging)
    model = wrapped(model, strategy, jit=thunder.jit)
    assert_trains_like(reference, model, parts=2, no_sync=True)
    assert bool(thunder.compile_stats(model).fallbacks) == (dist.get_rank() == 1)


@two_ranks
@each_strategy
def test_one_rank_falls_back_alone_among_the_programs_own_collectives(world, strategy):
    class Averaging(Logging):
        def hidden(self, tokens):
            x = super().hidden(tokens)
            return x + 0 * prims.all_reduce(x) if "forward" in vars(self) else x

    reference, model = make(Averaging)
    assert_trains_like(reference, wrapped(model, strategy, jit=thunder.jit))


@two_ranks
@pytest.mark.parametrize("place", ["before", "after", "on the result"])
def test_a_check_that_fails_on_one_rank_repeats_no_collective(world, place):
    def program(x):
        y = x * 2 if place == "before" and x.sum() > 0 else x
        total = prims.all_reduce(y)
        if place != "before" and (x if place == "after" else total * x).sum() > 0:
            total = total + 1
        return prims.all_reduce(total)

    jitted = thunder.jit(program)
    for sign in (1, 1 - 2 * dist.get_rank(), 2 * dist.get_rank() - 1):
        x = torch.full((3,), sign * (1.0 + dist.get_rank()))
        with counting() as started:
            result = jitted(x)
        assert started == ["allreduce"] * 2
        torch.testing.assert_close(result, program(x))
    assert bool(thunder.compile_stats(jitted).fallbacks) == (place == "on the result")


@two_ranks
def test_an_error_after_a_collective_does_not_run_it_again(world):
    jitted = strict(lambda x, index: prims.all_reduce(x)[index])
    jitted(torch.ones(3), torch.tensor([0]))
    with counting() as started, pytest.raises(IndexError):
        jitted(torch.ones(3), torch.tensor([3]))
    assert started == ["allreduce"]


@pytest.mark.parametrize(("world", "strategy"), [pytest.param(2, "ddp", marks=pytest.mark.sweep), (3, "zero3")])
def test_a_rank_that_dies_makes_the_others_raise(world, strategy):
    group = dist.new_group(timeout=datetime.timedelta(seconds=30))
    model = strict(STRATEGIES[strategy](Model(), process_group=group))
    model(*batch(0, 0)).backward()
    dist.barrier()
    if dist.get_rank() == 1:
        os._exit(0)
    with pytest.raises(RuntimeError, match=r"(?i)connection|timed out|broken pipe"):
        model(*batch(1, 0)).backward()
    os._exit(0)  # a third rank may be waiting for this one, which under torchrun would end here as well


@two_ranks
def test_a_rank_that_stalls_makes_the_others_raise_at_the_groups_timeout(world):
    group = dist.new_group(timeout=datetime.timedelta(seconds=2))
    model = strict(fsdp(nn.Linear(2, 2), FSDPType.ZERO3, process_group=group))
    if dist.get_rank() == 0:
        with pytest.raises(RuntimeError, match="Timed out waiting 2000ms"):
            model(torch.ones(2))
    dist.barrier()


@pytest.mark.parametrize("world", [3])
def test_ranks_share_an_empty_kernel_cache(world, tmp_path):
    from thunder_core.testing import claimed_lines

    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("THUNDER_CACHE_DIR", str(tmp_path))
        jitted, x = strict(lambda x: (x * 1.618 + 2).tanh().sum(0) - 0.577), torch.randn(7, 31)
        dist.barrier()
        torch.testing.assert_close(jitted(x), jitted.__wrapped__(x))
    assert claimed_lines(jitted, "cpu")
    dist.barrier()
    assert {path.suffix for path in tmp_path.glob("cpu/*/*")} == {""}


@two_ranks
@each_strategy
def test_a_forward_or_backward_that_raises_leaves_the_module_usable(world, strategy):
    def refuse(grad):
        raise KeyError

    reference, model = make()
    model = STRATEGIES[strategy](model)
    with pytest.raises(IndexError):
        model(torch.full((4, 5), 99), batch(0, 0)[1])
    loss = model(*batch(0, 0))
    loss.register_hook(refuse)
    with pytest.raises(KeyError):
        loss.backward()
    assert all(isinstance(parameter, nn.Parameter) for parameter in model.parameters())
    assert_trains_like(reference, strict(model))


@two_ranks
def test_what_cannot_be_wrapped(world):
    cases = [
        (lambda: ddp(lambda x: x), TypeError, "takes a torch.nn.Module"),
        (lambda: ddp(Model(), -1), ValueError, "bucket_size_in_mb"),
        (lambda: fsdp(Model(), "zero3"), TypeError, "FSDPType.ZERO3"),
        (lambda: fsdp(nn.Sequential(ddp(Model()))), ValueError, "Wrap it once"),
        (lambda: ddp(Model().to("meta")), ValueError, "meta device"),
        (lambda: fsdp(nn.LazyLinear(3)), ValueError, "no shape yet"),
        (lambda: ddp(nn.Linear(2, 2 + dist.get_rank())), ValueError, r"on \[1\] they are not those of 0"),
        (lambda: ddp(Model(), 1 + dist.get_rank()), ValueError, "bucket_size_in_mb must be the same"),
    ]
    for attempt, kind, message in cases:
        with pytest.raises(kind, match=message):
            attempt()


@two_ranks
@pytest.mark.parametrize("jit", [True, False])
def test_misuse_of_a_wrapped_module(world, jit):
    prepare = strict if jit else lambda module: module
    model = prepare(ddp(nn.Linear(2, 2)))
    model.bias = nn.Parameter(torch.ones(2))
    with pytest.raises(RuntimeError, match="bias has been replaced"):
        model(torch.ones(2))

    class Writing(nn.Linear):
        def forward(self, x):
            with torch.no_grad():
                self.weight.clamp_(min=0)
            return super().forward(x)

    with pytest.raises(RuntimeError, match="writes to weight"):
        prepare(fsdp(Writing(2, 2)))(torch.ones(2))


@two_ranks
def test_no_ranks_clock_decides_whether_collectives_are_compiled(world):
    def rows(x):
        total = sum(row.softmax(0) for row in x)
        dist.all_reduce(total)
        return total

    jitted = thunder.jit(rows)
    with mock.patch.object(budget, "FREE_SECONDS", 0):
        for count in range(2, 5 + budget.FREE_COMPILATIONS):
            torch.testing.assert_close(jitted(torch.ones(count, 3)), rows(torch.ones(count, 3)))
    assert not thunder.compile_stats(jitted).fallbacks
