"""Random programs against eager, with guard zones around every kernel's buffers.

A failure prints its program and a seed. `THUNDER_TEST_SEED=<seed> pytest -k "slice and <kind>"` runs only that one.
"""

import os
import random

import pytest
from trust import extreme_programs, python_programs, situations, tensor_judge, tensor_programs

KINDS = {
    "tensor": (tensor_programs.random_program, tensor_judge.assert_matches_eager),
    "python": (python_programs.random_program, python_programs.assert_matches_eager),
    "situation": (situations.random_situation, situations.assert_matches_eager),
    "extreme": (extreme_programs.random_program, extreme_programs.assert_matches_eager),
}
COUNTS = {"tensor": 3000, "python": 12_500, "situation": 2000, "extreme": 2500}
PROGRAMS_IN_A_CHUNK, PROGRAMS_IN_CI = 100, 30


@pytest.fixture(autouse=True)
def guard_zones(monkeypatch):
    monkeypatch.setenv("THUNDER_CPU_GUARD_ZONES", "1")
    monkeypatch.setattr("thunder_loops.structure_of", lambda region: object())  # an equal kernel may have no zones


def try_programs(kind, seeds):
    generate, judge = KINDS[kind]
    for seed in [int(os.environ["THUNDER_TEST_SEED"])] if "THUNDER_TEST_SEED" in os.environ else seeds:
        program = generate(random.Random(seed))
        try:
            judge(program)
        except Exception as error:
            error.add_note(f"THUNDER_TEST_SEED={seed}\n{program}")
            raise


@pytest.mark.parametrize("kind", KINDS)
def test_slice(kind):
    try_programs(kind, range(PROGRAMS_IN_CI))


@pytest.mark.sweep
@pytest.mark.parametrize(
    ("kind", "first"), [(k, first) for k in KINDS for first in range(0, COUNTS[k], PROGRAMS_IN_A_CHUNK)]
)
def test_chunk(kind, first):
    try_programs(kind, range(first, first + PROGRAMS_IN_A_CHUNK))


def test_the_tensor_judge_sees_a_wrong_line():
    def subtract_instead(trace):
        from thunder_prims import prims

        leaves = (leaf for line in trace.body for leaf in line.leaves())
        return trace.with_body(leaf.replace(sym=prims.sub) if leaf.sym is prims.add else leaf for leaf in leaves)

    with pytest.raises(AssertionError, match=r"not (close|equal)"):
        for number in range(100):
            program = tensor_programs.random_program(random.Random(number))
            tensor_judge.assert_matches_eager(program, transforms=[subtract_instead], executors=())


def test_the_python_judge_sees_a_missing_guard():
    with pytest.raises(AssertionError, match=r"call \d: "):
        for number in range(100):
            program = python_programs.random_program(random.Random(number))
            program.options.update(cache="same input", fallback="eager")
            python_programs.assert_matches_eager(program)
