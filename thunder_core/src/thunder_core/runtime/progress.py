"""Shows that a long compilation is under way, on a terminal and nowhere else."""

from __future__ import annotations

import contextlib
import sys
import threading
import time
from collections.abc import Iterator

QUIET_SECONDS = 3.0
_CLEAR_LINE = "\r\x1b[K"


@contextlib.contextmanager
def progress(name: str) -> Iterator[None]:
    """Show on a terminal for how long a function has been compiling, once that is more than a few seconds."""
    terminal = sys.stderr
    if terminal is None or not terminal.isatty():
        yield
        return
    started = time.perf_counter()
    finished = threading.Event()
    label = "".join(filter(str.isprintable, name))

    def report() -> None:
        if finished.wait(QUIET_SECONDS):
            return
        while not finished.is_set():
            terminal.write(f"{_CLEAR_LINE}Thunder is compiling {label}: {time.perf_counter() - started:.0f} s")
            terminal.flush()
            finished.wait(1)
        terminal.write(_CLEAR_LINE)
        terminal.flush()

    reporter = threading.Thread(target=report, name="thunder-progress", daemon=True)
    reporter.start()
    try:
        yield
    finally:
        finished.set()
        reporter.join()
