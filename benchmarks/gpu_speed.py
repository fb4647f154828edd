"""Time eager PyTorch, torch.compile and Thunder side by side on a GPU, within a few minutes of its time.

    python benchmarks/gpu_speed.py [--with COMPILER ...] [-k WORD ...] [--workloads FILE] [--out FOLDER]

Each workload has a process, and a model one for each family of compilers. They all compile at once, so first calls are
timed on a busy host, and an 80 GB card needs `-k` for one group at a time. Then each process has the machine alone.
`*-graphs` compilers leave `kernel_*` out. Those are ranked by the device's time, the others by the step's.
A cell is: the step's time, the device's share of it, launches, peak memory, the first three calls, the error
(the distance from eager's results over their length). `--out` gets every figure, and each step's kernels by time.
"""

from __future__ import annotations

import argparse
import collections
import json
import multiprocessing
import runpy
import statistics
import time
import traceback
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch

GROUPS = ("kernel", "train", "latency")
ROUNDS, SECONDS_PER_TURN, LARGEST_ERROR = 3, 0.1, 0.05
THUNDER = {
    "thunder": {},
    "thunder-graphs": {"use_cudagraphs": True},
    "thunder-triton": {"executors": ["cudnn", "sdpa", "triton"]},
    "thunder-nvfuser": {"executors": ["cudnn", "sdpa", "nvfuser"]},
}
INDUCTOR = {"inductor": None, "inductor-graphs": "reduce-overhead"}


def compiler(name: str) -> Callable[[Any], Any]:
    if name in THUNDER:
        import thunder

        return lambda program: thunder.jit(program, fallback="error", **THUNDER[name])
    return (
        (lambda program: torch.compile(program, mode=INDUCTOR[name])) if name in INDUCTOR else lambda program: program
    )


def seconds(step: Callable[[], Any], repeats: int) -> float:
    torch.cuda.synchronize()
    start = time.perf_counter()
    for _ in range(repeats):
        step()
    torch.cuda.synchronize()
    return (time.perf_counter() - start) / repeats


def error(got: list[torch.Tensor], want: list[torch.Tensor]) -> float:
    """The worse of the result's and the gradients'. Those count as one vector: some are zero but for rounding."""
    gaps = [(g.float() - w.float()).norm().item() ** 2 for g, w in zip(got, want, strict=True)]
    lengths = [w.float().norm().item() ** 2 for w in want]
    parts = [(sum(gaps[part]) / sum(lengths[part])) ** 0.5 for part in (slice(1), slice(1, None)) if gaps[part]]
    return torch.tensor(parts).max().item()


def profile(step: Callable[[], Any]) -> dict[str, Any]:
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profiler:
        seconds(step, 1)
    kernels = collections.defaultdict(list)
    for event in profiler.profiler.kineto_results.events():
        if event.device_type() == torch.autograd.DeviceType.CUDA:
            kernels[event.name()[:110]].append(event.duration_ns() / 1e3)
    rows = sorted(((round(sum(times), 1), len(times), name) for name, times in kernels.items()), reverse=True)
    peak = torch.cuda.max_memory_allocated() - before
    return {"device": sum(r[0] for r in rows) / 1e6, "launches": sum(r[1] for r in rows), "peak": peak, "kernels": rows}


def measure(file: Path, name: str, compilers: list[str], report: Path, ready: Any, go: Any) -> None:
    warnings.simplefilter("ignore")
    torch.manual_seed(0)
    torch.set_num_threads(1)
    results: dict[str, dict[str, Any]] = {}
    make, steps = runpy.run_path(str(file))[name](), {}
    for each in ("eager", *compilers):
        results[each] = {"failed": "it did not finish compiling"}
        report.write_text(json.dumps(results))
        try:
            start, step = time.perf_counter(), make(compiler(each))
            seconds(step, 3)
            first = time.perf_counter() - start
            steps[each] = step
            want = steps["eager"]()
            results[each] = {"first": first, "error": error(step(), want)}
            del want
        except Exception:
            steps.pop(each, None)
            results[each] = {"failed": traceback.format_exc()[-3000:]}
        torch.cuda.empty_cache()
    report.write_text(json.dumps(results))
    ready.set()
    go.wait()
    repeats = {
        each: max(1, int(SECONDS_PER_TURN / min(seconds(step, 1) for _ in range(2)))) for each, step in steps.items()
    }
    rounds = [{each: seconds(step, repeats[each]) for each, step in steps.items()} for _ in range(ROUNDS)]
    for each, step in steps.items():
        results[each] |= {"step": statistics.median(times[each] for times in rounds), **profile(step)}
        report.write_text(json.dumps(results))


