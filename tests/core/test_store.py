import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest

from thunder_core import store

KEY, CODE = "ab" * 32, b"machine code"


@pytest.fixture
def root(tmp_path, monkeypatch):
    monkeypatch.setenv("THUNDER_CACHE_DIR", str(tmp_path))
    return tmp_path / "cpu"


def test_it_gives_back_what_was_written_and_is_private(root):
    assert store.read("cpu", KEY) is None
    store.write("cpu", KEY, CODE)
    assert store.read("cpu", KEY) == CODE
    assert root.stat().st_mode & 0o077 == 0


@pytest.mark.parametrize("damage", [lambda data: b"", lambda data: data[:-1], lambda data: data[:-1] + b"?"])
def test_a_damaged_file_is_a_miss(root, damage):
    store.write("cpu", KEY, CODE)
    path = root / "ab" / KEY
    path.write_bytes(damage(path.read_bytes()))
    assert store.read("cpu", KEY) is None


def test_a_file_under_another_key_is_a_miss(root):
    store.write("cpu", KEY, CODE)
    (root / "ab" / KEY).rename(root / "ab" / KEY[:-1])
    assert store.read("cpu", KEY[:-1]) is None


@pytest.mark.parametrize("folder", ["", "ab"])
def test_a_folder_that_others_can_write_is_not_trusted(root, folder):
    store.write("cpu", KEY, CODE)
    (root / folder).chmod(0o777)
    assert store.read("cpu", KEY) is None


def test_a_failed_write_leaves_nothing(root, monkeypatch):
    def full_disk(*arguments):
        raise OSError("No space left on device")

    monkeypatch.setattr(os, "replace", full_disk)
    store.write("cpu", KEY, CODE)
    assert list((root / "ab").iterdir()) == []


def test_a_folder_that_cannot_be_made_only_misses(root):
    root.write_text("a file is in the way")
    store.write("cpu", KEY, CODE)
    assert store.read("cpu", KEY) is None


def test_old_files_make_room(root, monkeypatch):
    monkeypatch.setattr(store, "MAX_BYTES", 256 * 4000)
    for number in range(10):
        store.write("cpu", f"ab{number}", bytes(900))
        os.utime(root / "ab" / f"ab{number}", (number, number))
    assert sorted(path.name for path in (root / "ab").iterdir()) == ["ab6", "ab7", "ab8", "ab9"]


def test_racing_writers_never_show_half_a_file(root):
    def write_and_read(number):
        store.write("cpu", KEY, CODE * 1000)
        return store.read("cpu", KEY)

    with ThreadPoolExecutor(8) as threads:
        assert set(threads.map(write_and_read, range(64))) == {CODE * 1000}


PROGRAM = """
import sys, torch, thunder
from thunder_cpu.llvm import linking

compiled, compile = [], linking.machine_code
linking.machine_code = lambda *arguments: compiled.append(1) or compile(*arguments)
x = torch.arange(9.0)
assert torch.equal(thunder.jit(lambda x: x * 2 + 1, fallback="error")(x), x * 2 + 1)
print(len(compiled), "sympy" in sys.modules or "torch._dynamo" in sys.modules)
"""


def test_a_second_process_compiles_nothing(root):
    runs = [subprocess.run([sys.executable, "-c", PROGRAM], capture_output=True, text=True, check=True) for _ in "12"]
    assert [run.stdout.split() for run in runs] == [["2", "False"], ["0", "False"]]  # the runtime and the kernel
