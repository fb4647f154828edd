"""Removes writes, so that every later pass sees pure code.

A write to a view becomes a new value of its *root*, the first tensor that had the storage. Other views are made again
from that value when they are next read. What the caller can observe is restored at the end: stores to the arguments,
and then the *tail*, which makes the results that share memory.
"""

from __future__ import annotations

import collections
import contextlib
from collections.abc import Iterator, Sequence
from typing import Any

import attrs

from thunder_core import (
    BoundSymbol,
    CannotCompile,
    Storage,
    Tag,
    TensorProxy,
    Trace,
    current_builder,
    get_compile_option,
    names_in,
    proxies_in,
    swap_proxies,
    tensors_among,
    transform,
)
from thunder_core.ir import layout
from thunder_core.ir.sizes import known_equal, known_same_shape
from thunder_core.ir.symbol import propagate_requires_grad
from thunder_core.ir.trace import with_own_proxies
from thunder_core.pytree import tree_leaves, tree_map
from thunder_passes.regions import Box, Region, box_of
from thunder_passes.shortcuts import Shortcuts
from thunder_passes.stores import Store, accumulates, after_store, record_in_place, require_valid_indexes
from thunder_passes.uncounted import changes_what_autograd_saved
from thunder_passes.views import base_of, rebase, storages_in
from thunder_prims import clang, prims
from thunder_prims.annotations import argument_facts
from thunder_prims.tags import AutogradTag, OperatorTag


class _NeedsOrder(Exception):
    """A write has no pure equivalent."""


@transform(stage="functionalize")
def functionalize(trace: Trace) -> Trace:
    """Turn writes into pure values, and store to the arguments at the end."""
    written = {tensor.storage for line in trace.body for tensor in line.written}
    arguments = tensors_among(tree_leaves(trace.args))
    results = tensors_among(proxies_in(trace.output))
    shared = {storage for storage, count in collections.Counter(r.storage for r in results).items() if count > 1}
    views = [result for result in results if not any(result is argument for argument in arguments)]
    shared |= storages_in(views) & storages_in(arguments)
    if not written and not shared:
        return trace
    if written and any(tensor.requires_grad for line in trace.body for tensor in tensors_among(line.flat_proxy_args)):
        trace = with_own_proxies(trace)  # a write may give a tensor a history, and so change `requires_grad` downstream
        arguments = tensors_among(tree_leaves(trace.args))
    targets = [argument for argument in arguments if argument.storage in written]
    overlapping = any(target.name in argument_facts(trace).overlapping for target in targets)
    with trace.recording() as guard:
        unchecked = get_compile_option("disable_inplace_copy_check")
        if targets and len(arguments) > 1 and not unchecked:
            others = [argument for argument in arguments if argument.storage not in written]
            current_builder().check(prims.overlaps(targets, others), overlapping)
        # Autograd takes the gradient of a write to a view straight to its base, past the view's own hooks.
        histories = _with_history_rewritten(trace, targets)
        is_hooked = any(target.name in argument_facts(trace).hooked_views for target in histories)
        if histories:
            current_builder().check(prims.has_hooked_view(histories), is_hooked)
    try:
        if overlapping or is_hooked or trace.is_imperative or changes_what_autograd_saved(trace):
            raise _NeedsOrder
        with trace.recording() as lines:
            output = _Functionalizer(trace, written, shared).run()
    except _NeedsOrder:
        return _in_order(trace, guard, storages_in(targets))
    with trace.recording() as early:
        # Autograd may refuse a store of the tail. By then the other arguments would have been written.
        tracked = [line.args[0] for line in lines if line.sym is prims.take_history]
        if tracked:
            prims.require_writable(tracked)
    return trace.with_body([*guard, *early, *lines], output)


