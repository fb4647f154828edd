"""Collects the arguments of the computation: the external tensors that operators use, and the symbolic numbers."""

from __future__ import annotations

import math
from collections.abc import Hashable
from typing import Any

import attrs
import torch

from thunder_core import AnyProxy, Size
from thunder_python_frontend.codegen.operands import ExternalObject, Operand, Pinned, Variable
from thunder_python_frontend.codegen.script import Line
from thunder_python_frontend.codegen.sources import Call, Product, method_call
from thunder_python_frontend.guards.conditions import AtLeast, Equals, IsFalse, IsTrue, TypeIs
from thunder_python_frontend.guards.modes import ask_torch
from thunder_python_frontend.guards.prologue import STANDS_FOR, Prologue
from thunder_python_frontend.guards.tensors import Dims, IsNotStrided, TensorsMatch, describe_dims, has_grad_dtype
from thunder_python_frontend.recording.recorder import Recorder
from thunder_python_frontend.state.cursor import Cursor
from thunder_python_frontend.state.history import History, short_name

PLAIN_TENSORS = (torch.Tensor, torch.nn.Parameter)


@attrs.frozen(eq=False)
class Dimension:
    """A symbolic size or stride, as the computation and as the prologue have it."""

    size: Size
    source: Variable


Factors = tuple[int | Dimension, ...]


