import copy
import gc
import inspect
import operator
import weakref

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
    final_lines,
    make,
    optimizer_for,
    three_ranks,
    train,
    two_ranks,
    wrapped,
)
from support import callees_of, strict
from torch import nn
from torch.utils.checkpoint import checkpoint

import thunder
from thunder.distributed import FSDPType, clip_grad_norm_, ddp, fsdp, full_state_dict, get_skip_data_parallel_grad_sync
from thunder_distributed.data_parallel.buckets import ShardedBucket
from thunder_python_frontend.recording.examples import Examples


@pytest.mark.parametrize("strategy", STRATEGIES)
@pytest.mark.parametrize(
    ("world", "order"),
    [
        (2, "jit inside"),
        (3, "jit outside"),
        *(pytest.param(*case, marks=pytest.mark.sweep) for case in [(2, "jit outside"), (3, "jit inside")]),
    ],
)
@pytest.mark.parametrize("no_sync", [False, True])
def test_it_trains_as_one_process_does(world, strategy, order, no_sync):
    reference, model = make()
    model = wrapped(model, strategy, order)
    assert_trains_like(reference, model, parts=2, no_sync=no_sync)
    assert model.unused.weight.grad is None
    forward, backward = final_lines(model)
    assert ("all_reduce" if strategy == "ddp" else "reduce_scatter") in backward
    assert ("all_gather" in forward, "all_gather" in backward) == (strategy != "ddp", strategy == "zero3")
    assert thunder.cache_misses(model) == 1 + no_sync
    assert "down_weight" in [arg.name for arg in thunder.last_traces(model)[-1].args]


@three_ranks
@each_strategy
def test_it_needs_no_jit(world, strategy):
    reference, model = make()
    assert_trains_like(reference, STRATEGIES[strategy](model), parts=2, no_sync=True)


@two_ranks
@each_strategy
def test_a_module_that_has_run_is_compiled_again(world, strategy):
    reference, model = make()
    model = strict(model, inplace=True)
    model(*batch(0, 0))
    assert_trains_like(reference, STRATEGIES[strategy](model))
    assert (type(model), thunder.cache_misses(model)) == (Model, 2)
    assert list(inspect.signature(model.forward).parameters) == ["tokens", "targets"]


@two_ranks
@each_strategy
def test_no_sync_reduces_nothing(world, strategy):
    model = wrapped(make()[1], strategy)
    with counting() as started, model.no_sync():
        assert get_skip_data_parallel_grad_sync()
        model(*batch(0, 0)).backward()
    assert not get_skip_data_parallel_grad_sync()
    assert set(started) == (set() if strategy == "ddp" else {"allgather_base"})


@two_ranks
@each_strategy
def test_a_step_reduces_what_no_sync_has_left(world, strategy):
    reference, model = make()
    model = wrapped(model, strategy)
    with model.no_sync():
        train(model, [dist.get_rank()], parts=2)
    train(reference, range(world), parts=2)
    torch.testing.assert_close(full_state_dict(model), dict(reference.state_dict()))


@two_ranks
@each_strategy
def test_autograd_grad_leaves_what_no_sync_has_left(world, strategy):
    reference, model = make()
    model, rank = wrapped(model, strategy), dist.get_rank()
    with model.no_sync():
        model(*batch(0, rank)).backward()
    torch.autograd.grad(model(*batch(7, rank)), [model.scale])
    model(*batch(1, rank)).backward()
    sum(reference(*batch(step, rank)) / world for step in range(2) for rank in range(world)).backward()
    torch.testing.assert_close(model.scale.grad, reference.scale.grad)


def in_place(change):
    return lambda model: [change(parameter.grad) for parameter in model.parameters() if parameter.grad is not None]


CHANGES = {
    "dropped": lambda model: model.zero_grad(),
    "zeroed": lambda model: optimizer_for(model).zero_grad(set_to_none=False),
    "zeroed at once": lambda model: torch.optim.SGD(model.parameters(), foreach=True).zero_grad(set_to_none=False),
    "zeroed through data": in_place(lambda grad: grad.data.zero_()),
    "halved": in_place(lambda grad: grad.div_(2)),
    "doubled by an operator": in_place(lambda grad: operator.imul(grad, 2)),
    "added to": lambda model: sum(p.square().sum() for p in model.up.parameters()).backward(),
}


