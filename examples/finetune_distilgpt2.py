"""Fine-tunes distilgpt2 in eager PyTorch and compiled, and prints both loss curves. It needs `transformers`."""

import argparse
import pydoc_data.topics

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import thunder

NAME = "distilbert/distilgpt2"
CONTEXT, BATCH = 32, 2


def train(model: torch.nn.Module, batches: torch.Tensor) -> list[float]:
    optimizer = torch.optim.AdamW(model.parameters(), lr=5e-5)
    losses = []
    for tokens in batches:
        optimizer.zero_grad()
        loss = model(input_ids=tokens, labels=tokens, use_cache=False).loss
        loss.backward()
        optimizer.step()
        losses.append(loss.item())
    return losses


def load() -> torch.nn.Module:
    """Without dropout, whose random numbers differ from eager's and would blur the comparison."""
    return AutoModelForCausalLM.from_pretrained(NAME, attn_pdrop=0.0, embd_pdrop=0.0, resid_pdrop=0.0).train()


def main(steps: int) -> tuple[list[float], list[float]]:
    words = " ".join(" ".join(pydoc_data.topics.topics.values()).split()[: steps * BATCH * CONTEXT])
    tokens = AutoTokenizer.from_pretrained(NAME)(words, return_tensors="pt", verbose=False).input_ids[0]
    batches = tokens[: steps * BATCH * CONTEXT].view(steps, BATCH, CONTEXT)
    eager = train(load(), batches)
    compiled = train(thunder.jit(load(), fallback="error"), batches)
    for step, losses in enumerate(zip(eager, compiled)):
        print("step {:4}  eager {:.4f}  thunder {:.4f}".format(step, *losses))
    return eager, compiled


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=20)
    main(parser.parse_args().steps)
