"""Executors claim the lines of a trace and say how to run them."""

from __future__ import annotations

import contextlib
import enum
from collections.abc import Callable, Iterable, Sequence
from typing import TYPE_CHECKING, Any

import attrs

from thunder_core.errors import CannotSave
from thunder_core.executors.symbol_ids import implemented_id
from thunder_core.ir.symbol import BoundSymbol, Symbol
from thunder_core.plugins import may_be_loading, registry

if TYPE_CHECKING:
    from thunder_core.executors.kernels import FusionSpec
    from thunder_core.fusion.partition import Region

__all__ = [
    "Implementation", "TimedFusion", "TimedPart",
]  # fmt: skip


@attrs.frozen
class Decline:
    """An executor's refusal of a line, with the reason that `thunder.explain` shows. It is false."""

    reason: str

    def __bool__(self) -> bool:
        return False


@attrs.frozen
class Implementation:
    """How an executor runs one symbol: the arguments of `register_implementation`."""

    op: Symbol | None = None
    checker: Callable[..., bool | Decline] | None = None
    execution_transform: Callable[..., Any] | None = None
    grad_transform: Callable[..., Any] | None = None

    def accepts(self, line: BoundSymbol) -> bool | Decline:
        verdict = True if self.checker is None else self.checker(*line.args, **line.kwargs)
        return verdict if verdict or isinstance(verdict, Decline) else Decline("its checker returned False")


class Executor:
    """Claims lines of a trace, and says how to run them.

    Higher priorities claim first. With `default=False` an executor stays off until it is enabled.
    """

    is_capturable = True  # whether its lines only launch work on their device, so that a graph could record them

    def __init__(
        self, name: str, version: Any = None, *, priority: int = 600, default: bool = True, always: bool = False
    ) -> None:
        self.name = name
        self.version = version
        self.priority = priority
        self.default = default
        self.always = always
        self.implementations: dict[Any, Implementation] = {}
        self.replacements: dict[Callable[..., Any], Symbol] = {}

    def unavailable(self) -> str | None:
        """Why this executor cannot run on this machine, and the remedy."""
        return None

    def register_implementation(
        self,
        symbol: Symbol | str,
        op: Symbol | None = None,
        *,
        checker: Callable[..., bool | Decline] | None = None,
        execution_transform: Callable[..., Any] | None = None,
        grad_transform: Callable[..., Any] | None = None,
    ) -> None:
        """Run `symbol` as `op`, or as what `execution_transform` records, wherever `checker` agrees."""
        id = symbol.id if isinstance(symbol, Symbol) else symbol
        if not isinstance(symbol, Symbol) and not may_be_loading():
            implemented_id(self, symbol)
        self.implementations[id] = Implementation(op, checker, execution_transform, grad_transform)

    def implementation(self, line: BoundSymbol) -> Implementation | None:
        """How it would run a line, if it knows the line's symbol."""
        return self.implementations.get(line.sym.id)

    def cache_key(self) -> Any:
        """What its claims depend on besides the trace, the options and its plugin's source, as data for JSON."""
        functions = [attrs.astuple(each, recurse=False) for each in self.implementations.values()]
        functions += [(function,) for function in self.replacements]
        for function in (part.python_impl if isinstance(part, Symbol) else part for some in functions for part in some):
            if not registry().is_packaged(function) and function is not None:
                raise CannotSave(f"the executor {self.name} has been given {function!r}, which is of no plugin")
        return [str(self.version), sorted(map(str, self.implementations)), len(self.replacements)]

    def without_pools(self) -> contextlib.AbstractContextManager[None]:
        """A block in which it gets each result from PyTorch's allocator, so that a profile sees when that is freed."""
        return contextlib.nullcontext()

    def __repr__(self) -> str:
        return f"<executor {self.name}>"