@three_ranks
@each_strategy
def test_what_is_done_to_grad_is_done_to_what_no_sync_has_left(world, strategy):
    reference, model = make()
    model, rank = wrapped(model, strategy), dist.get_rank()
    for change in CHANGES.values():
        with model.no_sync():
            model(*batch(0, rank)).backward()
        sum(reference(*batch(0, other)) / world for other in range(world)).backward()
        change(model), change(reference)
        model(*batch(1, rank)).backward()
        sum(reference(*batch(1, other)) / world for other in range(world)).backward()
        assert {type(parameter.grad) for parameter in model.parameters()} == {torch.Tensor, type(None)}
        for each in (model, reference):
            optimizer_for(each).step()
            each.zero_grad()
        torch.testing.assert_close(full_state_dict(model), dict(reference.state_dict()))


def deep(width=16, depth=6):
    return nn.Sequential(*(layer for _ in range(depth) for layer in (nn.Linear(width, width), nn.Tanh())))


def matmuls(names):
    return [index for index, name in enumerate(names) if name in ("linear", "mm", "matmul", "addmm")]


@two_ranks
def test_buckets_set_out_during_backward_and_are_awaited_at_its_end(world):
    model = strict(ddp(deep(), 1100 / 2**20), executors=())
    model(torch.randn(4, 16)).sum().backward()
    names = final_lines(model)[1]
    starts = [index for index, name in enumerate(names) if name == "all_reduce"]
    assert len(starts) == names.count("wait") == 6
    assert starts[4] < matmuls(names)[-1] < names.index("wait")


@two_ranks
@pytest.mark.parametrize("strategy", [FSDPType.ZERO2, FSDPType.ZERO3])
@pytest.mark.parametrize("autocast", [False, True])
def test_zero3_has_few_whole_parameters_at_any_time(world, strategy, autocast):
    alive, peak, unpack = [], [0], ShardedBucket.unpack_parameters

    def watched(bucket, rows):
        whole = unpack(bucket, rows)
        alive.extend(weakref.ref(tensor.untyped_storage()) for tensor in whole if tensor.ndim == 2)
        peak[0] = max(peak[0], sum(storage() is not None for storage in alive))
        return whole

    def watch(trace):
        for line in trace.body:
            if line.sym.name == "unpack_parameters":
                operator = copy.copy(line.sym)
                operator.python_impl = watched
                line = line.replace(sym=operator)
            yield line

    model = fsdp(deep(64, 8), strategy, bucket_size_in_mb=17000 / 2**20)
    model = strict(model, post_optimization_transforms=[lambda trace: trace.with_body(watch(trace))])
    saved = []
    with (
        torch.autocast("cpu", enabled=autocast),
        torch.autograd.graph.saved_tensors_hooks(lambda t: saved.append(t.shape) or t, lambda t: t),
    ):
        loss = model(torch.randn(100, 64)).float().sum()
    loss.backward()
    if strategy is FSDPType.ZERO3:
        assert len(alive) == 8 + 7  # the first layer's input needs no gradient
        assert peak[0] <= 2
        assert (64, 64) not in saved
    else:
        assert len(alive) == 8
        assert (64, 64) in saved


@two_ranks
def test_tracing_under_zero3_needs_no_memory_for_the_whole_model(world):
    addresses, placeholder = [], Examples.placeholder

    def watched(*args):
        tensor = placeholder(*args)
        addresses.extend([] if tensor is None else [tensor.data_ptr()])
        return tensor

    model = strict(fsdp(deep(), FSDPType.ZERO3), executors=())
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Examples, "placeholder", watched)
        model(torch.randn(4, 16))
    assert (len(addresses), len(set(addresses))) == (12, 1)


@three_ranks
def test_a_rank_has_its_share_of_parameters_gradients_and_optimizer_state(world):
    model = deep(100, 3)
    whole = sum(parameter.nbytes for parameter in model.parameters())
    model = strict(fsdp(model, FSDPType.ZERO3))
    optimizer = torch.optim.AdamW(model.parameters())
    model(torch.randn(4, 100)).sum().backward()
    optimizer.step()
    tensors = [t for p in model.parameters() for t in (p, p.grad, *optimizer.state[p].values())]
    held = sum({t.untyped_storage().data_ptr(): t.untyped_storage().nbytes() for t in tensors}.values())
    assert 0.9 < held / (4 * whole / world) < 1.1


class TwoResults(Model):
    def forward(self, tokens, targets):
        hidden = self.hidden(tokens)
        return {"loss": self.loss(hidden, targets), "hidden": hidden, "other": self.unused(hidden[..., :2])}


class Checkpointed(Model):
    reentrant = False

    def forward(self, tokens, targets):
        return checkpoint(self.loss, self.hidden(tokens), targets, use_reentrant=self.reentrant)


class Reentrant(Checkpointed):
    reentrant = True