def cell(result: dict[str, Any]) -> str:
    if "step" not in result:
        return "FAILED " + result.get("failed", "not timed").strip().splitlines()[-1][:150]
    return (
        f"{result['step'] * 1e3:9.3f} ms, device {result['device'] * 1e3:8.3f}, {result['launches']:6} launches, "
        f"{result['peak'] / 2**20:6.0f} MiB, {result['first']:5.1f} s, error {result['error']:.1e}"
    )


def ratios(table: dict[str, dict[str, Any]], subject: str) -> dict[str, float]:
    """For each group, the geometric mean of the best torch.compile's time over the subject's."""
    found = collections.defaultdict(list)
    for name, row in table.items():
        figure = "device" if name.startswith("kernel") else "step"
        peers = [row[each][figure] for each in INDUCTOR if figure in row.get(each, {})]
        if peers and figure in row.get(subject, {}):
            found[name.split("_")[0]].append(min(peers) / row[subject][figure])
    return {group: round(statistics.geometric_mean(values), 2) for group, values in found.items()}


def failures(row: dict[str, Any], compilers: list[str]) -> int:
    """Some networks magnify rounding, so an error counts only if torch.compile's is much smaller."""
    allowed = max([LARGEST_ERROR, *(1.5 * row[each]["error"] for each in INDUCTOR if "error" in row.get(each, {}))])
    return sum(
        not ("step" in row.get(each, {}) and row[each]["error"] < allowed) for each in compilers if each in THUNDER
    )


def families(name: str, compilers: list[str]) -> list[list[str]]:
    if name.startswith("kernel"):
        return [[each for each in compilers if not each.endswith("-graphs")]]
    return [some for family in (INDUCTOR, THUNDER) if (some := [each for each in compilers if each in family])]


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    default = ["thunder", "thunder-graphs", *INDUCTOR]
    parser.add_argument("--with", dest="compilers", nargs="+", choices=[*THUNDER, *INDUCTOR], default=default)
    parser.add_argument("-k", nargs="+", default=[""], help="run only the workloads whose name contains one of these")
    parser.add_argument("--workloads", type=Path, default=Path(__file__).with_name("gpu_workloads.py"))
    parser.add_argument("--out", type=Path, default=Path("dist", "gpu-results"))
    parser.add_argument("--patience", type=float, default=240, help="seconds to wait for compilation")
    args = parser.parse_args()
    args.out.mkdir(parents=True, exist_ok=True)

    names = [
        n for n in runpy.run_path(str(args.workloads)) if n.split("_")[0] in GROUPS and any(k in n for k in args.k)
    ]
    context = multiprocessing.get_context("spawn")
    jobs = []
    for name in names:
        for compilers in families(name, args.compilers):
            report, ready, go = args.out / f"{name}.{compilers[0]}.json", context.Event(), context.Event()
            report.write_text("{}")
            child = context.Process(target=measure, args=(args.workloads, name, compilers, report, ready, go))
            child.start()
            jobs.append((name, report, child, ready, go))
    deadline = time.monotonic() + args.patience
    while late := [child for _, _, child, ready, _ in jobs if child.is_alive() and not ready.is_set()]:
        time.sleep(0.5)
        for child in late if time.monotonic() > deadline else ():
            child.kill()

    table: dict[str, dict[str, Any]] = {name: {} for name in names}
    for name, report, child, _, go in jobs:
        go.set()
        child.join(60)
        child.kill()
        row = json.loads(report.read_text())
        table[name] |= row
        print(name, *(f"  {each:16}{cell(result)}" for each, result in row.items()), sep="\n", flush=True)
    failed = sum(failures(row, family) for name, row in table.items() for family in families(name, args.compilers))
    print(
        f"{failed} failed;",
        *(f"{each} over torch.compile {ratios(table, each)};" for each in args.compilers if each in THUNDER),
    )
    return int(failed > 0)


if __name__ == "__main__":
    raise SystemExit(main())
