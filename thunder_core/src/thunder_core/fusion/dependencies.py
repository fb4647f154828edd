"""Which lines of a trace must come before which, through values, memory and effects."""

from __future__ import annotations

import collections
from collections.abc import Sequence

import attrs

from thunder_core.ir.proxies import Storage
from thunder_core.ir.symbol import BoundSymbol, Tag, tensors_among

_IN_SEQUENCE = frozenset({Tag.BARRIER, Tag.COLLECTIVE, Tag.EFFECT})


@attrs.define
class Dependencies:
    """For each line, the indexes of earlier lines.

    `values` define what it reads. It overwrites what `readers` read, which one kernel can do in the right order.
    `finished` must have run to their end before it starts.
    """

    values: list[set[int]] = attrs.Factory(list)
    readers: list[set[int]] = attrs.Factory(list)
    finished: list[set[int]] = attrs.Factory(list)

    def of(self, index: int) -> set[int]:
        return self.values[index] | self.readers[index] | self.finished[index]


def dependencies(lines: Sequence[BoundSymbol]) -> Dependencies:
    """Find, for each line, the earlier lines that it must follow."""
    found = Dependencies()
    definitions: dict[str, int] = {}
    written = {tensor.storage for line in lines for tensor in line.written}
    last_write: dict[Storage, int] = {}
    reads: dict[Storage, list[int]] = collections.defaultdict(list)
    effects = _EffectOrder()
    for index, line in enumerate(lines):
        readers: set[int] = set()
        finished = effects.add(index, line)
        if written and not line.is_view:
            for storage in {tensor.storage for tensor in tensors_among(line.flat_proxy_args)} & written:
                finished.update([last_write[storage]] if storage in last_write else [])
                reads[storage].append(index)
            for tensor in line.written:
                readers.update(reads.pop(tensor.storage, ()))
                last_write[tensor.storage] = index
        found.values.append({definitions[arg.name] for arg in line.flat_proxy_args if arg.name in definitions})
        found.readers.append(readers - {index})
        found.finished.append(finished)
        definitions.update((out.name, index) for out in line.flat_proxy_outs)
    return found


class _EffectOrder:
    """Orders effects. Writes may pass each other, and so may lines that can raise, but not one of each kind."""

    def __init__(self) -> None:
        self.barrier: set[int] = set()
        self.previous: set[int] = set()
        self.current: set[int] = set()
        self.kind: object = None
        self.last_random: set[int] = set()

    def add(self, index: int, line: BoundSymbol) -> set[int]:
        earlier = set(self.barrier)
        if Tag.RANDOM in line.tags:  # the same seed must give the same numbers, whichever executors run
            earlier |= self.last_random
            self.last_random = {index}
        if line.has_effect:
            kind: object = line.tags & {Tag.WRITE, Tag.MAY_RAISE}
            if line.sym.is_prim and line.written and all(tensor.device.type == "cuda" for tensor in line.written):
                kind = {Tag.WRITE}  # a bad index is an assertion there, after which nothing can be read
            if not _IN_SEQUENCE.isdisjoint(line.tags) or kind == {Tag.WRITE, Tag.MAY_RAISE}:
                kind = index
            if kind != self.kind:
                self.kind, self.previous, self.current = kind, self.current, set()
            self.current.add(index)
            earlier |= self.previous
        if Tag.BARRIER in line.tags:
            self.barrier = {index}
        return earlier
