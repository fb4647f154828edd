"""Tokens a second of a pretrained model's `generate`, in float32 and with torchao's int8 weights."""

import argparse
import copy
import time
from typing import Any

import torch
from torchao.quantization import Int8WeightOnlyConfig, quantize_
from transformers import AutoModelForCausalLM, AutoTokenizer

import thunder

TOKENS = 48
ROUNDS = 5


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--peers", nargs="*", choices=["eager", "inductor"], default=["eager", "inductor"])
    args = parser.parse_args()
    prompt = AutoTokenizer.from_pretrained(args.model)("What do bees eat?", return_tensors="pt")
    wide = AutoModelForCausalLM.from_pretrained(args.model, dtype=torch.float32).eval()
    narrow = copy.deepcopy(wide)
    quantize_(narrow, Int8WeightOnlyConfig())
    models: dict[str, Any] = {
        "thunder float32": thunder.jit(wide, fallback="error"),
        "thunder int8": thunder.jit(narrow, fallback="error"),
    }
    for peer in args.peers:
        models[f"{peer} int8"] = model = copy.deepcopy(narrow)
        if peer == "inductor":
            model.forward = torch.compile(model.forward)

    def generate(model: Any) -> tuple[float, list[int]]:
        started = time.perf_counter()
        tokens = model.generate(**prompt, min_new_tokens=TOKENS, max_new_tokens=TOKENS, do_sample=False)
        return TOKENS / (time.perf_counter() - started), tokens.tolist()

    rounds = [{name: generate(model) for name, model in models.items()} for _ in range(1 + ROUNDS)][1:]
    speeds = {name: max(each[name][0] for each in rounds) for name in models}
    for name, speed in speeds.items():
        same = "" if "int8" not in name else f"; the same tokens: {rounds[0][name][1] == rounds[0]['thunder int8'][1]}"
        print(f"{name:16} {speed:6.1f} tokens/s, {speed / speeds['thunder float32']:.2f} of Thunder's in float32{same}")


if __name__ == "__main__":
    main()
