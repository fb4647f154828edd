"""Tokens a second for greedy `generate`, with the forward pass eager, under Inductor and under Thunder.

python generate.py [--model NAME] [--tokens COUNT] [--with COMPILER ...]
"""

from __future__ import annotations

import argparse
import copy
import statistics
import time

from run import compile_with
from transformers import AutoModelForCausalLM, AutoTokenizer

PROMPT = "A compiler is a program that reads another program and"
ROUNDS = 5


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="distilbert/distilgpt2")
    parser.add_argument("--tokens", type=int, default=64)
    parser.add_argument("--with", dest="compilers", nargs="+", default=["inductor", "thunder"])
    args = parser.parse_args()
    prompt = AutoTokenizer.from_pretrained(args.model)(PROMPT, return_tensors="pt")
    original = AutoModelForCausalLM.from_pretrained(args.model).eval()
    models = {compiler: copy.deepcopy(original) for compiler in ("eager", *args.compilers)}
    for compiler, model in models.items():
        model.forward = compile_with(compiler, model.forward)

    def generate(compiler: str) -> tuple[list[int], float]:
        started = time.perf_counter()
        length = {"min_new_tokens": args.tokens, "max_new_tokens": args.tokens}
        tokens = models[compiler].generate(**prompt, **length, do_sample=False, pad_token_id=0)
        return tokens[0].tolist(), time.perf_counter() - started

    first = {compiler: generate(compiler) for compiler in models}
    rounds = [{compiler: generate(compiler)[1] for compiler in models} for _ in range(ROUNDS)]
    for compiler, (tokens, seconds) in first.items():
        rate = args.tokens / statistics.median(times[compiler] for times in rounds)
        verdict = "eager's tokens" if tokens == first["eager"][0] else "OTHER TOKENS"
        print(f"{compiler:9} {rate:6.1f} tokens/s, first call {seconds:5.1f} s, {verdict}")


if __name__ == "__main__":
    main()
