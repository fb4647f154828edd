"""Gradients of operators that have no rule, by PyTorch's own autograd."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

import attrs
import torch

from thunder_autodiff import private
from thunder_core import (
    AnyProxy,
    BoundSymbol,
    CannotCompile,
    Symbol,
    Tag,
    TensorProxy,
    current_builder,
    put_grad,
)
from thunder_core.pytree import tree_leaves, tree_map
from thunder_torch_ops.private import are_transforms_active


@attrs.frozen
class _Graph:
    """The autograd graph of one call. Each end is a tensor, or the edge that stands for it without holding it."""

    inputs: list[Any]
    results: list[Any]  # `None` for one that does not require grad

    def backward(self, cotangents: Sequence[torch.Tensor | None], create_graph: bool = False) -> list[Any]:
        pairs = [(out, grad) for out, grad in zip(self.results, cotangents) if grad is not None and out is not None]
        if not pairs:
            return [None] * len(self.inputs)
        return list(private.run_backward([out for out, _ in pairs], [g for _, g in pairs], self.inputs, create_graph))


def ends_of(graph: _Graph) -> list[Any]:
    """The differentiated inputs of a call that has kept its graph, and then the leaves of its result."""
    return [*graph.inputs, *graph.results]


def end_proxies(line: BoundSymbol) -> list[Any]:
    """The proxies that stand in the trace for the `ends_of` a line's graph."""
    return [*_call_of(line)[1], *line.flat_outs]


class WithHistory(torch.autograd.Function):
    """An alias of `value` that depends on `history`, and that no later write to `history` changes."""

    @staticmethod
    def forward(ctx: Any, value: torch.Tensor, history: torch.Tensor) -> torch.Tensor:
        ctx.set_materialize_grads(False)
        return value.detach()

    @staticmethod
    def backward(ctx: Any, grad: torch.Tensor) -> tuple[None, torch.Tensor]:
        return None, grad


def _or_zeros(grad: torch.Tensor | None, shape: Any, dtype: torch.dtype, device: torch.device) -> torch.Tensor:
    if grad is None:
        return torch.zeros(shape, dtype=dtype, device=device)
    return grad if grad.layout is torch.strided else grad.to_dense()


def _add_gradients(first: torch.Tensor | None, second: torch.Tensor | None) -> torch.Tensor | None:
    if first is None or second is None:
        return second if first is None else first
    return first + second if first.layout is torch.strided else second + first


add_gradients = Symbol(
    "add_gradients",
    lambda first, second: TensorProxy(like=first),
    "autodiff.add_gradients",
    is_prim=True,
    calls_pytorch=True,
    python_impl=_add_gradients,
)
"""Adds two of PyTorch's gradients as they are, so that the sum of two sparse ones is sparse."""

or_zeros = Symbol(
    "or_zeros",
    lambda grad, *description: TensorProxy(like=grad),
    "autodiff.or_zeros",
    is_prim=True,
    calls_pytorch=True,
    python_impl=_or_zeros,
)
"""Makes a dense tensor of one of PyTorch's gradients, which may be `None` or sparse."""


