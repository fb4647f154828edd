"""Trains the small GPT on several processes. It saves a checkpoint at the end, and resumes from one that it finds.

torchrun --nproc-per-node 2 examples/train_gpt_distributed.py --steps 100 --checkpoint gpt-checkpoint
torchrun --nproc-per-node 3 examples/train_gpt_distributed.py --steps 200 --checkpoint gpt-checkpoint
"""

import argparse
import os
from pathlib import Path

import torch
import torch.distributed as dist
from train_gpt import CONTEXT, corpus

import thunder
from thunder.cli.gpt import GPT
from thunder.distributed import FSDPType, clip_grad_norm_, ddp, fsdp, load_checkpoint, prims, save_checkpoint

BATCH = 12  # of all ranks together, so that the losses do not depend on how many there are


def start() -> torch.device:
    if not torch.cuda.is_available():
        dist.init_process_group("gloo")
        return torch.device("cpu")
    device = torch.device("cuda", int(os.environ["LOCAL_RANK"]))
    torch.cuda.set_device(device)
    dist.init_process_group("nccl")
    return device


def build(alphabet: int, strategy: str, device: torch.device) -> torch.nn.Module:
    torch.manual_seed(0)
    with torch.device(device if strategy == "ddp" else "meta"):  # fsdp makes one layer at a time, and keeps a shard
        model = GPT(alphabet, width=96, layers=2, context=CONTEXT)
    model = ddp(model) if strategy == "ddp" else fsdp(model, FSDPType[strategy.upper()], bucket_size_in_mb=0.25)
    return thunder.jit(model, fallback="error")


def main(steps: int, strategy: str, checkpoint: Path) -> None:
    device = start()
    rank, ranks = dist.get_rank(), dist.get_world_size()
    if BATCH % ranks:
        raise SystemExit(f"A batch of {BATCH} cannot be divided among {ranks} ranks")
    codes, alphabet = corpus()
    model = build(alphabet, strategy, device)
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-3)
    done = load_checkpoint(checkpoint, model, optimizer)["steps"] if checkpoint.exists() else 0
    for step in range(done, steps):
        starts = torch.randint(len(codes) - CONTEXT - 1, (BATCH, 1), generator=torch.Generator().manual_seed(step))
        text = codes[starts.chunk(ranks)[rank] + torch.arange(CONTEXT + 1)].to(device)
        optimizer.zero_grad()
        loss = model(text[:, :-1], text[:, 1:])
        loss.backward()
        clip_grad_norm_(model, 1.0)
        optimizer.step()
        if step % 10 == 0 or step == steps - 1:
            mean = prims.all_reduce(loss.detach(), "avg")
            if rank == 0:
                print(f"step {step:4}  loss {mean:.4f}", flush=True)
    save_checkpoint(checkpoint, model, optimizer, {"steps": max(done, steps)})
    dist.destroy_process_group()


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--steps", type=int, default=100, help="in all, with those of the checkpoint")
    parser.add_argument("--strategy", choices=["ddp", "zero2", "zero3"], default="zero3")
    parser.add_argument("--checkpoint", type=Path, default=Path("gpt-checkpoint"))
    main(**vars(parser.parse_args()))
