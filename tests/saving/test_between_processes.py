"""A saved program is never stale, whatever is edited between the process that saved it and the next."""

import json
import os
import random
import subprocess
import sys
from pathlib import Path

CHOICES = {
    "constant": [0.5, 0.25],
    "method": ["sin", "cos"],
    "default": [1.0, 2.0],
    "closure": [2.0, 3.0],
    "table": [1.0, -1.0],
    "member": [1, 2],
    "getter": ["doubled", "tripled"],
    "pattern": ["a", "b"],
    "marked": ["Other", "Layer"],
    "layers": [3, 4],
    "options": [{"executors": []}, {}],
    "patch": [
        "",
        "F.gelu = F.silu",
        "F.gelu = lambda x: x * x",
        "nn.Linear.forward = lambda m, x: x @ m.weight - m.bias",
    ],
    "change": [
        "",
        "model[1].register_forward_hook(lambda module, args, result: result * 2)",
        "model[1].register_forward_hook(lambda module, args, result: result * 3)",
        "model[1].down.weight = model[1].up.weight",
        "model[2].scale = make_scaler(7.0)",
        "model[0].up.bias = None",
    ],
}
USUAL = {name: choices[0] for name, choices in CHOICES.items()}


def loads_of(versions, folder):
    """It fails unless every version gives eager's answer. Each has other weights."""
    environment = os.environ | {"THUNDER_CACHE_DIR": str(folder / "cache"), "THUNDER_SAVE_PROGRAMS": "1"}
    environment["THUNDER_VERIFY"] = "0"
    text = json.dumps([version | {"seed": seed} for seed, version in enumerate(versions)])
    command = [sys.executable, Path(__file__).with_name("editing.py"), folder]
    result = subprocess.run(command, input=text, env=environment, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    return list(map(int, result.stdout.split()))


def test_every_edit_gives_eagers_answer_and_an_unchanged_program_is_loaded(tmp_path):
    edits = [USUAL | {name: choice} for name, choices in CHOICES.items() for choice in choices[1:]]
    generator = random.Random(0)
    mixed = [
        generator.choice(edits) | generator.choice([{name: CHOICES[name][-1]} for name in CHOICES]) for _ in range(5)
    ]
    loads = loads_of([USUAL, USUAL, *edits, *mixed, *edits[:4], USUAL], tmp_path)
    assert loads[:2] == [0, 1]
    assert loads[2 : 2 + len(edits)] == [0] * len(edits)
    assert loads[-5:] == [1] * 5
