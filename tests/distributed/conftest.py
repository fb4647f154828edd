"""A test that takes `world` runs in that many processes, once on each rank."""

import pytest
from distributed.ranks import Ranks


@pytest.fixture(scope="session")
def ranks():
    pool = Ranks()
    yield pool
    pool.stop()


@pytest.fixture(autouse=True)
def _keep_the_ranks(ranks):
    """So that the hook below finds them."""


@pytest.fixture(params=[pytest.param(2, marks=pytest.mark.sweep), 3])
def world(request):
    return request.param


@pytest.hookimpl(tryfirst=True)
def pytest_pyfunc_call(pyfuncitem):
    code = pyfuncitem.function.__code__
    arguments = {name: pyfuncitem.funcargs[name] for name in code.co_varnames[: code.co_argcount]}
    if "world" not in arguments:
        return None
    pyfuncitem.funcargs["ranks"].run(str(pyfuncitem.path), pyfuncitem.originalname, arguments, arguments["world"])
    return True
