"""A loop over experts, whose sizes the data decides, needs one entry."""

import pytest
import torch
import torch.nn.functional as F
from support import strict
from torch import nn

import thunder

EXPERTS = 6


class Gated(nn.Module):
    def __init__(self):
        super().__init__()
        self.up, self.down = nn.Linear(5, 14), nn.Linear(7, 5)

    def forward(self, x):
        gate, up = self.up(x).chunk(2, -1)
        return self.down(F.silu(gate) * up)


def by_rows(x, scores, experts):
    choice, y = scores.argmax(-1), torch.zeros_like(x)
    for number, expert in enumerate(experts):
        (rows,) = torch.where(choice == number)
        if rows.numel():
            y[rows] = expert(x[rows])
    return y


def by_masks(x, scores, experts):
    (weight, choice), y = scores.softmax(-1).max(-1), torch.zeros_like(x)
    for number in range(len(experts)):
        mask = choice == number
        if mask.any():
            y[mask] += weight[mask].unsqueeze(-1) * experts[number](x[mask])
    return y


def by_sums(x, scores, experts):
    choice, y = scores.argmax(-1), x.clone()
    for number, expert in enumerate(experts):
        mask = choice == number
        if mask.sum() == 0:
            continue
        y[mask] = expert(x[mask])
    return y


def top_two(x, scores, experts):
    (weights, chosen), y = scores.softmax(-1).topk(2), torch.zeros_like(x)
    masks = F.one_hot(chosen, len(experts)).permute(2, 1, 0)
    for number, expert in enumerate(experts):
        ranks, rows = torch.where(masks[number])
        if rows.shape[0] == 0:
            continue
        result = expert(x[None, rows].reshape(-1, x.shape[1])) * weights[rows, ranks, None]
        y.index_add_(0, rows, result.to(x.dtype))
    return y


def without_a_test(x, scores, experts):
    choice, y = scores.argmax(-1), torch.zeros_like(x)
    for number, expert in enumerate(experts):
        rows = (choice == number).nonzero().squeeze(1)
        y = y.index_add(0, rows, expert(x.index_select(0, rows)))
    return y


def compare_calls(program, tokens, calls, backward=False):
    torch.manual_seed(0)
    experts = nn.ModuleList(nn.Sequential(Gated(), nn.Tanh()) for _ in range(EXPERTS)).requires_grad_(backward)
    jitted = strict(program)
    for _ in range(calls):
        x, scores = torch.randn(tokens, 5), torch.randn(tokens, EXPERTS)
        outcomes = []
        for function in (jitted, program):
            experts.zero_grad()
            result = function(x, scores, experts)
            if backward:
                result.sum().backward()
            outcomes.append((result, [weight.grad for weight in experts.parameters()]))
        torch.testing.assert_close(*outcomes)
    return thunder.cache_misses(jitted)


@pytest.mark.parametrize("tokens", [1, 4, 40])
@pytest.mark.parametrize("program", [by_rows, by_masks, by_sums, top_two, without_a_test])
def test_one_entry_serves_every_choice(program, tokens):
    assert compare_calls(program, tokens, 12) == 1


def test_training_needs_one_entry():
    assert compare_calls(without_a_test, 4, 12, backward=True) == 1


def test_an_expert_that_is_skipped_gets_no_gradient():
    compare_calls(by_rows, 2, 4, backward=True)


def counting(x, scores, experts):
    choice, used = scores.argmax(-1), 0
    for number in range(len(experts)):
        (rows,) = torch.where(choice == number)
        if len(rows):
            used += 1
    return x * used


def appending(x, scores, experts):
    choice, found = scores.argmax(-1), []
    for number in range(len(experts)):
        if (choice == number).any():
            found.append(number)
    return x * sum(found)


def writing_elsewhere(x, scores, experts):
    choice, y = scores.argmax(-1), x.clone()
    for number in range(len(experts)):
        (rows,) = torch.where(choice == number)
        if rows.numel() > 0:
            y[0] += 1
    return y


def keeping_the_last(x, scores, experts):
    choice, last = scores.argmax(-1), None
    for number in range(len(experts)):
        (rows,) = torch.where(choice == number)
        if rows.numel():
            last = number
    return x * last


def leaving_early(x, scores, experts):
    choice, y = scores.argmax(-1), x.clone()
    for number in range(len(experts)):
        (rows,) = torch.where(choice == number)
        if rows.numel():
            y[rows] = 0
            break
    return y


def advancing(x, scores, experts):
    choice, y, factors = scores.argmax(-1), x.clone(), iter([1.0, 2.0, 3.0, 4.0, 5.0, 6.0])
    for number in range(len(experts)):
        (rows,) = torch.where(choice == number)
        if rows.numel():
            y[rows] = next(factors)
    return y


def reducing(x, scores, experts):
    choice, y = scores.argmax(-1), x.clone()
    for number in range(len(experts)):
        (rows,) = torch.where(choice == number)
        if rows.numel():
            y[rows] = x[rows].max()
    return y


def with_an_else(x, scores, experts):
    choice, y = scores.argmax(-1), x.clone()
    for number in range(len(experts)):
        (rows,) = torch.where(choice == number)
        if rows.numel():
            y[rows] = 1
        else:
            y += 1
    return y


@pytest.mark.parametrize(
    "program",
    [counting, appending, writing_elsewhere, keeping_the_last, leaving_early, advancing, reducing, with_an_else],
)
def test_a_body_that_shows_for_no_rows_keeps_its_test(program):
    assert compare_calls(program, 2, 5) > 1