class OperatorExecutor(Executor):
    """An executor that runs single lines with functions of its own."""

    def register_operator(
        self,
        name: str,
        *,
        meta: Callable[..., Any] | None = None,
        like: Symbol | Callable[..., Any] | str | None = None,
        fn: Callable[..., Any] | None = None,
        module: Any = None,
        tags: Iterable[Any] | None = None,
        replaces: Callable[..., Any] | None = None,
    ) -> Symbol:
        """A symbol that runs `fn`, or `module.name`. Its result is described by `meta`, or is that of `like`."""
        if (meta is None) == (like is None):
            raise TypeError(f"The operator {name} needs exactly one of meta= and like=")
        if fn is None and module is None:
            raise TypeError(f"The operator {name} needs fn= or module=")

        def meta_of_like(*args: Any, **kwargs: Any) -> Any:
            model: Any = registry().symbol(like) if isinstance(like, str) else like
            return model(*args, **kwargs)

        symbol = Symbol(
            name,
            meta or meta_of_like,
            f"{self.name}.{name}",
            tags=frozenset(tags or ()),
            executor=self,
            module=getattr(module, "__name__", module),
            python_impl=fn or getattr(module, name),
        )
        if replaces is not None:
            self.replacements[replaces] = symbol
        return symbol


@attrs.frozen(eq=False)
class Fusion:
    """What a fused line was compiled from: its region, and the spec of its kernels if its executor has one."""

    region: Region
    spec: FusionSpec | None = None


class FUEL_LEVEL(enum.Enum):
    """The fuel of a fusion executor that has no limit on its fusions."""

    UNLIMITED = enum.auto()


@attrs.frozen
class TimedPart:
    """What one step of a fusion, such as a loop or a matmul, took in one call."""

    primitives: Sequence[int]  # their positions in the region
    seconds: float
    bytes: int
    flops: int  # of its matmuls
    temporary_bytes: int = 0  # that the fusion holds meanwhile, and that PyTorch's allocator knows nothing of


TimedFusion = Callable[..., tuple[Any, Iterable[TimedPart]]]
"""Takes a region's inputs, and gives its outputs and the parts of that call, if it can tell them apart.

The parts are read before the next call, and after the clock has stopped.
So a generator keeps the cost of making them out of the profile.
"""


class FusionExecutor(Executor):
    """An executor that compiles regions of primitives. The core finds the regions."""

    device_type: str | None = None  # the only kind of device that it compiles for
    _fuel: int | FUEL_LEVEL = FUEL_LEVEL.UNLIMITED

    def can_fuse(self, line: BoundSymbol) -> bool | Decline:
        """Whether a primitive may be part of a region. By default, those with a registered implementation may."""
        implementation = self.implementation(line)
        return False if implementation is None else implementation.accepts(line)

    def compile_region(self, region: Region) -> Callable[..., Any] | Decline:
        """A function from the region's inputs to a tuple of its outputs."""
        raise NotImplementedError

    def start_region(self, region: Region) -> Callable[[], Callable[..., Any]] | Decline:
        """Begin to compile a region, and return what finishes that. A trace's regions all start before any finishes."""
        compiled = self.compile_region(region)
        return compiled if isinstance(compiled, Decline) else lambda: compiled

    def timed(self, region: Region) -> TimedFusion | None:
        """The region's fusion with a clock on each of its steps, for a profile. Without one it is timed whole."""
        return None

    def spec_of(self, compiled: Callable[..., Any]) -> FusionSpec | None:
        """The data from which one of its compiled regions can be made again, if there is such data."""
        return None

    def target(self) -> str:
        """What its specs hold for, such as the processor. A saved spec for another target is not used."""
        return ""

    def restore(self, region: Region, spec: FusionSpec | None) -> Callable[..., Any] | Decline:
        """Compile a region of a saved program. `spec` is what `spec_of` gave, if that is for this target."""
        return self.compile_region(region)

    def cache_key(self) -> Any:
        if self._fuel is not FUEL_LEVEL.UNLIMITED:
            raise CannotSave(f"the fuel of the executor {self.name} is limited")
        return super().cache_key()

    def fuses_shape_only(self) -> bool:
        """Whether to be offered regions that only move elements."""
        return False

    def set_fuel(self, fuel: int | FUEL_LEVEL) -> None:
        """Limit the number of fusions from now on, to find the first bad one."""
        if fuel is not FUEL_LEVEL.UNLIMITED and (not isinstance(fuel, int) or fuel < 0):
            raise ValueError(f"Fuel is a count or FUEL_LEVEL.UNLIMITED, not {fuel!r}")
        self._fuel = fuel

    def has_fuel(self, amount: int = 1) -> bool:
        """Whether it may make this many more fusions."""
        return not isinstance(self._fuel, int) or self._fuel >= amount

    def get_fuel(self, amount: int = 1) -> bool:
        """Take `amount` of fuel, if there is that much."""
        if not self.has_fuel(amount):
            return False
        if isinstance(self._fuel, int):
            self._fuel -= amount
        return True
