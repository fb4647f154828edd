"""The arguments of the computation: the outside tensors that operators use, and the numbers that are symbolic."""

from __future__ import annotations

import math
from collections.abc import Hashable
from typing import TYPE_CHECKING, Any

import attrs
import torch

from thunder_core import AnyProxy, Size
from thunder_core.ir.proxies import dtype_name
from thunder_python_frontend import private
from thunder_python_frontend.history import short_name
from thunder_python_frontend.interpreter_log import STANDS_FOR
from thunder_python_frontend.outside import Known
from thunder_python_frontend.script import Pinned, Variable

if TYPE_CHECKING:
    from thunder_python_frontend.tracer import Tracing

PLAIN_TENSORS = (torch.Tensor, torch.nn.Parameter)


@attrs.frozen(eq=False)
class Dimension:
    """A symbolic size or stride, as the computation and as the prologue have it."""

    size: Size
    source: Variable


Product = tuple[int | Dimension, ...]


class Inputs:
    def __init__(self, tracing: Tracing) -> None:
        self.tracing = tracing
        self.prologue = tracing.outside.prologue
        self.sources: list[Variable | Pinned] = []  # in the order of the computation's arguments
        self.has_symbols = False
        self._objects: dict[Known, AnyProxy] = {}
        self._tensors: dict[Known, tuple[list[int | None], list[int | None]]] = {}
        self._tracked: tuple[Variable | Pinned, ...] = ()
        self._shared: dict[Hashable, Dimension] = {}

    def add_number(self, value: int | float, source: Variable, path: str) -> Any:
        self.tracing.outside.note(path, f"{value!r}{STANDS_FOR}any {type(value).__name__}")
        self.prologue.check("type({0}) is not {1}", source, type(value))
        return self._number(value, source, short_name(path))

    def _number(self, value: int | float, source: Variable, name: str | None, minimum: int | None = None) -> Any:
        self.has_symbols = True
        self.sources.append(source)
        return self.tracing.recorder.add_number(value, name, minimum)

    def add_object(self, known: Known) -> AnyProxy:
        """Pass a generator or a hook to the computation."""
        if known not in self._objects:
            self.sources.append(known.source)
            self._objects[known] = self.tracing.recorder.add_object(known.value, short_name(known.path))
        return self._objects[known]

    def add_tensor(self, known: Known) -> None:
        """Make an outside tensor an argument, at its first use. One that is only passed along needs no guard."""
        if known in self._tensors:
            return
        tensor = known.value
        if type(tensor) not in PLAIN_TENSORS:
            self.tracing.refuse(f"{known.path} is a {type(tensor).__name__}, a subclass of Tensor")
        if tensor.layout is not torch.strided or tensor.is_nested or tensor.is_quantized:
            self.prologue.check(
                "{0}.layout is {1} and not ({0}.is_nested or {0}.is_quantized)", known.source, torch.strided
            )
            self.tracing.refuse(f"{known.path} is a sparse, nested or quantized tensor")
        shape = self._shape(known)
        strides = self._strides(known, shape)
        static_shape = [size if isinstance(size, int) else None for size in shape]
        static_strides = [math.prod(p) if all(isinstance(f, int) for f in p) else None for p in strides]  # type: ignore[arg-type]
        self._tensors[known] = static_shape, static_strides
        self._describe(known, static_shape, static_strides)
        self.sources.append(known.source)
        sizes = tuple(_value((size,)) for size in shape)
        self.tracing.recorder.add_input(tensor, short_name(known.path), sizes, tuple(map(_value, strides)))

    def _shape(self, known: Known) -> list[int | Dimension]:
        shape: list[int | Dimension] = list(known.value.shape)
        for dim, label in self.tracing.history.symbolic_dims(known.path, known.value).items():
            source = self.prologue.unpack("size", "{0}.size({1})", known.source, dim)
            if label in self._shared:
                self.prologue.check("{0} != {1}", source, self._shared[label].source)
            else:
                self._shared[label] = self._dimension(known.value.shape[dim], source, 2)
            shape[dim] = self._shared[label]
        return shape

    def _dimension(self, value: int, source: Variable, minimum: int) -> Dimension:
        """Sizes 0 and 1 stay constant, because broadcasting and layout treat them apart."""
        self.prologue.check("{0} < {1}", source, minimum)
        return Dimension(self._number(value, source, None, minimum), source)

    def _strides(self, known: Known, shape: list[int | Dimension]) -> list[Product]:
        """Each stride as the product of an inner dimension's size and stride where it is one, or else on its own."""
        tensor = known.value
        strides: dict[int, Product] = {}
        spans: dict[int, Product] = {1: ()}
        for dim in sorted(range(tensor.ndim), key=lambda dim: (tensor.stride(dim), -dim)):
            stride = tensor.stride(dim)
            has_changed = self.tracing.history.has_changed(known.path, f"stride {dim} of {tensor.ndim}", stride)
            if stride in spans:
                product = spans[stride]
                if any(isinstance(factor, Dimension) for factor in product):
                    factors = [factor.source if isinstance(factor, Dimension) else factor for factor in product]
                    expected = " * ".join(f"{{{index + 2}}}" for index in range(len(factors)))
                    self.prologue.check("{0}.stride({1}) != " + expected, known.source, dim, *factors)
            elif has_changed and stride > 1:
                product = (
                    self._dimension(stride, self.prologue.unpack("stride", "{0}.stride({1})", known.source, dim), 2),
                )
            else:
                product = (stride,)
            strides[dim] = product
            spans.setdefault(stride * tensor.shape[dim], (*product, shape[dim]))
        return [strides[dim] for dim in range(tensor.ndim)]

    def _describe(self, known: Known, shape: list[int | None], strides: list[int | None]) -> None:
        tensor = known.value
        note = self.tracing.outside.note
        note(f"{known.path}.dtype", str(tensor.dtype))
        note(f"{known.path}.device", str(tensor.device))
        note(f"{known.path}.requires_grad", str(tensor.requires_grad))
        note(f"{known.path}.shape", _dims(shape))
        note(f"{known.path}.stride()", _dims(strides))

    def require_plain_gradients(self) -> None:
        """A compiled backward gives each gradient its tensor's dtype, and shows anomaly mode none of its steps."""
        if torch.is_anomaly_enabled():
            self.prologue.check("not {0}()", Pinned(torch.is_anomaly_enabled, "torch.is_anomaly_enabled"))
            self.tracing.refuse("anomaly mode has to see each step of the backward pass")
        tracked = [known for known in self._tensors if known.value.requires_grad]
        unusual = next((known for known in tracked if has_grad_dtype(known.value)), None)
        if unusual is not None:
            self.prologue.check("not {0}({1})", has_grad_dtype, unusual.source)
            self.tracing.refuse(f"{unusual.path} has a grad_dtype of its own")
        self._tracked = tuple(known.source for known in tracked)

    def guard_tensors(self) -> bool:
        """One native call checks all the tensors. It has to be made under the modes that the call began with."""
        if not self._tensors:
            return False
        self.prologue.location = None
        self.prologue.drop(self.tracing.outside.type_checks.get(known) for known in self._tensors)
        shapes, strides = zip(*self._tensors.values())
        matcher = private.tensor_matcher([known.value for known in self._tensors], shapes, strides)
        holes = ", ".join(f"{{{index + 1}}}" for index in range(len(self._tensors)))
        sources = (known.source for known in self._tensors)
        line = self.prologue.check(f"not {{0}}({holes})", Pinned(matcher, "tensors_match"), *sources)
        line.notes = tuple(
            f"{known.path}: {known.value.device} {dtype_name(known.value.dtype)}{_dims(shape)}, strides {_dims(steps)}"
            + ", requires grad" * known.value.requires_grad
            for known, (shape, steps) in self._tensors.items()
        )
        if self._tracked:
            self.prologue.check("{0}(*{1})", has_grad_dtype, self._tracked)
        return True


def has_grad_dtype(*tensors: Any) -> bool:
    for tensor in tensors:  # noqa: SIM110, since every call runs this and a generator is slower
        if tensor.is_leaf and tensor.grad_dtype is not tensor.dtype:
            return True
    return False


def _value(product: Product) -> Any:
    return math.prod(factor.size if isinstance(factor, Dimension) else factor for factor in product)


def _dims(dims: list[int | None]) -> str:
    return f"[{', '.join('?' if dim is None else str(dim) for dim in dims)}]"
