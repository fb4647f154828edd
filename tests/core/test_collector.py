"""A compilation leaves the garbage collector as it found it."""

import gc

import torch
from support import strict


def frozen_during_a_compilation():
    counts = []
    strict(torch.sin, transforms=[lambda trace: counts.append(gc.get_freeze_count()) or trace])(torch.ones(2))
    return counts[0]


def test_old_objects_are_skipped_only_while_it_compiles():
    assert frozen_during_a_compilation() > 100_000
    assert gc.get_freeze_count() == 0


def test_what_the_program_has_frozen_stays_frozen():
    gc.freeze()
    try:
        before = gc.get_freeze_count()
        assert frozen_during_a_compilation() <= before
        assert gc.get_freeze_count() > before // 2
    finally:
        gc.unfreeze()
