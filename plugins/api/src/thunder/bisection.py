"""`thunder.bisect`: finds the first fusion that differs from eager."""

from __future__ import annotations

import bisect as binary_search
import copy
import functools
import os
import types
from pathlib import Path
from typing import Any

import attrs
import torch

from thunder_core import FUEL_LEVEL, BoundSymbol, CompileData, FusionExecutor, Trace
from thunder_core.fusion.partition import make_region
from thunder_core.ir.printing import Printer
from thunder_core.runtime.jit import compiler_of, jit
from thunder_core.testing import observe

_SCRIPT = '''"""Runs the primitives of one fusion alone, fused and unfused, and compares the two."""

from pathlib import Path

import torch

import thunder
from thunder import prims

{constants}

{function}

def run(executors):
    inputs = torch.load(Path(__file__).with_suffix(".pt"))
    return thunder.jit(fusion, executors=executors, fallback="error")(*inputs), inputs


torch.testing.assert_close(run([{executor!r}]), run([]), rtol={rtol!r}, atol={atol!r}, equal_nan=True)
print("The fusion matches PyTorch on these inputs.")
'''


@attrs.frozen
class Culprit:
    """The first fusion that differs from eager.

    `number` counts an executor's fusions from 1, forward and then backward. `script` reproduces it alone.
    """

    executor: str
    number: int
    fusion: BoundSymbol
    difference: str
    script: Path

    def __str__(self) -> str:
        where = f"\n  {self.fusion.location}" if self.fusion.location else ""
        found = f"{self.fusion.sym.name}, fusion {self.number} of {self.executor}, is the first to differ from eager"
        return f"{found}{where}\n{self.difference}\nTo see it alone: python {self.script}"


@attrs.define
class _Run:
    """One run of the program, which notes each fusion of an executor and the inputs that it gets."""

    executor: FusionExecutor
    fusions: list[tuple[Trace, BoundSymbol]] = attrs.Factory(list)
    inputs: dict[BoundSymbol, Any] = attrs.Factory(dict)

    def __call__(self, trace: Trace) -> Trace:
        own = [line for line in trace.body if line.sym.executor is self.executor]
        self.fusions += ((trace, line) for line in own)
        return trace.with_body(self._watched(line) if line in own else line for line in trace.body)

    def _watched(self, line: BoundSymbol) -> BoundSymbol:
        def run(*inputs: Any) -> Any:
            self.inputs[line] = copy.deepcopy([x.detach() if isinstance(x, torch.Tensor) else x for x in inputs])
            return line.sym.python_impl(*inputs)  # type: ignore[misc]

        return line.replace(sym=attrs.evolve(line.sym, python_impl=run))


def bisect(
    fn: Any, /, *args: Any, script: str | os.PathLike[str] = "thunder_repro.py", rtol: float | None = None,
    atol: float | None = None, **kwargs: Any,
) -> Culprit | None:  # fmt: skip
    """The first fusion that makes a call's results or gradients differ from eager's, or `None` if they do not.

    It compiles the call with less and less fuel, and writes `script`, with the fusion's inputs beside it.
    """
    compiler = compiler_of(fn)
    data = CompileData(fn) if compiler is None else compiler.data
    fusers = [executor for executor in data.executors_list if isinstance(executor, FusionExecutor)]

    def fresh() -> Any:
        return copy.deepcopy(data.fn) if isinstance(data.fn, torch.nn.Module) else data.fn

    def difference(run: _Run, fuel: int | FUEL_LEVEL) -> str:
        for other in fusers:
            other.set_fuel(FUEL_LEVEL.UNLIMITED if fusers.index(other) < fusers.index(run.executor) else 0)
        run.executor.set_fuel(fuel)
        subject = fresh()
        reference = fresh()
        actual = observe(
            jit(subject, **data.arguments | {"post_optimization_transforms": [run]}), args, kwargs, subject
        )
        try:
            expected = observe(reference, args, kwargs, reference)
            torch.testing.assert_close(actual, expected, rtol=rtol, atol=atol, equal_nan=True)
        except AssertionError as error:
            return str(error)
        return ""

    def differs_with(executor: FusionExecutor, fuel: int) -> bool:
        return bool(difference(_Run(executor), fuel))

    try:
        for executor in fusers:
            if difference(run := _Run(executor), FUEL_LEVEL.UNLIMITED):
                differs = functools.partial(differs_with, executor)
                number = binary_search.bisect(range(len(run.fusions) + 1), False, key=differs)
                found = difference(run := _Run(executor), number)
                if number == 0:
                    raise RuntimeError(f"The call differs from eager with no fusion at all:\n{found}")
                trace, fusion = run.fusions[-1]
                _write_script(Path(script), trace, fusion, run.inputs[fusion], rtol, atol)
                return Culprit(executor.name, number, fusion, found, Path(script))
        return None
    finally:
        for executor in fusers:
            executor.set_fuel(FUEL_LEVEL.UNLIMITED)


def _write_script(
    path: Path, trace: Trace, fusion: BoundSymbol, inputs: Any, rtol: float | None, atol: float | None
) -> None:
    region = make_region(fusion.subsymbols, fusion.output)
    alone = trace.with_body(region.primitives, fusion.output, name="fusion", args=fusion.args, provenance="")
    printer = Printer(alone, comments=True)
    function = printer.source()
    constants = (
        f"{name} = torch.{value!r}"
        if isinstance(value, torch.device)
        else f"{name} = {type(value).__name__}('{value}')"
        for name, value in printer.globals.items()
        if not isinstance(value, types.ModuleType)
    )
    assert fusion.sym.executor is not None
    fields = {"executor": fusion.sym.executor.name, "rtol": rtol, "atol": atol}
    path.write_text(_SCRIPT.format(constants="\n".join(constants), function=function, **fields), encoding="utf-8")
    torch.save(inputs, path.with_suffix(".pt"))
