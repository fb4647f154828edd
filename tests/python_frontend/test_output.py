"""Text shows values as they were when the program made it, and warnings are eager's on every call."""

import dataclasses
import logging
import threading
import warnings

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from support import strict

import thunder
from thunder_python_frontend import private
from thunder_python_frontend.semantics import operator_warnings


@dataclasses.dataclass
class Report:
    loss: torch.Tensor
    step: int


def training_step(weight, show):
    loss = (weight * 2).sum()
    array, report = np.ones(2), Report(loss, 0)
    for shown in (loss, weight, [weight * 3], array, report):
        show(shown, loss)
    loss /= 4
    array += 1
    report.step += 1
    with torch.no_grad():
        weight.add_(1)
    return loss


SHOWS = {
    "print": lambda value, loss: print(value),
    "a format": lambda value, loss: print(f"{value} {loss:.2f} {loss!r}", "%s %.1f" % (value, loss)),  # noqa: UP031
    "logging": lambda value, loss: logging.getLogger("program").warning("%s %r %.1f", value, value, loss),
}


@pytest.mark.filterwarnings("ignore:Converting a tensor")
@pytest.mark.parametrize("make", [torch.nn.Parameter, torch.Tensor.requires_grad_])
@pytest.mark.parametrize("show", SHOWS.values(), ids=SHOWS)
def test_text_is_that_of_its_moment(show, make, capsys, caplog):
    def output(function):
        caplog.clear()
        weight = make(torch.ones(2))
        for _ in range(2):
            function(weight, show).backward()
        return capsys.readouterr().out, caplog.text, weight.grad.tolist()

    assert output(strict(training_step)) == output(training_step)


COLUMN, ROW = torch.ones(4, 1), torch.ones(4)
WARNING = {
    "in Python": lambda: F.mse_loss(COLUMN, ROW),
    "of an opaque operator": lambda: F.kl_div(ROW, ROW),
    "in a binding": lambda: torch.tensor(ROW) + 1,
    "in a kernel": lambda: COLUMN.std(1) + 1,
}


def warnings_of(function, *args):
    with warnings.catch_warnings(record=True, action="always") as caught:
        function(*args)
    return [(str(each.message), each.category) for each in caught]


@pytest.mark.parametrize("executors", [None, ()])
@pytest.mark.parametrize("program", WARNING.values(), ids=WARNING)
def test_an_operator_warns_once_in_each_call(program, executors):
    jitted, expected = strict(program, executors=executors, sharp_edges="allow"), warnings_of(program)
    assert expected and [warnings_of(jitted) for _ in range(3)] == [expected] * 3
    assert thunder.cache_misses(jitted) == 1


def test_a_warning_names_the_sizes_of_its_call():
    jitted = strict(lambda a, b: F.mse_loss(a, b))
    for size in (3, 4, 5):
        args = torch.ones(size, 1), torch.ones(size)
        assert warnings_of(jitted, *args) == warnings_of(F.mse_loss, *args)


@pytest.mark.parametrize("warn", [WARNING["in Python"], lambda: warnings.warn("mine", stacklevel=1)])
def test_a_warning_that_is_an_error_stops_the_program_there(warn):
    def program(x):
        x.add_(1)
        warn()
        x.add_(1)

    jitted, x = thunder.jit(program), torch.zeros(1)
    assert len(warnings_of(jitted, x)) == 1
    with warnings.catch_warnings(action="error"), pytest.raises(UserWarning):
        jitted(x)
    assert x.item() == 3


@pytest.mark.parametrize(("inner", "outer", "result"), [("error", "ignore", 1), ("ignore", "error", 0)])
def test_the_programs_own_filters_hold(inner, outer, result):
    def program():
        with warnings.catch_warnings():
            warnings.simplefilter(inner)
            try:
                return F.mse_loss(COLUMN, ROW)
            except UserWarning:
                return ROW[0]

    with warnings.catch_warnings(action=outer):
        jitted = thunder.jit(program)
        assert [jitted(), jitted()] == [result] * 2


def test_a_warning_that_pytorch_gives_once_is_not_repeated():
    jitted = strict(lambda x: torch.meshgrid(x, x)[0] + 1)
    assert len(warnings_of(jitted, ROW)) <= 1
    assert warnings_of(jitted, ROW) == []


def test_catching_leaves_other_threads_alone():
    with pytest.warns(UserWarning) as shown, operator_warnings.catching() as caught:
        thread = threading.Thread(target=warnings.warn, args=("theirs",))
        thread.start()
        thread.join()
        warnings.warn("ours", FutureWarning, stacklevel=1)
    assert ([str(each.message) for each in shown], caught) == (["theirs"], [("ours", FutureWarning)])


def test_a_result_of_a_named_node_prints_so():
    assert "grad_fn=<Named>" in repr(private.node_named("Named").apply(torch.ones(1, requires_grad=True)))
