"""Each real-size model's share of the machine's peak of arithmetic, and its peak of memory beside eager's.

    python peaks.py [-k WORD] [--workloads FILE]

The figures are `thunder.profile`'s. The machine's peak is the fastest matmul that it finds, in the model's dtype.
"""

from __future__ import annotations

import argparse
import runpy
from pathlib import Path

import torch

import thunder


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("-k", default="", help="run only the workloads whose name contains this")
    parser.add_argument("--workloads", type=Path, default=Path(__file__).with_name("real_workloads.py"))
    args = parser.parse_args()
    for name, make in runpy.run_path(str(args.workloads)).items():
        if not name.startswith("model_") or args.k not in name:
            continue
        model, arguments = make()
        with torch.set_grad_enabled(any(parameter.requires_grad for parameter in model.parameters())):
            found = thunder.profile(thunder.jit(model, fallback="error"), *arguments)
        flops, peak = sum(step.flops for step in found.steps), max(found.machine.flops_per_second.values())
        memory = found.memory
        print(
            f"{name:24} {flops / 1e9:5.1f} GFLOP in {found.seconds * 1e3:5.1f} ms,",
            f"{flops / found.seconds / peak:.0%} of {peak / 1e9:.0f} GFLOP/s |",
            f"peak {memory.peak / 1e6:.0f} MB, {memory.peak / memory.eager_peak:.2f} of eager's",
            flush=True,
        )


if __name__ == "__main__":
    main()
