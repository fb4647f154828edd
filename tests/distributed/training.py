"""A small model, and its training on several ranks beside the same training in one process."""

import contextlib
import copy
import functools

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from support import strict
from torch import nn

import thunder
from thunder.distributed import FSDPType, ddp, fsdp, full_state_dict

SMALL_BUCKETS = 500 / 2**20
STRATEGIES = {
    "ddp": functools.partial(ddp, bucket_size_in_mb=SMALL_BUCKETS),
    "zero2": functools.partial(fsdp, sharding_strategy=FSDPType.ZERO2, bucket_size_in_mb=SMALL_BUCKETS),
    "zero3": functools.partial(fsdp, sharding_strategy=FSDPType.ZERO3, bucket_size_in_mb=SMALL_BUCKETS),
}

two_ranks, three_ranks = pytest.mark.parametrize("world", [2]), pytest.mark.parametrize("world", [3])
each_strategy = pytest.mark.parametrize("strategy", ["ddp", pytest.param("zero2", marks=pytest.mark.sweep), "zero3"])


class Model(nn.Module):
    """No size divides by 2 or 3. It has a tied weight, a 0-d one, a frozen one and one that nothing uses."""

    def __init__(self):
        super().__init__()
        self.tokens = nn.Embedding(11, 7)
        self.position = nn.Parameter(torch.randn(1, 5, 7))
        self.scale = nn.Parameter(torch.tensor(0.7))
        self.up, self.down, self.norm = nn.Linear(7, 13), nn.Linear(13, 7), nn.LayerNorm(7)
        self.gate, self.unused = nn.Linear(7, 1), nn.Linear(2, 2)
        self.head = nn.Linear(7, 11, bias=False)
        self.head.weight = self.tokens.weight
        self.up.bias.requires_grad_(False)
        self.register_buffer("offset", torch.randn(7))

    def hidden(self, tokens):
        x = self.tokens(tokens) + self.position + self.offset
        return x + self.down(F.gelu(self.up(x))) * self.gate(x).sigmoid()

    def loss(self, x, targets):
        return F.cross_entropy(self.head(self.norm(x)).flatten(0, 1) * self.scale, targets.flatten())

    def forward(self, tokens, targets):
        return self.loss(self.hidden(tokens), targets)


def batch(step, rank):
    return torch.randint(11, (2, 4, 5), generator=torch.Generator().manual_seed(100 * step + rank)).unbind()


def make(kind=Model):
    """The first rank's model, and this rank's, which starts with other values."""
    torch.manual_seed(0)
    reference = kind()
    torch.manual_seed(dist.get_rank())
    return reference, kind() if dist.get_rank() else copy.deepcopy(reference)


def optimizer_for(model):
    return torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9, weight_decay=0.1)


def train(model, ranks, *, steps=range(3), parts=1, no_sync=False, optimizer=None, batch=batch):
    """Train on the batches of these ranks, and return each one's losses. A step has `parts` backward passes."""
    optimizer, losses = optimizer or optimizer_for(model), {rank: [] for rank in ranks}
    for step in steps:
        optimizer.zero_grad()
        for part in range(parts):
            for rank in ranks:
                with model.no_sync() if no_sync and part < parts - 1 else contextlib.nullcontext():
                    loss = model(*batch(step * parts + part, rank))
                    (loss / len(ranks) / parts).backward()
                losses[rank].append(loss.item())
        optimizer.step()
    return losses


def assert_trains_like(reference, model, *, no_sync=False, state_of=full_state_dict, **options):
    rank = dist.get_rank()
    expected = train(reference, range(dist.get_world_size()), **options)[rank]
    actual = train(model, [rank], no_sync=no_sync, **options)[rank]
    torch.testing.assert_close(torch.tensor(actual), torch.tensor(expected))
    torch.testing.assert_close(state_of(model), dict(reference.state_dict()))


def wrapped(model, strategy, order="jit outside", jit=strict):
    return jit(STRATEGIES[strategy](model)) if order == "jit outside" else STRATEGIES[strategy](jit(model))


def lines(trace):
    return [line.sym.name for line in trace.body if line.sym.name != "del"]


def final_lines(jitted):
    return lines(thunder.last_traces(jitted)[-1]), lines(thunder.last_backward_traces(jitted)[-1])


@contextlib.contextmanager
def counting():
    """The names of the collectives that this rank really starts."""
    started = []
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        yield started
    events = sorted(profile.events(), key=lambda event: event.time_range.start)
    started += [event.name.removeprefix("c10d::").strip("_") for event in events if event.name.startswith("c10d::")]
