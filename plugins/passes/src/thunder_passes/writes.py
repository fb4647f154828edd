"""Records each write as a new value of its root, and a write to an argument also as a store at the end."""

from __future__ import annotations

import collections
import contextlib
from collections.abc import Iterator, Sequence
from typing import Any

from thunder_core import (
    BoundSymbol,
    Storage,
    Tag,
    TensorProxy,
    Trace,
    current_builder,
    names_in,
    proxies_in,
    swap_proxies,
    tensors_among,
)
from thunder_core.ir import layout
from thunder_core.ir.sizes import known_equal, known_same_shape
from thunder_core.pytree import tree_leaves, tree_map
from thunder_passes.aliases import Aliases, Memory, NoPureForm, is_invertible
from thunder_passes.stores import Store, accumulates, after_store, record_in_place, require_valid_indexes
from thunder_passes.views import storages_in
from thunder_prims import clang, prims
from thunder_prims.tags import AutogradTag, OperatorTag


class WriteRemover:
    """Records the pure form of a trace into the current builder. It raises `NoPureForm` if there is none."""

    def __init__(self, trace: Trace, written: set[Storage], shared: set[Storage]) -> None:
        self.trace = trace
        self.shared = shared
        self.aliases = Aliases(trace, written, shared)
        self.stores: list[tuple[Memory, list[BoundSymbol]]] = []

    def run(self) -> Any:
        """Record all the lines, and give the new output."""
        arguments = tensors_among(tree_leaves(self.trace.args))
        for argument in arguments:
            self.aliases.note_root(argument)
        for line in self.trace.body:
            if Tag.RESTORES_ALIASING in line.marks:
                continue
            inner = storages_in([leaf.flat_proxy_outs for leaf in line.leaves()]) if Tag.WRITE in line.tags else set()
            self.visit(line, private=inner - storages_in(line.flat_proxy_args + line.flat_proxy_outs))
        output = self.finish(arguments)
        current_builder().extend([line for line in self.trace.body if Tag.RESTORES_ALIASING in line.marks])
        return output

    def visit(self, line: BoundSymbol, private: set[Storage]) -> None:
        """Record one line's pure form. `private` is the memory that only the inside of that line uses."""
        if line.sym is prims.copy_:
            self.plain_write(line, private)
            return
        if Tag.WRITE in line.tags:
            if not line.subsymbols:
                raise NoPureForm
            if not self.selective_write(line, private):
                for part in line.subsymbols:
                    self.visit(part, private)
            return
        if (
            AutogradTag.HOOK in line.tags
            and line.args[0].storage in self.shared
            and line.args[0].name in self.aliases.steps
        ):
            raise NoPureForm  # the tail would make the view again, without its hook
        if AutogradTag.HOOK in line.tags and line.args[0].storage in self.aliases.memories:
            self.aliases.memories[line.args[0].storage].has_hook = True
        self.aliases.visit_pure(line)
        self.aliases.note_reads(line)

    def plain_write(self, line: BoundSymbol, private: set[Storage]) -> None:
        """Handle a `copy_`."""
        source, destination = line.args
        memory = self.aliases.memories[destination.storage]
        if destination.storage not in self.aliases.outside:
            self.write(line, private)
        elif memory.stores and _is_idle(line):
            memory.stores[-1].idle_writes += 1
        elif _covers(destination, memory.root):
            memory.is_overwritten = True
            self.write(line, private)
        else:
            self.aliases.note_reads(line, besides=[destination])
            store = self.new_store([destination])
            value = self.stable_operand(source, line)
            with self.recording_store(store, destination, line) as target:
                prims.copy_(value, target)
            self.write(line, private, store)

    def selective_write(self, line: BoundSymbol, private: set[Storage]) -> bool:
        """Handle a line that writes to arguments by index, by mask or in an opaque way, and say if it was one."""
        leaves = list(line.leaves())
        copies = [leaf for leaf in leaves if leaf.sym is prims.copy_]
        targets = [copy.args[1] for copy in copies]
        if not copies or leaves[-len(copies) :] != copies or not storages_in(targets) <= self.aliases.outside:
            return False
        pure = next((leaf for leaf in leaves if copies[0].args[0].name in names_in(leaf.flat_proxy_outs)), None)
        if pure is None or not names_in(targets) <= names_in(pure.flat_proxy_args) or pure.is_view:
            return False
        is_indexed = pure.sym in prims.IN_PLACE_FORMS and len(copies) == 1 and pure.args[0] is targets[0]
        is_opaque = Tag.OPAQUE in pure.tags and len(leaves) == len(copies) + 1 and line.sym.python_impl is not None
        is_opaque = is_opaque and names_in(line.flat_proxy_args) == names_in(pure.flat_proxy_args)
        if not (is_indexed or is_opaque or OperatorTag.SELECTIVE in line.sym.tags):
            return False
        for leaf in leaves[: -len(copies)]:
            self.aliases.visit_pure(leaf)
            self.aliases.note_reads(leaf, besides=targets if leaf is pure else ())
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
                value = self.stable_operand(copy.args[0], line)
                with self.recording_store(store, copy.args[1], line) as target:
                    prims.copy_(value, target)
        for copy in copies:
            self.write(copy, private, store)
        return True

    def indexed_store(self, store: Store, update: BoundSymbol) -> None:
        """Check an update's indexes now, and store by the update's in-place form."""
        rest = tree_map(lambda arg: self.stable_operand(arg, update), update.args[1:])
        with self.trace.recording(like=update) as checks:
            require_valid_indexes(update.replace(args=(update.args[0], *rest)))
        current_builder().extend([check.marked(store) for check in checks])
        with self.recording_store(store, update.args[0], update) as target:
            prims.IN_PLACE_FORMS[update.sym](target, *rest)

    def store_by_own_function(self, store: Store, line: BoundSymbol, written: TensorProxy) -> None:
        """Store by calling the function that the program called."""
        call = tree_map(lambda arg: arg if arg is written else self.stable_operand(arg, line), (line.args, line.kwargs))
        with self.recording_store(store, written, line) as target:
            args, kwargs = tree_map(lambda arg: target if arg is written else arg, call)
            current_builder().record(record_in_place(line, [target], args, kwargs))

    def new_store(self, targets: Sequence[TensorProxy]) -> Store:
        """Start a store to these views of arguments."""
        store = Store(len(self.stores))
        for target in targets:
            memory = self.aliases.memories[target.storage]
            memory.stores.append(store)
            store.roots.append(memory.root)
            store.is_unseen &= not memory.read.meets(self.aliases.box(target))
        return store

    def stable_operand(self, value: Any, line: BoundSymbol) -> Any:
        """The present value of a store's operand, in memory that no store changes."""
        if not isinstance(value, TensorProxy):
            return value
        if value.storage not in self.aliases.outside:
            return self.aliases.value(value)
        with self.trace.recording(like=line) as lines:
            copy = clang.clone(self.aliases.value(value))
        for part in lines:
            self.aliases.emit(part)
        return copy

    @contextlib.contextmanager
    def recording_store(self, store: Store, view: TensorProxy, line: BoundSymbol) -> Iterator[TensorProxy]:
        """Collect the lines of a store. Gives the same view of the argument itself."""
        memory = self.aliases.memories[view.storage]
        chain = self.aliases.chain_to_root(view)
        with self.trace.recording(like=line) as lines:
            current_builder().grad_enabled = False
            current_builder().marks = frozenset({store})
            target = memory.root
            if all(is_invertible(step) for step, _ in chain):
                for step, _ in reversed(chain):
                    target = target if step.sym is prims.detach else step.sym(target, *step.args[1:], **step.kwargs)
            else:
                target = prims.as_strided(target, view.shape, view.strides, view.offset - target.offset)
            yield target
        self.stores.append((memory, lines))

    def write(self, line: BoundSymbol, private: set[Storage], store: Store | None = None) -> None:
        """Record the root's value after a `copy_`, and forget the views of its old value."""
        source, destination = line.args
        memory = self.aliases.memories[destination.storage]
        root = memory.root
        old = memory.values[memory.root.name]
        memory.is_counted |= not any(
            AutogradTag.UNCOUNTED in step.marks for step, _ in self.aliases.chain_to_root(destination)
        )
        if any(known_equal(stride, 0) and not known_equal(size, 1) for size, stride in zip(root.shape, root.strides)):
            raise NoPureForm
        with self.trace.recording(like=line) as lines:
            source = self.aliases.value(source)
            new, detached = self.aliases.root_after(destination, source)
            is_shared = new.storage is source.storage and source.storage not in private
            if is_shared or not layout.same_layout(root.shape, new.strides, root.strides):
                new = prims.restride(new, root.strides)
            if detached and current_builder().grad_enabled and source.requires_grad:
                raise NoPureForm  # the detached alias gets a history of its own
            tracked = current_builder().grad_enabled and not detached
            if tracked and memory.has_hook:
                raise NoPureForm  # its gradient skips the hook on a view, and some results are views only in PyTorch
            if store is not None and not (tracked and (source.requires_grad or old.requires_grad)):
                current_builder().grad_enabled = False
                new = after_store(new, store.number, next(i for i, each in enumerate(store.roots) if each is root))
            if not tracked and old.requires_grad:
                current_builder().grad_enabled = True
                new = prims.with_history(new, old)
            elif old.requires_grad and (is_shared or not new.requires_grad):
                new = prims.overwriting(new, old)
        for part in lines:
            self.aliases.emit(part)
        memory.has_new_history |= tracked and (new.requires_grad or old.requires_grad)
        memory.values = {root.name: new}
        memory.last_write = line

    def finish(self, arguments: list[TensorProxy]) -> Any:
        """Store to the arguments and make the results. The tail comes last, because autograd itself tracks it."""
        outside = storages_in(arguments)
        results = tensors_among(proxies_in(self.trace.output))
        counts = collections.Counter(result.storage for result in results)
        in_tail = outside | {storage for storage, count in counts.items() if count > 1}
        final = {result.name: self.aliases.value(result) for result in results if result.storage not in in_tail}
        changed = [
            memory for storage, memory in self.aliases.memories.items() if storage in outside and memory.last_write
        ]
        stores = [(memory, line) for memory, lines in self.stores if not memory.is_overwritten for line in lines]
        for memory in changed:
            is_repeatable = all(store.is_unseen and store.overwrites for store in memory.stores)
            for store in memory.stores:
                store.is_repeatable = is_repeatable
                store.can_move &= not memory.is_overwritten and not memory.has_new_history
            with self.trace.recording(like=memory.last_write) as lines:
                current_builder().grad_enabled = False
                current_builder().marks = frozenset()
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
            m.root.name: m.root if storage in outside else m.values[m.root.name]
            for storage, m in self.aliases.memories.items()
        }
        final |= {result.name: self.aliases.tail_view(result, made) for result in results if result.storage in in_tail}
        return swap_proxies(swap_proxies(self.trace.output, final), self.aliases.remade)


def _covers(view: TensorProxy, root: TensorProxy) -> bool:
    return known_equal(view.numel(), root.numel())


def _is_idle(copy: BoundSymbol) -> bool:
    """Whether a `copy_` writes a view to itself."""
    source, destination = copy.args
    places = ((*tensor.shape, *tensor.strides, tensor.offset) for tensor in (source, destination))
    return source.storage is destination.storage and not source.requires_grad and known_same_shape(*places)
