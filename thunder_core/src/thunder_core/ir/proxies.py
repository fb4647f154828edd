"""Proxies: the variables of a trace. Passes tell them apart by name, because `==` on one records a comparison."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

import torch

from thunder_core.ir import layout
from thunder_core.ir.context import active_builder, current_builder
from thunder_core.ir.sizes import Int, Size, example
from thunder_core.plugins import registry

__all__ = [
    "BoolProxy", "ComplexProxy", "dtype_name",
    "number_proxy", "proxy_like", "pytype", "size_in_bytes",
]  # fmt: skip

if TYPE_CHECKING:

    def _any_operator(self: Any, *others: Any) -> Any: ...


class Proxy:
    """A variable of a trace. It takes a name that is unique in its program."""

    __slots__ = ("name",)
    prefix = "obj"
    python_type: type = object  # what it stands for at run time

    def __init__(self, name: str | None = None) -> None:
        builder = active_builder.get()
        if builder is None:
            self.name = name or self.prefix
        else:
            names = builder.trace.names
            self.name = names.claim(name) if name else names.fresh(self.prefix)

    def describe(self) -> str:
        """The type, as comments in a trace show it."""
        return pytype(self).__name__

    def __repr__(self) -> str:
        return f"<{self.name}: {self.describe()}>"


class AnyProxy(Proxy):
    """A variable for an object that a trace only passes on."""

    __slots__ = ("value",)

    def __init__(self, value: Any = None, *, name: str | None = None) -> None:
        super().__init__(name)
        self.value = value


class NumberProxy(Proxy):
    """A Python number known only at run time. `value` is the example that it had while tracing."""

    __slots__ = ("value",)
    python_type: type = float

    def __init__(self, name: str | None = None, value: Any = None) -> None:
        super().__init__(name)
        self.value = value

    def specialize(self) -> Any:
        """The example, with a check that every call has the same value."""
        current_builder().check(self, self.value)
        return self.value

    def __bool__(self) -> bool:
        truth = self if self.python_type is bool else current_builder().compute_number("truth", self)
        return bool(truth.specialize())

    def __int__(self) -> int:
        return int(current_builder().compute_number("int", self))

    def __float__(self) -> float:
        return float(self.specialize())

    def __complex__(self) -> complex:
        return complex(self.specialize())

    def __hash__(self) -> int:
        return hash(self.specialize())

    if TYPE_CHECKING:  # set in a loop below
        __add__ = __radd__ = __sub__ = __rsub__ = __mul__ = __rmul__ = __truediv__ = __rtruediv__ = _any_operator
        __floordiv__ = __mod__ = __pow__ = __rpow__ = __neg__ = __lt__ = __le__ = __gt__ = __ge__ = _any_operator


class IntegerProxy(NumberProxy):
    """An `int` that is known only at run time. Symbolic sizes are made of these.

    `minimum` is a bound that the prologue or the defining line guarantees.
    """

    __slots__ = ("minimum",)
    prefix = "s"
    python_type = int

    def __init__(self, name: str | None = None, value: Any = None, *, minimum: int | None = None) -> None:
        super().__init__(name, value)
        self.minimum = minimum

    def as_size(self) -> Size:
        return Size.of(self)

    def __index__(self) -> int:
        return self.as_size().__index__()


class BoolProxy(NumberProxy):
    """A `bool` that is known only at run time."""

    __slots__ = ()
    prefix = "b"
    python_type = bool


class FloatProxy(NumberProxy):
    """A `float` that is known only at run time."""

    __slots__ = ()
    prefix = "f"


class ComplexProxy(NumberProxy):
    """A `complex` that is known only at run time."""

    __slots__ = ()
    prefix = "c"
    python_type = complex


def number_proxy(value: Any, name: str | None = None) -> NumberProxy:
    """A new proxy for a number like `value`."""
    kinds: dict[type, type[NumberProxy]] = {bool: BoolProxy, int: IntegerProxy, float: FloatProxy}
    return kinds.get(type(value), ComplexProxy)(name, value)


def _number_operator(name: str, reflected: bool = False) -> Callable[..., Any]:
    def method(self: NumberProxy, *others: Any) -> Any:
        if not all(isinstance(other, (int, float, complex, Size, NumberProxy)) for other in others):
            return NotImplemented
        if isinstance(self, IntegerProxy) and not any(isinstance(other, (complex, NumberProxy)) for other in others):
            return getattr(self.as_size(), f"__r{name}__" if reflected else f"__{name}__")(*others)
        return current_builder().compute_number(name, *((*others, self) if reflected else (self, *others)))

    return method


_ARITHMETIC = ("add", "sub", "mul", "truediv", "floordiv", "mod", "pow")
_COMPARISONS = ("eq", "ne", "lt", "le", "gt", "ge")

for _name in (*_ARITHMETIC, *_COMPARISONS, "neg", "pos", "abs"):
    setattr(NumberProxy, f"__{_name}__", _number_operator(_name))
for _name in _ARITHMETIC:
    setattr(NumberProxy, f"__r{_name}__", _number_operator(_name, reflected=True))


class Storage:
    """The identity of a tensor's memory. Views share their base's."""

    __slots__ = ()


class TensorProxy(Proxy):
    """A variable for a tensor, with its metadata. Its methods and operators are those of the current language.

    `offset` counts elements from the start of the tensor that first had this `storage`.
    """

    __slots__ = ("device", "dtype", "offset", "requires_grad", "shape", "storage", "strides")
    prefix = "t"
    python_type = torch.Tensor

    def __init__(
        self,
        name: str | None = None,
        *,
        like: TensorProxy | None = None,
        shape: Sequence[Int] | None = None,
        dtype: torch.dtype | None = None,
        device: torch.device | str | None = None,
        requires_grad: bool | None = None,
        strides: Sequence[Int] | None = None,
        storage: Storage | None = None,
        offset: Int = 0,
    ) -> None:
        super().__init__(name)
        if like is not None:
            if shape is None and strides is None:
                strides = layout.preserved_strides(like.shape, like.strides)
            shape = like.shape if shape is None else shape
            dtype = dtype or like.dtype
            device = device or like.device
        if shape is None or dtype is None or device is None:
            raise TypeError("TensorProxy needs like=, or all of shape=, dtype= and device=")
        self.shape: tuple[Int, ...] = tuple(shape)
        self.strides: tuple[Int, ...] = layout.contiguous_strides(shape) if strides is None else tuple(strides)
        self.dtype: torch.dtype = dtype
        self.device: torch.device = device if isinstance(device, torch.device) else torch.device(device)
        self.requires_grad: bool = bool(requires_grad)
        self.storage: Storage = storage or Storage()
        self.offset: Int = offset

    def replace(self, **changes: Any) -> TensorProxy:
        """The same variable with other metadata, for a new stage. Earlier stages keep this proxy."""
        copy = object.__new__(type(self))
        for field in ("name", *TensorProxy.__slots__):
            setattr(copy, field, changes.pop(field, getattr(self, field)))
        if changes:
            raise TypeError(f"A tensor proxy has no field {next(iter(changes))!r}")
        return copy

    @property
    def ndim(self) -> int:
        return len(self.shape)

    def dim(self) -> int:
        return len(self.shape)

    def numel(self) -> Int:
        return math.prod(self.shape)

    def size(self, dim: int | None = None) -> Any:
        return self.shape if dim is None else self.shape[dim]

    def stride(self, dim: int | None = None) -> Any:
        return self.strides if dim is None else self.strides[dim]

    def is_contiguous(self) -> bool:
        return layout.is_contiguous(self.shape, self.strides)

    def is_floating_point(self) -> bool:
        return self.dtype.is_floating_point

    def is_complex(self) -> bool:
        return self.dtype.is_complex

    def describe(self) -> str:
        return f"{dtype_name(self.dtype)}[{', '.join(map(str, self.shape))}]"

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__"):
            raise AttributeError(name)
        language = registry().language(current_builder().language)
        if name in language.properties:
            return language.properties[name](self)
        return functools.partial(language.method(name), self)

    @classmethod
    def __torch_function__(cls, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return registry().symbol_for(function)(*args, **(kwargs or {}))

    def __len__(self) -> int:
        return int(self.shape[0])

    def __iter__(self) -> Any:
        return (self[index] for index in range(len(self)))

    def __bool__(self) -> bool:
        raise TypeError(f"The value of {self.name} is not known here, so Python cannot branch on it")

    def __hash__(self) -> int:
        return id(self)

    if TYPE_CHECKING:  # set in a loop below
        __add__ = __radd__ = __sub__ = __rsub__ = __mul__ = __rmul__ = __truediv__ = __rtruediv__ = _any_operator
        __floordiv__ = __mod__ = __pow__ = __rpow__ = __neg__ = __lt__ = __le__ = __gt__ = __ge__ = _any_operator
        __matmul__ = __and__ = __or__ = __xor__ = __invert__ = __getitem__ = __setitem__ = _any_operator
        __eq__ = __ne__ = _any_operator


def _tensor_operator(name: str) -> Callable[..., Any]:
    def method(self: TensorProxy, *others: Any) -> Any:
        return registry().language(current_builder().language).method(name)(self, *others)

    return method


_BINARY = (*_ARITHMETIC, "matmul", "and", "or", "xor", "lshift", "rshift")
for _name in (*_BINARY, *(f"r{name}" for name in _BINARY), *_COMPARISONS, "neg", "pos", "abs", "invert"):
    setattr(TensorProxy, f"__{_name}__", _tensor_operator(f"__{_name}__"))
for _name in ("__getitem__", "__setitem__"):
    setattr(TensorProxy, _name, _tensor_operator(_name))


def proxy_like(tensor: torch.Tensor, name: str | None = None) -> TensorProxy:
    """A new proxy with a real tensor's metadata."""
    return TensorProxy(
        name,
        shape=tensor.shape,
        strides=tensor.stride(),
        dtype=tensor.dtype,
        device=tensor.device,
        requires_grad=tensor.requires_grad,
    )


def dtype_name(dtype: torch.dtype) -> str:
    """The short name that traces show, such as `f32`."""
    name = str(dtype).removeprefix("torch.")
    for long, short in (("bfloat", "bf"), ("float", "f"), ("complex", "c"), ("uint", "u"), ("int", "i")):
        if name.startswith(long):
            return short + name.removeprefix(long)
    return name


def pytype(value: Any) -> type:
    """The type that `value` has at run time."""
    if isinstance(value, Proxy):
        return value.python_type
    return int if isinstance(value, Size) else type(value)


def size_in_bytes(value: Proxy) -> int:
    """A tensor's bytes at the sizes that were traced. Any other value has none."""
    return example(value.numel()) * value.dtype.itemsize if isinstance(value, TensorProxy) else 0
