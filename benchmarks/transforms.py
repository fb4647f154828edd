"""Function transforms, a mixture of experts and flex attention beside eager PyTorch and `torch.compile`.

python benchmarks/transforms.py [WORD ...]
"""

from __future__ import annotations

import itertools
import sys
import time
import warnings
from collections.abc import Callable
from typing import Any

import torch
from torch import nn
from torch.func import functional_call, grad, jacrev, vmap
from torch.nn.attention.flex_attention import create_block_mask, flex_attention

import thunder
from thunder.cli.timing import largest_error
from thunder_core.pytree import tree_leaves

Workload = tuple[Callable[..., Any], tuple[Any, ...]]

ROUNDS = 15


def perceptron(*widths: int) -> nn.Module:
    layers = [layer for pair in itertools.pairwise(widths) for layer in (nn.Linear(*pair), nn.GELU())]
    return nn.Sequential(*layers[:-1]).requires_grad_(False)


def per_sample_gradients() -> Workload:
    model = perceptron(64, 128, 128, 10)

    def loss(weights: dict[str, torch.Tensor], x: torch.Tensor, target: torch.Tensor) -> torch.Tensor:
        return nn.functional.cross_entropy(functional_call(model, weights, (x[None],)), target[None])

    arguments = dict(model.named_parameters()), torch.randn(128, 64), torch.randint(10, (128,))
    return vmap(grad(loss), in_dims=(None, 0, 0)), arguments


def jacobians() -> Workload:
    return vmap(jacrev(perceptron(16, 64, 64, 16))), (torch.randn(256, 16),)


def mixture_of_experts() -> Workload:
    """The loop over experts as model libraries write it."""
    width, count, chosen = 256, 16, 2
    router = nn.Linear(width, count, bias=False).requires_grad_(False)
    experts = [perceptron(width, 2 * width, width) for _ in range(count)]

    def route(x: torch.Tensor) -> torch.Tensor:
        weights, choices = router(x).softmax(-1).topk(chosen)
        weights = weights / weights.sum(-1, keepdim=True)
        result = torch.zeros_like(x)
        for number, expert in enumerate(experts):
            rows, ranks = torch.where(choices == number)
            if rows.numel():
                result.index_add_(0, rows, expert(x[rows]) * weights[rows, ranks, None])
        return result

    return route, (torch.randn(128, width),)


def windowed_attention() -> Workload:
    length, window, heads = 2048, 256, 8
    mask = create_block_mask(lambda b, h, q, k: (q >= k) & (q - k < window), None, None, length, length, "cpu")
    slopes = 2.0 ** -torch.arange(1, heads + 1)

    def attention(query: torch.Tensor, key: torch.Tensor, value: torch.Tensor) -> Any:
        return flex_attention(query, key, value, lambda score, b, h, q, k: score + slopes[h] * (k - q), mask)

    return attention, tuple(torch.randn(1, heads, length, 64) for _ in range(3))


def least_seconds(contenders: dict[str, Callable[..., Any]], arguments: tuple[Any, ...]) -> dict[str, float]:
    """The contenders take turns, so that a busy machine slows them alike."""
    least = dict.fromkeys(contenders, float("inf"))
    for _ in range(ROUNDS):
        for name, function in contenders.items():
            for _ in range(3):
                started = time.perf_counter()
                function(*arguments)
                least[name] = min(least[name], time.perf_counter() - started)
    return least


def compare(workload: Callable[[], Workload]) -> None:
    function, arguments = workload()
    contenders = {
        "eager": function,
        "thunder": thunder.jit(function, fallback="error"),
        "torch.compile": torch.compile(lambda *args: function(*args)),
    }
    expected = function(*arguments)
    firsts = {}
    for name in ("thunder", "torch.compile"):
        started = time.perf_counter()
        found = contenders[name](*arguments)
        firsts[name] = time.perf_counter() - started
        assert largest_error(tree_leaves(found), tree_leaves(expected)) < 1e-4, name
    least = least_seconds(contenders, arguments)
    print(f"{workload.__name__}: eager {least['eager'] * 1e3:.2f} ms")
    for name, first in firsts.items():
        ratio = least["eager"] / least[name]
        print(f"  {name}: {least[name] * 1e3:.2f} ms, {ratio:.2f} times as fast, first call {first:.1f} s")


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    torch.manual_seed(0)
    for each in (per_sample_gradients, jacobians, mixture_of_experts, windowed_attention):
        if any(word in each.__name__ for word in sys.argv[1:] or [""]):
            compare(each)
