"""The peak memory and the time of a language model's training step whose logits would not fit in a cache.

Each contender runs in a new process with empty caches. The peak is over that process's size before the first step, so
it includes compiling.
"""

import argparse
import resource
import time

import psutil
import torch
import transformers as hf
from processes import in_cold_process

STEPS = 2  # after the first


def measure(compiler: str, tokens: int, vocabulary: int, width: int) -> tuple[float, float, float]:
    """The peak in megabytes, the best step's seconds, and the loss."""
    torch.manual_seed(0)
    sizes = {"hidden_size": width, "intermediate_size": 2 * width, "num_attention_heads": 4, "num_hidden_layers": 1}
    model = hf.LlamaForCausalLM(hf.LlamaConfig(**sizes, vocab_size=vocabulary, use_cache=False))
    ids = torch.randint(vocabulary, (tokens // 256, 256))

    def loss_of(ids: torch.Tensor) -> torch.Tensor:
        return model(input_ids=ids, labels=ids).loss

    before = psutil.Process().memory_info().rss
    if compiler == "thunder":
        import thunder

        loss_of = thunder.jit(loss_of, fallback="error")
    elif compiler == "inductor":
        loss_of = torch.compile(loss_of)
    times = []
    for _ in range(1 + STEPS):
        model.zero_grad()
        started = time.perf_counter()
        loss = loss_of(ids)
        loss.backward()
        times.append(time.perf_counter() - started)
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024
    return (peak - before) / 2**20, min(times[1:]), loss.item()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tokens", type=int, default=16384)
    parser.add_argument("--vocabulary", type=int, default=32000)
    parser.add_argument("--width", type=int, default=256)
    parser.add_argument("--with", dest="compilers", nargs="+", default=["eager", "inductor", "thunder"])
    args = parser.parse_args()
    for compiler in args.compilers:
        peak, seconds, loss = in_cold_process(measure, compiler, args.tokens, args.vocabulary, args.width)
        print(f"{compiler:9} peak {peak:6.0f} MB  step {seconds:5.1f} s  loss {loss:.4f}", flush=True)


if __name__ == "__main__":
    main()
