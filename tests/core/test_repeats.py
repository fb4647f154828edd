"""A repeated layer is planned and compiled once, and its guards are written once."""

import pytest
import torch
from support import assert_like_eager, strict
from torch import nn

import thunder
from thunder_core.testing import claimed_lines


class Block(nn.Module):
    def __init__(self, index):
        super().__init__()
        self.index = index
        self.norm, self.up, self.down = nn.LayerNorm(8), nn.Linear(8, 16), nn.Linear(16, 8)

    def forward(self, x):
        for _ in range(4):
            x = x + self.down(self.up(self.norm(x)).tanh()) * 0.1
        return x if self.index >= 0 else -x


def network(depth):
    return nn.Sequential(*map(Block, range(depth))).requires_grad_(False)


def kernels_of(jitted):
    return [line.sym.python_impl for line in claimed_lines(jitted, "cpu")]


def test_more_layers_need_no_more_kernels():
    counts = []
    for depth in (12, 36):
        kernels = kernels_of(assert_like_eager(network(depth), torch.randn(2, 8)))
        counts.append((len(set(kernels)), len(kernels)))
    assert counts[1][0] <= counts[0][0] <= 3 and counts[1][1] >= 36


def test_a_few_layers_stay_one_kernel():
    assert len(kernels_of(assert_like_eager(network(3), torch.randn(2, 8)))) == 1


def test_the_cut_is_where_least_is_in_flight():
    jitted = assert_like_eager(network(12), torch.randn(2, 8))
    assert {tuple(out.shape for out in line.flat_proxy_outs) for line in claimed_lines(jitted, "cpu")} == {((2, 8),)}


def test_an_unrolled_loop_with_writes_and_gradients():
    def iterate(x, weight, total):
        for step in range(60):
            x = (x @ weight).sin() * 0.5 + 0.1
            total[step % 3] += x.detach().sum()
        return x

    weight = torch.randn(16, 16) / 8
    jitted = assert_like_eager(iterate, torch.randn(2, 16, requires_grad=True), weight, torch.zeros(3), tolerance=1e-4)
    assert len(set(kernels_of(jitted))) < len(kernels_of(jitted))


def test_a_chain_that_stays_in_registers_is_not_cut():
    def iterate(x):
        for _ in range(100):
            x = (x * 0.9).sin() + 0.1
        return x

    assert len(kernels_of(assert_like_eager(iterate, torch.randn(500)))) == 1


def test_equal_modules_share_their_guards():
    lengths = []
    for depth in (10, 30):
        jitted = strict(network(depth), executors=())
        jitted(torch.randn(2, 8))
        prologue = thunder.last_prologue_traces(jitted)[0]
        assert str(prologue).count("'_forward_hooks'") < 10
        lengths.append(len(prologue.body))
    assert (lengths[1] - lengths[0]) / 20 < 40  # for a block's four modules


CHANGES = {
    "hook": lambda block: block.up.register_forward_hook(lambda module, args, result: result * 2),
    "forward": lambda block: setattr(block.norm, "forward", torch.neg),
    "no bias": lambda block: setattr(block.down, "bias", None),
    "setting": lambda block: setattr(block.norm, "eps", 1.0),
    "index": lambda block: setattr(block, "index", -1),
    "child": lambda block: setattr(block, "norm", nn.Tanh()),
    "weight": lambda block: setattr(block.up, "weight", nn.Parameter(torch.ones(16, 8), False)),
}


@pytest.mark.parametrize("change", CHANGES)
def test_a_change_to_one_of_the_equal_modules_is_seen(change):
    model, x = network(8), torch.randn(2, 8)
    jitted = strict(model, executors=())
    before = [jitted(x) for _ in range(3)][-1]
    assert "guards_of_Linear" in str(thunder.last_prologue_traces(jitted)[0])
    CHANGES[change](model[5])
    assert not torch.allclose(model(x), before)
    torch.testing.assert_close(jitted(x), model(x))
