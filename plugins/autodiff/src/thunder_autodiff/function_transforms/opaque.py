"""Batches and directional derivatives of operators that have no rule, by PyTorch's own transforms on that one line."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import attrs
import torch

from thunder_core import BoundSymbol, CannotCompile, Symbol, Tag, TensorProxy, current_builder, tensors_among
from thunder_core.ir.sizes import Int
from thunder_core.ir.symbol import propagate_requires_grad
from thunder_core.pytree import tree_leaves, tree_map
from thunder_prims.dtypes import is_inexact
from thunder_torch_ops.private import is_wrapper, is_zero, storage_identity


@attrs.frozen
class _OnLeaves:
    """A function, and the positions of the arguments that a transform applies to, among the leaves of all of them."""

    function: Callable[..., Any]
    positions: tuple[int, ...]
    results: tuple[int, ...]  # the positions of the results that are wanted

    def of_operands(self, args: Any, kwargs: Any) -> tuple[Callable[..., Any], tuple[torch.Tensor, ...]]:
        """The call as a function of only those arguments, and those arguments."""
        leaves = tree_leaves((args, kwargs))

        def call(*operands: torch.Tensor) -> tuple[torch.Tensor, ...]:
            given = dict(zip(self.positions, operands))
            remaining = (given.get(position, leaf) for position, leaf in enumerate(leaves))
            new_args, new_kwargs = tree_map(lambda _: next(remaining), (args, kwargs))
            results = tree_leaves(self.function(*new_args, **new_kwargs))
            return tuple(results[position] for position in self.results)

        return call, tuple(leaves[position] for position in self.positions)

    def vmap(self, size: int, randomness: str, /, *args: Any, **kwargs: Any) -> list[torch.Tensor]:
        """Run the function on a batch."""
        call, operands = self.of_operands(args, kwargs)
        stacks = torch.vmap(lambda _, *samples: call(*samples), randomness=randomness)(torch.empty(size), *operands)
        return _dense(stacks, (args, kwargs))

    def loop(self, size: int, randomness: str, /, *args: Any, **kwargs: Any) -> list[torch.Tensor]:
        """Run the function on each sample, since only PyTorch's own operators can take a batched tensor."""
        call, operands = self.of_operands(args, kwargs)
        results = [call(*(operand[index] for operand in operands)) for index in range(size)]
        return [torch.stack(samples) for samples in zip(*results)]

    def jvp(self, tangents: Sequence[torch.Tensor], /, *args: Any, **kwargs: Any) -> list[torch.Tensor]:
        """Give the tangents of the function's results."""
        call, operands = self.of_operands(args, kwargs)
        primals = tuple(operand.contiguous() for operand in operands)  # one that repeats elements can have no tangent
        return _dense(torch.func.jvp(call, primals, tuple(tangents))[1], tangents)


def _dense(results: Sequence[torch.Tensor], arguments: Any) -> list[torch.Tensor]:
    """The results as their proxies describe them: contiguous, and each in memory of its own."""
    seen = {storage_identity(leaf) for leaf in tree_leaves(arguments) if isinstance(leaf, torch.Tensor)}
    dense = []
    for result in results:
        is_own = result.is_contiguous() and not result.is_conj() and not is_wrapper(result) and not is_zero(result)
        is_own = is_own and storage_identity(result) not in seen
        dense.append(result if is_own else result.reshape(-1).clone().reshape(result.shape))
        seen.add(storage_identity(dense[-1]))
    return dense


def _function_of(line: BoundSymbol, transform: str) -> Callable[..., Any]:
    function = line.spelling or line.sym.python_impl
    has_numbers = not all(isinstance(out, TensorProxy) for out in line.flat_proxy_outs)
    if function is None or has_numbers or not line.tags.isdisjoint({Tag.WRITE, Tag.EFFECT, Tag.COLLECTIVE}):
        raise CannotCompile(f"it calls {line.sym.name} inside {transform}, and that has no rule for it", line.location)
    return function


def _record(line: BoundSymbol, name: str, run: Callable[..., Any], settings: Any, operands: Any, results: Any) -> None:
    symbol = Symbol(
        f"{line.sym.name}_{name}",
        run,
        f"autodiff.{name}",
        is_prim=True,
        calls_pytorch=line.sym.calls_pytorch,
        tags={Tag.OPAQUE} | (line.tags & {Tag.RANDOM, Tag.MAY_RAISE, Tag.NOT_DIFFERENTIABLE}),
        constant_outputs=line.sym.constant_outputs if name == "vmap" else (),
        python_impl=run,
    )
    args, kwargs = operands
    new = symbol.bind(*settings, *args, output=results, **kwargs)
    propagate_requires_grad(new)
    current_builder().record(new)


def batch_by_pytorch(
    line: BoundSymbol, varies: Callable[[Any], bool], stack: Callable[[Any], Any], size: Int, randomness: str
) -> list[Any]:
    """Record a line for a batch, and give a stack for each leaf of its result. `stack` gives those of the operands."""
    positions = tuple(position for position, leaf in enumerate(line.flat_args) if varies(leaf))
    outs = {out.name: out for out in tensors_among(line.flat_proxy_outs)}
    stacks = {name: TensorProxy(like=out, shape=(size, *out.shape)) for name, out in outs.items()}
    call = _OnLeaves(_function_of(line, "vmap"), positions, _positions_of(line, outs))
    operands = tree_map(lambda leaf: stack(leaf) if varies(leaf) else leaf, (line.args, line.kwargs))
    run = call.vmap if line.sym.calls_pytorch else call.loop
    _record(line, "vmap", run, (size, randomness), operands, list(stacks.values()))
    return [stacks.get(getattr(out, "name", "")) for out in line.flat_outs]


def tangents_by_pytorch(line: BoundSymbol, tangent: Callable[[Any], TensorProxy | None]) -> list[Any]:
    """Record a line's directional derivative, and give a tangent or `None` for each leaf of its result."""
    if Tag.RANDOM in line.tags:
        raise CannotCompile(f"it takes a derivative through {line.sym.name}, which cannot run twice", line.location)
    given = {position: found for position, leaf in enumerate(line.flat_args) if (found := tangent(leaf)) is not None}
    outs = {out.name: out for out in tensors_among(line.flat_proxy_outs) if is_inexact(out.dtype)}
    tangents = {name: TensorProxy(like=out, shape=out.shape) for name, out in outs.items()}
    call = _OnLeaves(_function_of(line, "jvp"), tuple(given), _positions_of(line, outs))
    _record(line, "jvp", call.jvp, (list(given.values()),), (line.args, line.kwargs), list(tangents.values()))
    return [tangents.get(getattr(out, "name", "")) for out in line.flat_outs]


def _positions_of(line: BoundSymbol, outs: dict[str, TensorProxy]) -> tuple[int, ...]:
    names = [getattr(out, "name", None) for out in line.flat_outs]
    return tuple(map(names.index, outs))
