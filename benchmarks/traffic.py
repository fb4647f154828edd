"""How close each kernel comes to the memory's speed, and how much memory each workload needs beside eager.

    python traffic.py [-k WORD] [--workloads FILE]

A kernel's share is the least traffic that its step needs, over its time, over the rate of a large `copy_`.
Peak memory is the most that PyTorch's allocator has handed out during a step, with the output pool turned off.
"""

from __future__ import annotations

import argparse
import json
import runpy
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from run import make_step, seconds

from thunder_cpu.runtime.pool import pool

MB = 1e6


def least_traffic(workload: tuple[Any, ...]) -> int:
    """Each pass reads the arguments, and the backward pass a cotangent; results and changed arguments are written."""
    program, arguments = workload
    copies = [argument.detach().clone() for argument in arguments]
    output = program(*copies)
    read = sum(argument.nbytes for argument in arguments)
    changed = [copy for copy, argument in zip(copies, arguments) if not torch.equal(copy, argument)]
    written = sum(tensor.nbytes for tensor in {output, *changed})
    grads = sum(argument.nbytes for argument in arguments if argument.requires_grad)
    return read + written + (read + output.nbytes + grads if grads else 0)


def share_of_bandwidth(step: Callable[[], Any], traffic: int) -> tuple[float, float]:
    source, destination = torch.ones(2, 16_000_000)
    rounds = [(seconds(step, 3, "cpu"), seconds(lambda: destination.copy_(source), 1, "cpu")) for _ in range(20)]
    step_seconds, copy_seconds = map(min, zip(*rounds))
    bandwidth = 2 * source.nbytes / copy_seconds
    return traffic / step_seconds / bandwidth, bandwidth


def peak_bytes(step: Callable[[], Any]) -> int:
    with torch.profiler.profile(profile_memory=True) as profile:
        step()
    with tempfile.TemporaryDirectory() as folder:
        profile.export_chrome_trace(f"{folder}/trace.json")
        events = json.loads(Path(folder, "trace.json").read_text())["traceEvents"]
    peak = live = 0
    for event in sorted((event for event in events if event["name"] == "[memory]"), key=lambda event: event["ts"]):
        live += event["args"]["Bytes"]
        peak = max(peak, live)
    return peak


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("-k", default="", help="run only the workloads whose name contains this")
    parser.add_argument("--workloads", type=Path, default=Path(__file__).with_name("workloads.py"))
    args = parser.parse_args()
    for name, make in runpy.run_path(str(args.workloads)).items():
        if not name.startswith(("kernel_", "model_")) or args.k not in name:
            continue
        program, arguments = workload = make()
        parameters = list(program.parameters()) if isinstance(program, torch.nn.Module) else []
        with torch.set_grad_enabled(any(tensor.requires_grad for tensor in (*arguments, *parameters))):
            eager, compiled = (make_step(compiler, workload, "cpu") for compiler in ("eager", "thunder"))
            compiled()
            capacity, pool.capacity = pool.capacity, 0
            report = f"peak {peak_bytes(compiled) / MB:6.1f} MB, eager {peak_bytes(eager) / MB:6.1f} MB"
            pool.capacity = capacity
            if name.startswith("kernel_"):
                share, bandwidth = share_of_bandwidth(compiled, least_traffic(workload))
                report += f" | {share:4.0%} of {bandwidth / 1e9:.1f} GB/s"
        print(f"{name:34} {report}", flush=True)


if __name__ == "__main__":
    main()