def _leaf(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.detach().requires_grad_()


def _variable_not_held_by_graph(tensor: torch.Tensor) -> Any:
    """An alias to differentiate by. A graph keeps its leaves alive, so a scalar is the leaf in its place."""
    return WithHistory.apply(tensor.detach(), tensor.new_zeros(()).requires_grad_())


@attrs.frozen
class _Call:
    """A function, and the positions of the arguments to differentiate among the leaves of all of them."""

    function: Callable[..., Any]
    positions: tuple[int, ...]

    def record(
        self, args: Any, kwargs: Any, connected: bool, new_variable: Callable[..., Any] = _leaf
    ) -> tuple[Any, _Graph]:
        """Call the function under autograd. With `connected`, its graph leads on to the arguments' histories."""
        leaves = tree_leaves((args, kwargs))
        with torch.enable_grad():
            inputs = {}
            for tensor in (leaves[position] for position in self.positions):
                stays = connected and tensor.requires_grad
                inputs[id(tensor)] = tensor.view_as(tensor) if stays else new_variable(tensor)

            def argument(leaf: Any) -> Any:
                if id(leaf) in inputs:
                    return inputs[id(leaf)]
                return leaf.detach() if isinstance(leaf, torch.Tensor) and not connected else leaf

            args, kwargs = tree_map(argument, (args, kwargs))
            result = self.function(*args, **kwargs)
        results = [
            leaf if isinstance(leaf, torch.Tensor) and leaf.requires_grad else None for leaf in tree_leaves(result)
        ]
        return result, _Graph([inputs[id(leaves[position])] for position in self.positions], results)

    def with_graph(self, *args: Any, **kwargs: Any) -> tuple[Any, _Graph]:
        """Call the function, and give its detached result with its graph."""
        if private.has_saved_tensor_hooks():  # they are there to free memory, so the graph holds only what they pack
            result, graph = self.record(args, kwargs, False, _variable_not_held_by_graph)
            graph = _Graph(*([_edge(end) for end in ends] for ends in (graph.inputs, graph.results)))
        else:
            result, graph = self.record(args, kwargs, connected=False)
        return tree_map(lambda leaf: leaf.detach() if isinstance(leaf, torch.Tensor) else leaf, result), graph

    def vjp(self, cotangents: Sequence[torch.Tensor | None], *args: Any, **kwargs: Any) -> list[Any]:
        """Call the function again, and give the gradients of its differentiated arguments."""
        if are_transforms_active():
            return self._vjp_as_transform(cotangents, args, kwargs)
        tracked = torch.is_grad_enabled()
        graph = self.record(args, kwargs, connected=tracked)[1]
        grads = graph.backward(cotangents, create_graph=tracked)
        return [torch.zeros_like(input) if grad is None else grad for input, grad in zip(graph.inputs, grads)]

    def _vjp_as_transform(self, cotangents: Sequence[torch.Tensor | None], args: Any, kwargs: Any) -> list[Any]:
        """As `vjp`, inside a transform of `torch.func`, where no tensor can be made to require grad."""
        leaves = tree_leaves((args, kwargs))
        distinct = list({id(leaves[position]): leaves[position] for position in self.positions}.values())

        def differentiated(*variables: torch.Tensor) -> list[torch.Tensor]:
            given = {id(tensor): variable for tensor, variable in zip(distinct, variables)}
            new_args, new_kwargs = tree_map(lambda leaf: given.get(id(leaf), leaf), (args, kwargs))
            results = tree_leaves(self.function(*new_args, **new_kwargs))
            return [result for result, cotangent in zip(results, cotangents) if cotangent is not None]

        pull_back = torch.func.vjp(differentiated, *distinct)[1]
        grads = dict(zip(map(id, distinct), pull_back([each for each in cotangents if each is not None])))
        return [grads[id(leaves[position])] for position in self.positions]


def _edge(tensor: torch.Tensor | None) -> Any:
    with torch.enable_grad():
        return None if tensor is None else torch.autograd.graph.get_gradient_edge(tensor)


def _call_of(line: BoundSymbol) -> tuple[_Call, list[TensorProxy]]:
    function = line.spelling or line.sym.python_impl
    if function is None:
        where = f"\n  {line.location}" if line.location else ""
        raise NotImplementedError(f"{line.sym.name} has no grad rule. Give it one with register_grad{where}")
    wanted = {
        leaf.name: i for i, leaf in enumerate(line.flat_args) if isinstance(leaf, TensorProxy) and leaf.requires_grad
    }
    return _Call(function, tuple(wanted.values())), [line.flat_args[position] for position in wanted.values()]


def _symbol(name: str, function: Callable[..., Any], tags: frozenset[Any] = frozenset()) -> Symbol:
    return Symbol(
        name,
        function,
        f"autodiff.{name}",
        is_prim=True,
        calls_pytorch=True,
        tags=tags | {Tag.OPAQUE},
        python_impl=function,
    )


def _put_grads(symbol: Symbol, inputs: list[TensorProxy], *args: Any, **kwargs: Any) -> None:
    grads = [TensorProxy(like=input) for input in inputs]
    current_builder().record(symbol.bind(*args, output=grads, **kwargs))
    for input, grad in zip(inputs, grads):
        may_be_none = symbol.python_impl is _Graph.backward
        put_grad(input, or_zeros(grad, input.shape, input.dtype, input.device) if may_be_none else grad)


def keep_graph(line: BoundSymbol) -> tuple[BoundSymbol, Callable[[list[Any]], None]]:
    """The line changed to keep PyTorch's graph, and a function that records the backward through that graph."""
    call, inputs = _call_of(line)
    graph = AnyProxy(name="graph")
    forward = _symbol(f"{line.sym.name}_with_graph", call.with_graph, line.tags - line.marks)
    backward = _symbol(f"{line.sym.name}_backward", _Graph.backward)
    new = line.replace(sym=forward, output=(line.output, graph), subsymbols=(), spelling=None)
    return new, functools.partial(_put_grads, backward, inputs, graph)


def recomputing(line: BoundSymbol) -> Callable[[list[Any]], None]:
    """A function that records a backward which runs the operator again, and so can be differentiated in turn."""
    if not line.tags.isdisjoint({Tag.RANDOM, Tag.EFFECT}):
        raise CannotCompile(f"it takes a gradient through {line.sym.name}, which cannot run twice", line.location)
    call, inputs = _call_of(line)
    symbol = _symbol(f"{line.sym.name}_vjp", call.vjp)
    return lambda cotangents: _put_grads(symbol, inputs, cotangents, *line.args, **line.kwargs)
