"""Machine code kept between processes. A cache that cannot be read, written or trusted is only slower."""

from __future__ import annotations

import contextlib
import hashlib
import os
import tempfile
from pathlib import Path

from thunder_core.config import cache_directory

MAX_BYTES = 256 << 20
_SHELVES = 256  # one for each first byte of a key, so that evicting looks at a few files only
_CHECKSUM_BYTES = hashlib.sha256().digest_size


def read(key: str) -> bytes | None:
    try:
        path = _shelf(key) / key
        content = path.read_bytes() if path.is_file() else b""  # reading a pipe would never end
    except OSError:
        return None
    checksum, code = content[:_CHECKSUM_BYTES], content[_CHECKSUM_BYTES:]
    if checksum != _checksum(key, code):
        return None
    with contextlib.suppress(OSError):
        path.touch()
    return code


def write(key: str, code: bytes) -> None:
    room = MAX_BYTES // _SHELVES - _CHECKSUM_BYTES - len(code)
    if room < 0:
        return
    with contextlib.suppress(OSError):
        shelf = _shelf(key)
        shelf.mkdir(exist_ok=True)
        _evict(shelf, room)
        descriptor, draft = tempfile.mkstemp(dir=shelf, suffix=".part")
        try:
            with open(descriptor, "wb") as file:
                file.write(_checksum(key, code) + code)
            os.replace(draft, shelf / key)  # readers see the whole file or none
        finally:
            Path(draft).unlink(missing_ok=True)


def _checksum(key: str, code: bytes) -> bytes:
    return hashlib.sha256(key.encode() + code).digest()


def _shelf(key: str) -> Path:
    try:
        root = cache_directory() / "cpu"
    except RuntimeError as error:  # the user has no home
        raise FileNotFoundError from error
    root.mkdir(mode=0o700, parents=True, exist_ok=True)
    status = root.stat()
    if status.st_uid != os.getuid() or status.st_mode & 0o022:
        raise PermissionError(f"Others can write to {root}, and its files would run as code")
    return root / key[:2]


def _evict(shelf: Path, room: int) -> None:
    """Delete the files that were used longest ago, and those that killed processes left, until the rest fit."""
    files = sorted(((path.stat(), path) for path in shelf.iterdir()), key=lambda file: -file[0].st_mtime)
    for status, path in files:
        room -= status.st_size
        if room < 0:
            path.unlink(missing_ok=True)
