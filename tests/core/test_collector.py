"""A compilation leaves the garbage collector as it found it."""

import gc

import torch
from support import strict


def collections_during_a_compilation():
    generations = []

    def make_many_objects(trace):
        gc.callbacks.append(lambda phase, info: generations.append(info["generation"]))
        kept = [[] for _ in range(100_000)]
        gc.callbacks.pop()
        del kept
        return trace

    strict(torch.sin, transforms=[make_many_objects])(torch.ones(2))
    return generations


def test_it_collects_rarely_only_while_it_compiles():
    thresholds = gc.get_threshold()
    assert collections_during_a_compilation() == []
    assert gc.get_threshold() == thresholds and gc.isenabled() and gc.get_freeze_count() < 1000


def test_what_the_program_has_frozen_stays_frozen():
    gc.freeze()
    try:
        before = gc.get_freeze_count()
        collections_during_a_compilation()
        assert before // 2 < gc.get_freeze_count() <= before
    finally:
        gc.unfreeze()
