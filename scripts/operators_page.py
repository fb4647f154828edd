"""Write docs/operators.md: each operator of PyTorch's OpInfo database, and what Thunder makes of it.

python scripts/operators_page.py > docs/operators.md
"""

import itertools
import sys
import warnings
from pathlib import Path
from typing import Any

import torch

import thunder
from thunder_core import BoundSymbol, Executor, FusionExecutor, Tag, Trace
from thunder_core.executors.ranking import installed_executors
from thunder_core.pipeline.claiming import can_fuse, is_claimed

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))

from gpu.relabelling import move_to_cuda, pretended_gpu
from opinfo.judge import ENTRIES, callee, spread

SAMPLES = 6
HEADER = """\
# Operators

<!-- Written by scripts/operators_page.py. -->

Every PyTorch operator works. This page lists the {total} entries of PyTorch {version}'s OpInfo database, traced on
up to {samples} of their samples.

| form | entries | meaning |
|---|---|---|
| decomposed | {decomposed} | It is made of primitives, for some arguments at least, so fusers can take it. |
| kernel | {kernel} | It is a symbol that transforms see and executors can claim, around one kernel of PyTorch's. |
| opaque | {opaque} | PyTorch runs it and differentiates it. It stays in the trace, between the fusions. |
| Python | {Python} | It makes its function [run as Python](limits.md#what-runs-as-python). |

`torch` takes every operator. The last column has the other executors that take one of the samples, with the tensors
relabelled for those that run on CUDA. The ids are what `register_implementation` takes.

| operator | form | ids | executors |
|---|---|---|---|"""


def form_of(lines: list[BoundSymbol]) -> str:
    leaves = [leaf for line in lines for leaf in line.leaves() if not is_claimed(leaf)]
    if any(Tag.OPAQUE in leaf.tags for leaf in leaves):
        return "opaque"
    return "decomposed" if all(leaf.sym.module == "prims" for leaf in leaves) else "kernel"


def takes(executor: Executor, line: BoundSymbol) -> bool:
    if isinstance(executor, FusionExecutor):
        return bool(can_fuse(executor, line))
    implementation = executor.implementation(line)
    return implementation is not None and bool(implementation.accepts(line))


def takers_of(trace: Trace) -> set[str]:
    lines = [line for line in trace.body if not is_claimed(line)]
    others = (executor for executor in installed_executors().values() if not executor.always)
    with trace.recording():
        return {executor.name for executor in others if lines and all(takes(executor, line) for line in lines)}


def describe(entry: Any) -> tuple[str, list[str], list[str]]:
    dtypes = [t for t in (torch.float32, torch.int64, torch.complex64, torch.bool) if entry.supports_dtype(t, "cpu")]
    samples = itertools.chain.from_iterable(spread(entry.sample_inputs("cpu", dtype), SAMPLES) for dtype in dtypes[:1])
    function = callee(entry.op)
    forms, ids, takers = set(), set(), set()
    for sample in samples:
        try:
            function(sample.input, *sample.args, **sample.kwargs)
        except Exception:
            continue  # it needs a GPU
        try:
            trace = thunder.trace()(lambda *a, **k: function(*a, **k), sample.input, *sample.args, **sample.kwargs)
        except thunder.FallbackError:
            forms.add("Python")
            continue
        lines = [line for line in trace.body if not is_claimed(line)]
        forms.add(form_of(lines))
        ids.update(str(line.sym.id) for line in lines if form_of([line]) != "opaque")
        takers |= takers_of(trace)
        with pretended_gpu():
            takers |= takers_of(move_to_cuda(None, trace, None)[1])
    form = next((form for form in ("decomposed", "kernel", "opaque", "Python") if form in forms), "")
    return form, sorted(ids), sorted(takers)


def main() -> None:
    warnings.simplefilter("ignore")
    rows = {name: row for name in sorted(ENTRIES, key=str.lower) if (row := describe(ENTRIES[name]))[0]}
    counts = {
        form: sum(row[0] == form for row in rows.values()) for form in ("decomposed", "kernel", "opaque", "Python")
    }
    print(HEADER.format(total=len(rows), version=torch.__version__.partition("+")[0], samples=SAMPLES, **counts))
    for name, (form, ids, takers) in rows.items():
        print(f"| `{name}` | {form} | {', '.join(f'`{id}`' for id in ids)} | {', '.join(takers)} |")


if __name__ == "__main__":
    main()
