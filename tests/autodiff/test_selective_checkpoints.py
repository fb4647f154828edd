"""A checkpoint's policy decides which results backward computes again."""

import collections
import functools

import pytest
import torch
from support import assert_like_eager, leaf
from torch.utils.checkpoint import CheckpointPolicy, checkpoint, create_selective_checkpoint_contexts, noop_context_fn

import thunder

aten = torch.ops.aten


def every_other_product():
    counts = collections.defaultdict(int)

    def policy(context, operator, *args, **kwargs):
        counts[context.is_recompute] += operator == aten.mm.default
        return operator == aten.mm.default and counts[context.is_recompute] % 2 == 1

    return create_selective_checkpoint_contexts(policy)


def wide_products(context, operator, *args, **kwargs):
    is_wide = operator is aten.mm.default and args[1].shape[1] > 4
    return CheckpointPolicy.MUST_SAVE if is_wide else CheckpointPolicy.PREFER_RECOMPUTE


@pytest.mark.parametrize(
    ("context_fn", "recomputed"),
    [
        (noop_context_fn, 2),
        (functools.partial(create_selective_checkpoint_contexts, [aten.mm.default]), 0),
        (functools.partial(create_selective_checkpoint_contexts, wide_products), 1),
        (every_other_product, 1),
    ],
)
def test_what_the_policy_saves_is_not_recomputed(context_fn, recomputed):
    def block(x, up, down):
        return ((x @ up).sin() @ down).cos()

    def function(*args):
        return checkpoint(block, *args, use_reentrant=False, context_fn=context_fn).sum()

    jitted = assert_like_eager(function, leaf(3, 4), leaf(4, 8), leaf(8, 4), executors=())
    products = [each for each in thunder.explain(jitted).backward if each.name in ("matmul", "mm")]
    assert len(products) == 4 + recomputed
