"""What has changed once is foreseen elsewhere, so that fewer calls compile."""

import torch
from support import strict

import thunder


def step(ids, cache):
    new = ids.float()[..., None].expand(-1, -1, 4)
    return new * 2 if cache is None else torch.cat([cache, new * 2], dim=1)


def decode(function, length):
    cache = function(torch.arange(length)[None], None)
    for token in range(4):
        cache = function(torch.tensor([[token]]), cache)
    return cache


def test_a_cache_is_symbolic_from_its_first_use():
    jitted = strict(step)
    assert torch.equal(decode(jitted, 5), decode(step, 5))
    assert thunder.cache_misses(jitted) == 2
    assert thunder.last_traces(jitted)[0].args[-1].shape[::2] == (1, 4)


def test_nothing_is_foreseen_with_constant_values():
    jitted = strict(step, cache="constant values")
    assert torch.equal(decode(jitted, 5), decode(step, 5))
    assert thunder.cache_misses(jitted) == 5
