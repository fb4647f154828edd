"""What a server's first requests cost: a new process answers one request of each kind, compilation included.

It runs eager, then a compiler with an empty cache, then the same on that cache, each in a process of its own.
"""

import argparse
import time
from typing import Any, NamedTuple

import torch
from processes import empty_caches, in_new_process

QUESTION = "What do bees eat?"
TASK = "Explain to a child why the moon seems to change its shape"
REQUESTS: list[tuple[list[str], dict[str, Any]]] = [
    ([QUESTION], {}),
    ([TASK], {}),
    ([QUESTION], {"do_sample": True, "top_k": 20}),
    ([QUESTION, TASK], {}),
    ([TASK, "Good morning", QUESTION], {}),
    ([QUESTION], {"num_beams": 3}),
    ([QUESTION], {"cache_implementation": "static"}),
    ([TASK], {"cache_implementation": "static"}),
]
TOKENS = 32


class Session(NamedTuple):
    first_seconds: float
    repeat_seconds: float  # for the same requests once more
    tokens: list[Any]


def serve(name: str, compiler: str) -> Session:
    from transformers import AutoModelForCausalLM, AutoTokenizer

    tokenizer = AutoTokenizer.from_pretrained(name, padding_side="left")
    tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
    model = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32).eval()
    sum(weight.sum() for weight in model.parameters())  # reads them from the disk
    lengths = {"min_new_tokens": TOKENS, "max_new_tokens": TOKENS, "pad_token_id": tokenizer.pad_token_id}

    def answer_all() -> list[Any]:
        torch.manual_seed(0)
        batches = ((tokenizer(prompts, padding=True, return_tensors="pt"), options) for prompts, options in REQUESTS)
        return [model.generate(**batch, **lengths, **options).tolist() for batch, options in batches]

    started = time.perf_counter()
    if compiler == "thunder":
        import thunder

        model = thunder.jit(model, fallback="error")
    elif compiler == "inductor":
        model.forward = torch.compile(model.forward)
    tokens = answer_all()
    halfway = time.perf_counter()
    tokens += answer_all()
    return Session(halfway - started, time.perf_counter() - halfway, tokens)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--with", dest="compilers", nargs="+", choices=["thunder", "inductor"], default=["thunder"])
    args = parser.parse_args()
    eager = in_new_process(serve, args.model, "eager")
    print(f"eager {eager.first_seconds:.1f} s", flush=True)
    for compiler in args.compilers:
        with empty_caches():
            cold = in_new_process(serve, args.model, compiler)
            warm = in_new_process(serve, args.model, compiler)
        print(
            f"{compiler}: cold {cold.first_seconds / eager.first_seconds:.2f} of eager's time,",
            f"warm {warm.first_seconds / eager.first_seconds:.2f},",
            f"again {warm.repeat_seconds / eager.repeat_seconds:.2f};",
            f"the same tokens: {eager.tokens == cold.tokens == warm.tokens}",
            flush=True,
        )


if __name__ == "__main__":
    main()
