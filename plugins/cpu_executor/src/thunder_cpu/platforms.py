"""Where the executor may run.

Its tests run on Linux. On macOS it first has to pass a self-test, in a process of its own: a system that forbids
generated code, or a fault in that code, kills the process that runs it.
"""

from __future__ import annotations

import functools
import importlib.metadata
import os
import platform
import subprocess
import sys
import tempfile

import torch

from thunder_core import store

_TESTED = {("linux", "x86_64"), ("linux", "aarch64")}
_AFTER_A_SELF_TEST = {("darwin", "arm64")}
_SELF_TEST_SECONDS = 120

is_in_self_test = False


def why_unsupported() -> str | None:
    """Say why no code may be generated on this system, or give `None`."""
    system = sys.platform, platform.machine()
    if system in _TESTED or is_in_self_test:
        return None
    if system in _AFTER_A_SELF_TEST:
        return self_test_failure()
    return "it generates code for Linux on x86-64 and Arm64, and macOS on Arm64, not for {} on {}".format(*system)


@functools.cache
def self_test_failure() -> str | None:
    """Say how the self-test fails, or give `None`. A pass is kept on disk until the system or a library changes."""
    if getattr(sys, "frozen", False) or not sys.executable:
        return "its self-test needs a Python interpreter to start, and this application has none"
    versions = [importlib.metadata.version(name) for name in ("llvmlite", "thunder-cpu")]
    key = store.key_of("self-test", sys.executable, sys.version, list(os.uname()[2:]), torch.__version__, versions)
    if store.read("cpu", key) is None:
        if (failure := _run_self_test()) is not None:
            return f"its self-test failed ({failure}). For details, run: python -m thunder_cpu.self_test"
        store.write("cpu", key, b"passed")
    return None


def _run_self_test() -> str | None:
    command = [sys.executable, "-P", "-m", "thunder_cpu.self_test"]
    environment = {name: value for name, value in os.environ.items() if not name.startswith("THUNDER_")}
    environment["PYTHONPATH"] = os.pathsep.join(str(folder) for folder in sys.path if folder)
    try:
        with tempfile.TemporaryDirectory() as folder:
            environment["THUNDER_CACHE_DIR"] = folder
            done = subprocess.run(command, env=environment, cwd=folder, capture_output=True, timeout=_SELF_TEST_SECONDS)
    except (OSError, subprocess.TimeoutExpired) as error:
        return str(error)
    if done.returncode < 0:
        return f"killed by signal {-done.returncode}"
    last_line = done.stderr.decode(errors="replace").strip().rpartition("\n")[2]
    return f"exit status {done.returncode}: {last_line}" if done.returncode else None
