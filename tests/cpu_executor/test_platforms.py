"""The self-test that turns the executor on for macOS, and what can be checked of that system from Linux."""

import os
import platform
import subprocess
import sys
from pathlib import Path

import pytest
import torch

import thunder
from thunder_cpu import platforms
from thunder_cpu.executor import CpuExecutor


@pytest.fixture
def as_on_a_mac(monkeypatch, tmp_path):
    monkeypatch.setattr(platforms, "_AFTER_A_SELF_TEST", platforms._TESTED | platforms._AFTER_A_SELF_TEST)
    monkeypatch.setattr(platforms, "_TESTED", set())
    monkeypatch.setenv("THUNDER_CACHE_DIR", str(tmp_path / "cache"))
    platforms.self_test_failure.cache_clear()
    yield
    platforms.self_test_failure.cache_clear()


@pytest.mark.usefixtures("as_on_a_mac")
def test_the_self_test_passes_and_runs_once(monkeypatch):
    monkeypatch.setenv("THUNDER_DISABLE", "cpu")  # the user's settings do not reach it
    assert CpuExecutor().unavailable() is None
    platforms.self_test_failure.cache_clear()
    monkeypatch.setattr(subprocess, "run", None)
    assert CpuExecutor().unavailable() is None


@pytest.mark.usefixtures("as_on_a_mac")
@pytest.mark.parametrize(
    ("ending", "reason"), [("kill -9 $$", "killed by signal 9"), ("echo no memory >&2; exit 1", "no memory")]
)
def test_after_a_failed_self_test_programs_run_unfused(ending, reason, monkeypatch, tmp_path):
    interpreter = tmp_path / "python"
    interpreter.write_text(f"#!/bin/sh\n{ending}\n")
    interpreter.chmod(0o755)
    monkeypatch.setattr(sys, "executable", str(interpreter))
    monkeypatch.setattr("thunder_core.executors.ranking._unfused", set())
    with pytest.warns(match=reason):
        compiled = thunder.jit(lambda x: x.sin() + 1, fallback="error")
        torch.testing.assert_close(compiled(torch.ones(3)), torch.ones(3).sin() + 1)
    assert not any(line.sym.is_fusion for line in thunder.last_traces(compiled)[-1].body)
    platforms.self_test_failure.cache_clear()
    assert reason in CpuExecutor().unavailable()


def test_the_self_test_finds_a_wrong_kernel(monkeypatch, fresh_kernels):
    from thunder_cpu import self_test
    from thunder_cpu.llvm import linking

    spec = linking.KernelSpec
    monkeypatch.setattr(linking, "KernelSpec", lambda source, options: spec(source.replace("fsub", "fadd"), options))
    with pytest.raises(AssertionError, match="not close"):
        self_test.run()


def test_another_system_is_named(monkeypatch):
    monkeypatch.setattr(platform, "machine", lambda: "riscv64")
    assert f"not for {sys.platform} on riscv64" in CpuExecutor().unavailable()


def test_mach_o_objects_link_and_pass_the_self_test(tmp_path):
    environment = os.environ | {"THUNDER_CACHE_DIR": str(tmp_path)}
    command = [sys.executable, Path(__file__).with_name("with_mach_o.py")]
    done = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert {"aligned_alloc", "sinh", "torch_parallel_for", "PyErr_Occurred"} <= set(done.stdout.split())
