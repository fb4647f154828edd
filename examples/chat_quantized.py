"""Chats with a pretrained model whose weights torchao has made int8, in eager PyTorch and compiled.

It prints each one's answers, speed and memory. It needs `transformers` and `torchao`.
"""

import argparse
import time
from typing import NamedTuple

import torch
from measuring import in_new_process, peak_megabytes
from torchao.quantization import Int8WeightOnlyConfig, quantize_
from transformers import AutoModelForCausalLM, AutoTokenizer

import thunder

NAME = "HuggingFaceTB/SmolLM2-135M-Instruct"
QUESTIONS = ["What do bees eat?", "And where do they live?", "Do they sleep?"]


class Chat(NamedTuple):
    answers: list[str]
    first_seconds: float  # of the whole first answer, which includes compiling unless the cache is warm
    tokens_a_second: float  # of the fastest answer
    megabytes: float


def chat(is_compiled: bool, questions: list[str], most_tokens: int) -> Chat:
    tokenizer = AutoTokenizer.from_pretrained(NAME)
    model = AutoModelForCausalLM.from_pretrained(NAME, dtype=torch.float32).eval()
    quantize_(model, Int8WeightOnlyConfig())
    if is_compiled:
        model = thunder.jit(model, fallback="error")
    messages, seconds, counts = [], [], []
    for question in questions:
        messages.append({"role": "user", "content": question})
        prompt = tokenizer.apply_chat_template(messages, add_generation_prompt=True, return_tensors="pt")
        started = time.perf_counter()
        tokens = model.generate(**prompt, max_new_tokens=most_tokens, do_sample=False)[0, prompt.input_ids.shape[1] :]
        seconds.append(time.perf_counter() - started)
        counts.append(len(tokens))
        messages.append({"role": "assistant", "content": tokenizer.decode(tokens, skip_special_tokens=True)})
    speed = max(count / time for count, time in zip(counts, seconds))
    return Chat([message["content"] for message in messages[1::2]], seconds[0], speed, peak_megabytes())


def main(questions: list[str], most_tokens: int) -> tuple[Chat, Chat]:
    eager, compiled = (in_new_process(chat, is_compiled, questions, most_tokens) for is_compiled in (False, True))
    for question, expected, answer in zip(questions, eager.answers, compiled.answers):
        print(f"> {question}\n{answer}\n" + ("" if answer == expected else f"Eager's answer differs:\n{expected}\n"))
    for name, (_, first, speed, peak) in (("eager", eager), ("thunder", compiled)):
        print(f"{name:8} {speed:5.1f} tokens a second, first answer in {first:4.1f} s, peak memory {peak:.0f} MB")
    return eager, compiled


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("questions", nargs="*", default=QUESTIONS)
    parser.add_argument("--tokens", type=int, default=48, help="the most in one answer")
    arguments = parser.parse_args()
    main(arguments.questions, arguments.tokens)
