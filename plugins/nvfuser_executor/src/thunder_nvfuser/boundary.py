"""How results leave a fusion: their layouts, the memory that they may share, and writes to inputs."""

from __future__ import annotations

from collections.abc import Sequence

import attrs

from thunder_core import Region, TensorProxy, tensors_among
from thunder_core.ir.sizes import example
from thunder_nvfuser.program import Builder, Call, Program, Value
from thunder_nvfuser.translation import Translation

# nvFuser may evaluate a chain of these as a view.
_VIEWS = frozenset({"broadcast_in_dim", "reshape", "squeeze", "permute", "slice", "set", "stride_order"})
_LIBRARY_CALLS = frozenset({"matmul", "linear", "sdpfa_fwd", "sdpfa_bwd"})
_NOT_POINTWISE = _VIEWS | _LIBRARY_CALLS | {"cat", "pad", "index_select", "gather", "take_along_axis", "scatter"}
_NOT_POINTWISE |= {"sum", "prod", "max", "min", "var_mean"}


@attrs.frozen
class Output:
    """What the fusion returns for a result of the region, or for a write to `proxy` that is made afterwards."""

    proxy: TensorProxy
    may_view: str | int | None  # the name of an input, or the position of an earlier output


@attrs.frozen
class Boundary:
    """A program, and what its outputs are: `results`, then `staged` writes, then the checks of indices."""

    program: Program
    results: tuple[Output, ...]
    staged: tuple[Output, ...]
    stored: tuple[str, ...]  # the inputs that the kernels write themselves


def close(region: Region, translation: Translation, trust_writes: bool) -> Boundary:
    """Finish a translation: decide how each result and each write leaves the fusion."""
    builder = translation.builder
    inputs = tensors_among(region.inputs)
    results = [(translation.tensor(proxy), proxy) for proxy in tensors_among(region.outputs)]
    sinks = [*(value for value, _ in (*results, *translation.writes)), *translation.index_checks]
    _, calls = builder.needed_for(sinks)
    stores = []
    staged = []
    for value, destination in translation.writes:
        owners = [tensor.name for tensor in inputs if tensor.storage is destination.storage]
        target = translation.values[destination.name]
        if owners == [destination.name] and (trust_writes or _is_safe_to_store(calls, sinks, value, target)):
            stores.append((_copied(builder, "set", value), target, destination.name))
        else:
            staged.append((value, destination))

    holders: dict[Value, str | int] = {translation.values[tensor.name]: tensor.name for tensor in inputs}
    values = []
    outputs = []
    for position, (value, proxy) in enumerate((*results, *staged)):
        root = _viewed(builder, value)
        outputs.append(Output(proxy, holders.get(root)))
        values.append(_laid_out(builder, value, proxy, is_taken=root in holders))
        holders.setdefault(root, position)
    values += translation.index_checks
    used, calls = builder.needed_for([*values, *(value for store in stores for value in store[:2])])
    program = Program(tuple(used), tuple(calls), tuple(values), tuple(store[:2] for store in stores))
    count = len(results)
    return Boundary(program, tuple(outputs[:count]), tuple(outputs[count:]), tuple(store[2] for store in stores))


def _is_safe_to_store(calls: Sequence[Call], sinks: Sequence[Value], new: Value, target: Value) -> bool:
    """Whether each old element is read only on the way to the new one that replaces it.

    Another reader could be in another thread, or in a later one of the kernels that nvFuser cuts a fusion into.
    """
    old, derived = {target}, {target}  # what depends on the target by a way around `new`, and by any way
    for call in calls:
        if call.name != "size" and not derived.isdisjoint(call.operands):
            if call.name in _NOT_POINTWISE:
                return False
            derived.update(call.results)
            if not old.isdisjoint(call.operands):
                old.update(result for result in call.results if result is not new)
    return new in derived and old.isdisjoint(sinks)


def _viewed(builder: Builder, value: Value) -> Value:
    while (maker := builder.makers.get(value)) is not None and maker.name in _VIEWS:
        value = maker.args[0]
    return value


def _copied(builder: Builder, name: str, value: Value, *args: object) -> Value:
    return builder.fresh_call(name, [Value(value.dtype, value.ndim)], value, *args).results[0]


def _laid_out(builder: Builder, value: Value, proxy: TensorProxy, is_taken: bool) -> Value:
    """Give a result the trace's order of axes. By itself nvFuser lays it out like the inputs."""
    if not is_taken and (proxy.ndim < 2 or builder.makers[value].name in _LIBRARY_CALLS):
        return value
    if proxy.ndim < 2:
        return _copied(builder, "set", value)
    innermost_first = sorted(range(proxy.ndim), key=lambda axis: (example(proxy.strides[axis]), -axis))
    return _copied(builder, "stride_order", value, [innermost_first.index(axis) for axis in range(proxy.ndim)])
