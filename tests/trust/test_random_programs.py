"""Random programs against eager, with guard zones around every kernel's buffers.

A failure prints its program and a seed. `THUNDER_TEST_SEED=<seed> pytest -k "slice and <kind>"` runs only that one.
"""

import os
import random

import pytest
from hypothesis import HealthCheck, Phase, given, note, seed, settings
from hypothesis import strategies as st
from trust import python_programs, tensor_judge, tensor_programs

KINDS = {
    "tensor": (tensor_programs.random_program, tensor_judge.assert_matches_eager),
    "python": (python_programs.random_program, python_programs.assert_matches_eager),
}
CHUNKS, PROGRAMS_IN_A_CHUNK, PROGRAMS_IN_CI = 100, 100, 40


@pytest.fixture(autouse=True)
def guard_zones(monkeypatch):
    monkeypatch.setenv("THUNDER_CPU_GUARD_ZONES", "1")
    monkeypatch.setattr("thunder_loops.structure_of", lambda region: object())  # an equal kernel may have no zones


def try_programs(kind, chunk, count):
    generate, judge = KINDS[kind]
    if "THUNDER_TEST_SEED" in os.environ:
        judge(generate(random.Random(int(os.environ["THUNDER_TEST_SEED"]))))
        return

    @seed(chunk)
    @settings(
        max_examples=count,
        deadline=None,
        database=None,
        phases=[Phase.generate],
        suppress_health_check=list(HealthCheck),
    )
    @given(st.randoms(use_true_random=True))
    def matches_eager(source):
        number = chunk << 32 | source.getrandbits(32)  # hypothesis has favourite seeds, which every chunk would repeat
        program = generate(random.Random(number))
        note(f"THUNDER_TEST_SEED={number}\n{program}")
        judge(program)

    matches_eager()


@pytest.mark.parametrize("kind", KINDS)
def test_slice(kind):
    try_programs(kind, CHUNKS, PROGRAMS_IN_CI)


@pytest.mark.sweep
@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("chunk", range(CHUNKS))
def test_chunk(chunk, kind):
    try_programs(kind, chunk, PROGRAMS_IN_A_CHUNK)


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
