"""Runs a function of a test module in a new process, which has compiled nothing and need not import PyTorch again."""

import multiprocessing
import os
import runpy
import traceback

_context = multiprocessing.get_context("forkserver")
_SLOW_TO_IMPORT = ["pytest", "thunder", "torch.distributed.tensor"]  # `assert_close` loads the last


def _run(connection, path, name, args, environment):
    os.environ.update(environment)
    try:
        connection.send((runpy.run_path(path)[name](*args), None))
    except BaseException:
        connection.send((None, traceback.format_exc()))


class Child:
    def __init__(self, function, *args, **environment):
        _context.set_forkserver_preload(_SLOW_TO_IMPORT)
        self._connection, theirs = _context.Pipe(duplex=False)
        environment = {name: str(value) for name, value in environment.items()}
        task = theirs, function.__code__.co_filename, function.__name__, args, environment
        self.process = _context.Process(target=_run, args=task)
        self.process.start()
        theirs.close()

    def result(self, timeout=300):
        """Raises `EOFError` if the process has died."""
        try:
            assert self._connection.poll(timeout), "the process hangs"
            result, failure = self._connection.recv()
        finally:
            self.process.kill()
            self.process.join()
        assert failure is None, failure
        return result


def barrier(count):
    return _context.Barrier(count)