class Pick(nn.Module):
    def __init__(self, inner, calls=1):
        super().__init__()
        self.inner, self.calls = inner, calls

    def forward(self, tokens, targets):
        results = [self.inner(tokens.roll(call, 0), targets) for call in range(self.calls)]
        return sum(r["loss"] + r["hidden"].square().mean() if isinstance(r, dict) else r for r in results)


@two_ranks
@each_strategy
def test_several_results_of_which_one_is_unused(world, strategy):
    reference, model = make(TwoResults)
    assert_trains_like(Pick(reference), Pick(wrapped(model, strategy)))


@two_ranks
@each_strategy
def test_two_calls_in_one_trace(world, strategy):
    reference, model = make()
    assert_trains_like(Pick(reference, 2), strict(Pick(STRATEGIES[strategy](model), 2)))
    assert model.unused.weight.grad is None


@two_ranks
@each_strategy
@pytest.mark.parametrize(("kind", "compiled"), [("plain", True), ("plain", False), ("reentrant", False)])
def test_checkpoints(world, strategy, kind, compiled):
    reference, model = make(Checkpointed if kind == "plain" else Reentrant)
    assert_trains_like(reference, wrapped(model, strategy, jit=strict if compiled else lambda module: module))


@two_ranks
@each_strategy
def test_a_whole_step_under_jit_compiles_the_model_apart(world, strategy):
    reference, model = make()
    model, rank = STRATEGIES[strategy](model), dist.get_rank()
    optimizer = optimizer_for(model)

    @thunder.jit
    def step(tokens, targets):
        optimizer.zero_grad()
        model(tokens, targets).backward()
        optimizer.step()

    for index in range(3):
        step(*batch(index, rank))
    train(reference, range(world))
    torch.testing.assert_close(full_state_dict(model), dict(reference.state_dict()))
    callee = next(callee for callee in callees_of(step) if callee.__qualname__ == "Model")
    assert (thunder.compile_stats(callee).fallbacks, thunder.cache_hits(callee)) == ([], 2)


@pytest.mark.sweep
@two_ranks
@each_strategy
def test_inference_and_changing_sizes(world, strategy):
    reference, model = make()
    model = wrapped(model, strategy)

    def growing(step, rank):
        return torch.randint(11, (2, 2 + step * rank, 5), generator=torch.Generator().manual_seed(step)).unbind()

    assert_trains_like(reference, model, batch=growing, steps=range(4))
    assert thunder.cache_misses(model) == 1 + dist.get_rank()  # so one rank has compiled alone
    for mode in (torch.no_grad, torch.inference_mode):
        with mode():
            torch.testing.assert_close(model(*batch(0, 0)), reference(*batch(0, 0)))


@two_ranks
def test_a_gradient_penalty_under_ddp(world):
    class Critic(nn.Module):
        def __init__(self, inner):
            super().__init__()
            self.inner = inner

        def forward(self, x):
            score = self.inner(x.requires_grad_()).sum()
            return score + torch.autograd.grad(score, x, create_graph=True)[0].square().sum() / 4

    def points(step, rank):
        return [torch.randn(4, 16, generator=torch.Generator().manual_seed(10 * step + rank))]

    reference, model = make(lambda: deep(depth=2))
    assert_trains_like(Critic(reference), Critic(strict(ddp(model))), batch=points)


@two_ranks
def test_ddp_follows_a_parameter_that_is_kept_in_a_list_or_written(world):
    class Odd(Model):
        def __init__(self):
            super().__init__()
            self.stash = [self.unused.weight]

        def forward(self, tokens, targets):
            self.gate.weight.data.clamp_(-0.2, 0.2)
            return super().forward(tokens, targets) * self.stash[0].square().sum()

    reference, model = make(Odd)
    assert_trains_like(reference, wrapped(model, "ddp"))


@two_ranks
def test_a_call_that_runs_as_python_refuses_a_parameter_from_a_list(world):
    layer, stash = torch.nn.Linear(3, 3), []
    layer.forward = lambda x: torch.nn.Linear.forward(layer, x) * sum(stash, start=1)
    model = ddp(layer)
    model(layer.bias * 2).sum().backward()  # a use before the call is the caller's own
    stash.append(layer.bias)
    with pytest.raises(RuntimeError, match="reaches bias other than through its module"):
        model(torch.ones(3))


@three_ranks
@each_strategy
@pytest.mark.parametrize("norm_type", [2, float("inf")])
def test_clipping(world, strategy, norm_type):
    reference, model = make()
    model = STRATEGIES[strategy](model)
    model(*batch(0, dist.get_rank())).backward()
    sum(reference(*batch(0, rank)) / world for rank in range(world)).backward()
    expected = torch.nn.utils.clip_grad_norm_(reference.parameters(), 0.01, norm_type)
    torch.testing.assert_close(clip_grad_norm_(model, 0.01, norm_type), expected)
    torch.testing.assert_close(model.scale.grad, reference.scale.grad)


