"""Checks what each stage promises of its traces. `THUNDER_VERIFY=1` turns it on, as the tests do."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import Any

from thunder_core.errors import InvalidTrace
from thunder_core.ir import statements
from thunder_core.ir.proxies import Proxy, TensorProxy
from thunder_core.ir.rules import get_grad, put_grad
from thunder_core.ir.symbol import BoundSymbol, names_in, proxies_in, tensors_among
from thunder_core.ir.trace import Trace

Problems = Iterator[str]


def check(stage: str, trace: Trace) -> None:
    """Raise if a trace breaks a promise of its stage."""
    for invariant in (*_ALWAYS, *_OF_STAGE.get(stage, ())):
        for problem in invariant(trace):
            raise InvalidTrace(f"In the trace made by {trace.provenance or 'its author'}, {problem}")


def snapshot_of(trace: Trace) -> list[Any]:
    """All that a transform could change in place."""
    lines = list(_with_decompositions(trace.bound_symbols))
    proxies = (proxy for line in lines for proxy in (*line.flat_proxy_outs, *line.flat_proxy_args))
    states = {id(proxy): proxy for proxy in proxies}.values()
    return [trace.provenance, id(trace.frame), *map(id, (*trace.args, *lines)), *map(_state_of, states)]


def check_unchanged(trace: Trace, snapshot: list[Any], transform: str) -> None:
    """Raise if a transform has changed the trace that it was given."""
    now = snapshot_of(trace)
    if now != snapshot:
        changes = (f": {old} became {new}" for old, new in zip(snapshot, now) if old != new and type(old) is tuple)
        raise InvalidTrace(f"The transform {transform} changed the trace that it was given{next(changes, '')}")


def _with_decompositions(lines: Any) -> Iterator[BoundSymbol]:
    for line in lines:
        yield line
        yield from _with_decompositions(line.subsymbols)


def _state_of(proxy: Proxy) -> tuple[Any, ...]:
    if not isinstance(proxy, TensorProxy):
        return (proxy.name,)
    layout = str((proxy.shape, proxy.strides, proxy.offset))  # as text, since comparing sizes would assume things
    return proxy.name, layout, proxy.dtype, proxy.device, proxy.requires_grad, id(proxy.storage)


def _ends_with_its_only_return(trace: Trace) -> Problems:
    returns = [line for line in trace.bound_symbols if line.sym is statements.python_return]
    if not trace.bound_symbols or returns != trace.bound_symbols[-1:]:
        yield "there must be one `return`, at the end"


def _sets_each_variable_once(trace: Trace) -> Problems:
    defined = names_in(trace.args)
    for line in trace.body:
        for proxy in line.flat_proxy_outs:
            if proxy.name in defined:
                yield f"`{line!r}` sets {proxy.name} again"
            defined.add(proxy.name)


def _agrees_on_types(trace: Trace) -> Problems:
    types = {tensor.name: _type_of(tensor) for tensor in tensors_among(proxies_in(trace.args))}
    for line in trace.bound_symbols:
        for tensor in tensors_among(line.flat_proxy_args):
            if types.get(tensor.name, _type_of(tensor)) != _type_of(tensor):
                yield f"`{line!r}` takes {tensor.name} for {tensor.device} {tensor.describe()}, which it is not"
        types.update((tensor.name, _type_of(tensor)) for tensor in tensors_among(line.flat_proxy_outs))


def _type_of(tensor: TensorProxy) -> tuple[Any, ...]:
    return tensor.dtype, tensor.device, tensor.ndim


def _decompositions_give_the_results(trace: Trace) -> Problems:
    for line in trace.body:
        if line.subsymbols and line.sym.executor is None:
            inside = {proxy.name for part in line.subsymbols for proxy in part.flat_proxy_outs}
            for proxy in tensors_among(line.flat_proxy_outs):
                if proxy.name not in inside:
                    yield f"the decomposition of `{line!r}` does not set {proxy.name}"


def _has_no_unapplied_rule(trace: Trace) -> Problems:
    for line in trace.body:
        if line.sym is get_grad or line.sym is put_grad:
            yield f"`{line!r}` is left over from a grad rule"


def _is_claimed_whole(trace: Trace) -> Problems:
    for line in trace.body:
        if line.sym.executor is None and line.sym not in statements.STATEMENTS:
            yield f"no executor runs `{line!r}`"


Invariant = Callable[[Trace], Problems]

_ALWAYS: tuple[Invariant, ...] = (
    _ends_with_its_only_return,
    Trace.unset_reads,
    _sets_each_variable_once,
    _agrees_on_types,
    _decompositions_give_the_results,
)
_OF_STAGE: dict[str, tuple[Invariant, ...]] = {
    "autodiff": (_has_no_unapplied_rule,),
    "passes": (_has_no_unapplied_rule,),
    "claiming": (_is_claimed_whole,),
    "finishing": (_is_claimed_whole,),
}
