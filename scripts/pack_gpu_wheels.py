"""Pack the wheels that a GPU host with no network lacks, if it has only PyTorch, Triton and pytest.

    python scripts/pack_gpu_wheels.py --python 3.12 [--nvfuser cu128]

Copy the checkout there, with the folder of wheels, and run scripts/run_on_gpu.py. The host is x86-64 Linux.
"""

from __future__ import annotations

import argparse
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).parents[1]
OURS = """api autodiff cudagraphs cudnn_executor loops numpy_ops nvfuser_executor passes prims python_frontend
    sdpa_executor torch_executor torch_ops triton_executor"""
FOR_THUNDER = "attrs bytecode numpy platformdirs pluggy pygments rich nvidia-cudnn-frontend==1.23.0"
FOR_TESTS = "expecttest hypothesis pytest-xdist"
FOR_MODELS = "transformers>=5.27,<5.28"
NVFUSER = "nvfuser-{}-torch210==0.2.36.dev20260301"
PLATFORMS = [*(f"manylinux_2_{minor}_x86_64" for minor in range(17, 36)), "manylinux2014_x86_64", "manylinux1_x86_64"]


def pip(*arguments: object) -> None:
    subprocess.run([sys.executable, "-m", "pip", "--quiet", *map(str, arguments)], check=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--python", required=True, help="the host's version, such as 3.12")
    parser.add_argument("--nvfuser", choices=["cu128", "cu130"], help="add nvFuser, for Python 3.12 and PyTorch 2.10")
    parser.add_argument("--no-models", action="store_true", help="leave out transformers, for a host that has it")
    parser.add_argument("--wheels", type=Path, default=ROOT / "dist" / "gpu", help="a folder with no wheels in it yet")
    args = parser.parse_args()
    if any(args.wheels.glob("*.whl")):
        parser.error(f"{args.wheels} has wheels in it already. Remove them, or name another folder with --wheels")

    wanted = [*FOR_THUNDER.split(), *FOR_TESTS.split(), *([] if args.no_models else [FOR_MODELS])]
    wanted += [NVFUSER.format(args.nvfuser)] if args.nvfuser else []
    target = ["--only-binary=:all:", f"--python-version={args.python}", *(f"--platform={name}" for name in PLATFORMS)]
    pip("download", *target, "--dest", args.wheels, *wanted)
    folders = [ROOT / "thunder_core", *(ROOT / "plugins" / name for name in OURS.split())]
    pip("wheel", "--no-deps", "--wheel-dir", args.wheels, *folders)
    wheels = list(args.wheels.glob("*.whl"))
    print(f"{len(wheels)} wheels, {sum(wheel.stat().st_size for wheel in wheels) / 2**20:.0f} MiB, in {args.wheels}")


if __name__ == "__main__":
    main()