def _with_history_rewritten(trace: Trace, targets: Sequence[TensorProxy]) -> list[TensorProxy]:
    tracked = storages_in([line.written for line in trace.body if Tag.NO_GRAD not in line.marks])
    return [t for t in targets if t.requires_grad and t.storage in tracked and t.name not in trace.parameters]


def _in_order(trace: Trace, guard: list[BoundSymbol], outside: set[Storage]) -> Trace:
    has_written = False
    for line in trace.body:
        if has_written and Tag.CHECK in line.tags:
            raise CannotCompile("it branches on data after a write that cannot be put off", line.location)
        has_written |= any(tensor.storage in outside for tensor in line.written)
    return trace.with_body([*guard, *trace.body], is_imperative=True)


@attrs.define
class _Memory:
    """One storage: its root, the root's present value, and the views of that value made so far."""

    root: TensorProxy
    values: dict[str, TensorProxy]
    last_write: BoundSymbol | None = None
    has_new_history: bool = False
    has_hook: bool = False  # the program has put one on the root or on a view
    # Only for an argument:
    read: Region = attrs.Factory(Region)
    stores: list[Store] = attrs.Factory(list)
    is_counted: bool = False  # some write does not go through `.data`
    is_overwritten: bool = False  # some write covers all of it, so one store of its last value will do


