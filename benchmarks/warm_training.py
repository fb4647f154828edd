"""The first LoRA training step of a pretrained model in a new process: eager, with empty caches, and with warm ones."""

import argparse
import time

import torch
from processes import empty_caches, in_new_process


def first_step(name: str, compiled: bool) -> tuple[float, float]:
    """The seconds that the step takes, `import thunder` included, and its loss."""
    from peft import LoraConfig, get_peft_model
    from transformers import AutoModelForCausalLM

    torch.manual_seed(0)
    model = get_peft_model(AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32), LoraConfig()).train()
    sum(weight.sum() for weight in model.parameters())  # reads them from the disk
    optimizer = torch.optim.AdamW([weight for weight in model.parameters() if weight.requires_grad])
    ids = torch.randint(1000, (4, 128))
    started = time.perf_counter()
    if compiled:
        import thunder

        model = thunder.jit(model, fallback="error")
    loss = model(input_ids=ids, labels=ids).loss
    loss.backward()
    optimizer.step()
    return time.perf_counter() - started, loss.item()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    name = parser.parse_args().model
    eager, expected = in_new_process(first_step, name, False)
    print(f"eager {eager:.1f} s")
    with empty_caches():
        for state in ("cold", "warm"):
            seconds, loss = in_new_process(first_step, name, True)
            torch.testing.assert_close(loss, expected, rtol=1e-4, atol=1e-4)
            print(f"{state} {seconds:.1f} s, {seconds / eager:.2f} of eager's")


if __name__ == "__main__":
    main()