class Inputs:
    """The arguments of the computation, each with the source from which the prologue fetches it."""

    def __init__(self, cursor: Cursor, prologue: Prologue, recorder: Recorder, history: History) -> None:
        self._cursor = cursor
        self._prologue = prologue
        self._recorder = recorder
        self.history = history
        self.sources: list[Operand] = []  # in the order of the computation's arguments
        self.has_symbols = False
        self._objects: dict[ExternalObject, AnyProxy] = {}
        self._tensors: dict[
            ExternalObject, tuple[Dims, Dims]
        ] = {}  # with the shape and the strides that each must have
        self._tracked: tuple[Variable | Pinned, ...] = ()  # the tensors that get gradients
        self._shared: dict[Hashable, Dimension] = {}

    def add_number(self, value: int | float, source: Variable, path: str) -> Any:
        """Make a number an argument, and give the symbolic number that the program gets in its place."""
        self._prologue.note(path, f"{value!r}{STANDS_FOR}any {type(value).__name__}")
        self._prologue.check(TypeIs(source, type(value)))
        return self._number(value, source, short_name(path))

    def _number(self, value: int | float, source: Variable, name: str | None, minimum: int | None = None) -> Any:
        self.has_symbols = True
        self.sources.append(source)
        return self._recorder.add_number(value, name, minimum)

    def add_object(self, external: ExternalObject) -> AnyProxy:
        """Make a generator or a hook an argument."""
        if external not in self._objects:
            self.sources.append(external.source)
            self._objects[external] = self._recorder.add_object(external.value, short_name(external.path))
        return self._objects[external]

    def add_tensor(self, external: ExternalObject) -> None:
        """Make an external tensor an argument, at its first use. One that is only passed along needs no guard."""
        if external in self._tensors:
            return
        tensor = external.value
        if type(tensor) not in PLAIN_TENSORS:
            self._cursor.fall_back(f"{external.path} is a {type(tensor).__name__}, which has no __tensor_flatten__")
        if tensor.layout is not torch.strided or tensor.is_nested or tensor.is_quantized:
            self._prologue.check(IsNotStrided(external.source))
            self._cursor.fall_back(f"{external.path} is a sparse, nested or quantized tensor")
        shape = self._shape(external)
        strides = self._strides(external, shape)
        static_shape = tuple(size if isinstance(size, int) else None for size in shape)
        static_strides = tuple(None if _is_symbolic(stride) else _value(stride) for stride in strides)
        self._tensors[external] = static_shape, static_strides
        self._describe(external, static_shape, static_strides)
        self.sources.append(external.source)
        sizes = tuple(_value((size,)) for size in shape)
        self._recorder.add_input(tensor, short_name(external.path), sizes, tuple(map(_value, strides)))

    def _shape(self, external: ExternalObject) -> list[int | Dimension]:
        shape: list[int | Dimension] = list(external.value.shape)
        for dim, label in self.history.symbolic_dims(external.path, external.value).items():
            source = self._prologue.unpack("size", method_call(external.source, "size", dim))
            if label in self._shared:
                self._prologue.check(Equals(source, self._shared[label].source))
            else:
                self._shared[label] = self._dimension(external.value.shape[dim], source, 2)
            shape[dim] = self._shared[label]
        return shape

    def _dimension(self, value: int, source: Variable, minimum: int) -> Dimension:
        """Make a size or a stride symbolic. 0 and 1 stay constant, because they broadcast and lay out differently."""
        self._prologue.check(AtLeast(source, minimum))
        return Dimension(self._number(value, source, None, minimum), source)

    def _strides(self, external: ExternalObject, shape: list[int | Dimension]) -> list[Factors]:
        """Express each stride as an inner dimension's size times its stride, where it is that."""
        tensor = external.value
        strides: dict[int, Factors] = {}
        spans: dict[int, Factors] = {1: ()}
        for dim in sorted(range(tensor.ndim), key=lambda dim: (tensor.stride(dim), -dim)):
            stride = tensor.stride(dim)
            has_changed = self.history.has_changed(external.path, f"stride {dim} of {tensor.ndim}", stride)
            if stride in spans:
                product = spans[stride]
                if _is_symbolic(product):
                    factors = tuple(factor.source if isinstance(factor, Dimension) else factor for factor in product)
                    self._prologue.check(Equals(method_call(external.source, "stride", dim), Product(factors)))
            elif has_changed and stride > 1:
                source = self._prologue.unpack("stride", method_call(external.source, "stride", dim))
                product = (self._dimension(stride, source, 2),)
            else:
                product = (stride,)
            strides[dim] = product
            spans.setdefault(stride * tensor.shape[dim], (*product, shape[dim]))
        return [strides[dim] for dim in range(tensor.ndim)]

    def _describe(self, external: ExternalObject, shape: Dims, strides: Dims) -> None:
        tensor = external.value
        note = self._prologue.note
        note(f"{external.path}.dtype", str(tensor.dtype))
        note(f"{external.path}.device", str(tensor.device))
        note(f"{external.path}.requires_grad", str(tensor.requires_grad))
        note(f"{external.path}.shape", describe_dims(shape))
        note(f"{external.path}.stride()", describe_dims(strides))

    def require_plain_gradients(self) -> None:
        """Fall back under anomaly mode or for a `grad_dtype`, neither of which a compiled backward honours."""
        if torch.is_anomaly_enabled():
            self._prologue.check(IsTrue(ask_torch(torch.is_anomaly_enabled)))
            self._cursor.fall_back("anomaly mode has to see each step of the backward pass")
        tracked = [external for external in self._tensors if external.value.requires_grad]
        unusual = next((external for external in tracked if has_grad_dtype(external.value)), None)
        if unusual is not None:
            self._prologue.check(IsTrue(Call(has_grad_dtype, (unusual.source,))))
            self._cursor.fall_back(f"{unusual.path} has a grad_dtype of its own")
        self._tracked = tuple(external.source for external in tracked)

    def guard_tensors(self, type_guards: dict[ExternalObject, Line]) -> bool:
        """Guard all the tensors in one line, which replaces their `type_guards`, and say whether there are any.

        The thread must be in the modes that the call began with.
        """
        if not self._tensors:
            return False
        self._prologue.drop(map(type_guards.get, self._tensors))
        shapes, strides = zip(*self._tensors.values())
        self._prologue.check(TensorsMatch.like(list(self._tensors), shapes, strides))
        if self._tracked:
            self._prologue.check(IsFalse(Call(has_grad_dtype, self._tracked)))
        return True


def _is_symbolic(product: Factors) -> bool:
    return any(isinstance(factor, Dimension) for factor in product)


def _value(product: Factors) -> Any:
    return math.prod(factor.size if isinstance(factor, Dimension) else factor for factor in product)
