"""Run the tests that need a GPU, and the benchmark, from the wheels of scripts/pack_gpu_wheels.py.

    python scripts/run_on_gpu.py [--only tests|benchmark] [-k WORD] [--results FOLDER]

It needs no network, and installs nothing: the wheels that this Python lacks are unpacked into a temporary folder.
"""

from __future__ import annotations

import argparse
import importlib.metadata
import importlib.util
import os
import subprocess
import sys
import tempfile
import zipfile
from pathlib import Path

ROOT = Path(__file__).parents[1]
TESTS = ["tests/gpu", "tests/cudagraphs", "tests/nvfuser_executor", "tests/triton_executor"]
SETTINGS = {"default": "", "cudagraphs": "[options]\nuse_cudagraphs = true\n"}
WITHOUT_NVFUSER = {"triton": 'disable = ["nvfuser"]\n'}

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


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--wheels", type=Path, default=ROOT / "dist" / "gpu")
    parser.add_argument("--results", type=Path, default=ROOT / "dist" / "gpu-results")
    parser.add_argument("--only", choices=["tests", "benchmark"])
    parser.add_argument("-k", default="", help="only the tests and workloads whose name contains this")
    parser.add_argument("--rehearse", action="store_true", help="go on with no GPU, to see that the wheels are enough")
    args = parser.parse_args()
    if not (wheels := sorted(args.wheels.glob("*.whl"))):
        parser.error(f"There are no wheels in {args.wheels}. Make them with scripts/pack_gpu_wheels.py")
    results = args.results.resolve()
    results.mkdir(parents=True, exist_ok=True)

    with tempfile.TemporaryDirectory() as site:
        unpack(wheels, Path(site))
        path = os.pathsep.join(filter(None, [site, os.environ.get("PYTHONPATH")]))

        def python(*arguments: object, **variables: str) -> int:
            environment = {**os.environ, "PYTHONPATH": path, **variables}
            return subprocess.run([sys.executable, *map(str, arguments)], cwd=ROOT, env=environment).returncode

        has_gpu = python("-c", DESCRIBE) == 0
        if not has_gpu and not args.rehearse:
            print("There is no GPU to run on.", file=sys.stderr)
            return 1
        statuses = []
        if args.only != "benchmark":
            report = f"--junitxml={results / 'tests.xml'}"
            statuses.append(python("-m", "pytest", "-q", "-m", "gpu", "-k", args.k, report, *TESTS))
        has_nvfuser = importlib.util.find_spec("nvfuser_direct") or Path(site, "nvfuser_direct").exists()
        settings = SETTINGS | (WITHOUT_NVFUSER if has_nvfuser else {})
        for name, text in settings.items() if args.only != "tests" else ():
            print(f"The benchmark, with the setting {name!r}:", flush=True)
            (config := Path(site, f"{name}.toml")).write_text(text)
            options = ["--device", "cuda"] if has_gpu else ["--with", "thunder"]
            options += ["-k", args.k, "--json", str(results / f"{name}.json")]
            statuses.append(python("benchmarks/run.py", *options, THUNDER_CONFIG=str(config)))
    return int(any(statuses))


if __name__ == "__main__":
    raise SystemExit(main())
