"""Compile time and memory for a Llama of 4 and of 40 layers, each in a new process with an empty cache.

    python depth.py

Both are the first step's excess over an eager step. The exit status is 1 if either grows more than ten times.
"""

from __future__ import annotations

import resource
import time

import torch
from processes import in_cold_process
from run import make_step
from workloads import Output, llama


def first_step(layers: int, is_training: bool) -> tuple[float, float]:
    """Seconds of the processor's time, and megabytes."""
    tokens = torch.randint(4096, (4, 48) if is_training else (1, 1))
    model = Output(llama(64, layers).requires_grad_(is_training), "logits", "input_ids")
    make_step("eager", (model, (tokens,)), "cpu")()  # so that PyTorch's own first-call costs are paid
    costs = []
    for compiler in ("eager", "thunder"):
        started = time.process_time()
        make_step(compiler, (model, (tokens,)), "cpu")()
        costs.append((time.process_time() - started, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024))
    (eager_seconds, eager_memory), (seconds, memory) = costs
    return seconds - eager_seconds, memory - eager_memory


def main() -> int:
    growths = []
    for name, is_training in (("one token", False), ("training", True)):
        shallow, deep = (in_cold_process(first_step, layers, is_training) for layers in (4, 40))
        for unit, few, many in zip(("s", "MB"), shallow, deep):
            growths.append(many / few)
            print(f"{name:10} 4 layers {few:6.1f} {unit:2}  40 layers {many:6.1f} {unit:2}  {many / few:.1f}x")
    return int(max(growths) > 10)


if __name__ == "__main__":
    raise SystemExit(main())
