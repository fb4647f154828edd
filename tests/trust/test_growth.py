"""Compiling is close to linear in the program. The work is counted in calls of Python functions, and never timed."""

import cProfile
import pstats
import random
import runpy
from pathlib import Path

import pytest

import thunder

FAMILIES = runpy.run_path(str(Path(__file__).parents[2] / "benchmarks" / "families.py"))["FAMILIES"]


def calls_to_compile(name, size):
    step, profile = FAMILIES[name](lambda program: thunder.jit(program, fallback="error"), size), cProfile.Profile()
    profile.runcall(step)
    return pstats.Stats(profile).total_calls


@pytest.mark.parametrize("name", FAMILIES)
def test_four_times_the_program_takes_at_most_six_times_the_work(name, monkeypatch):
    monkeypatch.setattr("thunder_loops.structure_of", lambda region: object())  # or the larger would share kernels
    calls_to_compile(name, 2)  # which imports what it needs

    size = random.Random(name).randint(5, 7)
    assert calls_to_compile(name, 4 * size) <= 6 * calls_to_compile(name, size)
