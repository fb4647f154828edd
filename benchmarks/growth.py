"""How compile time, step time and memory grow when each family of program grows tenfold.

    python growth.py [-k WORD] [--size 20]

Each size runs in a new process with an empty cache, on one thread. Compile time is the first step's excess over a later
one. The exit status is 1 if a figure grows more than 15 times, or more than 1.5 times as much as it does in eager.
"""

from __future__ import annotations

import argparse
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import torch
from families import FAMILIES
from processes import in_cold_process

MOST_GROWTH = 15


class Figures(NamedTuple):
    compile_seconds: float
    step_seconds: float
    megabytes: float


NOISE = Figures(0.05, 20e-6, 10)  # a smaller figure counts as this


def megabytes(key: str) -> float:
    status = dict(line.split(":", 1) for line in Path("/proc/self/status").read_text().splitlines())
    return int(status[key].split()[0]) / 1024


def seconds(step: Callable[[], Any]) -> float:
    started = time.process_time()
    step()
    return time.process_time() - started


def figures_of(step: Callable[[], Any]) -> Figures:
    Path("/proc/self/clear_refs").write_text("5")  # which resets the peak
    before, first = megabytes("VmRSS"), sum(seconds(step) for _ in range(3))
    later = min(seconds(step) for _ in range(15))
    return Figures(first - 3 * later, later, megabytes("VmHWM") - before)


def measure(name: str, size: int) -> tuple[Figures, Figures, bool]:
    """Eager's figures, ours, and whether all ran compiled."""
    import thunder

    torch.set_num_threads(1)
    thunder.jit(lambda x: (x.sin() + 1).sum())(torch.ones(99, requires_grad=True)).backward()  # loads the compiler
    jitted = []
    eager = figures_of(FAMILIES[name](lambda program: program, size))
    ours = figures_of(FAMILIES[name](lambda program: jitted.append(thunder.jit(program)) or jitted[0], size))
    return eager, ours, not thunder.compile_stats(jitted[0]).fallbacks


def growth(small: Figures, large: Figures) -> Figures:
    return Figures(*(max(after, noise) / max(before, noise) for before, after, noise in zip(small, large, NOISE)))


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("-k", default="", help="only the families whose name contains this")
    parser.add_argument("--size", type=int, default=20, help="the smaller of the two")
    args = parser.parse_args()
    print(f"{'at ' + str(10 * args.size):28}{'compiling':>16}{'a step':>19}{'over eager':>12}{'memory':>16}")
    failed = []
    for name in (name for name in FAMILIES if args.k in name):
        (eager_small, small, _), (eager, large, is_compiled) = (
            in_cold_process(measure, name, args.size * n) for n in (1, 10)
        )
        ours, eagers = growth(small, large), growth(eager_small, eager)._replace(compile_seconds=0)
        is_steep = any(figure > max(MOST_GROWTH, 1.5 * theirs) for figure, theirs in zip(ours, eagers))
        failed += [name] * is_steep
        print(
            f"{name:28}{large.compile_seconds:7.1f} s {ours.compile_seconds:5.1f}x{large.step_seconds * 1e3:9.2f} ms "
            f"{ours.step_seconds:5.1f}x{large.step_seconds / eager.step_seconds:12.2f}{large.megabytes:6.0f} MB "
            f"{ours.megabytes:5.1f}x{'  STEEP' * is_steep}{'' if is_compiled else '  ran as Python'}",
            flush=True,
        )
    print(f"Too steep: {', '.join(failed)}" if failed else f"None grows more than {MOST_GROWTH} times.")
    return int(bool(failed))


if __name__ == "__main__":
    raise SystemExit(main())
