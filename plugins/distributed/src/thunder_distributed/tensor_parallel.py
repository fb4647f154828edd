"""Linear and embedding layers whose weights are divided among ranks that all see the same input and the same loss."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.distributed import ProcessGroup

from thunder_distributed.collectives import prims
from thunder_distributed.collectives.groups import resolve_group
from thunder_distributed.data_parallel.forward import replace_forward
from thunder_distributed.data_parallel.wrappers import Module, plans_in
from thunder_distributed.sharding import Sharding, gather_uneven, shardings_in
from thunder_distributed.startup import distribute, unwrapped

__all__ = ["column_parallel", "row_parallel"]


def _keep(x: Tensor, sharding: Sharding) -> Tensor:
    return x.view_as(x)


def _sum(x: Tensor, sharding: Sharding) -> Tensor:
    total: Tensor = prims.all_reduce(x, "sum", sharding.group)
    return total


def _split(x: Tensor, sharding: Sharding) -> Tensor:
    return x.narrow(-1, sharding.start, sharding.length).contiguous()


def _join(x: Tensor, sharding: Sharding) -> Tensor:
    return gather_uneven(x, -1, sharding.shape[sharding.dim], sharding.chunk, sharding.group)


def _function_with_gradient(forward_function: Callable[..., Tensor], backward_function: Callable[..., Tensor]) -> Any:
    """Make an `autograd.Function` from two functions.

    The primitives' own gradients would not do: they count the loss once for each rank, and here all have the same loss.
    """

    class Transfer(torch.autograd.Function):
        @staticmethod
        def forward(ctx: Any, x: Tensor, sharding: Sharding) -> Tensor:
            ctx.sharding = sharding
            return forward_function(x, sharding).detach()

        @staticmethod
        def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
            return backward_function(grad, ctx.sharding), None

    return Transfer


_Share = _function_with_gradient(_keep, _sum)
_Total = _function_with_gradient(_sum, _keep)
_Split = _function_with_gradient(_split, _join)
_Join = _function_with_gradient(_join, _split)


def _column_linear(layer: nn.Linear, sharding: Sharding, gathers: bool, input: Tensor) -> Any:
    output = F.linear(_Share.apply(input, sharding), layer.weight, layer.bias)
    return _Join.apply(output, sharding) if gathers else output


def _row_linear(layer: nn.Linear, sharding: Sharding, splits: bool, input: Tensor) -> Any:
    if splits and input.shape[-1] != layer.in_features:
        raise RuntimeError(
            f"A row-parallel layer of {layer.in_features} features got {input.shape[-1]}."
            " After a layer with gather_output=False it needs input_is_parallel=True"
        )
    output = _Total.apply(F.linear(_Split.apply(input, sharding) if splits else input, layer.weight), sharding)
    return output if layer.bias is None else output + layer.bias.to(output.dtype)


def _column_embedding(layer: nn.Embedding, sharding: Sharding, _: bool, input: Tensor) -> Any:
    start = sharding.start
    length = sharding.length
    # An index outside the vocabulary is no other rank's either, so it stays, and raises on every rank.
    is_foreign = ((input >= 0) & (input < start)) | ((input >= start + length) & (input < layer.num_embeddings))
    padding = layer.padding_idx
    own_padding = padding - start if padding is not None and start <= padding < start + length else None
    rows = F.embedding((input - start).masked_fill(is_foreign, 0), layer.weight, own_padding)
    return _Total.apply(rows.masked_fill(is_foreign.unsqueeze(-1), 0), sharding)


def _row_embedding(layer: nn.Embedding, sharding: Sharding, _: bool, input: Tensor) -> Any:
    return _Join.apply(F.embedding(input, layer.weight, layer.padding_idx), sharding)


def column_parallel(
    module: Module,
    target_modules: Iterable[str],
    process_group: ProcessGroup | None = None,
    *,
    gather_output: bool = True,
) -> Module:
    """Divide the named linear layers by output feature, and the named embeddings by token.

    Without `gather_output`, a linear layer gives each rank only its own features.
    """
    forwards = {nn.Linear: _column_linear, nn.Embedding: _column_embedding}
    _divide(module, "column_parallel", target_modules, process_group, 0, forwards, gather_output)
    return module


def row_parallel(
    module: Module,
    target_modules: Iterable[str],
    process_group: ProcessGroup | None = None,
    *,
    input_is_parallel: bool = False,
) -> Module:
    """Divide the named linear layers by input feature, and the named embeddings by feature.

    With `input_is_parallel`, a linear layer takes only this rank's features.
    """
    forwards = {nn.Linear: _row_linear, nn.Embedding: _row_embedding}
    _divide(module, "row_parallel", target_modules, process_group, 1, forwards, not input_is_parallel)
    return module


def _divide(
    module: nn.Module,
    caller: str,
    names: Iterable[str],
    group: ProcessGroup | None,
    dim: int,
    forwards: dict[Any, Any],
    is_whole_outside: bool,
) -> None:
    original = unwrapped(module, caller)
    group = resolve_group(group)
    if isinstance(names, str):
        raise TypeError(f"{caller} takes a list of names, such as [{names!r}]")
    if plans_in(original):
        raise ValueError(f"Call {caller} before ddp")
    layers = {original.get_submodule(name): name for name in names}
    shardings: dict[Tensor, Sharding] = {}
    for layer, name in layers.items():
        _require_divisible(layer, name, caller)
        own = [p for p in layer.parameters(recurse=False) if p.ndim > dim]
        shardings |= {parameter: Sharding(tuple(parameter.shape), dim, group) for parameter in own}
        size = own[0].shape[dim]
        ranks = group.size()
        if shardings[own[0]].chunk * (ranks - 1) >= size:
            raise ValueError(f"{name} has a size of {size} to divide, which would leave one of {ranks} ranks nothing")
    for name, other in original.named_modules():
        if other not in layers and any(parameter in shardings for parameter in other.parameters(recurse=False)):
            raise ValueError(f"{name} shares a parameter with a layer that is to be divided. Name both in one call")
    distribute(original, group, shardings)
    for layer in layers:
        forward = next(function for kind, function in forwards.items() if isinstance(layer, kind))
        replace_forward(layer, forward, layer, shardings[layer.get_parameter("weight")], is_whole_outside)


def _require_divisible(layer: nn.Module, name: str, caller: str) -> None:
    if shardings_in(layer):
        raise ValueError(f"{name} is divided among the ranks already")
    is_plain = type(layer).forward in (nn.Linear.forward, nn.Embedding.forward) and "forward" not in vars(layer)
    if not is_plain or not isinstance(layer.weight, nn.Parameter):
        raise TypeError(f"{caller} takes nn.Linear and nn.Embedding layers as they are, and {name} is {layer!r}")
    if isinstance(layer, nn.Embedding) and (layer.max_norm is not None or layer.scale_grad_by_freq or layer.sparse):
        raise ValueError(f"{name} has max_norm, scale_grad_by_freq or sparse, which {caller} does not support")
