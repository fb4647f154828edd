"""Removes writes, so that every later pass sees pure code.

A write to a view becomes a new value of its *root*, the first tensor that had the storage. Other views are made again
from that value when they are next read. What the caller can observe is restored at the end: stores to the arguments,
and then the *tail*, which makes the results that share memory.
"""

from __future__ import annotations

import collections
from typing import Any

import attrs

from thunder_core import BoundSymbol, CannotCompile, Tag, TensorProxy, Trace, get_compile_option, layout, transform
from thunder_core.proxies import Storage
from thunder_core.pytree import tree_leaves, tree_map
from thunder_core.sizes import known_equal
from thunder_core.symbol import propagate_requires_grad, proxies_in, tensors_among
from thunder_passes.views import base_of, rebase, storages_in
from thunder_prims import clang, prims


class _NeedsOrder(Exception):
    """A write has no pure equivalent."""


@transform(stage="functionalize")
def functionalize(trace: Trace) -> Trace:
    written = {tensor.storage for line in trace.body for tensor in line.written}
    arguments = tensors_among(tree_leaves(trace.args))
    results = tensors_among(proxies_in(trace.output))
    shared = {storage for storage, count in collections.Counter(r.storage for r in results).items() if count > 1}
    views = [result for result in results if not any(result is argument for argument in arguments)]
    shared |= storages_in(views) & storages_in(arguments)
    if not written and not shared:
        return trace
    targets = [argument for argument in arguments if argument.storage in written]
    overlapping = any(target.name in trace.overlapping for target in targets)
    with trace.recording() as guard:
        unchecked = get_compile_option("disable_inplace_copy_check", "whether to trust that arguments never overlap")
        if targets and len(arguments) > 1 and not unchecked:
            others = [argument for argument in arguments if argument.storage not in written]
            trace.check(prims.overlaps(targets, others), overlapping)
    try:
        if overlapping:
            raise _NeedsOrder
        with trace.recording() as lines:
            output = _Functionalizer(trace, written, shared).run()
    except _NeedsOrder:
        return _in_order(trace, guard, storages_in(targets))
    with trace.recording() as early:
        # Autograd may refuse a store of the tail. By then the other arguments would have been written.
        tracked = [line.args[1] for line in lines if line.sym is prims.copy_ and Tag.TAIL in line.marks]
        if tracked:
            prims.require_writable(tracked)
    return trace.with_body([*guard, *early, *lines], output)


def _in_order(trace: Trace, guard: list[BoundSymbol], outside: set[Storage]) -> Trace:
    has_written = False
    for line in trace.body:
        if has_written and Tag.CHECK in line.tags:
            raise CannotCompile("it branches on data after a write that cannot be put off", line.location)
        has_written |= any(tensor.storage in outside for tensor in line.written)
    return trace.with_body([*guard, *trace.body], in_order=True)


@attrs.define
class _Memory:
    """One storage: its root, the root's present value, and the views of that value made so far."""

    root: TensorProxy
    values: dict[str, TensorProxy]
    last_write: BoundSymbol | None = None
    has_new_history: bool = False


