"""Follows each view to its root, and makes it again from the root's present value after a write."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import attrs

from thunder_core import (
    BoundSymbol,
    Storage,
    Tag,
    TensorProxy,
    Trace,
    current_builder,
    swap_proxies,
    tensors_among,
)
from thunder_core.ir.sizes import known_equal
from thunder_core.ir.symbol import propagate_requires_grad
from thunder_passes.boxes import Box, BoxUnion, box_of
from thunder_passes.shortcuts import Shortcuts
from thunder_passes.stores import Store
from thunder_passes.views import base_of, rebase, storages_in
from thunder_prims import clang, prims


class NoPureForm(Exception):
    """Raised for a write that no pure code can stand for."""


@attrs.define
class Memory:
    """One storage: its root, the root's present value, and the views of that value made so far."""

    root: TensorProxy
    values: dict[str, TensorProxy]
    last_write: BoundSymbol | None = None
    has_new_history: bool = False
    has_hook: bool = False  # the program has put one on the root or on a view
    # Only for an argument:
    read: BoxUnion = attrs.Factory(BoxUnion)
    stores: list[Store] = attrs.Factory(list)
    is_counted: bool = False  # some write does not go through `.data`
    is_overwritten: bool = False  # some write covers all of it, so one store of its last value will do


class Aliases:
    """The storages that are written or shared, and the views of each, as of the line that is being visited."""

    def __init__(self, trace: Trace, written: set[Storage], shared: set[Storage]) -> None:
        self.trace = trace
        self.written = written
        self.tracked = written | shared
        self.outside = written & storages_in(trace.args)  # the arguments' memory that is written
        self.memories: dict[Storage, Memory] = {}
        self.makers: dict[str, BoundSymbol] = {}  # for each view, the line that makes it
        self.steps: dict[str, BoundSymbol] = {}  # and the primitive in that line
        self.remade: dict[str, TensorProxy] = {}  # the results that a line of the tail gives again
        self.shortcuts = Shortcuts()
        self.boxes: dict[str, Box] = {}

    def note_root(self, tensor: TensorProxy) -> None:
        """Start to follow a tensor that is the first to have its storage."""
        if tensor.storage in self.tracked:
            if tensor.storage in self.memories:
                raise NoPureForm
            self.memories[tensor.storage] = Memory(tensor, {tensor.name: tensor})
            if tensor.storage in self.written:
                self.shortcuts.start_at(tensor)

    def emit(self, line: BoundSymbol) -> None:
        """Record a line of the pure trace."""
        if self.written:  # a write may have given an argument a history
            propagate_requires_grad(line)
        current_builder().record(line)

    def note_reads(self, line: BoundSymbol, besides: Sequence[TensorProxy] = ()) -> None:
        """Note which elements of the arguments a line reads, other than through `besides`."""
        if not self.outside:
            return
        for leaf in line.leaves():
            for arg in tensors_among(leaf.flat_proxy_args):
                if arg.storage in self.outside and not leaf.is_view and not any(arg is own for own in besides):
                    self.memories[arg.storage].read.add(self.box(arg))

    def box(self, view: TensorProxy) -> Box:
        """A box around the elements of its root that a view has."""
        if view.name not in self.boxes:
            steps = [step for step, _ in reversed(self.chain_to_root(view))]
            self.boxes[view.name] = box_of(self.memories[view.storage].root, steps)
        return self.boxes[view.name]

    def visit_pure(self, line: BoundSymbol) -> None:
        """Record a line that writes nothing, and note the views and the roots that it makes."""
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
            if is_step and is_invertible(leaf) and (shortcut := self.shortcuts.shortcut(leaf)) is not None:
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
        """The present value of a tensor. A view is made again if its root has been written to."""
        memory = self.memories.get(tensor.storage)
        if memory is None:
            return tensor
        if tensor.name not in memory.values:
            if memory.last_write is None:  # a view inside a composite line, whose name is taken there
                return self.copy_of_view(tensor, self.makers[tensor.name])
            for view in self.views_to_make(tensor, memory.values):
                if Tag.LEAF in self.makers[view.name].tags:
                    raise NoPureForm
                self.replay(self.makers[view.name])
        return memory.values[tensor.name]

    def views_to_make(self, view: Any, made: dict[str, TensorProxy]) -> list[TensorProxy]:
        """The views from the nearest base that is `made` down to `view`. The chain may be too long for recursion."""
        chain = []
        while view.name not in made and view.name in self.makers:
            chain.append(view)
            view = base_of(view, self.makers[view.name])
        return chain[::-1]

    def copy_of_view(self, tensor: TensorProxy, maker: BoundSymbol) -> TensorProxy:
        """Make a view again, under a new name."""
        new, views = rebase(maker, {arg.name: self.value(arg) for arg in tensors_among(maker.flat_proxy_args)})
        self.emit(new)
        return views[tensor.name]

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
        if not all(is_invertible(step) for step, _ in chain):
            is_plain = all(len(step.flat_proxy_args) == 1 or step.sym.module == "prims" for step, _ in chain)
            if (
                not is_plain
                or view.dtype != root.dtype
                or root.dtype.is_complex
                or any(Tag.LEAF in step.tags for step, _ in chain)
            ):
                raise NoPureForm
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

    def tail_view(self, result: TensorProxy, made: dict[str, TensorProxy]) -> TensorProxy:
        """Make a result in the tail, as a view of its root's last value."""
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


def is_invertible(step: BoundSymbol) -> bool:
    """Whether the base's new value can be computed from a new value of this view, without `as_strided`."""
    if step.sym is prims.broadcast_in_dim:
        return known_equal(step.output.numel(), step.args[0].numel())
    return step.sym in (prims.slice, prims.transpose, prims.reshape, prims.squeeze, prims.detach)
