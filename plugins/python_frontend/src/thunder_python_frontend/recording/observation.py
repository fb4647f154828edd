"""Records a call that has no decomposition, by watching what it does.

Meta kernels and schemas cannot stand in for this. They give other strides than the device does, ignore autocast,
leave out aliasing and writes, and import sympy.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import attrs
import torch

from thunder_core import (
    CannotCompile,
    NumberProxy,
    Proxy,
    Size,
    Symbol,
    Tag,
    TensorProxy,
    Trace,
    current_builder,
    tensors_among,
)
from thunder_core.ir.proxies import number_proxy
from thunder_core.ir.sizes import Int
from thunder_core.ir.symbol import UNREPEATABLE
from thunder_core.pytree import tree_leaves, tree_map
from thunder_prims import prims
from thunder_prims.dtypes import is_inexact
from thunder_prims.tags import OperatorTag
from thunder_python_frontend import private
from thunder_python_frontend.recording.data_sizes import only_mask
from thunder_python_frontend.recording.direct_reads import reads_directly
from thunder_python_frontend.recording.eager_layout import specialize, strides_like
from thunder_python_frontend.recording.examples import Examples, require_ordinary, zeros_strided
from thunder_torch_ops.autocast import autocast_state
from thunder_torch_ops.dispatch.calls import AtenCall
from thunder_torch_ops.opaque import OpaqueCall, name_of, opaque_symbol
from thunder_torch_ops.private import AtenWatcher, is_tracked, storage_identity

_WITHOUT_EFFECTS = ("torchvision",)  # libraries whose operators may run while tracing, as ATen's do
_CONVERTING = (torch.as_tensor, torch.asarray)  # they may give a tensor back as it is


@attrs.define
class Observation:
    """What the ATen calls beneath one call of PyTorch did."""

    examples: Examples
    calls: int = 0
    tags: set[Tag] = attrs.Factory(set)
    written: list[torch.Tensor] = attrs.Factory(list)
    reads_data: bool = False
    data_dependent_sizes: set[int] = attrs.Factory(set)
    has_placeholders: bool = False
    is_custom: bool = False
    piece_counts: set[int] = attrs.Factory(set)  # of the lists that were made from something that is no list

    def run(self, function: Callable[..., Any], args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        """Call a function, and observe the ATen calls beneath it."""
        with AtenWatcher(self.watch):
            return function(*args, **kwargs)

    def watch(self, operator: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        """Run one ATen call, and note what it does."""
        self.calls += 1
        call = AtenCall.of(operator, args, kwargs)
        named = call.arguments
        self.written += call.written
        if call.is_random:
            self.tags |= {Tag.RANDOM} if named.get("generator") is None else {Tag.RANDOM, Tag.EFFECT}
        result = self._custom(call, args, kwargs) if call.schema.is_custom else self._native(call)
        lists = (value for value in named.values() if isinstance(value, list))
        if isinstance(result, list) and not any(isinstance(item, torch.Tensor) for some in lists for item in some):
            self.piece_counts.add(len(result))
        return result

    def _native(self, call: AtenCall) -> Any:
        result = call.run()
        tags = call.operator.tags
        self.reads_data |= torch.Tag.data_dependent_output in tags
        if call.schema.name == "_pack_padded_sequence" or torch.Tag.dynamic_output_shape in tags:
            self._note_sizes(call.arguments, result)
        return result

    def _note_sizes(self, named: dict[str, Any], result: object) -> None:
        if "indices" in named:
            masks = [i for i in named["indices"] if i is not None and i.dtype in (torch.bool, torch.uint8)]
            self.data_dependent_sizes.update(int(mask.count_nonzero()) for mask in masks)
        else:
            self.data_dependent_sizes.update(len(t) if t.ndim else 1 for t in tree_leaves(result))

    def _custom(self, call: AtenCall, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        """Give a custom operator's result without running it, if possible, since its effects must not happen twice."""
        if call.operator.namespace in ("c10d", "_c10d_functional", "profiler"):
            raise CannotCompile(f"it calls {call.operator}, which cannot be replayed")
        self.is_custom = True
        if call.is_effect:
            self.tags.add(Tag.EFFECT)
            return None
        if call.operator.namespace in _WITHOUT_EFFECTS:
            self.reads_data = True
            return call.run()
        try:
            fake = private.fake_result(call.operator, args, kwargs)
        except Exception:
            self.reads_data = True  # it has no fake kernel, or its shapes depend on data
            return call.run()
        self.has_placeholders = True

        def placeholder(value: object) -> Any:
            if not isinstance(value, torch.Tensor):
                return value
            return zeros_strided(value.shape, value.stride(), value.dtype, value.device)

        return tree_map(placeholder, fake)


