import logging
import os

import pytest
import torch

os.environ.setdefault("THUNDER_VERIFY", "1")
os.environ.setdefault("THUNDER_SAVE_PROGRAMS", "0")  # so that a test traces, whatever ran before it


def pytest_addoption(parser):
    parser.addoption("--wheelhouse", help="the folder of built wheels, for the tests marked `wheels`")


def pytest_collection_modifyitems(items):
    for item in items:
        if item.get_closest_marker("gpu") and not torch.cuda.is_available():
            item.add_marker(pytest.mark.skip(reason="needs a CUDA device"))


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


class RaisingHandler(logging.Handler):
    def emit(self, record):
        pytest.fail(record.getMessage())


@pytest.fixture(autouse=True, scope="session")
def a_bug_in_a_decomposition_fails_the_test():
    logging.getLogger("thunder.decompositions").addHandler(RaisingHandler())
