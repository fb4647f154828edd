"""Records a function that an operator takes as a trace of its own, and the line of that operator."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import attrs
import torch

from thunder_core import (
    BoundSymbol,
    CannotCompile,
    Proxy,
    Symbol,
    Tag,
    TensorProxy,
    names_in,
    proxies_in,
    swap_proxies,
    tensors_among,
)
from thunder_core.ir import layout
from thunder_core.ir.sizes import example, variables_in
from thunder_core.ir.symbol import propagate_requires_grad
from thunder_core.pytree import tree_leaves, tree_map
from thunder_prims import prims
from thunder_python_frontend.recording.context import Level, RecordingContext
from thunder_python_frontend.recording.examples import with_history
from thunder_torch_ops import autograd_symbols, transform_symbols
from thunder_torch_ops.dispatch.overlay import Geometry
from thunder_torch_ops.higher_order.subprograms import Subprogram, inherited_options

_NEEDING_THE_WHOLE_TRACE = (
    autograd_symbols.autograd_grad, autograd_symbols.with_backward, autograd_symbols.register_hook,
    *transform_symbols.ENTRIES,
)  # fmt: skip


def captured_by(lines: Sequence[BoundSymbol], parameters: Sequence[TensorProxy], results: Any) -> tuple[Proxy, ...]:
    """The variables that a function's lines read from around it, with those of its sizes."""
    own = names_in([line.flat_proxy_outs for line in lines]) | {parameter.name for parameter in parameters}
    touched = proxies_in([[line.flat_proxy_args for line in lines], results])
    tensors = tensors_among((*touched, *parameters))
    sizes = variables_in([size for tensor in tensors for size in (*tensor.shape, *tensor.strides)])
    return proxies_in([proxy for proxy in (*touched, *sizes) if proxy.name not in own])


@attrs.frozen
class Body:
    """The lines that a function has recorded, which are not in the computation."""

    name: str
    parameters: tuple[TensorProxy, ...]
    lines: list[BoundSymbol]
    results: Any

    @property
    def captured(self) -> tuple[Proxy, ...]:
        """The variables of the computation that it reads, with those of its sizes."""
        return captured_by(self.lines, self.parameters, self.results)

    @property
    def can_stand_alone(self) -> bool:
        """Whether it only computes: it does not branch on data, take its shapes from data, or talk to autograd."""
        guesses = {line.output.name for line in self.lines if line.sym is prims.shape_of}
        for line in self.lines:
            is_guess = Tag.CHECK in line.sym.tags and getattr(line.args[0], "name", None) in guesses
            if line.sym in _NEEDING_THE_WHOLE_TRACE or (not is_guess and line.tags & {Tag.CHECK, Tag.LEAF}):
                return False
        own = names_in([line.flat_proxy_outs for line in self.lines])
        return own.isdisjoint(names_in([result.shape for result in tensors_among(tree_leaves(self.results))]))

    def as_subprogram(self, recorder: RecordingContext, captured: Sequence[Proxy]) -> Subprogram:
        """The function of its parameters, and then of `captured`."""
        trace = recorder.trace.with_body(self.lines, self.results, name=self.name, args=(*self.parameters, *captured))
        return Subprogram(trace, inherited_options())


def parameter_like(recorder: RecordingContext, tensor: torch.Tensor, item: bool = False) -> torch.Tensor:
    """An example for a parameter that starts as `tensor`, or as its first `item`."""
    real = recorder.examples.real(tensor)
    copy: torch.Tensor = recorder.examples.run(lambda: (real[0] if item else real).clone())
    proxy = recorder.proxy_of(tensor)
    shape = proxy.shape[item:]
    strides = layout.dense_strides(shape, layout.memory_order(copy.shape, [copy.stride()]))
    recorder.examples.bind(
        copy, TensorProxy(like=proxy, shape=shape, strides=strides, requires_grad=copy.requires_grad)
    )
    return copy


