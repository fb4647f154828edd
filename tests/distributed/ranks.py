"""Processes that run a test on every rank of a gloo group on loopback. They serve one test after another."""

import contextlib
import datetime
import functools
import multiprocessing
import os
import runpy
import tempfile
import traceback
import warnings
from multiprocessing.connection import wait

import torch
import torch.distributed as dist

TIMEOUT = datetime.timedelta(seconds=60)
SLOW_TO_IMPORT = [
    "pytest",
    "torch._dynamo",
    "torch.distributed.checkpoint",
    "torch.distributed.fsdp",
    "thunder.distributed",
]


def serve(connection):
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    torch.set_num_threads(1)
    load = functools.cache(runpy.run_path)
    while True:
        path, name, arguments, store, rank, world = connection.recv()
        try:
            test = load(path)[name]
            dist.init_process_group("gloo", f"file://{store}", TIMEOUT, world, rank)
            torch.manual_seed(0)
            with warnings.catch_warnings():
                warnings.filterwarnings("error", module="thunder")
                test(**arguments)
            connection.send(None)
        except BaseException:
            connection.send(traceback.format_exc())
        connection.recv()  # closing its sockets any earlier would fail a slower rank
        if dist.is_initialized():
            dist.destroy_process_group()


class Ranks:
    def __init__(self):
        self.context = multiprocessing.get_context("forkserver")
        self.context.set_forkserver_preload(SLOW_TO_IMPORT)
        self.workers = []

    def run(self, path, name, arguments, world):
        while len(self.workers) < world:
            ours, theirs = self.context.Pipe()
            process = self.context.Process(target=serve, args=(theirs,), daemon=True)
            process.start()
            theirs.close()
            self.workers.append((process, ours))
        with tempfile.TemporaryDirectory() as folder, contextlib.ExitStack() as on_failure:
            on_failure.callback(self.stop)
            connections = [connection for _, connection in self.workers[:world]]
            for rank, connection in enumerate(connections):
                connection.send((path, name, arguments, f"{folder}/store", rank, world))
            if self._collect(connections):
                on_failure.pop_all()
                for connection in connections:
                    connection.send(None)

    def _collect(self, connections):
        """Raise for the first rank that fails. Returns whether all are alive: a test may end a rank with status 0."""
        pending, all_alive = list(connections), True
        while pending:
            ready = wait(pending, 3 * TIMEOUT.seconds)
            assert ready, "the ranks hang"
            rank = connections.index(ready[0])
            pending.remove(ready[0])
            try:
                failure = ready[0].recv()
            except EOFError:
                process, all_alive = self.workers[rank][0], False
                process.join()
                failure = f"it ended with status {process.exitcode}" if process.exitcode else None
            assert failure is None, f"Rank {rank}: {failure}"
        return all_alive

    def stop(self):
        for process, connection in self.workers:
            process.kill()
            process.join()
            connection.close()
        self.workers = []
