"""Runs a measurement in a new process, so that it finds nothing imported, compiled or allocated."""

import contextlib
import multiprocessing
import os
import tempfile
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from typing import Any, TypeVar

Result = TypeVar("Result")


def in_new_process(function: Callable[..., Result], *args: Any) -> Result:
    with ProcessPoolExecutor(1, mp_context=multiprocessing.get_context("spawn")) as pool:
        return pool.submit(function, *args).result()


@contextlib.contextmanager
def empty_caches() -> Iterator[None]:
    """Give the processes that the block starts one empty cache for Thunder, and one for Inductor."""
    with tempfile.TemporaryDirectory() as folder:
        os.environ.update(THUNDER_CACHE_DIR=f"{folder}/thunder", TORCHINDUCTOR_CACHE_DIR=f"{folder}/inductor")
        yield


def in_cold_process(function: Callable[..., Result], *args: Any) -> Result:
    with empty_caches():
        return in_new_process(function, *args)
