"""Calls that libraries make in their models, and what is said about those that cannot be compiled."""

import contextlib

import numpy as np
import pytest
import torch
from conformance.judging import compiles_like_eager
from support import strict
from torch import nn

import thunder


@compiles_like_eager
def test_a_block_of_flags(compile):
    def loss(logits):
        with torch.backends.cudnn.flags(enabled=False, benchmark=True):
            flags = torch.backends.cudnn.enabled, torch.backends.cudnn.benchmark
            return nn.functional.ctc_loss(logits.log_softmax(-1), targets, (5,), (2,)), flags

    logits, targets = torch.randn(5, 1, 4, requires_grad=True), torch.tensor([[1, 2]])
    out, flags = compile(loss)(logits)
    return out, flags, torch.autograd.grad(out, logits), torch.backends.cudnn.enabled


@pytest.mark.skipif(not torch.backends.mkldnn.is_available(), reason="needs oneDNN")
@pytest.mark.parametrize("is_on", [False, True])
def test_an_operator_runs_under_the_flags(is_on):
    def convolve(x):
        with contextlib.nullcontext() if is_on else torch.backends.mkldnn.flags(enabled=False, allow_tf32=None):
            return layer(x)

    layer, x = nn.Conv2d(8, 8, 3), torch.randn(2, 8, 32, 32)
    jitted = strict(convolve, executors=())
    jitted(x)
    with torch.profiler.profile() as profile:
        jitted(x)
    assert ("aten::mkldnn_convolution" in {event.name for event in profile.events()}) == is_on


def test_a_flag_that_stays_changed(monkeypatch):
    def function(x):
        torch.backends.cudnn.benchmark = True
        return x + 1

    # Importing PyTorch's operator database, as other tests do, forbids setting a flag.
    monkeypatch.setitem(torch.backends.flags_frozen.__globals__, "__allow_nonbracketed_mutation_flag", True)
    jitted = strict(function)
    for _ in range(2):
        monkeypatch.setattr(torch.backends.cudnn, "benchmark", False)
        jitted(torch.ones(2))
        assert torch.backends.cudnn.benchmark


@compiles_like_eager
def test_a_module_that_is_moved_to_where_it_is_and_legacy_constructors(compile):
    layer = nn.Linear(2, 2)
    jitted = compile(lambda x: (layer.to(torch.device("cpu")).float()(torch.Tensor(x)), torch.ByteTensor([1, 2])))
    return jitted(np.ones(2)), jitted(np.zeros(2, np.float32))


@compiles_like_eager
def test_a_jagged_batch_that_is_made_in_the_call(compile):
    return compile(lambda x: torch.nested.nested_tensor([x, x[1:]], layout=torch.jagged).sin())(
        torch.randn(3, 2)
    ).values()


def forked(x):
    with torch.random.fork_rng(devices=[]):
        return x + 1


@pytest.mark.parametrize(
    ("function", "construct", "remedy"),
    [
        (forked, "torch.random.fork_rng()", "Seed before the call"),
        (lambda x: torch.manual_seed(0), "torch.manual_seed()", "Seed before the call"),
        (lambda x: torch.Generator(), "torch.Generator", "Seed before the call"),
        (lambda x: torch.set_default_dtype(torch.float32), "torch.set_default_dtype()", "Change the setting"),
        (lambda x: torch.from_dlpack(x), "torch.from_dlpack()", "torch.library.custom_op"),
        (lambda x: nn.Linear(2, 2)(x), "a new Parameter", "before the call"),
    ],
)
def test_a_reason_names_the_users_construct_and_a_remedy(function, construct, remedy):
    with pytest.raises(thunder.FallbackError) as refusal:
        strict(function)(torch.ones(2))
    reason, line, advice, _ = str(refusal.value).splitlines()
    assert construct in reason and "torch._" not in reason and "test_library_calls.py" in line and remedy in advice


def test_a_reason_to_recompile_is_one_short_line_with_its_source():
    def function(x, label):
        if x.sum() > 0:
            x = x + len(label)
        if x.shape[0] < 8:
            x = x * 2
        return x

    jitted = strict(function, cache="symbolic values")
    for x, label in ((torch.ones(3), ""), (-torch.ones(3), ""), (-torch.ones(9), ""), (-torch.ones(9), "a\n" * 500)):
        jitted(x, label)
    reasons = [reason.splitlines() for reason in thunder.explain(jitted).recompilations]
    assert [len(lines) for lines in reasons] == [2, 2, 2] and all(len(lines[0]) < 120 for lines in reasons)
    assert "another path" in reasons[0][0] and "if x.sum() > 0" in reasons[0][1]
    assert "< 8" in reasons[1][0] and "if x.shape[0] < 8" in reasons[1][1]


def test_a_forward_that_replaces_the_classs_runs_compiled(monkeypatch):
    class Model(nn.Module):
        def forward(self, x):
            return x

    def forward(self, x):
        return x.numpy()

    jitted = strict(Model())
    monkeypatch.setattr(Model, "forward", forward)
    with pytest.raises(thunder.FallbackError, match="numpy"):
        jitted.forward(torch.ones(2))
