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


def test_a_mask_that_comes_late_is_symbolic_at_once():
    def masked(ids, mask=None):
        return ids * 2 if mask is None else ids * mask

    jitted = strict(masked)
    for length in (3, 4):
        jitted(torch.ones(1, length, dtype=torch.int64))
    for shape in ((2, 5), (3, 7)):
        ids, mask = torch.randint(9, (2, *shape))
        assert torch.equal(jitted(ids, mask), ids * mask)
    assert thunder.cache_misses(jitted) == 3


class Preallocated:
    def __init__(self, capacity):
        self.capacity = capacity
        self.rows = None


def test_the_capacity_of_a_cache_is_symbolic_once_lengths_vary():
    def fill(ids, cache=None):
        if cache is None:
            return ids + 1
        if cache.rows is None:
            cache.rows = torch.zeros(cache.capacity)
        return cache.rows + ids.sum()

    jitted = strict(fill)
    for length in (3, 4):
        jitted(torch.ones(1, length, dtype=torch.int64))
    for length, capacity in ((5, 20), (6, 33)):
        cache = Preallocated(capacity)
        for ids in (torch.ones(1, length, dtype=torch.int64), torch.ones(1, 1, dtype=torch.int64)):
            assert torch.equal(jitted(ids, cache), torch.full((capacity,), float(ids.numel())))
    assert thunder.cache_misses(jitted) == 4
