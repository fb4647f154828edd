"""Fine-tunes distilgpt2 in eager PyTorch and compiled, and prints each one's losses, speed and memory.

It needs `transformers`. From some thousand tokens a step, Thunder runs the head and its loss in chunks.
"""

import argparse
import pydoc_data.topics
import time
from typing import NamedTuple

import torch
from measuring import in_new_process, peak_megabytes
from transformers import AutoModelForCausalLM, AutoTokenizer

import thunder

NAME = "distilbert/distilgpt2"
CONTEXT = 128


class Training(NamedTuple):
    losses: list[float]
    tokens_a_second: float  # of the fastest step
    megabytes: float


def train(is_compiled: bool, steps: int, batch: int) -> Training:
    count = steps * batch * CONTEXT
    words = " ".join(" ".join(pydoc_data.topics.topics.values()).split()[:count])
    text = AutoTokenizer.from_pretrained(NAME)(words, return_tensors="pt", verbose=False).input_ids[0]
    # Without dropout, whose random numbers differ from eager's and would blur the comparison.
    model = AutoModelForCausalLM.from_pretrained(NAME, attn_pdrop=0.0, embd_pdrop=0.0, resid_pdrop=0.0).train()
    optimizer = torch.optim.AdamW(model.parameters(), lr=5e-5, fused=True)

    def loss_of(tokens: torch.Tensor) -> torch.Tensor:
        return model(input_ids=tokens, labels=tokens, use_cache=False).loss  # the logits stay inside

    step = thunder.jit(loss_of, fallback="error") if is_compiled else loss_of
    losses, seconds = [], []
    for tokens in text[torch.arange(count) % len(text)].view(steps, batch, CONTEXT):
        started = time.perf_counter()
        optimizer.zero_grad()
        loss = step(tokens)
        loss.backward()
        optimizer.step()
        losses.append(loss.item())
        seconds.append(time.perf_counter() - started)
    return Training(losses, batch * CONTEXT / min(seconds), peak_megabytes())


def main(steps: int, batch: int) -> tuple[Training, Training]:
    eager, compiled = (in_new_process(train, is_compiled, steps, batch) for is_compiled in (False, True))
    for step, losses in enumerate(zip(eager.losses, compiled.losses)):
        print("step {:4}  eager {:.4f}  thunder {:.4f}".format(step, *losses))
    for name, (_, speed, peak) in (("eager", eager), ("thunder", compiled)):
        print(f"{name:8} {speed:5.0f} tokens a second, peak memory {peak:.0f} MB")
    return eager, compiled


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=6)
    parser.add_argument("--batch", type=int, default=16, help=f"sequences of {CONTEXT} tokens in a step")
    arguments = parser.parse_args()
    main(arguments.steps, arguments.batch)