def _with_values(examples: Examples, arguments: Any) -> Any:
    """Give real values to the arguments that a function reads straight from memory, such as lengths."""

    def readable(value: object, is_in_a_list: bool) -> Any:
        if isinstance(value, (list, tuple)):
            return type(value)(readable(item, True) for item in value)
        if not isinstance(value, torch.Tensor):
            return value
        is_number = is_in_a_list and value.numel() == 1
        return examples.memory.value_of(value) if is_number or not is_inexact(value.dtype) else value

    args, kwargs = arguments
    return [readable(arg, False) for arg in args], {name: readable(arg, False) for name, arg in kwargs.items()}


def record_opaque(
    trace: Trace, examples: Examples, function: Callable[..., Any], args: Sequence[Any], kwargs: dict[str, Any]
) -> Any:
    """Run a call on the examples, record it, and return what Python gets for it."""
    real_args, real_kwargs = tree_map(examples.real, (args, kwargs))
    leaves = tree_leaves((real_args, real_kwargs))
    tensors = [leaf for leaf in leaves if isinstance(leaf, torch.Tensor)]
    before = [_metadata(tensor) for tensor in tensors]
    histories = {id(tensor): tensor.grad_fn for tensor in tensors if tensor.requires_grad and torch.is_grad_enabled()}
    seen = Observation(examples)
    if reads_directly(function) and not (function in _CONVERTING and isinstance(args[0], torch.Tensor)):
        real_args, real_kwargs = _with_values(examples, (real_args, real_kwargs))
    result = examples.run(seen.run, function, real_args, real_kwargs)
    name = name_of(function)
    if before != [_metadata(tensor) for tensor in tensors]:
        raise CannotCompile(f"{name} changes a tensor's shape or memory in place")
    if not seen.calls and not all(isinstance(leaf, torch.Tensor) for leaf in tree_leaves(result)):
        raise CannotCompile(f"the result of {name} cannot be replayed")

    written = _written_positions(seen, leaves, name)
    if any(histories.get(id(leaves[position]), ...) is leaves[position].grad_fn for position in written):
        raise CannotCompile(f"{name} writes to a tensor that requires grad, and hides that from autograd")
    proxy_args, proxy_kwargs = tree_map(examples.proxy, (args, kwargs))
    describer = _Describer(trace, examples, seen, tensors, [leaves[position] for position in written])
    describer.symbolic = _run_time_numbers((proxy_args, proxy_kwargs))
    describer.mask = only_mask((proxy_args, proxy_kwargs))
    output = tree_map(describer.describe, result)
    numbers = (isinstance(leaf, (Size, NumberProxy)) for leaf in tree_leaves((args, kwargs)))
    if describer.returns_an_argument and any(numbers):  # with other numbers it may have work to do
        describer.specialize()
    has_pieces = type(result) in (tuple, list) and len(result) in seen.piece_counts
    if has_pieces and not seen.data_dependent_sizes:  # other sizes give other counts, unless they are a mask's axes
        describer.specialize()
    outputs = (output, *describer.copies.values()) if written else output
    tags = frozenset(seen.tags | ({Tag.VIEW} if describer.makes_views else set()))
    positions = tuple(tuple(i for i, leaf in enumerate(leaves) if leaf is leaves[last]) for last in written)
    symbol = opaque_symbol(function, tags, autocast_state(), positions)
    line = symbol.bind(*proxy_args, output=outputs, **proxy_kwargs)
    if torch.is_grad_enabled() and any(map(is_tracked, tensors)):
        for tensor in describer.written:
            describer.copies[id(tensor)].requires_grad = is_tracked(tensor)
        results = enumerate(tensors_among(line.flat_proxy_outs))
        symbol.constant_outputs = tuple(position for position, out in results if not out.requires_grad)
    if written:
        with trace.recording() as stores:
            for tensor in describer.written:
                prims.copy_(describer.copies[id(tensor)], examples.proxy(tensor))
        whole = Symbol(
            name.rpartition(".")[2].strip("_") + "_", symbol.meta, f"opaque.{name}_in_place", calls_pytorch=True
        )
        whole.python_impl = OpaqueCall(function, autocast_state()) if autocast_state() else function
        whole.tags = frozenset(
            () if seen.is_custom or seen.tags or describer.has_other_results else {OperatorTag.SELECTIVE}
        )
        other_results = output if describer.has_other_results else None
        line = whole.bind(*proxy_args, output=other_results, subsymbols=(line, *stores), **proxy_kwargs)
        current_builder().record(line)
    elif line.flat_proxy_outs or seen.calls:
        current_builder().record(line)
    if seen.has_placeholders:
        examples.placeholder_storages.update(t.storage for t in (*tensors_among(tree_leaves(outputs)), *line.written))
    describer.check_sizes()
    return tree_map(describer.visible, result)


def _metadata(tensor: torch.Tensor) -> tuple[Any, ...]:
    return tensor.shape, tensor.stride(), tensor.storage_offset(), storage_identity(tensor)


def _run_time_numbers(arguments: Any) -> list[Size | NumberProxy]:
    """List the symbolic numbers that a result's shape may depend on. A float counts: it may be a step."""
    numbers = (leaf.shape if isinstance(leaf, TensorProxy) else [leaf] for leaf in tree_leaves(arguments))
    return [number for some in numbers for number in some if isinstance(number, (Size, NumberProxy))]


