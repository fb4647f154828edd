"""Vector loads and stores at any stride. They touch no element outside the range of their active lanes."""

from __future__ import annotations

from typing import NamedTuple

from thunder_cpu.llvm.builder import Value, bits_of, concatenated

CACHE_LINE = 64
MAX_SHUFFLED_STRIDE = 4  # up to here, loading the gaps too and shuffling them out beats loading lane by lane


class Lanes(NamedTuple):
    """A vector of `width` lanes, of which the first `active` count.

    The others repeat the last of those, so that they compute nothing that could raise.
    """

    width: int
    active: int | Value

    def numbers(self, like: Value) -> Value:
        """0, 1, 2 and so on, up to the last active lane."""
        if isinstance(self.active, int):
            return like.function.constants(self.picks())
        return like.function.constants(range(self.width)).intrinsic("smin", self.active - 1)

    def picks(self) -> list[int]:
        """For each lane, the active lane whose element it holds."""
        assert isinstance(self.active, int)
        return [min(lane, self.active - 1) for lane in range(self.width)]

    def mask(self) -> Value:
        """Which lanes are active, where their count is known only at run time."""
        assert isinstance(self.active, Value)
        return self.active.function.constants(range(self.width), "i32") < self.active.convert("trunc", "i32")


SCALAR = Lanes(1, 1)


def load(pointer: Value, type: str, stride: int | Value, lanes: Lanes) -> Value:
    """Load a vector whose elements are `stride` apart."""
    if isinstance(stride, int) and isinstance(lanes.active, int) and abs(stride) <= MAX_SHUFFLED_STRIDE:
        reach = stride * (lanes.active - 1)
        block = pointer.offset(min(reach, 0), type).load(type, abs(reach) + 1)
        return block.shuffle([stride * lane - min(reach, 0) for lane in lanes.picks()])
    if isinstance(lanes.active, Value) and isinstance(stride, int) and stride == 1:
        others = pointer.offset(lanes.active - 1, type).load(type).spread(lanes.width)
        arguments = [pointer, pointer.function.constant(bits_of(type) // 8, "i32"), lanes.mask(), others]
        return pointer.function.call(f"llvm.masked.load.{others.suffix}.p0", arguments, type, lanes.width)
    return pointer.function.vector([address.load(type) for address in _addresses(pointer, type, stride, lanes)])


def gather(pointer: Value, type: str, offsets: Value) -> Value:
    """Load a vector from a vector of offsets."""
    return pointer.function.vector([pointer.offset(offsets.lane(n), type).load(type) for n in range(offsets.lanes)])


def store(pointer: Value, value: Value, stride: int | Value, lanes: Lanes) -> None:
    """Store the active lanes of a vector, `stride` apart."""
    value = value.spread(lanes.width)
    is_dense = isinstance(stride, int) and stride == 1
    if isinstance(lanes.active, int) and (is_dense or lanes.active == 1):
        pointer.store(value.shuffle(range(lanes.active)))
    elif is_dense:
        arguments = [value, pointer, pointer.function.constant(bits_of(value.type) // 8, "i32"), lanes.mask()]
        pointer.function.call(f"llvm.masked.store.{value.suffix}.p0", arguments, "void")
    else:
        # Last to first, so that where idle lanes share the last active one's address, its value stays.
        addresses = _addresses(pointer, value.type, stride, lanes)
        for lane in reversed(range(lanes.active if isinstance(lanes.active, int) else lanes.width)):
            addresses[lane].store(value.lane(lane))


def store_past_cache(pointer: Value, value: Value) -> None:
    """Write whole, aligned cache lines without reading them first. Another thread sees them only after a fence."""
    pointer.function.write(f"store {value}, {pointer}, align {CACHE_LINE}, !nontemporal !{{i32 1}}")


def store_interleaved(pointer: Value, values: list[Value], lanes: Lanes) -> None:
    """Store lane 0 of every value, then lane 1 of every value, and so on."""
    assert isinstance(lanes.active, int)
    together = concatenated([value.spread(lanes.width) for value in values])
    pointer.store(
        together.shuffle([n * lanes.width + lane for lane in range(lanes.active) for n in range(len(values))])
    )


def prefetch(pointer: Value, size: int, is_near: bool = True) -> None:
    """Ask for `size` bytes, for the first or the second level of cache. An address outside every tensor is harmless."""
    for_reading, locality, is_data = (pointer.function.constant(n, "i32") for n in (0, 3 if is_near else 2, 1))
    for offset in range(0, size, CACHE_LINE):
        pointer.function.call("llvm.prefetch.p0", [pointer.offset(offset), for_reading, locality, is_data], "void")


def _addresses(pointer: Value, type: str, stride: int | Value, lanes: Lanes) -> list[Value]:
    if isinstance(lanes.active, int):
        return [pointer.offset(stride * lane, type) for lane in lanes.picks()]
    return [pointer.offset((lanes.active - 1).intrinsic("smin", lane) * stride, type) for lane in range(lanes.width)]
