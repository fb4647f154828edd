"""Runs a subclass's own code for real, on tensors whose every ATen operator becomes a line of the trace."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, NoReturn

import torch

from thunder_core import CannotCompile, Size, Storage
from thunder_core.pytree import tree_leaves, tree_map
from thunder_python_frontend import private
from thunder_python_frontend.state.tracing import TracingState
from thunder_python_frontend.subclasses.forms import is_flattenable
from thunder_python_frontend.subclasses.sizes import from_torch, to_torch
from thunder_python_frontend.values import RUN_TIME_NUMBERS
from thunder_torch_ops.dispatch.calls import AtenCall
from thunder_torch_ops.private import qualified_name

_aten = torch.ops.aten


class Member(torch.Tensor):
    """What a subclass's code gets for a plain tensor. It has symbolic sizes and no memory, and wraps an example."""

    example: torch.Tensor
    __torch_function__ = private.NO_TORCH_FUNCTION

    @classmethod
    def __torch_dispatch__(cls, operator: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        if any(map(is_flattenable, types)):
            return NotImplemented
        raise CannotCompile(f"a tensor subclass calls {operator} where Thunder cannot see it")

    def tolist(self) -> Any:
        """Give the elements, each of which is checked on every call."""
        return self.item() if self.ndim == 0 else [row.tolist() for row in self.unbind()]

    def _refuse(self, *args: Any, **kwargs: Any) -> NoReturn:
        raise CannotCompile("a tensor subclass reaches the memory of a tensor outside of operators")

    data_ptr = numpy = __array__ = __dlpack__ = _refuse

    def __repr__(self, *, tensor_contents: Any = None) -> str:  # type: ignore[override]
        return f"tensor(..., size={tuple(self.shape)})"


def member_for(state: TracingState, example: torch.Tensor) -> Member:
    """Wrap an example. An integer tensor always gets the same object, since jagged sizes compare by their offsets'."""
    if example.is_floating_point() or example.is_complex():
        return _new_member(state, example)
    members: dict[int, Member] = state.subclasses.members
    if id(example) not in members:
        members[id(example)] = _new_member(state, example)
    return members[id(example)]


def _new_member(state: TracingState, example: torch.Tensor) -> Member:
    proxy = state.recorder.proxy_of(example)
    shape, strides = (tuple(map(to_torch, sizes)) for sizes in (proxy.shape, proxy.strides))
    offset = example.storage_offset() if type(proxy.offset) is int else to_torch(proxy.offset)
    member: Member = private.wrapper_tensor(Member, shape, strides, offset, proxy.dtype, proxy.device)
    member.example = example
    return member


class Dispatcher:
    """Records the ATen calls beneath one call that has a subclass among its arguments.

    Autograd sees the outer tensors, as in eager. With `is_tracked` the lines are differentiable too, which only a
    gradient of a gradient makes use of.
    """

    def __init__(self, state: TracingState, is_tracked: bool) -> None:
        self._state = state
        self._is_tracked = is_tracked
        self.given: set[Storage] = set()  # the arguments' memory. Autograd has not seen a write to that
        self.used: dict[int, torch.Tensor] = {}  # the examples that operators have taken
        self._above_autograd = private.restoring_dispatch_keys()

    def run(self, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        """Call a function, and record what it does to members."""
        with private.DispatchWatcher(self._handle):
            return function(*args, **kwargs)

    def _handle(self, operator: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        state = self._state
        tensors = [leaf for leaf in tree_leaves((args, kwargs)) if isinstance(leaf, torch.Tensor)]
        if private.is_faking():  # as `DTensor` does to find the shape of a result
            return operator(*args, **kwargs)
        if any(is_flattenable(type(tensor)) for tensor in tensors):
            return NotImplemented
        if operator is _aten.detach.default and type(args[0]) is Member:  # autograd saves a tensor in this way
            return _new_member(state, args[0].example)
        if operator is _aten.lift_fresh.default and type(args[0]) is not Member:
            options = {"dtype": args[0].dtype, "device": args[0].device}
            return self._record(torch.tensor, (args[0].tolist(),), options, ())
        is_traced = any(type(tensor) is Member or state.externals.find(tensor) for tensor in tensors)
        if not is_traced and (tensors or kwargs.get("device") == torch.device("meta")):
            return operator(*args, **kwargs)
        return self._record(torch.Tensor.item if operator is private.ITEM else operator, args, kwargs, tensors)

    def _record(self, function: Any, args: Sequence[Any], kwargs: dict[str, Any], tensors: Sequence[Any]) -> Any:
        state = self._state
        given = {id(tensor.example): tensor for tensor in tensors if type(tensor) is Member}
        self.used |= {key: member.example for key, member in given.items()}
        args, kwargs = tree_map(lambda leaf: leaf.example if type(leaf) is Member else from_torch(leaf), (args, kwargs))
        written = AtenCall.of(function, args, kwargs).written if qualified_name(function) else ()
        is_hidden = any(
            state.recorder.knows(each) and state.recorder.proxy_of(each).storage in self.given for each in written
        )
        with self._above_autograd(), torch.set_grad_enabled(self._is_tracked and not is_hidden):
            result = state.call(function, tuple(args), kwargs)
        is_view = getattr(function, "is_view", False)

        def wrapped(value: Any) -> Any:
            if isinstance(value, torch.Tensor):
                if id(value) in given:
                    return _new_member(state, value) if is_view else given[id(value)]
                return member_for(state, value)
            if isinstance(value, RUN_TIME_NUMBERS):
                return value.__index__() if isinstance(value, Size) else value.specialize()
            return value

        return tree_map(wrapped, result)