@contextlib.contextmanager
def scalar_samples(recorder: RecordingContext, dtypes: Sequence[torch.dtype], device: torch.device) -> Iterator[Any]:
    """Give examples for parameters that are one number each. They are samples of a `vmap`, which Python cannot read."""
    steps: Any = transform_symbols
    recorder.autograd.has_transforms = True
    level = steps.enter_vmap.python_impl(2, "error")
    recorder.autograd.levels.append(Level(steps.enter_vmap, torch.is_grad_enabled(), 0))
    try:
        batches = (torch.zeros(2, dtype=dtype, device=device) for dtype in dtypes)
        samples = [steps.remove_batch_axis.python_impl(batch, 0, level) for batch in batches]
        for sample in samples:
            recorder.examples.bind(sample, TensorProxy(shape=(), dtype=sample.dtype, device=device))
        yield samples
    finally:
        if len(recorder.autograd.levels) == level:  # or else an error has left more open, which the recorder closes
            recorder.autograd.levels.pop()
            steps.exit_vmap.python_impl()


def record_body(
    recorder: RecordingContext, name: str, function: Callable[..., Any], parameters: Sequence[torch.Tensor]
) -> Body:
    """Call a function on examples, and keep the lines that it records out of the computation."""
    proxies = tuple(map(recorder.proxy_of, parameters))
    known = dict(recorder.trace.assumptions.on_data)
    with recorder.builder.recording() as lines:
        recorder.builder.marks = frozenset()
        results = tree_map(recorder.examples.proxy, function(*parameters))
    recorder.trace.assumptions.on_data.clear()  # the computation does not have the lines that check them
    recorder.trace.assumptions.on_data.update(known)
    body = Body(name, proxies, lines, results)
    outside = {tensor.storage for tensor in tensors_among((*proxies, *body.captured))}
    for line in lines:
        if line.tags & {Tag.EFFECT, Tag.COLLECTIVE} or any(tensor.storage in outside for tensor in line.written):
            raise CannotCompile(f"its {name} writes to a tensor that it has not made, or has another effect")
    return body


def order_of(tensor: TensorProxy) -> tuple[int, ...]:
    """The order of a tensor's axes in memory, innermost first."""
    return tuple(layout.memory_order(tensor.shape, [tensor.strides]))


def record_call(
    recorder: RecordingContext, symbol: Symbol, bodies: Sequence[Body], args: Sequence[Any], results: list[TensorProxy]
) -> list[torch.Tensor]:
    """Record an operator that runs subprograms, and give examples. It runs only if Python asks for their values."""
    examples = recorder.examples
    recorder.builder.grad_enabled = torch.is_grad_enabled()
    line = symbol.bind(*args, output=results)
    inherited = {Tag.RANDOM, Tag.CHECK} & {tag for body in bodies for each in body.lines for tag in each.tags}
    line = line.replace(marks=line.marks | inherited)
    propagate_requires_grad(line)
    recorder.builder.record(line)
    operands = tensors_among(line.flat_proxy_args)
    held = examples.by_name()
    reals = [held[operand.name] for operand in operands]
    numbers = tree_map(lambda leaf: leaf if isinstance(leaf, TensorProxy) else examples.real(leaf), args)

    def compute(*values: torch.Tensor) -> Any:
        given = {operand.name: value for operand, value in zip(operands, values)}
        assert symbol.python_impl is not None
        with torch.no_grad():
            return symbol.python_impl(*swap_proxies(numbers, given))

    geometries = [Geometry(r.dtype, tuple(map(example, r.shape)), tuple(map(example, r.strides))) for r in results]
    found = examples.memory.deferred(compute, reals, list(zip(geometries, (result.device for result in results))))
    tracked = [position for position, result in enumerate(results) if result.requires_grad]
    if tracked:
        examples.has_placeholder_gradients = True
        aliases = examples.run(with_history, [found[at] for at in tracked], [r for r in reals if r.requires_grad])
        found = [dict(zip(tracked, aliases)).get(position, each) for position, each in enumerate(found)]
    is_unknown = Tag.RANDOM in inherited or any(each.storage in examples.placeholder_storages for each in operands)
    for real, result in zip(found, results):
        examples.bind(real, result)
        if is_unknown:
            examples.placeholder_storages.add(result.storage)
    return found
