"""The disk store: bytes that are kept between processes, such as machine code.

A store that cannot be read, written or trusted only misses.
"""

from __future__ import annotations

import contextlib
import hashlib
import json
import os
import re
import tempfile
import time
from pathlib import Path
from typing import Any

from thunder_core.config import cache_directory

__all__ = [
    "files", "key_of", "read", "write",
]  # fmt: skip

MAX_BYTES = 256 << 20  # for each owner
MAX_BYTES_OF_PROGRAMS = 1 << 30
PROGRAMS = "programs"  # the owner of saved programs, which are few and large, and are looked up by a prefix
_CHECKSUM_BYTES = hashlib.sha256().digest_size
_FILE_NAME = re.compile(r"[0-9a-f]{64}|tmp\w+\.part")


def key_of(*parts: Any) -> str:
    """The key for plain data: strings, numbers, and lists and dicts of those."""
    return hashlib.sha256(json.dumps(parts, sort_keys=True).encode()).hexdigest()


def read(owner: str, key: str) -> bytes | None:
    """What was written under a key, or `None`."""
    try:
        path = _shard(owner, key) / key
        content = path.read_bytes() if path.is_file() else b""  # reading a pipe would never end
    except OSError:
        return None
    checksum = content[:_CHECKSUM_BYTES]
    data = content[_CHECKSUM_BYTES:]
    if checksum != _checksum(key, data):
        return None
    with contextlib.suppress(OSError):
        os.utime(path, ns=(time.time_ns(), path.stat().st_mtime_ns))  # so that eviction sees the use
    return data


def keys(owner: str, prefix: str) -> list[str]:
    """The keys that start with a prefix of at least two characters, the one that was written last first."""
    try:
        found = [path for path in _shard(owner, prefix).glob(f"{prefix}*") if _FILE_NAME.fullmatch(path.name)]
        return [path.name for path in sorted(found, key=lambda path: -path.stat().st_mtime)]
    except OSError:
        return []


def is_writable(owner: str) -> bool:
    """Whether `write` would keep anything for this owner."""
    try:
        return os.access(_shard(owner, "00").parent, os.W_OK)
    except OSError:
        return False


def write(owner: str, key: str, data: bytes) -> None:
    """Keep bytes under a key. The files that were used longest ago make room."""
    capacity = MAX_BYTES_OF_PROGRAMS // 4 if owner == PROGRAMS else MAX_BYTES // 256  # of one folder
    room = capacity - _CHECKSUM_BYTES - len(data)
    if room < 0:
        return
    with contextlib.suppress(OSError):
        shard = _shard(owner, key)
        shard.mkdir(mode=0o700, exist_ok=True)
        _evict(shard, room)
        descriptor, draft = tempfile.mkstemp(dir=shard, suffix=".part")
        try:
            with open(descriptor, "wb") as file:
                file.write(_checksum(key, data) + data)
            os.replace(draft, shard / key)  # readers see the whole file or none
        finally:
            Path(draft).unlink(missing_ok=True)


def files() -> list[Path]:
    """List the store's own files. `THUNDER_CACHE_DIR` may name a folder that holds others too."""
    found = cache_directory().glob("*/[0-9a-f][0-9a-f]/*")
    return [path for path in found if _FILE_NAME.fullmatch(path.name) and path.is_file()]


def _checksum(key: str, data: bytes) -> bytes:
    return hashlib.sha256(key.encode() + data).digest()


def _shard(owner: str, key: str) -> Path:
    try:
        root = cache_directory() / re.sub(r"\W", "_", owner)
    except RuntimeError as error:  # the user has no home
        raise FileNotFoundError from error
    root.mkdir(mode=0o700, parents=True, exist_ok=True)
    # Evicting looks at one folder only. Those of programs are larger, since one function's all go to the same.
    shard = root / (f"{int(key[:2], 16) % 4:02}" if owner == PROGRAMS else key[:2])
    for folder in (root, shard):
        status = folder.stat() if folder.exists() else None
        if os.name == "posix" and status and (status.st_uid not in (0, os.getuid()) or status.st_mode & 0o022):
            raise PermissionError(f"Others can write to {folder}, and its files would run as code")
    return shard


def _evict(shard: Path, room: int) -> None:
    """Delete the files that were used longest ago, and those that killed processes left, until the rest fit."""
    newest_first = sorted(((path.stat(), path) for path in shard.iterdir()), key=lambda file: -file[0].st_atime)
    for status, path in newest_first:
        room -= status.st_size
        if room < 0:
            path.unlink(missing_ok=True)