class _Functionalizer:
    def __init__(self, trace: Trace, written: set[Storage], shared: set[Storage]) -> None:
        self.trace = trace
        self.written = written
        self.shared = shared
        self.tracked = written | shared
        self.memories: dict[Storage, _Memory] = {}
        self.makers: dict[str, BoundSymbol] = {}  # for each view, the line that makes it
        self.remade: dict[str, TensorProxy] = {}  # the results that a line of the tail gives again
        self.steps: dict[str, BoundSymbol] = {}  # and the primitive in that line
        self.shortcuts = Shortcuts()
        self.outside = written & storages_in(trace.args)
        self.boxes: dict[str, Box] = {}
        self.stores: list[tuple[_Memory, list[BoundSymbol]]] = []

    def run(self) -> Any:
        arguments = tensors_among(tree_leaves(self.trace.args))
        for argument in arguments:
            self.note_root(argument)
        for line in (line for line in self.trace.body if Tag.RESTORES_ALIASING not in line.marks):
            inner = storages_in([leaf.flat_proxy_outs for leaf in line.leaves()]) if Tag.WRITE in line.tags else set()
            self.visit(line, private=inner - storages_in(line.flat_proxy_args + line.flat_proxy_outs))
        output = self.finish(arguments)
        current_builder().extend([line for line in self.trace.body if Tag.RESTORES_ALIASING in line.marks])
        return output

    def note_root(self, tensor: TensorProxy) -> None:
        if tensor.storage in self.tracked:
            if tensor.storage in self.memories:
                raise _NeedsOrder
            self.memories[tensor.storage] = _Memory(tensor, {tensor.name: tensor})
            if tensor.storage in self.written:
                self.shortcuts.start_at(tensor)

    def emit(self, line: BoundSymbol) -> None:
        if self.written:  # a write may have given an argument a history
            propagate_requires_grad(line)
        current_builder().record(line)

    def visit(self, line: BoundSymbol, private: set[Storage]) -> None:
        if line.sym is prims.copy_:
            self.plain_write(line, private)
            return
        if Tag.WRITE in line.tags:
            if not line.subsymbols:
                raise _NeedsOrder
            if not self.selective_write(line, private):
                for part in line.subsymbols:
                    self.visit(part, private)
            return
        if AutogradTag.HOOK in line.tags and line.args[0].storage in self.shared and line.args[0].name in self.steps:
            raise _NeedsOrder  # the tail would make the view again, without its hook
        if AutogradTag.HOOK in line.tags and line.args[0].storage in self.memories:
            self.memories[line.args[0].storage].has_hook = True
        self.visit_pure(line)
        self.note_reads(line)

    def note_reads(self, line: BoundSymbol, besides: Sequence[TensorProxy] = ()) -> None:
        for leaf in line.leaves() if self.outside else ():
            for arg in tensors_among(leaf.flat_proxy_args):
                if arg.storage in self.outside and not leaf.is_view and not any(arg is own for own in besides):
                    self.memories[arg.storage].read.add(self.box(arg))

    def box(self, view: TensorProxy) -> Box:
        if view.name not in self.boxes:
            steps = [step for step, _ in reversed(self.chain_to_root(view))]
            self.boxes[view.name] = box_of(self.memories[view.storage].root, steps)
        return self.boxes[view.name]

    def visit_pure(self, line: BoundSymbol) -> None:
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
        for leaf in line.leaves():
            is_step = isinstance(leaf.output, TensorProxy) and self.steps.get(leaf.output.name) is leaf
            if is_step and _is_invertible(leaf) and (shortcut := self.shortcuts.shortcut(leaf)) is not None:
                self.steps[leaf.output.name] = self.makers[leaf.output.name] = shortcut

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

    def plain_write(self, line: BoundSymbol, private: set[Storage]) -> None:
        source, destination = line.args
        memory = self.memories[destination.storage]
        if destination.storage not in self.outside:
            self.write(line, private)
        elif memory.stores and _is_idle(line):
            memory.stores[-1].idle_writes += 1
        elif _covers(destination, memory.root):
            memory.is_overwritten = True
            self.write(line, private)
        else:
            self.note_reads(line, besides=[destination])
            store = self.new_store([destination])
            value = self.lasting(source, line)
            with self.storing(store, destination, line) as target:
                prims.copy_(value, target)
            self.write(line, private, store)

    def selective_write(self, line: BoundSymbol, private: set[Storage]) -> bool:
        """Handle a line that writes to arguments by index, by mask or in an opaque way, and say if it was one."""
        leaves = list(line.leaves())
        copies = [leaf for leaf in leaves if leaf.sym is prims.copy_]
        targets = [copy.args[1] for copy in copies]
        if not copies or leaves[-len(copies) :] != copies or not storages_in(targets) <= self.outside:
            return False
        pure = next((leaf for leaf in leaves if copies[0].args[0].name in names_in(leaf.flat_proxy_outs)), None)
        if pure is None or not names_in(targets) <= names_in(pure.flat_proxy_args) or pure.is_view:
            return False
        is_indexed = pure.sym in prims.IN_PLACE_TWINS and len(copies) == 1 and pure.args[0] is targets[0]
        is_opaque = Tag.OPAQUE in pure.tags and len(leaves) == len(copies) + 1 and line.sym.python_impl is not None
        is_opaque = is_opaque and names_in(line.flat_proxy_args) == names_in(pure.flat_proxy_args)
        if not (is_indexed or is_opaque or OperatorTag.SELECTIVE in line.sym.tags):
            return False
        for leaf in leaves[: -len(copies)]:
            self.visit_pure(leaf)
            self.note_reads(leaf, besides=targets if leaf is pure else ())
        store = self.new_store(targets)
        store.pure_results = names_in(pure.flat_proxy_outs)
        store.overwrites = not is_opaque and not (is_indexed and accumulates(pure))
        store.opaque = line if is_opaque else None
        if is_indexed:
            self.indexed_store(store, pure)
        elif len(targets) == 1 and OperatorTag.SELECTIVE in line.sym.tags:
            self.store_by_own_function(store, line, targets[0] if is_opaque else line.args[0])
        else:
            for copy in copies:
                value = self.lasting(copy.args[0], line)
                with self.storing(store, copy.args[1], line) as target:
                    prims.copy_(value, target)
        for copy in copies:
            self.write(copy, private, store)
        return True

    def indexed_store(self, store: Store, update: BoundSymbol) -> None:
        rest = tree_map(lambda arg: self.lasting(arg, update), update.args[1:])
        with self.trace.recording(like=update) as checks:
            require_valid_indexes(update.replace(args=(update.args[0], *rest)))
        current_builder().extend([check.marked(store) for check in checks])
        with self.storing(store, update.args[0], update) as target:
            prims.IN_PLACE_TWINS[update.sym](target, *rest)

    def store_by_own_function(self, store: Store, line: BoundSymbol, written: TensorProxy) -> None:
        call = tree_map(lambda arg: arg if arg is written else self.lasting(arg, line), (line.args, line.kwargs))
        with self.storing(store, written, line) as target:
            args, kwargs = tree_map(lambda arg: target if arg is written else arg, call)
            current_builder().record(record_in_place(line, [target], args, kwargs))

    def new_store(self, targets: Sequence[TensorProxy]) -> Store:
        store = Store(len(self.stores))
        for target in targets:
            memory = self.memories[target.storage]
            memory.stores.append(store)
            store.roots.append(memory.root)
            store.is_unseen &= not memory.read.meets(self.box(target))
        return store

    def lasting(self, value: Any, line: BoundSymbol) -> Any:
        """The present value of a store's operand, in memory that no store changes."""
        if not isinstance(value, TensorProxy):
            return value
        if value.storage not in self.outside:
            return self.value(value)
        with self.trace.recording(like=line) as lines:
            copy = clang.clone(self.value(value))
        for part in lines:
            self.emit(part)
        return copy

    @contextlib.contextmanager
    def storing(self, store: Store, view: TensorProxy, line: BoundSymbol) -> Iterator[TensorProxy]:
        """Collect the lines of a store. Gives the same view of the argument itself."""
        memory = self.memories[view.storage]
        chain = self.chain_to_root(view)
        with self.trace.recording(like=line) as lines:
            current_builder().grad_enabled, current_builder().marks = False, frozenset({store})
            target = memory.root
            if all(_is_invertible(step) for step, _ in chain):
                for step, _ in reversed(chain):
                    target = target if step.sym is prims.detach else step.sym(target, *step.args[1:], **step.kwargs)
            else:
                target = prims.as_strided(target, view.shape, view.strides, view.offset - target.offset)
            yield target
        self.stores.append((memory, lines))

    def write(self, line: BoundSymbol, private: set[Storage], store: Store | None = None) -> None:
        source, destination = line.args
        memory = self.memories[destination.storage]
        root = memory.root
        old = memory.values[memory.root.name]
        memory.is_counted |= not any(AutogradTag.UNCOUNTED in step.marks for step, _ in self.chain_to_root(destination))
        if any(known_equal(stride, 0) and not known_equal(size, 1) for size, stride in zip(root.shape, root.strides)):
            raise _NeedsOrder
        with self.trace.recording(like=line) as lines:
            source = self.value(source)
            new, detached = self.root_after(destination, source)
            is_shared = new.storage is source.storage and source.storage not in private
            if is_shared or not layout.same_layout(root.shape, new.strides, root.strides):
                new = prims.restride(new, root.strides)
            if detached and current_builder().grad_enabled and source.requires_grad:
                raise _NeedsOrder  # the detached alias gets a history of its own
            tracked = current_builder().grad_enabled and not detached
            if tracked and memory.has_hook:
                raise _NeedsOrder  # its gradient skips the hook on a view, and some results are views only in PyTorch
            if store is not None and not (tracked and (source.requires_grad or old.requires_grad)):
                current_builder().grad_enabled = False
                new = after_store(new, store.number, next(i for i, each in enumerate(store.roots) if each is root))
            if not tracked and old.requires_grad:
                current_builder().grad_enabled = True
                new = prims.with_history(new, old)
            elif old.requires_grad and (is_shared or not new.requires_grad):
                new = prims.overwriting(new, old)
        for part in lines:
            self.emit(part)
        memory.has_new_history |= tracked and (new.requires_grad or old.requires_grad)
        memory.values = {root.name: new}
        memory.last_write = line

    def chain_to_root(self, view: TensorProxy) -> list[tuple[BoundSymbol, TensorProxy]]:
        """Each primitive on the way from a view up to its root, with the base that it is applied to."""
        root = self.memories[view.storage].root
        chain = []
        base: Any = view
        while base is not root:
            step = self.steps[base.name]
            base = base_of(base, step)
            chain.append((step, base))
        return chain

    def root_after(self, view: TensorProxy, value: TensorProxy) -> tuple[TensorProxy, bool]:
        """The root's value once `view` holds `value`, and whether the way there passes a `detach`."""
        root = self.memories[view.storage].root
        chain = self.chain_to_root(view)
        detached = any(step.sym is prims.detach for step, _ in chain)
        if not all(_is_invertible(step) for step, _ in chain):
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
        stores = [(memory, line) for memory, lines in self.stores if not memory.is_overwritten for line in lines]
        for memory in changed:
            is_repeatable = all(store.is_unseen and store.overwrites for store in memory.stores)
            for store in memory.stores:
                store.is_repeatable = is_repeatable
                store.can_move &= not memory.is_overwritten and not memory.has_new_history
            with self.trace.recording(like=memory.last_write) as lines:
                current_builder().grad_enabled, current_builder().marks = False, frozenset()
                if memory.is_overwritten:
                    prims.copy_(memory.values[memory.root.name], memory.root)
            stores += [(memory, line) for line in lines]
        current_builder().extend(
            [line if memory.is_counted else line.marked(AutogradTag.UNCOUNTED) for memory, line in stores]
        )
        for memory in (memory for memory in changed if memory.has_new_history):
            assert memory.last_write is not None
            args = (memory.root, memory.values[memory.root.name])
            location = memory.last_write.location
            current_builder().record(
                BoundSymbol(prims.take_history, args, {}, None, (), location, frozenset({Tag.RESTORES_ALIASING}))
            )
        made = {
            m.root.name: m.root if storage in outside else m.values[m.root.name] for storage, m in self.memories.items()
        }
        final |= {result.name: self.tail_view(result, made) for result in results if result.storage in in_tail}
        return swap_proxies(swap_proxies(self.trace.output, final), self.remade)

    def tail_view(self, result: TensorProxy, made: dict[str, TensorProxy]) -> TensorProxy:
        for view in self.views_to_make(result, made):
            maker = self.makers[view.name]
            bases = {
                arg.name: self.tail_view(arg, made) if arg.storage is view.storage else self.value(arg)
                for arg in tensors_among(maker.flat_proxy_args)
            }
            line, views = rebase(maker, swap_proxies(bases, self.remade))
            # Its other results come from the same autograd node, so the caller gets those of this line too.
            others = [out for out in tensors_among(maker.flat_proxy_outs) if out.name not in views]
            self.remade.update((out.name, out.replace(name=self.trace.names.claim(out.name))) for out in others)
            self.emit(line.swap({out.name: self.remade[out.name] for out in others}).marked(Tag.RESTORES_ALIASING))
            made.update(
                (out.name, views[out.name])
                for out in tensors_among(maker.flat_proxy_outs)
                if out.storage is view.storage
            )
        return made.get(result.name, result)


def _covers(view: TensorProxy, root: TensorProxy) -> bool:
    return known_equal(view.numel(), root.numel())


def _is_idle(copy: BoundSymbol) -> bool:
    source, destination = copy.args
    places = ((*tensor.shape, *tensor.strides, tensor.offset) for tensor in (source, destination))
    return source.storage is destination.storage and not source.requires_grad and known_same_shape(*places)


def _is_invertible(step: BoundSymbol) -> bool:
    if step.sym is prims.broadcast_in_dim:
        return known_equal(step.output.numel(), step.args[0].numel())
    return step.sym in (prims.slice, prims.transpose, prims.reshape, prims.squeeze, prims.detach)