def _written_positions(seen: Observation, leaves: list[Any], name: str) -> tuple[int, ...]:
    """Which arguments were written, among the leaves of all of them."""
    positions: dict[int, int] = {}
    for target in seen.written:
        memory = storage_identity(target)
        owners = {
            id(leaf): position
            for position, leaf in enumerate(leaves)
            if isinstance(leaf, torch.Tensor) and storage_identity(leaf) == memory
        }
        if len(owners) > 1:
            raise CannotCompile(f"{name} writes to memory that several of its arguments share")
        positions |= owners
    return tuple(sorted(positions.values()))


@attrs.define
class _Describer:
    """Makes the proxies for an observed result."""

    trace: Trace
    examples: Examples
    seen: Observation
    arguments: list[torch.Tensor]
    written: list[torch.Tensor]
    symbolic: list[Size | NumberProxy] = attrs.Factory(list)
    mask: TensorProxy | None = None
    copies: dict[int, TensorProxy] = attrs.field(init=False)
    fresh: dict[int, tuple[torch.Tensor, TensorProxy]] = attrs.Factory(dict)
    numbers: list[Any] = attrs.Factory(list)
    makes_views: bool = False
    returns_an_argument: bool = False

    def __attrs_post_init__(self) -> None:
        self.copies = {id(tensor): TensorProxy(like=self.examples.proxy(tensor)) for tensor in self.written}

    @property
    def has_other_results(self) -> bool:
        """Whether the call gives anything besides its arguments."""
        return bool(self.fresh or self.numbers)

    def describe(self, value: object) -> Proxy | None:
        """Make the proxy for one leaf of the result."""
        if isinstance(value, (bool, int, float, complex)):
            self.numbers.append(number_proxy(value))
            return self.numbers[-1]
        if not isinstance(value, torch.Tensor):
            if value is not None:
                raise CannotCompile(f"an operator returns a {type(value).__name__}, which cannot be replayed")
            return None
        require_ordinary(value)
        if any(value is argument for argument in self.arguments):
            self.returns_an_argument = not self.written
            return None if self.written else self.examples.proxy(value)
        if id(value) not in self.fresh:
            self.fresh[id(value)] = value, self._tensor(value)
        return self.fresh[id(value)][1]

    def _tensor(self, real: torch.Tensor) -> TensorProxy:
        proxy = TensorProxy(shape=real.shape, strides=real.stride(), dtype=real.dtype, device=real.device)
        proxy.requires_grad = is_tracked(real)
        memory = storage_identity(real)
        for base in self.arguments:
            if storage_identity(base) == memory:
                base_proxy = self.examples.proxy(base)
                if self.seen.reads_data or self.written:
                    raise CannotCompile("it makes a view that depends on data")
                self.specialize()  # no rule is known for this view's strides
                self.makes_views = True
                proxy.storage = base_proxy.storage
                proxy.offset = base_proxy.offset + real.storage_offset() - base.storage_offset()
                break
        return proxy

    def specialize(self) -> None:
        """Assume that every symbolic argument always has its present value."""
        specialize(number for number in self.symbolic if isinstance(number, Size))
        for number in self.symbolic:
            if not isinstance(number, Size):
                number.specialize()

    def check_sizes(self) -> None:
        """Guess each size that may change from one call to the next, and have every call check the guess."""
        for number in self.numbers:
            number.specialize()
        depends_on_data = self.seen.reads_data or self.seen.data_dependent_sizes
        if not depends_on_data and (self.makes_views or not self.symbolic):
            return
        if not depends_on_data and any(line.tags & UNREPEATABLE - {Tag.WRITE} for line in current_builder().lines):
            self.specialize()  # a check here would come too late
            return
        guesses = {size.example: size for size in reversed(self.symbolic) if isinstance(size, Size)}
        variables: dict[int, Size] = {}
        sizes = self.examples.data_sizes
        sizes.count += bool(self.seen.data_dependent_sizes)
        varying = set(filter(sizes.is_variable, self.seen.data_dependent_sizes))
        for real, proxy in self.fresh.values():
            shape: list[Int] = [guesses.get(size, size) if size > 1 else size for size in real.shape]
            axis = next((axis for axis, size in enumerate(real.shape) if size in varying), None)
            actual = prims.shape_of(proxy)
            if axis is not None:
                if real.shape[axis] not in variables:
                    variables[real.shape[axis]] = sizes.variable(proxy, axis, real.shape[axis], self.mask)
                shape[axis] = variables[real.shape[axis]]
            current_builder().check(actual, tuple(shape))
            proxy.shape, proxy.strides = tuple(shape), strides_like(real, tuple(shape))

    def visible(self, value: object) -> Any:
        """Give what the program gets for one leaf of the result."""
        if id(value) in self.fresh:
            self.examples.bind(*self.fresh[id(value)])
        return self.examples.visible(value)
