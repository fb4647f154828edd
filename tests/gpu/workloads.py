"""The benchmark's workloads, at their own sizes and at small ones."""

import importlib.util
import runpy
from pathlib import Path

import pytest
import torch

_DEFINED = runpy.run_path(str(Path(__file__).parents[2] / "benchmarks" / "workloads.py"))
NAMES = [name for name in _DEFINED if name.split("_")[0] in ("kernel", "model", "call")]

# The other sizes are written into the programs, or are small already.
_SMALLER = {128: 16, 256: 24, 500: 70, 512: 20, 1000: 45, 1024: 37, 2048: 80, 3072: 130, 8192: 150, 32000: 300}
_SMALLER |= {2_000_000: 3001, 8: 2, 12: 3}


def load(name):
    if name.startswith("model") and "mlp" not in name and importlib.util.find_spec("transformers") is None:
        pytest.skip("transformers is not installed")
    return _DEFINED[name]()


def load_small(name):
    def shrunk(tensor):
        part = tensor.detach()[tuple(slice(_SMALLER.get(size, size)) for size in tensor.shape)].contiguous()
        return (part % _SMALLER[32000] if part.dtype is torch.int64 else part).requires_grad_(tensor.requires_grad)

    program, arguments = load(name)
    return program, tuple(map(shrunk, arguments))
