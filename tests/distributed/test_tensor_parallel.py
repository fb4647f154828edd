import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from distributed.training import Model, assert_trains_like, final_lines, make, train, two_ranks
from support import strict
from torch import nn

from thunder.distributed import clip_grad_norm_, column_parallel, ddp, full_state_dict, row_parallel


def same_batch(step, rank):
    return torch.randint(11, (2, 4, 5), generator=torch.Generator().manual_seed(step)).unbind()


class Untied(Model):
    def __init__(self):
        super().__init__()
        self.tokens = nn.Embedding(11, 7, padding_idx=9)


def paired(model, group=None):
    column_parallel(model, ["up"], group, gather_output=False)
    return row_parallel(model, ["down"], group, input_is_parallel=True)


DIVISIONS = {
    "column": lambda model: column_parallel(model, ["tokens", "head", "up", "down"]),
    "row": lambda model: row_parallel(model, ["tokens", "head", "up", "down"]),
    "paired": paired,
}


@pytest.mark.parametrize("division", DIVISIONS)
@pytest.mark.parametrize(("world", "order"), [(3, "jit outside"), (2, "jit inside, untied"), (3, "no jit")])
def test_it_trains_as_one_process_does(world, division, order):
    reference, model = make(Untied if "untied" in order else Model)
    model = DIVISIONS[division](strict(model) if "inside" in order else model)
    model = strict(model) if "outside" in order else model
    assert_trains_like(reference, model, batch=same_batch)
    assert model.up.weight.numel() < reference.up.weight.numel()
    if order != "no jit":
        forward, backward = final_lines(model)
        assert "wait" in forward
        assert division != "paired" or (forward.count("wait"), backward.count("wait")) == (1, 1)
    expected = torch.nn.utils.clip_grad_norm_(reference.parameters(), 1)
    torch.testing.assert_close(clip_grad_norm_(model, 1), expected)


@pytest.mark.parametrize("world", [4])
def test_with_ddp_across_the_replicas(world):
    rank = dist.get_rank()
    within, _ = dist.new_subgroups_by_enumeration([[0, 1], [2, 3]])
    across, _ = dist.new_subgroups_by_enumeration([[0, 2], [1, 3]])
    reference, model = make()
    model = strict(ddp(paired(model, within), process_group=across))
    train(model, [rank // 2])
    train(reference, [0, 1])
    torch.testing.assert_close(full_state_dict(model), dict(reference.state_dict()))


@two_ranks
def test_autocast_gives_eagers_dtype(world):
    reference, model = make(lambda: nn.Sequential(nn.Linear(4, 4)))
    with torch.autocast("cpu"):
        x = torch.ones(3, 4)
        torch.testing.assert_close(strict(row_parallel(model, ["0"]))(x), reference(x), atol=0.01, rtol=0.01)


@two_ranks
@pytest.mark.parametrize("index", [-1, 11])
def test_a_token_outside_the_vocabulary_raises_on_every_rank(world, index):
    model = strict(column_parallel(nn.Sequential(nn.Embedding(11, 3)), ["0"]))
    model(torch.tensor([0, 10]))
    with pytest.raises(IndexError):
        model(torch.tensor([0, index]))


@two_ranks
def test_what_cannot_be_divided(world):
    class Own(nn.Linear):
        def forward(self, x):
            return F.linear(x, self.weight.T)

    cases = [
        (lambda: column_parallel(Model(), "up"), TypeError, "list of names"),
        (lambda: column_parallel(Model(), ["upp"]), AttributeError, "upp"),
        (lambda: column_parallel(Model(), ["norm"]), TypeError, "norm is LayerNorm"),
        (lambda: column_parallel(nn.Sequential(Own(2, 2)), ["0"]), TypeError, "as they are"),
        (lambda: column_parallel(Model(), ["head"]), ValueError, "tokens shares a parameter"),
        (lambda: column_parallel(Model(), ["gate"]), ValueError, "one of 2 ranks nothing"),
        (lambda: row_parallel(paired(Model()), ["up"]), ValueError, "already"),
        (lambda: row_parallel(nn.Sequential(nn.Embedding(4, 4, max_norm=1)), ["0"]), ValueError, "max_norm"),
        (lambda: row_parallel(ddp(Model()), ["up"]), ValueError, "before ddp"),
        (lambda: ddp(paired(Model())), ValueError, "another process_group"),
    ]
    for attempt, kind, message in cases:
        with pytest.raises(kind, match=message):
            attempt()
    model = row_parallel(column_parallel(Model(), ["up"], gather_output=False), ["down"])
    with pytest.raises(RuntimeError, match="input_is_parallel=True"):
        strict(model)(*same_batch(0, 0))
