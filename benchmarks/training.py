"""Training beside eager PyTorch: the bytes saved for backward, an unfused step, and a second-order step.

python benchmarks/training.py [saved] [unfused] [second-order]
"""

from __future__ import annotations

import sys
import warnings
from collections.abc import Callable
from typing import Any

import torch
from torch import nn
from workloads import model_gpt2_train, model_llama_train

import thunder
from thunder.cli.timing import largest_error, median_seconds

MODELS = {"GPT-2": model_gpt2_train, "Llama": model_llama_train}


def saved_bytes(model: Any, arguments: Any) -> int:
    """Each storage that autograd keeps counts once. Parameters do not count."""
    storages = {}

    def pack(tensor: torch.Tensor) -> torch.Tensor:
        storages[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage().nbytes()
        return tensor

    with torch.autograd.graph.saved_tensors_hooks(pack, lambda tensor: tensor):
        loss = model(*arguments)  # held, so that no address is reused
    assert loss.requires_grad
    parameters = {parameter.data_ptr() for parameter in model.parameters()}
    return sum(size for address, size in storages.items() if address not in parameters)


def compare_steps(title: str, model: nn.Module, compiled: nn.Module, arguments: Any) -> None:
    def step(module: nn.Module) -> Callable[[], list[torch.Tensor]]:
        return lambda: list(torch.autograd.grad(module(*arguments), list(model.parameters()), materialize_grads=True))

    steps = {"eager": step(model), "thunder": step(compiled)}
    assert largest_error(steps["thunder"](), steps["eager"]()) < 1e-4
    times = median_seconds(steps, rounds=25)
    eager, ours = times["eager"] * 1e3, times["thunder"] * 1e3
    print(f"{title}: eager {eager:.1f} ms, thunder {ours:.1f} ms, {eager / ours:.2f} times as fast")


def saved() -> None:
    for name, workload in MODELS.items():
        model, arguments = workload()
        eager, compiled = saved_bytes(model, arguments), saved_bytes(thunder.jit(model, fallback="error"), arguments)
        sizes = f"eager {eager / 1e6:.1f} MB, thunder {compiled / 1e6:.1f} MB"
        print(f"{name}, saved for backward: {sizes}, {compiled / eager:.2f} of eager's")


def unfused() -> None:
    for name, workload in MODELS.items():
        model, arguments = workload()
        compare_steps(
            f"{name}, torch executor only", model, thunder.jit(model, executors=(), fallback="error"), arguments
        )


class Burgers(nn.Module):
    """A physics-informed network. Its loss is the residual of u_t + u u_x = nu u_xx."""

    def __init__(self, width: int = 32, depth: int = 4) -> None:
        super().__init__()
        hidden = [layer for _ in range(depth - 1) for layer in (nn.Linear(width, width), nn.Tanh())]
        self.network = nn.Sequential(nn.Linear(2, width), nn.Tanh(), *hidden, nn.Linear(width, 1))

    def forward(self, x: torch.Tensor, t: torch.Tensor) -> torch.Tensor:
        x, t = x.clone().requires_grad_(), t.clone().requires_grad_()
        u = self.network(torch.cat([x, t], 1))
        u_x, u_t = torch.autograd.grad(u.sum(), (x, t), create_graph=True)
        (u_xx,) = torch.autograd.grad(u_x.sum(), x, create_graph=True)
        return (u_t + u * u_x - 0.01 / torch.pi * u_xx).square().mean()


def second_order() -> None:
    model, points = Burgers(), (torch.rand(4096, 1) * 2 - 1, torch.rand(4096, 1))
    compare_steps("Physics-informed network", model, thunder.jit(model, fallback="error"), points)


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    torch.manual_seed(0)
    parts = {"saved": saved, "unfused": unfused, "second-order": second_order}
    for part in sys.argv[1:] or parts:
        parts[part]()
