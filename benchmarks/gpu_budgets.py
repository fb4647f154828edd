"""Compile the GPU workloads at full size for an H100, with no device, and hold their kernels to budgets.

    python benchmarks/gpu_budgets.py [-k WORD ...] [--kernels]

It needs Triton. Programs are traced on the CPU and their devices renamed, so autocast's casts are the CPU's.
Only Triton's launches count: convolutions, and products and attention with many rows, are the libraries'. The
columns are

    launches      of a step, forward and backward; for generation, of the prompt and one token
    bytes         that the kernels' loops read and write, over those of the least schedule
    instructions  for each byte, in the worst large kernel: SASS on a thread's longest path. An H100 has 10
    registers     a thread, in the kernel with most
    spills        in bytes a thread

The least schedule reads each input of a fusion once, and writes each output once. An input is read a second time if
the fusion needs it after a reduction over it whose terms no multiprocessor can hold, as a batch norm does. For a
`kernel_*` workload it is written out in `LEAST_PASSES`, so that a poor split into fusions or a tensor that is saved
needlessly counts too.

The row `decoding_layer` is what one more layer adds to a token of a Llama with a static cache of 2,048 positions. Its
least bytes are the layer's weights and cache, and PyTorch's launches count too.
"""

from __future__ import annotations

import argparse
import collections
import functools
import math
import re
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import gpu_workloads
import sass
import torch

from thunder_core import BoundSymbol, KernelSpec, Tag, TensorProxy, tensors_among
from thunder_core.ir.sizes import example
from thunder_triton.runtime.compiler import compile_kernel

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))
from gpu.relabelling import compile_for_cuda

MOST_LAUNCHES = {"kernel_rms_norm": 3, "kernel_layer_norm": 3, "kernel_group_norm_silu": 3, "kernel_batch_norm_relu": 6}
MOST_LAUNCHES["decoding_layer"] = 7
MOST_BYTES = collections.defaultdict(lambda: 1.1, decoding_layer=1.05)
MOST_INSTRUCTIONS = 5
LARGE_BYTES = 16 << 20  # which take an H100 longer to move than a launch takes
HELD_TERMS = 1 << 15  # in float32 they are half of a multiprocessor's registers

# The passes over a tensor of the first argument's size, forward and then backward. Small tensors are left out.
# Backward may not read an argument that eager does not save, because the caller may have overwritten it.
# For the same reason it recomputes nothing from an argument, and reads a result that eager saves.
LEAST_PASSES = {
    "kernel_bias_gelu": ("x, sum, out", "sum, grad, dx"),
    "kernel_swiglu": ("gate, up, silu, out", "gate, up, silu, grad, dgate, dup"),
    "kernel_rms_norm": ("x, residual, sum, out", "sum, grad, dx"),  # both inputs get the same gradient
    "kernel_layer_norm": ("x, residual, sum, out", "sum, grad, dx"),
    "kernel_masked_softmax": ("scores, out", "out, grad, dscores"),
    "kernel_cross_entropy": ("logits, copy", "copy, dlogits"),
    "kernel_rope": ("q, out", "grad, dq"),
    "kernel_batch_norm_relu": ("x, x, out", "x, out, grad, x, out, grad, dx"),
    "kernel_group_norm_silu": ("x, x, out",),
    "kernel_column_standardize": ("x, x, out",),
}


class Launch(NamedTuple):
    name: str
    bytes: int
    instructions: float  # for each byte, if it is large
    registers: int
    spilled_bytes: int


class Traced(Exception):
    """It ends a step, which the CPU would take long to finish."""


