"""`thunder demo`: compiles a model, shows its trace, checks it against eager and times both."""

from __future__ import annotations

import argparse
import collections
import re
from collections.abc import Callable
from typing import Any

import torch
from rich.console import Console
from rich.syntax import Syntax

from thunder.cli import UsageError
from thunder.cli.gpt import GPT
from thunder.cli.timing import largest_error, median_seconds, seconds
from thunder.explanation import explain
from thunder.inspection import last_traces
from thunder_core.runtime.jit import compiler_of, jit

_TOLERANCE = 1e-4
_SHOWN_LINES = 45
_SENTENCES = [
    "A compiler should give the same answers as the interpreter.",
    "The kettle is on.",
    "Thunder rolled over the hills long after the lightning had gone.",
]

Step = Callable[[Any], list[torch.Tensor]]


def _built_in(device: str) -> tuple[torch.nn.Module, dict[str, Step]]:
    model = GPT(vocabulary=2048).to(device)
    tokens = torch.randint(2048, (8, 65), device=device)

    @torch.no_grad()
    def infer(model: Any) -> list[torch.Tensor]:
        return [model(tokens[:1, :16])]

    def train(model: Any) -> list[torch.Tensor]:
        loss = model(tokens[:, :-1], tokens[:, 1:])
        return [loss, *torch.autograd.grad(loss, list(model.parameters()))]

    return model, {"Training step on 8 x 64 tokens": train, "Inference on 16 tokens": infer}


def _pretrained(name: str, device: str) -> tuple[torch.nn.Module, dict[str, Step]]:
    try:
        import transformers
    except ImportError:
        raise UsageError("--model needs the transformers package: pip install transformers") from None
    transformers.logging.set_verbosity_error()
    try:
        tokenizer = transformers.AutoTokenizer.from_pretrained(name)
        model = transformers.AutoModel.from_pretrained(name, dtype=torch.float32)
    except (OSError, ValueError) as error:
        raise UsageError(f"cannot load {name!r}: {error}") from None
    tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
    batch = dict(tokenizer(_SENTENCES, padding=True, return_tensors="pt").to(device))
    model = model.get_encoder() if model.config.is_encoder_decoder else model

    @torch.no_grad()
    def infer(model: Any) -> list[torch.Tensor]:
        return [model(**batch).last_hidden_state]

    return model.to(device), {f"Inference on {len(_SENTENCES)} sentences": infer}


def _show_trace(console: Console, compiled: Any) -> None:
    lines = [
        line for line in last_traces(compiled)[-1].python().splitlines() if not re.search(": (cpu|cuda:\\d+) ", line)
    ]
    start = next(index for index, line in enumerate(lines) if line.startswith("def "))
    lines[start] = lines[start].partition("(")[0] + "(...):"
    excerpt = [*lines[start : start + _SHOWN_LINES], f"    ...  # {max(len(lines) - _SHOWN_LINES, 0)} more lines"]
    console.print(Syntax("\n".join(excerpt), "python", background_color="default"), "")


def run(arguments: argparse.Namespace) -> int:
    """Run the demo. The exit status is 1 if a result differs from eager's."""
    torch.manual_seed(0)
    device = "cuda" if torch.cuda.is_available() else "cpu"
    model, steps = _pretrained(arguments.model, device) if arguments.model else _built_in(device)
    compiled = jit(model, fallback="error")
    console = Console(highlight=False, markup=False)
    if compiler_of(compiled) is None:
        raise UsageError("compilation is turned off, by THUNDER_JIT")
    all_match = True
    for index, (title, step) in enumerate(steps.items()):
        first_call = seconds(lambda step=step: step(compiled))  # type: ignore[misc]
        if index == 0:
            _show_trace(console, compiled)
        explanation = explain(compiled)
        fusions = [op for op in (*explanation.forward, *explanation.backward) if op.code is not None]
        fused = collections.Counter(name for fusion in fusions for name in fusion.operators)
        error = largest_error(step(compiled), step(model))
        times = median_seconds({"eager": lambda step=step: step(model), "thunder": lambda step=step: step(compiled)})  # type: ignore[misc]
        all_match &= error < _TOLERANCE
        console.print(f"{title}, on the {'GPU' if device == 'cuda' else 'CPU'}", style="bold")
        commonest = ", ".join(name for name, _ in fused.most_common(10))
        noun = "fusion" if len(fusions) == 1 else "fusions"
        console.print(f"  {fused.total()} operators in {len(fusions)} {noun}: {commonest}")
        console.print(
            f"  {'matches' if error < _TOLERANCE else 'DIFFERS FROM'} eager, with a relative error of {error:.1e}"
        )
        console.print(
            f"  eager {times['eager'] * 1e3:.2f} ms, thunder {times['thunder'] * 1e3:.2f} ms: "
            f"{times['eager'] / times['thunder']:.2f} times as fast, after a first call of {first_call:.2f} s\n"
        )
    return 0 if all_match else 1
