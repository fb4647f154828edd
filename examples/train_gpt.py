"""Trains a nanoGPT-style model on characters, in eager PyTorch and compiled, and prints both loss curves."""

import argparse
import copy
import pydoc_data.topics

import torch

import thunder
from thunder.cli.gpt import GPT

CONTEXT, BATCH = 64, 8


def corpus() -> tuple[torch.Tensor, int]:
    """The language reference that ships with Python, as character codes, and the size of its alphabet."""
    alphabet, codes = torch.tensor(list("".join(pydoc_data.topics.topics.values()).encode())).unique(
        return_inverse=True
    )
    return codes, len(alphabet)


def train(model: torch.nn.Module, codes: torch.Tensor, steps: int) -> list[float]:
    optimizer, generator = torch.optim.AdamW(model.parameters(), lr=1e-3), torch.Generator().manual_seed(0)
    losses = []
    for _ in range(steps):
        starts = torch.randint(len(codes) - CONTEXT - 1, (BATCH, 1), generator=generator)
        text = codes[starts + torch.arange(CONTEXT + 1)]
        optimizer.zero_grad()
        loss = model(text[:, :-1], text[:, 1:])
        loss.backward()
        optimizer.step()
        losses.append(loss.item())
    return losses


def main(steps: int) -> tuple[list[float], list[float]]:
    torch.manual_seed(0)
    codes, alphabet = corpus()
    model = GPT(alphabet, width=96, layers=2, context=CONTEXT)
    eager = train(copy.deepcopy(model), codes, steps)
    compiled = train(thunder.jit(model, fallback="error"), codes, steps)
    for step in range(0, steps, max(steps // 10, 1)):
        print(f"step {step:4}  eager {eager[step]:.4f}  thunder {compiled[step]:.4f}")
    return eager, compiled


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=200)
    main(parser.parse_args().steps)
