"""Step time beside PyTorch's DistributedDataParallel, and each rank's memory under ZeRO-3.

torchrun --nproc-per-node 2 benchmarks/distributed.py [time] [memory]
"""

from __future__ import annotations

import statistics
import sys
import time
from collections.abc import Callable, Iterable

import torch
import torch.distributed as dist
from torch import nn

import thunder
from thunder.cli.gpt import GPT
from thunder.distributed import FSDPType, ddp, fsdp

VOCABULARY, CONTEXT, BATCH, ROUNDS = 1001, 128, 4, 25


def make_model() -> nn.Module:
    torch.manual_seed(0)
    return GPT(VOCABULARY, width=256, layers=4, context=CONTEXT)


def compiled(model: nn.Module) -> nn.Module:
    return thunder.jit(model, fallback="error")


CONTENDERS: dict[str, Callable[[nn.Module], nn.Module]] = {
    "DistributedDataParallel, eager": nn.parallel.DistributedDataParallel,
    "DistributedDataParallel(jit(model))": lambda model: nn.parallel.DistributedDataParallel(compiled(model)),
    "jit(ddp(model))": lambda model: compiled(ddp(model)),
    "jit(fsdp(model, ZERO2))": lambda model: compiled(fsdp(model, FSDPType.ZERO2)),
    "jit(fsdp(model, ZERO3))": lambda model: compiled(fsdp(model, FSDPType.ZERO3)),
}


class Trainer:
    def __init__(self, model: nn.Module) -> None:
        self.model, self.optimizer = model, torch.optim.AdamW(model.parameters(), lr=1e-4)
        generator = torch.Generator().manual_seed(dist.get_rank())
        self.tokens, self.targets = torch.randint(VOCABULARY, (2, BATCH, CONTEXT), generator=generator)

    def step(self) -> float:
        self.optimizer.zero_grad()
        loss = self.model(self.tokens, self.targets)
        loss.backward()
        self.optimizer.step()
        return loss.item()


def report(line: str) -> None:
    if dist.get_rank() == 0:
        print(line, flush=True)


def step_time() -> None:
    """The contenders take turns, so that a change in the machine's load meets them all."""
    trainers = {name: Trainer(wrap(make_model())) for name, wrap in CONTENDERS.items()}
    losses = torch.tensor([[trainer.step() for _ in range(3)] for trainer in trainers.values()])
    torch.testing.assert_close(losses, losses[0].expand_as(losses), rtol=1e-4, atol=0)
    seconds: dict[str, list[float]] = {name: [] for name in trainers}
    for _ in range(ROUNDS):
        for name, trainer in trainers.items():
            dist.barrier()
            started = time.perf_counter()
            trainer.step()
            dist.barrier()
            seconds[name].append(time.perf_counter() - started)
    medians = {name: statistics.median(times) for name, times in seconds.items()}
    baseline = next(iter(medians.values()))
    for name, median in medians.items():
        report(f"{name:38}{median * 1e3:7.1f} ms   {baseline / median:.2f} times as fast")


def held_bytes(tensors: Iterable[torch.Tensor]) -> int:
    """Whole storages count, with their padding, and each once."""
    return sum({t.untyped_storage().data_ptr(): t.untyped_storage().nbytes() for t in tensors}.values())


def memory_of(trainer: Trainer) -> list[int]:
    trainer.step()
    parameters = list(trainer.model.parameters())
    state = (value for own in trainer.optimizer.state.values() for value in own.values())
    return [held_bytes(parameters), held_bytes(parameter.grad for parameter in parameters), held_bytes(state)]


def memory() -> None:
    ranks = dist.get_world_size()
    share = sum(memory_of(Trainer(make_model()))) / ranks
    everyones: list[list[int]] = [[] for _ in range(ranks)]
    dist.all_gather_object(everyones, memory_of(Trainer(compiled(fsdp(make_model(), FSDPType.ZERO3)))))
    report(f"ZeRO-3 on {ranks} ranks. An equal share of what one process holds is {share:,.0f} bytes")
    for rank, (parameters, gradients, state) in enumerate(everyones):
        sizes = f"parameters {parameters:,}, gradients {gradients:,}, optimizer state {state:,}"
        report(f"rank {rank}: {sizes}; {(parameters + gradients + state) / share:.3f} of that share")


if __name__ == "__main__":
    dist.init_process_group("gloo")
    parts = {"time": step_time, "memory": memory}
    for part in sys.argv[1:] or parts:
        parts[part]()
    dist.destroy_process_group()
