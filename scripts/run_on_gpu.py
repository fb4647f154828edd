"""Run all that a GPU should check, from the wheels of scripts/pack_gpu_wheels.py: the demo, tests and the benchmark.

    python scripts/run_on_gpu.py [--only STEP ...] [-k WORD] [--minutes 9.5] [--results FOLDER]

It needs no network, and installs nothing: the wheels that this Python lacks are unpacked into a temporary folder.
Each step has a share of the time that is left, and is ended when that is spent.
"""

from __future__ import annotations

import argparse
import contextlib
import importlib.metadata
import os
import signal
import subprocess
import sys
import tempfile
import time
import zipfile
from pathlib import Path

ROOT = Path(__file__).parents[1]
TESTS = ["tests/gpu", "tests/cudagraphs", "tests/nvfuser_executor", "tests/triton_executor", "tests/sdpa_executor"]
SHARES = {"demo": 1, "tests": 7, "kernel": 2, "latency": 4, "train": 4}  # the last three are the benchmark's groups

DESCRIBE = """
import torch
from thunder_core.ranking import installed_executors
print("PyTorch", torch.__version__, "on", torch.cuda.get_device_name() if torch.cuda.is_available() else "no GPU")
for name, executor in installed_executors().items():
    print(f"  {name}: {executor.unavailable() or 'available'}")
raise SystemExit(not torch.cuda.is_available())
"""


def is_installed(distribution: str) -> bool:
    return next(iter(importlib.metadata.distributions(name=distribution)), None) is not None


def unpack(wheels: list[Path], site: Path) -> None:
    for wheel in wheels:
        distribution = wheel.name.partition("-")[0]
        if distribution.startswith("thunder_") or not is_installed(distribution):
            with zipfile.ZipFile(wheel) as archive:
                archive.extractall(site)


def run(command: list[object], site: str, seconds: float) -> str:
    """The outcome, in a word or two."""
    path = os.pathsep.join(filter(None, [site, os.environ.get("PYTHONPATH")]))
    arguments, environment = [sys.executable, *map(str, command)], {**os.environ, "PYTHONPATH": path}
    with subprocess.Popen(arguments, cwd=ROOT, env=environment, start_new_session=True) as process:
        try:
            return "failed" if process.wait(seconds) else "passed"
        except subprocess.TimeoutExpired:
            process.send_signal(signal.SIGINT)  # so that pytest reports what it has
            with contextlib.suppress(subprocess.TimeoutExpired):
                process.wait(5)
            return "cut short"
        finally:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)


def command_for(step: str, word: str, results: Path, seconds: float, has_gpu: bool) -> list[object]:
    if step == "demo":
        return ["-c", "from thunder.cli import main; raise SystemExit(main(['demo']))"]
    if step == "tests":
        workers = min(len(os.sched_getaffinity(0)), 12)
        report = f"--junitxml={results / 'tests.xml'}"
        return ["-m", "pytest", "-q", "-n", workers, "-m", "gpu", "-k", word, report, *TESTS]
    options = ["--out", results, "--patience", 0.7 * seconds, "-k", f"{step}_{word}"]
    return ["benchmarks/gpu_speed.py", *(options if has_gpu else ["--help"])]


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--wheels", type=Path, default=ROOT / "dist" / "gpu")
    parser.add_argument("--results", type=Path, default=ROOT / "dist" / "gpu-results")
    parser.add_argument("--only", nargs="+", choices=SHARES, default=list(SHARES))
    parser.add_argument("-k", default="", help="only tests that contain this, and workloads that start with it")
    parser.add_argument("--minutes", type=float, default=9.5, help="for all the steps together")
    parser.add_argument("--rehearse", action="store_true", help="go on with no GPU, to see that the wheels are enough")
    args = parser.parse_args()
    deadline = time.monotonic() + 60 * args.minutes
    if not (wheels := sorted(args.wheels.glob("*.whl"))):
        parser.error(f"There are no wheels in {args.wheels}. Make them with scripts/pack_gpu_wheels.py")
    results = args.results.resolve()
    results.mkdir(parents=True, exist_ok=True)

    outcomes = {}
    with tempfile.TemporaryDirectory() as site:
        unpack(wheels, Path(site))
        has_gpu = run(["-c", DESCRIBE], site, 120) == "passed"
        if not has_gpu and not args.rehearse:
            print("There is no GPU to run on.", file=sys.stderr)
            return 1
        for number, step in enumerate(args.only):
            seconds = (deadline - time.monotonic()) * SHARES[step] / sum(SHARES[each] for each in args.only[number:])
            print(f"== {step}, within {seconds:.0f} s", flush=True)
            outcomes[step] = run(command_for(step, args.k, results, seconds, has_gpu), site, seconds)
    print("; ".join(f"{step}: {outcome}" for step, outcome in outcomes.items()))
    return int(set(outcomes.values()) != {"passed"})


if __name__ == "__main__":
    raise SystemExit(main())
