"""`DTensor`, `parallelize_module` and `fully_shard` compile whole, and give what they give in eager."""

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from distributed.training import final_lines, two_ranks
from support import strict
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard, distribute_tensor
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, SequenceParallel, parallelize_module

import thunder


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm, self.up, self.down = nn.LayerNorm(6), nn.Linear(6, 12), nn.Linear(12, 6)

    def forward(self, x):
        return x + self.down(F.gelu(self.up(self.norm(x))))


class Model(nn.Module):
    def __init__(self, vocabulary=8):
        super().__init__()
        self.tokens, self.head = nn.Embedding(vocabulary, 6), nn.Linear(6, vocabulary)
        self.blocks = nn.Sequential(Block(), Block())
        self.unused = nn.Linear(6, 1)

    def forward(self, tokens):
        return self.head(self.blocks(self.tokens(tokens)))


def described(tensor):
    return (tensor.to_local().clone(), hash(tensor.placements)) if isinstance(tensor, DTensor) else tensor


def assert_trains_alike(divide, seed=0, vocabulary=8, **tolerance):
    histories = []
    for compile in (lambda model: model, strict):
        torch.manual_seed(0)
        model = compile(divide(Model(vocabulary)))
        optimizer, history = torch.optim.SGD(model.parameters(), 0.1, weight_decay=0.1, foreach=False), []
        for step, length in enumerate((4, 4, 6, 8)):
            tokens = torch.randint(vocabulary, (2, length), generator=torch.Generator().manual_seed(10 * step + seed))
            optimizer.zero_grad()
            out = model(tokens)
            out.float().sin().mean().backward()
            history.append([out + 0, *(described(p.grad) for p in model.parameters())])
            optimizer.step()
        histories.append(history)
    torch.testing.assert_close(*histories, **tolerance)
    assert thunder.cache_hits(model) >= 1
    return model


def tensor_parallel(model, mesh):
    plan = {"blocks.*.up": ColwiseParallel(), "blocks.*.down": RowwiseParallel()}
    return parallelize_module(model, mesh, plan)


def sequence_parallel(model, mesh):
    plan = {
        "tokens": RowwiseParallel(input_layouts=Replicate(), output_layouts=Shard(1)),
        "blocks.*.norm": SequenceParallel(),
        "blocks.*.up": ColwiseParallel(input_layouts=Shard(1)),
        "blocks.*.down": RowwiseParallel(output_layouts=Shard(1)),
        "head": ColwiseParallel(input_layouts=Shard(1), output_layouts=Replicate()),
    }
    return parallelize_module(model, mesh, plan)


def sharded(model, mesh, **options):
    for part in (*model.blocks, model):
        fully_shard(part, mesh=mesh, **options)
    return model


@two_ranks
def test_tensor_parallel(world):
    mesh = init_device_mesh("cpu", (world,))
    model = assert_trains_alike(lambda model: tensor_parallel(model, mesh))
    assert [lines.count("wait") for lines in final_lines(model)] == [2, 2]


@two_ranks
def test_sequence_parallel(world):
    mesh = init_device_mesh("cpu", (world,))
    assert_trains_alike(lambda model: sequence_parallel(model, mesh))


@two_ranks
def test_arguments_and_results(world):
    def function(x, weight):
        local = DTensor.from_local(x, mesh, [Shard(1)])
        product = local @ weight
        assert product.placements == (Partial(),) and weight.placements[0].is_shard() and local.device_mesh.size() == 2
        return product, product.redistribute(placements=[Shard(0)]).tanh(), product.sum().full_tensor()

    torch.manual_seed(0)
    mesh = init_device_mesh("cpu", (world,))
    weight = distribute_tensor(torch.randn(6, 4), mesh, [Shard(0)]).requires_grad_()
    x = (torch.randn(4, 3) + dist.get_rank()).requires_grad_()
    results = []
    for each in (function, strict(function)):
        partial, rows, total = each(x, weight)
        grads = torch.autograd.grad((partial.cos().sum() + rows.sum()).full_tensor() + total, (x, weight))
        results.append([described(tensor) for tensor in (partial, rows, total + 0, *grads)])
    torch.testing.assert_close(*results)


@pytest.mark.parametrize("world", [3])
def test_fully_shard_with_uneven_and_tied_parameters(world):
    def divide(model):
        model.head.weight = model.tokens.weight
        model.blocks[0].norm.requires_grad_(False)
        return sharded(model, mesh)

    mesh = init_device_mesh("cpu", (world,))
    assert_trains_alike(divide, dist.get_rank(), vocabulary=4)


@two_ranks
def test_fully_shard_with_mixed_precision(world):
    mesh, policy = init_device_mesh("cpu", (world,)), MixedPrecisionPolicy(torch.bfloat16, torch.float32)
    model = assert_trains_alike(
        lambda model: sharded(model, mesh, mp_policy=policy), dist.get_rank(), atol=0.05, rtol=0.05
    )
    model.set_requires_gradient_sync(False)
    with pytest.raises(thunder.FallbackError, match=r"set_requires_gradient_sync\(False\)"):
        model(torch.zeros(2, 4, dtype=torch.int64))


@pytest.mark.parametrize("world", [4])
@pytest.mark.parametrize("kind", ["with replicas", "with tensor parallelism"])
def test_fully_shard_on_two_axes(world, kind):
    mesh = init_device_mesh("cpu", (2, 2), mesh_dim_names=("outer", "inner"))
    if kind == "with replicas":
        assert_trains_alike(lambda model: sharded(model, mesh), dist.get_rank())
    else:
        outer = mesh["outer"]
        assert_trains_alike(lambda model: sharded(tensor_parallel(model, mesh["inner"]), outer), outer.get_local_rank())


@two_ranks
def test_ranks_may_branch_on_their_data_after_a_gather(world):
    class Branching(nn.Linear):
        def forward(self, x):
            return super().forward(x if (x > 0).all() else -x)

    torch.manual_seed(0)
    reference, model = Branching(3, 4), Branching(3, 4)
    model.load_state_dict(reference.state_dict())
    model = strict(fully_shard(model, mesh=init_device_mesh("cpu", (world,))))
    for step in range(3):
        x = torch.ones(2, 3) * (-2) ** (step + dist.get_rank())
        torch.testing.assert_close(model(x), reference(x))


@two_ranks
def test_an_optimizers_step(world):
    mesh, results = init_device_mesh("cpu", (world,)), []
    for compile in (lambda step: step, strict):
        torch.manual_seed(0)
        weight = nn.Parameter(distribute_tensor(torch.randn(4, 3), mesh, [Shard(0)]))
        weight.grad = weight.detach().sin()
        optimizer = torch.optim.AdamW([weight], 0.1)
        optimizer.step()
        step = compile(optimizer.step)
        for _ in range(4):
            step()
        results.append(weight.to_local())
    torch.testing.assert_close(*results)
    assert thunder.cache_misses(step) == 1
