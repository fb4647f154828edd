"""Contributes the passes that run on every program."""

from thunder_core import Option, Transform, hookimpl
from thunder_passes.cleanup import cse, dce, decompose, free_dead_tensors, remove_casts
from thunder_passes.data_writes import keep_versions
from thunder_passes.errors import check_unread_indexes, journal_effects
from thunder_passes.functionalize import functionalize
from thunder_passes.randomness import seed_random_numbers
from thunder_passes.reinplace import reinplace


@hookimpl
def thunder_transforms() -> list[Transform]:
    cleanup = [decompose, remove_casts, cse, reinplace, journal_effects, dce, check_unread_indexes, keep_versions]
    return [functionalize, seed_random_numbers, *cleanup, free_dead_tensors]


@hookimpl
def thunder_options() -> list[Option]:
    return [
        Option("only_execute_prims", "whether executors see only primitives", bool),
        Option(
            "disable_inplace_copy_check", "whether to skip the check that a write to an input is safe to fuse", bool
        ),
    ]
