"""Runs each version of a program in a process of its own, all on one disk cache. `test_between_processes` drives it.

It reads a list of versions as JSON, and prints for each whether the answer was eager's and whether it was loaded.
"""

import importlib
import json
import os
import sys
from pathlib import Path

import torch

import thunder

SOURCE = """
import abc, enum, re, torch
import torch.nn.functional as F
from torch import nn

TABLE = {{"gain": {table}}}
PATTERN = re.compile({pattern!r})

class Mode(enum.Enum):
    USUAL = {member}

class Marked(abc.ABC):
    pass

def helper(x, shift={default}):
    return x.{method}() + shift

def doubled(self):
    return 2.0

def tripled(self):
    return 3.0

def make_scaler(factor):
    return lambda x: x * factor

class Layer(nn.Module):
    gain = property({getter})

    def __init__(self):
        super().__init__()
        self.up, self.down, self.scale = nn.Linear(4, 4), nn.Linear(4, 4), make_scaler({closure})

    def forward(self, x):
        hidden = self.scale(F.gelu(self.up(x))) * self.gain * TABLE["gain"] + Mode.USUAL.value
        if isinstance(self, Marked) or PATTERN.match("b"):
            hidden = -hidden
        return x + helper(self.down(hidden)) * {constant}

class Other:
    pass

Marked.register({marked})
{patch}
torch.manual_seed({seed})
model = nn.Sequential(*(Layer() for _ in range({layers})))
{change}
"""


def run(folder, version):
    Path(folder, "edited.py").write_text(SOURCE.format(**version))
    sys.path.insert(0, str(folder))
    model = importlib.import_module("edited").model
    jitted = thunder.jit(model, fallback="error", **version["options"])
    x = torch.randn(3, 4, requires_grad=True)
    answers = [(y := each(x), torch.autograd.grad(y.sum(), [x, *model.parameters()])) for each in (jitted, model)]
    torch.testing.assert_close(*answers, rtol=1e-3, atol=1e-3)
    return thunder.compile_stats(jitted).loads


if __name__ == "__main__":
    sys.dont_write_bytecode = True
    thunder.jit(torch.nn.LayerNorm(2))(torch.ones(2)).sum().backward()  # so that no child has to import Thunder's parts
    for number, version in enumerate(json.load(sys.stdin)):
        folder = Path(sys.argv[1], f"host{number}")  # each has the program under another path
        folder.mkdir()
        if (child := os.fork()) == 0:
            print(run(folder, version), flush=True)
            os._exit(0)
        assert os.waitpid(child, 0)[1] == 0, version
