import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from distributed.training import STRATEGIES, Model, assert_trains_like, batch, make, train, two_ranks, wrapped
from support import strict
from torch import nn

from thunder.distributed import (
    FSDPType,
    column_parallel,
    fsdp,
    full_state_dict,
    load_checkpoint,
    load_full_state_dict,
    load_sharded_state_dict,
    save_checkpoint,
    sharded_state_dict,
)


def adam(model, lr=0.01):
    groups = [[p for p in model.parameters() if (p.ndim > 1) is decays] for decays in (True, False)]
    return torch.optim.AdamW([{"params": groups[0]}, {"params": groups[1], "weight_decay": 0}], lr, eps=1e-3)


def train_and_save(world, strategy, folder):
    model = wrapped(make()[1], strategy)
    optimizer = adam(model)
    train(model, [dist.get_rank()], optimizer=optimizer)
    save_checkpoint(folder, model, optimizer, {"step": 3, "seed": torch.tensor([7])})


def resume(world, strategy, folder, saved_world):
    reference = make()[0]
    theirs = adam(reference)
    train(reference, range(saved_world), optimizer=theirs)
    train(reference, range(world), optimizer=theirs, steps=range(3, 6))
    model = wrapped(Model(), strategy)
    optimizer = adam(model, lr=5)
    assert load_checkpoint(folder, model, optimizer) == {"step": 3, "seed": torch.tensor([7])}
    train(model, [dist.get_rank()], optimizer=optimizer, steps=range(3, 6))
    torch.testing.assert_close(full_state_dict(model), dict(reference.state_dict()))


@pytest.mark.parametrize(("saved", "loaded"), [((2, "zero3"), (3, "zero2")), ((3, "zero2"), (2, "ddp"))])
def test_training_resumes_at_another_world_size(ranks, tmp_path, saved, loaded):
    arguments = {"world": saved[0], "strategy": saved[1], "folder": tmp_path}
    ranks.run(__file__, "train_and_save", arguments, saved[0])
    arguments = {"world": loaded[0], "strategy": loaded[1], "folder": tmp_path, "saved_world": saved[0]}
    ranks.run(__file__, "resume", arguments, loaded[0])


def test_a_sharded_state_dict_is_an_ordinary_checkpoint(world, tmp_path):
    reference, model = make()
    dcp.save(sharded_state_dict(fsdp(model)), checkpoint_id=tmp_path)
    plain = Model().state_dict()
    dcp.load(plain, checkpoint_id=tmp_path)
    torch.testing.assert_close(plain, reference.state_dict())
    divided = column_parallel(Model(), ["up"])
    state = sharded_state_dict(divided)
    dcp.load(state, checkpoint_id=tmp_path)
    load_sharded_state_dict(divided, state)
    torch.testing.assert_close(full_state_dict(divided), dict(reference.state_dict()))


def test_a_full_state_dict_loads(world):
    reference = make()[0]
    model = strict(fsdp(Model()))
    load_full_state_dict(model, reference.state_dict())
    torch.testing.assert_close(model(*batch(0, 0)), reference(*batch(0, 0)))
    with pytest.raises(RuntimeError, match=r"size mismatch for up\.weight"):
        load_full_state_dict(model, reference.state_dict() | {"up.weight": torch.ones(14, 7)})


@two_ranks
def test_checkpoints_that_do_not_fit(world, tmp_path):
    model = STRATEGIES["zero2"](Model())
    with pytest.raises(FileNotFoundError, match="no finished checkpoint"):
        load_checkpoint(tmp_path / "absent", model)
    save_checkpoint(tmp_path / "bare", model)
    with pytest.raises(ValueError, match="without an optimizer"):
        load_checkpoint(tmp_path / "bare", model, adam(model))
    save_checkpoint(tmp_path / "whole", model, adam(model))
    with pytest.raises(ValueError, match="other parameters"):
        load_checkpoint(tmp_path / "whole", model, torch.optim.AdamW(model.parameters()))


class Layers(nn.Module):
    def __init__(self):
        super().__init__()
        self.tokens, self.inner = nn.Embedding(11, 7), nn.Sequential(nn.Linear(7, 7), nn.LayerNorm(7))
        self.head, self.statistics = nn.Linear(7, 11), nn.BatchNorm1d(3)
        self.head.weight = self.tokens.weight

    def forward(self, tokens, targets):
        return nn.functional.cross_entropy(self.head(self.inner(self.tokens(tokens))).mT, targets)


def test_a_model_from_the_meta_device_has_the_weights_of_its_seed(world):
    reference = make(Layers)[0]
    with torch.device("meta"):
        model = Layers()
    torch.manual_seed(dist.get_rank())
    model = strict(fsdp(model, FSDPType.ZERO3))
    assert model.head.weight is model.tokens.weight
    assert_trains_like(reference, model)


@two_ranks
def test_a_meta_module_with_no_way_to_fill_it(world):
    def fill(module):
        for tensor in (*module.parameters(recurse=False), *module.buffers(recurse=False)):
            tensor.fill_(3)

    with torch.device("meta"):
        first, second = Model(), Model()
    with pytest.raises(ValueError, match="Model has tensors on the meta device"):
        fsdp(first)
    assert all((tensor == 3).all() for tensor in full_state_dict(fsdp(second, initialize=fill)).values())