@three_ranks
@each_strategy
def test_a_group_of_some_ranks(world, strategy):
    group = dist.new_group([1, 2])
    if dist.get_rank() == 0:
        with pytest.raises(ValueError, match="not a member"):
            STRATEGIES[strategy](Model(), process_group=group)
        return
    torch.manual_seed(1)
    reference = Model()
    torch.manual_seed(dist.get_rank())
    model = strict(STRATEGIES[strategy](Model(), process_group=group))
    train(model, [dist.get_rank()])
    train(reference, [1, 2])
    torch.testing.assert_close(full_state_dict(model), dict(reference.state_dict()))


@two_ranks
@each_strategy
def test_a_copy_trains_apart_and_a_dropped_module_is_freed(world, strategy):
    reference, model = make()
    model = wrapped(model, strategy)
    before = full_state_dict(model)
    twin = copy.deepcopy(model)
    assert_trains_like(reference, twin, parts=2, no_sync=True)
    torch.testing.assert_close(full_state_dict(model), before)
    weight = weakref.ref(twin.up.weight)
    del twin
    gc.collect()
    assert weight() is None


@two_ranks
def test_mixed_dtypes_and_a_parameter_that_thaws(world):
    class Mixed(Model):
        def __init__(self):
            super().__init__()
            self.scale.data = self.scale.data.double()

    reference, model = make(Mixed)
    model = wrapped(model, "zero3")
    for _ in range(2):
        assert_trains_like(reference, model, state_of=full_state_dict, steps=range(1))
        model.up.bias.requires_grad = reference.up.bias.requires_grad = True
    assert model.up.bias.grad is not None


@pytest.mark.parametrize("order", ["jit outside", "jit inside"])
def test_pytorchs_own_ddp(world, order):
    reference, model = make()
    model.unused.requires_grad_(False)
    reference.unused.requires_grad_(False)
    if order == "jit inside":
        jitted = strict(model)
        model = nn.parallel.DistributedDataParallel(jitted)
    else:
        jitted = model = thunder.jit(nn.parallel.DistributedDataParallel(model))
    assert_trains_like(reference, model, parts=2, no_sync=True, state_of=lambda m: dict(m.module.state_dict()))
    assert compiled_calls(jitted) >= 6


def compiled_calls(jitted):
    stats = thunder.compile_stats(jitted)
    own = stats.calls if stats.last_traces else 0
    return own + sum(map(compiled_calls, callees_of(jitted)))


@pytest.mark.parametrize(
    "order",
    [
        pytest.param("jit outside", marks=pytest.mark.sweep),
        "jit inside",
        pytest.param("jit each part", marks=pytest.mark.sweep),
    ],
)
def test_pytorchs_own_fully_shard(world, order):
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.fsdp import fully_shard

    def build():
        torch.manual_seed(0)
        return nn.Sequential(deep(depth=2), deep(depth=2))

    class Loss(nn.Module):
        def __init__(self, inner):
            super().__init__()
            self.inner = inner

        def forward(self, x):
            return self.inner(x).square().mean()

    def points(step, rank):
        return [torch.randn(4, 16, generator=torch.Generator().manual_seed(10 * step + rank))]

    mesh, model = init_device_mesh("cpu", (world,)), build()
    if order == "jit each part":
        jitted = model[0] = thunder.jit(model[0])
        model[1] = thunder.jit(model[1])
    for part in model:
        fully_shard(part, mesh=mesh)
    if order == "jit inside":
        jitted = model = thunder.jit(model)
    fully_shard(model, mesh=mesh)
    if order == "jit outside":
        jitted = model = thunder.jit(model)

    def whole(module):
        return {key: value.full_tensor() for key, value in module.state_dict().items()}

    assert_trains_like(Loss(build()), Loss(model), batch=points, state_of=whole)
    assert compiled_calls(jitted) >= 3


@two_ranks
@each_strategy
def test_a_trace_that_runs_line_by_line(world, strategy):
    class Overlapping(nn.Linear):
        def forward(self, x, y):
            x.add_(1)
            return (super().forward(x * y).tanh() @ self.weight).mean()

    def views(step, rank):
        base = torch.randn(5, 4, generator=torch.Generator().manual_seed(10 * step + rank))
        return base[:4], base[1:]

    reference, model = make(lambda: Overlapping(4, 4))
    model = wrapped(model, strategy)
    assert_trains_like(reference, model, batch=views, parts=2, no_sync=True)
    assert thunder.last_traces(model)[-1].is_imperative