def fusions_of(name: str) -> tuple[list[BoundSymbol], int]:
    """The fusions of a step, and the bytes of its first argument."""
    calls: list[tuple[list[BoundSymbol], tuple[Any, ...]]] = []

    def compile(program: Callable[..., Any]) -> Callable[..., Any]:
        @functools.wraps(program, updated=())
        def compiled(*args: Any, **kwargs: Any) -> Any:
            lines = compile_for_cuda(lambda *args: program(*args, **kwargs), *args, executors=["sdpa", "triton"])
            calls.append((lines.run_by("triton"), args))
            if len(calls) == 1 + ("generate" in name):
                raise Traced
            return program(*args, **kwargs)

        return compiled

    try:
        getattr(gpu_workloads, name)()(compile)()
    except Traced:
        return [line for lines, _ in calls for line in lines], sum(first.nbytes for first in calls[0][1][:1])
    raise AssertionError(f"{name} ended without calling its program")


def launches_of(line: BoundSymbol) -> list[Launch]:
    spec, launches = line.sym.python_impl.spec, []
    for kernel, parts in zip(spec.kernels, spec.launch["traffic"]):
        moved, issued = sum(part["read"] + part["written"] for part in parts), 0
        for number, part in enumerate(parts if moved >= LARGE_BYTES else ()):
            alone = _ptx_of(_only_part(kernel.source, number) if len(parts) > 1 else kernel.source, kernel)
            issued += _instructions(alone, part["block_steps"]) * 32 * kernel.options["warps"] * part["programs"]
        usage = sass.registers_and_spills(_ptx_of(kernel.source, kernel))
        launches.append(Launch(kernel.options["name"], moved, issued / moved, *usage))
    return launches


def _only_part(source: str, number: int) -> str:
    """Of a launch that several kernels share, with every program running that one."""
    start = source[: source.index("    if program < ")]
    return f"{start}    {re.findall(r'part_[0-9]+[(]program - .*', source)[number]}\n"


def _ptx_of(source: str, kernel: KernelSpec) -> str:
    if (key := (source, str(kernel.options))) not in _ptx:
        _ptx[key] = compile_kernel(KernelSpec(source, kernel.options)).asm["ptx"]
    return _ptx[key]


_ptx: dict[tuple[str, str], str] = {}
_instructions = functools.cache(sass.instructions)


def least_bytes(fusion: BoundSymbol) -> int:
    """Of an input that is only sliced or gathered from, no more than what is taken counts."""
    primitives = [leaf for line in fusion.subsymbols for leaf in line.leaves()]
    inputs = {arg.name: arg for arg in tensors_among(fusion.flat_proxy_args)}
    sources = {name: {name} for name in inputs}  # the inputs that each value is computed from, element by element
    awaited: dict[str, set[str]] = {}  # the inputs that a value needs a whole pass over
    taken, twice, written = dict.fromkeys(inputs, 0), set[str](), 0
    for line in primitives:
        args, outs = tensors_among(line.flat_proxy_args), tensors_among(line.flat_proxy_outs)
        if line.written:
            args = [arg for arg in args if all(arg is not tensor for tensor in line.written)]
            written += _bytes(args[-1])
        own = set[str]().union(*(sources.get(arg.name, ()) for arg in args))
        earlier = set[str]().union(*(awaited.get(arg.name, ()) for arg in args))
        twice |= own & earlier
        for arg in (arg for arg in args if arg.name in inputs):
            takes_part = line.sym.name in ("slice", "take", "take_along_axis") and arg is args[0]
            taken[arg.name] += _bytes(outs[0] if takes_part else arg)
        if Tag.REDUCTION in line.sym.tags:
            own, earlier = set(), earlier | (own if _count(args[0]) > HELD_TERMS * _count(outs[0]) else set())
        elif line.sym.name in ("take", "take_along_axis"):
            own = set()
        sources.update((out.name, own) for out in outs)
        awaited.update((out.name, earlier) for out in outs)
    read = sum(min(taken[name], _bytes(tensor)) * (1 + (name in twice)) for name, tensor in inputs.items())
    return read + written + sum(map(_bytes, tensors_among(fusion.flat_proxy_outs)))


def _count(tensor: TensorProxy) -> int:
    return math.prod(map(example, tensor.shape))


def _bytes(tensor: TensorProxy) -> int:
    sizes = (example(size) for size, stride in zip(tensor.shape, tensor.strides) if example(stride))
    return math.prod(sizes) * tensor.dtype.itemsize


