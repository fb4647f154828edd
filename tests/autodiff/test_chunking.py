"""A wide product that feeds a reduction over its rows runs in chunks, forward and backward."""

import pytest
import torch
import torch.nn.functional as F
from support import assert_like_eager, leaf, names, strict

import thunder
from thunder_autodiff.chunking import rewriting

CLASSES = 50


@pytest.fixture(autouse=True)
def small_sizes_count(monkeypatch):
    torch.manual_seed(0)
    monkeypatch.setattr(rewriting, "SMALLEST_BYTES", 0)
    monkeypatch.setitem(rewriting.FEWEST_ROWS, "cpu", 7)


def arguments(length=11):
    targets = torch.randint(CLASSES, (3, length))
    targets[0, 2] = 5
    return leaf(3, length, 8), leaf(CLASSES, 8), leaf(CLASSES), targets


def flat(h, w, b, y, **options):
    return F.cross_entropy(F.linear(h, w, b).view(-1, CLASSES), y.view(-1), **options)


def shifted(h, w, b, y):
    logits = (h @ w.T).float()[:, :-1].contiguous()
    return F.cross_entropy(logits.view(-1, CLASSES), y[:, 1:].reshape(-1), ignore_index=5)


def with_z_loss(h, w, b, y):
    logits = F.linear(h, w).flatten(0, 1)
    penalty = logits.logsumexp(-1).square().mean()
    return F.cross_entropy(logits, y.flatten()) + 0.1 * penalty, (logits.argmax(-1) == y.flatten()).sum()


def chosen_tokens(h, w, b, y):
    logits = F.linear(h, w, b) / 0.7
    return logits.gather(-1, y[..., None]).squeeze(-1) - logits.logsumexp(-1)


def by_hand(h, w, b, y):
    logits = F.linear(h, w)
    logits = logits - logits.amax(-1).unsqueeze(-1).detach()
    return (logits.exp().sum(-1).log() * (y > 9)).mean()


def distilled(h, w, b, y):
    with torch.no_grad():
        teacher = F.linear(h.flip(-1), w * 2).softmax(-1)
    return F.kl_div(F.linear(h, w, b).log_softmax(-1), teacher, reduction="batchmean")


def with_logits(h, w, b, y):
    logits = F.linear(h, w, b)
    return F.cross_entropy(logits.view(-1, CLASSES), y.view(-1)), logits


def entropy(h, w, b, y):
    log_odds = F.linear(h, w).log_softmax(-1)
    return -(log_odds.exp() * log_odds).sum()


PROGRAMS = {
    "plain": flat,
    "options": lambda *args: flat(*args, weight=torch.arange(CLASSES) / 9, ignore_index=5, label_smoothing=0.1),
    "sum": lambda *args: flat(*args, reduction="sum") * 0.1,
    "none": lambda *args: flat(*args, reduction="none"),
    "classes second": lambda h, w, b, y: F.cross_entropy(F.linear(h, w).transpose(1, 2), y),
    "soft-capped": lambda h, w, b, y: F.cross_entropy((3 * (F.linear(h, w) / 3).tanh()).flatten(0, 1), y.flatten()),
    "nll": lambda h, w, b, y: F.nll_loss(F.linear(h, w).log_softmax(-1).flatten(0, 1), y.flatten()),
    "log-probabilities": lambda h, w, b, y: F.linear(h, w).log_softmax(-1).gather(2, y.unsqueeze(2)),
    **{each.__name__: each for each in (shifted, with_z_loss, chosen_tokens, by_hand, distilled, with_logits, entropy)},
}


def wide_tensors(jitted):
    traces = thunder.last_traces(jitted)[-1], *thunder.last_backward_traces(jitted)[-1:]
    outs = (out for trace in traces for line in trace.body for leaf in line.leaves() for out in leaf.flat_proxy_outs)
    return {out.storage for out in outs if getattr(out, "ndim", 0) and out.numel() >= 30 * CLASSES}


@pytest.mark.parametrize("name", PROGRAMS)
def test_it_gives_eagers_results_and_gradients(name):
    jitted = assert_like_eager(PROGRAMS[name], *arguments(), tolerance=1e-4)
    assert any(each.startswith("in_chunks") for each in names(thunder.last_traces(jitted)[-1]))
    assert name == "with_logits" or not wide_tensors(jitted)


def test_a_sum_needs_no_second_pass():
    jitted = assert_like_eager(flat, *arguments(), tolerance=1e-4)
    assert not any(each.startswith("in_chunks") for each in names(thunder.last_backward_traces(jitted)[-1]))


def test_logits_that_leave_exist_once():
    jitted = strict(with_logits, executors=())
    jitted(*arguments())[0].backward()
    outs = (out for line in thunder.last_traces(jitted)[-1].body for out in line.flat_proxy_outs)
    assert len({out.storage for out in outs if out.numel() >= 30 * CLASSES}) == 1


def test_other_numbers_of_rows_need_no_entry():
    jitted = strict(shifted)
    for length in (11, 13, 30, 4):
        h, w, b, y = arguments(length)
        found = [torch.autograd.grad(function(h, w, b, y), (h, w)) for function in (jitted, shifted)]
        torch.testing.assert_close(*found)
    assert thunder.cache_misses(jitted) == 2


def test_a_second_derivative():
    def penalty(function, h, w, b, y):
        (grad,) = torch.autograd.grad(function(h, w, b, y), h, create_graph=True)
        return torch.autograd.grad(grad.square().sum(), w)

    args = arguments()
    expected = penalty(flat, *args)
    torch.testing.assert_close(penalty(strict(flat), *args), expected)
    torch.testing.assert_close(strict(penalty)(flat, *args), expected)


def test_a_whole_step_under_autocast():
    def step(h, w, b, y):
        with torch.autocast("cpu", torch.bfloat16):
            loss = flat(h, w, b, y)
        return torch.autograd.grad(loss, (h, w, b))

    args, jitted = arguments(), strict(step)
    torch.testing.assert_close(jitted(*args), step(*args), rtol=2e-2, atol=2e-3)
    assert "in_chunks_with_gradients" in names(thunder.last_traces(jitted)[-1])


def test_a_bad_target_raises_as_in_eager():
    h, w, b, y = arguments()
    y[1, 1] = CLASSES
    with pytest.raises(IndexError, match="out of bounds"):
        strict(flat)(h, w, b, y)


@pytest.mark.parametrize(
    "program",
    [
        lambda h, w, b, y: F.linear(h, w).softmax(1).sum(-1),
        lambda h, w, b, y: F.linear(h, w).relu() @ w,
        lambda h, w, b, y: F.linear(h, w)[..., :7].sum(-1),
        lambda h, w, b, y: F.linear(h, w).sum(0).logsumexp(-1),
        lambda h, w, b, y: (lambda logits: (logits - logits.mean()).amax(-1))(F.linear(h, w)),
        lambda h, w, b, y: (lambda logits: (logits * logits.amax(-1, True).flip(0)).sum())(F.linear(h, w)),
    ],
)
def test_what_mixes_rows_is_left_whole(program):
    jitted = assert_like_eager(program, *arguments(), tolerance=1e-4)
    assert not any(each.startswith("in_chunks") for each in names(thunder.last_traces(jitted)[-1]))
