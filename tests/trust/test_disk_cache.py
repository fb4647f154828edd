"""Whole programs, each in a new process, over a kernel cache that something has happened to."""

import dataclasses
import errno
import os
import resource
import signal
import sys

import pytest
import torch
from support import strict
from trust.children import Child, barrier

from thunder_core import store
from thunder_core.testing import claimed_lines
from thunder_cpu.llvm import linking


def program(x):
    return (x * 2 + 1).softmax(-1)


def compiled_count(prepare=None, *args):
    """Check the program's answer. The count of what had to be compiled is 2 at most: the launcher and the kernel."""
    compiled, machine_code = [], linking.machine_code
    linking.machine_code = lambda *arguments: compiled.append(1) or machine_code(*arguments)
    if prepare is not None:
        globals()[prepare](*args)
    jitted, x = strict(program), torch.arange(35.0).reshape(5, 7) / 9
    torch.testing.assert_close(jitted(x), program(x))
    assert claimed_lines(jitted, "cpu")
    return len(compiled)


@pytest.fixture
def run(tmp_path):
    return lambda *args: Child(compiled_count, *args, THUNDER_CACHE_DIR=tmp_path).result()


def files(folder):
    return sorted(folder.glob("cpu/*/*"))


def swap(first, second):
    contents = first.read_bytes(), second.read_bytes()
    first.write_bytes(contents[1])
    second.write_bytes(contents[0])


def truncate_and_flip(first, second):
    first.write_bytes(first.read_bytes()[:-100])
    content = bytearray(second.read_bytes())
    content[len(content) // 3] ^= 1
    second.write_bytes(content)


def replace_with_other_things(first, second):
    first.unlink()
    first.mkdir()
    second.unlink()
    os.mkfifo(second)


@pytest.mark.parametrize("damage", [truncate_and_flip, swap, replace_with_other_things])
def test_damaged_files_are_compiled_again(run, tmp_path, damage):
    assert run() == 2
    damage(*files(tmp_path))
    assert run() == 2
    assert run() == (damage is replace_with_other_things)  # a folder is not ours to remove


def make_read_only():
    """Through an audit hook, because permissions do not bind root."""

    def refuse(event, args):
        writes = event in ("os.utime", "os.rename", "os.remove") or (
            event == "open" and args[2] & (os.O_RDWR | os.O_WRONLY)
        )
        if writes or (event == "os.mkdir" and not os.path.exists(args[0])):
            raise OSError(errno.EROFS, "Read-only file system")

    sys.addaudithook(refuse)


def test_a_read_only_cache_misses_while_empty_and_hits_once_filled(run, tmp_path):
    assert (run("make_read_only"), files(tmp_path)) == (2, [])
    assert (run(), run("make_read_only")) == (2, 0)


def fill_the_disk():
    resource.setrlimit(resource.RLIMIT_FSIZE, (100, 100))


def test_a_full_disk_keeps_no_part_of_a_file(run, tmp_path):
    assert (run("fill_the_disk"), files(tmp_path)) == (2, [])


def die_while_writing():
    os.replace = lambda *paths: os.kill(os.getpid(), signal.SIGKILL)


def test_what_a_killed_process_left_is_ignored_and_later_removed(run, tmp_path, monkeypatch):
    with pytest.raises(EOFError):
        run("die_while_writing")
    (left,) = files(tmp_path)
    assert (run(), run()) == (2, 0)
    monkeypatch.setenv("THUNDER_CACHE_DIR", str(tmp_path))
    store.write("cpu", left.parent.name + "0", bytes(store.MAX_BYTES // 256 - 100))
    assert not left.exists()


def wait_for(others):
    import thunder_cpu.fusion  # noqa: F401  # so that all reach the cache together

    others.wait(100)


def test_eight_processes_share_it_at_once(run, tmp_path):
    together = barrier(8)
    children = [Child(compiled_count, "wait_for", together, THUNDER_CACHE_DIR=tmp_path) for _ in range(8)]
    assert sum(child.result() for child in children) >= 2
    assert (len(files(tmp_path)), run()) == (2, 0)


def be_another(what):
    if what == "processor":
        host = dataclasses.replace(linking.host(), cpu="generic")
        linking.host = lambda: host
    elif what == "LLVM":
        linking.llvm.llvm_version_info = (1, 0, 0)
    else:  # another Thunder differs, if it matters, in the code that it generates
        spec_for = linking.spec_for
        linking.spec_for = lambda source: spec_for(source + "\n@version = global i8 2")


def test_code_of_another_processor_or_version_is_not_used(run):
    assert [run("be_another", what) for what in ("processor", "LLVM", "Thunder")] == [2, 2, 2]
    assert (run(), run()) == (2, 0)


def allow_everything():
    os.umask(0)


def test_it_is_private_whatever_the_umask(run, tmp_path):
    run("allow_everything")
    assert {path.stat().st_mode & 0o077 for path in (tmp_path / "cpu", *files(tmp_path))} == {0}


def be_another_user():
    ours = os.getuid()
    os.getuid = lambda: ours + 1


def test_another_users_cache_is_not_run(run, tmp_path):
    assert run() == 2
    if os.getuid() == 0:
        assert run("be_another_user") == 0  # root's is, as that of an image's builder
        os.chown(tmp_path / "cpu", 2, -1)
    assert run("be_another_user") == 2


def test_a_user_with_no_home_has_no_cache():
    assert Child(compiled_count, THUNDER_CACHE_DIR="~no-such-user/cache").result() == 2


def test_it_stays_within_its_bound_whatever_is_written(tmp_path, monkeypatch):
    monkeypatch.setenv("THUNDER_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr(store, "MAX_BYTES", 256 * 1000)
    for number in range(2000):
        store.write("cpu", f"{number % 256:02x}{number}", bytes(number * 7 % 3000))
    assert store.MAX_BYTES / 4 < sum(path.stat().st_size for path in files(tmp_path)) <= store.MAX_BYTES