def decoding_layer() -> tuple[list[Launch], int]:
    """The launches that a layer adds to a token, and the bytes of its weights and cache."""
    from transformers import StaticCache

    counts = []
    for layers in (2, 3):
        model = gpu_workloads.llama(layers, 1024).eval().requires_grad_(False)
        cache = StaticCache(model.config, max_cache_len=2048)
        model(gpu_workloads.integers(1024, 1, 16), cache=cache)
        step = functools.partial(model, gpu_workloads.integers(1024, 1, 1), cache=cache)
        compiled = compile_for_cuda(lambda step: step().logits, step, executors=["sdpa", "triton"])
        others = (line for line in compiled.lines if not line.is_view and not line.sym.is_fusion)
        launches = [launch for line in compiled.run_by("triton") for launch in launches_of(line)]
        counts.append(collections.Counter([*launches, *(Launch(line.sym.name, 0, 0, 0, 0) for line in others)]))
    # A launch that serves all layers, such as the one that counts their positions, only changes: it is the smallest.
    changed = sorted((counts[1] - counts[0]).elements(), key=lambda launch: launch.bytes)
    added = changed[(counts[0] - counts[1]).total() :]
    tensors = *model.model.layers[0].parameters(), cache.layers[0].keys, cache.layers[0].values
    return added, sum(tensor.nbytes for tensor in tensors)


def step_of(name: str) -> tuple[list[Launch], int]:
    """The launches of a workload's step, and the bytes of the least schedule."""
    fusions, first_bytes = fusions_of(name)
    passes = sum(len(direction.split(",")) for direction in LEAST_PASSES.get(name, ()))
    launches = [launch for fusion in fusions for launch in launches_of(fusion)]
    return launches, passes * first_bytes or sum(map(least_bytes, fusions))


def check(name: str, shows_kernels: bool) -> list[str]:
    """Print a workload's figures, and return the names of those that are over budget."""
    launches, least = decoding_layer() if name == "decoding_layer" else step_of(name)
    ratio = sum(launch.bytes for launch in launches) / least
    instructions = max(launch.instructions for launch in launches)
    registers, spills = max(each.registers for each in launches), max(each.spilled_bytes for each in launches)
    excess = {
        "launches": len(launches) > MOST_LAUNCHES.get(name, math.inf),
        "bytes": ratio > MOST_BYTES[name],
        "instructions": instructions > MOST_INSTRUCTIONS,
        "spills": spills > 0,
    }
    over = [figure for figure, is_over in excess.items() if is_over]
    figures = (
        f"{len(launches):9}{ratio:7.2f}{f'{instructions:.1f}' if instructions else '-':>14}{registers:11}{spills:8}"
    )
    print(f"{name:32}{figures}{'  OVER: ' * bool(over)}{', '.join(over)}", flush=True)
    for launch in dict.fromkeys(launches) if shows_kernels else ():
        figures = f"{launch.instructions:14.1f}{launch.registers:11}{launch.spilled_bytes:8}"
        print(f"  {launch.name:22}{launches.count(launch):4} x {launch.bytes / 2**20:7.1f} MiB{figures}", flush=True)
    return over


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("-k", nargs="+", default=[""], help="only the workloads whose name contains one of these")
    parser.add_argument("--kernels", action="store_true", help="show each kernel's figures too")
    args = parser.parse_args()
    gpu_workloads.DEVICE = "cpu"
    torch.manual_seed(0)
    names = [name for name in vars(gpu_workloads) if name.startswith(("kernel_", "train_", "latency_"))]
    names.append("decoding_layer")
    print(f"{'workload':32}{'launches':>9}{'bytes':>7}{'instructions':>14}{'registers':>11}{'spills':>8}")
    failed = [name for name in names if any(word in name for word in args.k) and check(name, args.kernels)]
    print(f"Over budget: {', '.join(failed)}" if failed else "All are within their budgets.")
    return int(bool(failed))


if __name__ == "__main__":
    raise SystemExit(main())