class _Functionalizer:
    def __init__(self, trace: Trace, written: set[Storage], shared: set[Storage]) -> None:
        self.trace = trace
        self.written = written
        self.tracked = written | shared
        self.memories: dict[Storage, _Memory] = {}
        self.makers: dict[str, BoundSymbol] = {}  # for each view, the line that makes it
        self.steps: dict[str, BoundSymbol] = {}  # and the primitive in that line

    def run(self) -> Any:
        arguments = tensors_among(tree_leaves(self.trace.args))
        for argument in arguments:
            self.note_root(argument)
        for line in (line for line in self.trace.body if Tag.TAIL not in line.marks):
            inner = storages_in([leaf.flat_proxy_outs for leaf in line.leaves()]) if Tag.WRITE in line.tags else set()
            self.visit(line, private=inner - storages_in(line.flat_proxy_args + line.flat_proxy_outs))
        output = self.finish(arguments)
        self.trace.scope += [line for line in self.trace.body if Tag.TAIL in line.marks]
        return output

    def note_root(self, tensor: TensorProxy) -> None:
        if tensor.storage in self.tracked:
            if tensor.storage in self.memories:
                raise _NeedsOrder
            self.memories[tensor.storage] = _Memory(tensor, {tensor.name: tensor})

    def emit(self, line: BoundSymbol) -> None:
        if self.written:  # a write may have given an argument a history
            propagate_requires_grad(line)
        self.trace.record(line)

    def visit(self, line: BoundSymbol, private: set[Storage]) -> None:
        if line.sym is prims.copy_:
            self.write(line, private)
            return
        if Tag.WRITE in line.tags:
            if not line.subsymbols:
                raise _NeedsOrder
            for part in line.subsymbols:
                self.visit(part, private)
            return
        for leaf in line.leaves():
            for out in tensors_among(leaf.flat_proxy_outs):
                if out.storage in self.memories:
                    self.steps[out.name] = self.makers[out.name] = leaf
        self.replay(line)
        for out in tensors_among(line.flat_proxy_outs):
            if out.name not in self.steps:
                self.note_root(out)
            elif line.is_view:
                self.makers[out.name] = line

    def replay(self, line: BoundSymbol) -> None:
        """Emit a line on the present values of its arguments."""
        present = ((arg, self.value(arg)) for arg in tensors_among(line.flat_proxy_args))
        new, views = rebase(line, {arg.name: value for arg, value in present if value is not arg})
        self.emit(new)
        for out in tensors_among(line.flat_proxy_outs):
            if out.storage in self.memories:
                self.memories[out.storage].values[out.name] = views.get(out.name, out)

    def value(self, tensor: TensorProxy) -> TensorProxy:
        memory = self.memories.get(tensor.storage)
        if memory is None:
            return tensor
        if tensor.name not in memory.values:
            if memory.last_write is None:  # a view inside a composite line, whose name is taken there
                return self.copy_of_view(tensor, self.makers[tensor.name])
            for view in self.views_to_make(tensor, memory.values):
                if Tag.LEAF in self.makers[view.name].tags:
                    raise _NeedsOrder
                self.replay(self.makers[view.name])
        return memory.values[tensor.name]

    def views_to_make(self, view: Any, made: dict[str, TensorProxy]) -> list[TensorProxy]:
        """The way down to a view from the nearest base that is made. It may be too long for recursion."""
        chain = []
        while view.name not in made and view.name in self.makers:
            chain.append(view)
            view = base_of(view, self.makers[view.name])
        return chain[::-1]

    def copy_of_view(self, tensor: TensorProxy, maker: BoundSymbol) -> TensorProxy:
        new, views = rebase(maker, {arg.name: self.value(arg) for arg in tensors_among(maker.flat_proxy_args)})
        self.emit(new)
        return views[tensor.name]

    def write(self, line: BoundSymbol, private: set[Storage]) -> None:
        source, destination = line.args
        memory = self.memories[destination.storage]
        root, old = memory.root, memory.values[memory.root.name]
        if any(known_equal(stride, 0) and not known_equal(size, 1) for size, stride in zip(root.shape, root.strides)):
            raise _NeedsOrder
        with self.trace.recording(like=line) as lines:
            source = self.value(source)
            new, detached = self.root_after(destination, source)
            is_shared = new.storage is source.storage and source.storage not in private
            if is_shared or not layout.same_layout(root.shape, new.strides, root.strides):
                new = prims.restride(new, root.strides)
            if detached and self.trace.grad_enabled and source.requires_grad:
                raise _NeedsOrder  # the detached alias gets a history of its own
            tracked = self.trace.grad_enabled and not detached
            if not tracked and old.requires_grad:
                self.trace.grad_enabled = True
                new = prims.with_history(new, old)
            elif old.requires_grad and (is_shared or not new.requires_grad):
                new = prims.overwriting(new, old)
        for part in lines:
            self.emit(part)
        memory.has_new_history |= tracked and (new.requires_grad or old.requires_grad)
        memory.values, memory.last_write = {root.name: new}, line

    def root_after(self, view: TensorProxy, value: TensorProxy) -> tuple[TensorProxy, bool]:
        """The root's value once `view` holds `value`, and whether the way there passes a `detach`."""
        root = self.memories[view.storage].root
        chain = []
        base: Any = view
        while base is not root:
            step = self.steps[base.name]
            base = base_of(base, step)
            chain.append((step, base))
        detached = any(step.sym is prims.detach for step, _ in chain)
        if not all(_is_invertible(step, base) for step, base in chain):
            is_plain = all(len(step.flat_proxy_args) == 1 or step.sym.module == "prims" for step, _ in chain)
            if (
                not is_plain
                or view.dtype != root.dtype
                or root.dtype.is_complex
                or any(Tag.LEAF in step.tags for step, _ in chain)
            ):
                raise _NeedsOrder
            place = view.shape, view.strides, view.offset - root.offset
            return prims.as_strided_scatter(self.value(root), value, *place), detached
        for step, base in chain:
            if step.sym is prims.slice:
                value = prims.slice_scatter(self.value(base), value, *step.args[1:])
            elif step.sym is prims.transpose:
                value = clang.permute(value, [step.args[1].index(axis) for axis in range(base.ndim)])
            else:
                value = clang.reshape(value, base.shape)
        return value, detached

    def finish(self, arguments: list[TensorProxy]) -> Any:
        """Store to the arguments and make the results. The tail comes last, because autograd itself tracks it."""
        outside = storages_in(arguments)
        results = tensors_among(proxies_in(self.trace.output))
        counts = collections.Counter(result.storage for result in results)
        in_tail = outside | {storage for storage, count in counts.items() if count > 1}
        final = {result.name: self.value(result) for result in results if result.storage not in in_tail}
        changed = [memory for storage, memory in self.memories.items() if storage in outside and memory.last_write]
        for memory in sorted(changed, key=lambda memory: memory.has_new_history):
            assert memory.last_write is not None
            store = memory.last_write.replace(args=(memory.values[memory.root.name], memory.root), marks=frozenset())
            self.trace.record(store.marked(Tag.TAIL if memory.has_new_history else Tag.NO_GRAD))
        made = {
            m.root.name: m.root if storage in outside else m.values[m.root.name] for storage, m in self.memories.items()
        }
        final |= {result.name: self.tail_view(result, made) for result in results if result.storage in in_tail}
        return tree_map(
            lambda leaf: final.get(leaf.name, leaf) if isinstance(leaf, TensorProxy) else leaf, self.trace.output
        )

    def tail_view(self, result: TensorProxy, made: dict[str, TensorProxy]) -> TensorProxy:
        for view in self.views_to_make(result, made):
            maker = self.makers[view.name]
            bases = {
                arg.name: self.tail_view(arg, made) if arg.storage is view.storage else self.value(arg)
                for arg in tensors_among(maker.flat_proxy_args)
            }
            line, views = rebase(maker, bases)
            self.emit(line.marked(Tag.TAIL))
            made.update(
                (out.name, views[out.name])
                for out in tensors_among(maker.flat_proxy_outs)
                if out.storage is view.storage
            )
        return made.get(result.name, result)


def _is_invertible(step: BoundSymbol, base: TensorProxy) -> bool:
    if step.sym is prims.broadcast_in_dim:
        return known_equal(step.output.numel(), base.numel())
    return step.sym in (prims.slice, prims.transpose, prims.reshape, prims.squeeze, prims.detach)
