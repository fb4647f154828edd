"""Records the forward and backward passes of a call that has a tensor subclass among its arguments or results.

The subclass's own code runs once, under PyTorch's autograd. What it does to plain tensors is the forward pass, and what
autograd then has it do is attached as the backward pass. So both are eager's, whichever protocol the subclass uses.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import attrs
import torch

from thunder_core import CannotCompile, FloatProxy, Size, TensorProxy
from thunder_core.pytree import tree_leaves, tree_map
from thunder_python_frontend import libraries, private
from thunder_python_frontend.state.subclasses import Flat
from thunder_python_frontend.state.tracing import TracingState
from thunder_python_frontend.subclasses import gradients
from thunder_python_frontend.subclasses.arguments import carriers_for, flat_form
from thunder_python_frontend.subclasses.dispatch import Dispatcher, Member, member_for
from thunder_python_frontend.subclasses.forms import Form, attributes_in, flatten, is_flattenable, leaf_names, unflatten
from thunder_python_frontend.subclasses.gradients import GradientForm
from thunder_python_frontend.subclasses.purity import guard_code
from thunder_python_frontend.subclasses.sizes import from_torch, to_torch
from thunder_python_frontend.values import make_shape
from thunder_torch_ops.opaque import opaque_symbol


@attrs.define(eq=False)
class _Tracked:
    """A tensor that autograd tracks: as the program has it, and as the subclass's code does."""

    shown: torch.Tensor
    inner: torch.Tensor
    gradient: GradientForm | None = None  # for a subclass


class SubclassCall:
    """One call, with the tensors that go into it and come out."""

    def __init__(self, state: TracingState) -> None:
        self._state = state
        self._inner: dict[int, torch.Tensor] = {}  # by the id of the program's tensor
        self._shown: dict[int, torch.Tensor] = {}  # by the id of the inner one
        self._rebuilt: list[tuple[Any, Form, list[Any]]] = []
        self._holders: list[tuple[Flat, list[torch.Tensor]]] = []  # the results that autograd does not track
        self._inputs: list[_Tracked] = []
        self._outputs: list[_Tracked] = []

    def record(self, function: Callable[..., Any], args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        """Run the call, record its forward and backward lines, and give its result to the program."""
        state = self._state
        args, kwargs = tree_map(self._to_inner, (args, kwargs))
        self._dispatcher = Dispatcher(state, is_tracked=torch.is_grad_enabled() and bool(self._inputs))
        self._dispatcher.given = {
            state.recorder.proxy_of(each.example).storage for each in self._inner.values() if type(each) is Member
        }
        result = self._dispatcher.run(function, *args, **kwargs)
        for tensor, form, members in self._rebuilt:
            now = dict(zip(leaf_names((flat := flatten(tensor))[0]), flat[1]))
            if any(now.get(name) is not member for name, member in zip(leaf_names(form), members)):
                raise CannotCompile(f"it replaces a tensor inside a {form.kind.__name__}")
        if any(inner.grad_fn is not None for inner in self._inner.values()):
            raise CannotCompile("it writes with a tensor subclass to an argument other than the first, under autograd")
        for leaf in tree_leaves(result):
            self._note_result(leaf)
        if self._outputs:
            self._attach_backward()
        return self._to_shown(result)

    def _to_inner(self, value: Any, is_carrier: bool = False) -> Any:
        """Give a new leaf for each tensor, so that autograd goes no further back than this call."""
        state = self._state
        if not isinstance(value, torch.Tensor):
            return to_torch(value)
        if id(value) not in self._inner:
            if is_flattenable(type(value)):
                flat = flat_form(state, value)
                members = [self._to_inner(leaf, flat.is_carrier(leaf)) for leaf in flat.leaves]
                with torch.no_grad():
                    inner = Dispatcher(state, False).run(unflatten, flat.form, members, tree_map(to_torch, flat.sizes))
                self._rebuilt.append((inner, flat.form, members))
                requires_grad = bool(flat.carriers) or flat.form.requires_grad
            else:
                inner = member_for(state, value)
                requires_grad = not is_carrier and state.recorder.examples.real(value).requires_grad
            if requires_grad:
                self._inputs.append(_Tracked(value, inner.requires_grad_()))
            self._inner[id(value)] = inner
            if not is_carrier:
                self._shown[id(inner)] = value
        return self._inner[id(value)]

    def _note_result(self, value: Any) -> None:
        if not isinstance(value, torch.Tensor) or id(value) in self._shown:
            return
        state = self._state
        if type(value) is Member:
            is_tracked = value.requires_grad and value.grad_fn is not None
            self._shown[id(value)] = self._example(value, is_tracked)
            if is_tracked:
                self._outputs.append(_Tracked(value.example, value))
            elif value.requires_grad and torch.is_grad_enabled():
                raise CannotCompile("a tensor subclass makes a new leaf of autograd")
            return
        if not is_flattenable(type(value)):
            raise CannotCompile(f"a tensor subclass gives a {type(value).__name__} that is not made by operators")
        guard_code(state, type(value))
        form, members, sizes = flatten(value)
        if not all(type(member) is Member for member in members):
            raise CannotCompile(f"a {form.kind.__name__} holds a tensor that is not made by operators")
        is_tracked = value.grad_fn is not None
        if form.requires_grad and not is_tracked and torch.is_grad_enabled():
            raise CannotCompile(f"it makes a {form.kind.__name__} that is a new leaf of autograd")
        state.subclasses.masks += private.masks_in(attributes_in(form.context))
        flat = Flat(with_constants(form), [], tree_map(from_torch, sizes))
        state.subclasses.add(value, flat)
        self._shown[id(value)] = value
        if is_tracked:
            flat.leaves = [member.example for member in members if type(member) is Member]
            self._outputs.append(_Tracked(value, value, self._gradient_of_result(value, members)))
        else:
            for member in members:
                self._note_result(member)
            self._holders.append((flat, members))

    def _example(self, member: Member, is_tracked: bool) -> torch.Tensor:
        example = member.example
        if not is_tracked and self._state.recorder.examples.real(example).requires_grad:
            detached: torch.Tensor = self._state.call(torch.detach, (example,), {})
            return detached
        return example

    def _gradient_of_result(self, tensor: Any, members: Sequence[Any]) -> GradientForm:
        """Choose the form that its gradient is brought into: its own, unless it asks for another."""
        positions = gradients.carried_positions(tensor, members)
        if not positions:
            raise CannotCompile(f"it computes a {type(tensor).__name__} whose members cannot hold its gradient")
        with self._state.recorder.builder.recording(), torch.no_grad():
            like = self._dispatcher.run(private.like_its_gradient, tensor)
        own = flatten(tensor)[0]
        if type(like) is not own.kind:
            raise CannotCompile(f"{own.kind.__name__}.detach() gives a {type(like).__name__}")
        return GradientForm(with_constants(own._replace(context=flatten(like)[0].context)), positions)

    def _carriers(self, output: _Tracked) -> list[torch.Tensor]:
        if output.gradient is None:
            return [output.shown]
        leaves = flat_form(self._state, output.shown).leaves
        return [leaves[position] for position in output.gradient.positions]

    def _attach_backward(self) -> None:
        state = self._state
        old = [self._carriers(output) for output in self._outputs]
        unique = tuple({id(tensor): tensor for tensors in old for tensor in tensors}.values())
        if len(unique) < sum(map(len, old)):
            raise CannotCompile("a tensor subclass gives one tensor twice while autograd is recording")
        inputs = self._inputs_with_carriers(unique)

        def backward(context: Any, *cotangents: torch.Tensor) -> tuple[Any, ...]:
            found = self._gradients_or_error(cotangents, [each for each, _ in inputs])
            if isinstance(found, Exception):  # eager raises only if a backward pass comes this far
                return tuple(_failing(state, found, cotangents[0], carrier) for carrier in carriers)
            grads = [self._split(each, carriers, grad) for (each, carriers), grad in zip(inputs, found)]
            context.saved_tensors = tuple(self._dispatcher.used.values())
            return tuple(grad for some in grads for grad in some)

        carriers = [carrier for _, some in inputs for carrier in some]
        is_once = any(hasattr(each.inner, "__coerce_tangent_metadata__") for each in (*self._inputs, *self._outputs))
        new = iter(state.recorder.custom_function(carriers, lambda context: unique, backward, is_once))
        for output, tensors in zip(self._outputs, old):
            attached = tuple(next(new) for _ in tensors)
            if output.gradient is None:
                self._shown[id(output.inner)] = attached[0]
            else:
                flat = flat_form(state, output.shown)
                flat.carriers.append((output.gradient, attached))
                for position, carrier in zip(output.gradient.positions, attached):
                    flat.leaves[position] = carrier

    def _inputs_with_carriers(self, outputs: Sequence[torch.Tensor]) -> list[tuple[_Tracked, Sequence[torch.Tensor]]]:
        """Pair each input with its carriers. An external subclass's gradient keeps the form that eager gives it."""
        state = self._state
        subclasses = [each for each in self._inputs if type(each.inner) is not Member]
        outside = [each for each in subclasses if state.externals.find(each.shown) is not None]
        found: dict[_Tracked, Sequence[torch.Tensor]] = {}
        if outside:
            with state.recorder.builder.recording():
                grads = self._gradients_or_error(outputs, outside)
            if isinstance(grads, Exception):
                grads = [member_for(state, outputs[0])] * len(outside)
            for each, grad in zip(outside, grads):
                each.gradient = None if grad is None else _form_of_gradient(each.inner, grad)
                found[each] = () if each.gradient is None else carriers_for(state, each.shown, each.gradient)
        for each in subclasses:
            if each not in found:
                each.gradient, found[each] = (flat_form(state, each.shown).carriers or [(None, ())])[0]
        pairs = ((each, found.get(each, (each.shown,))) for each in self._inputs)
        return [(each, carriers) for each, carriers in pairs if carriers]

    def _gradients_or_error(self, cotangents: Sequence[torch.Tensor], inputs: Sequence[_Tracked]) -> Any:
        try:
            return self._dispatcher.run(self._input_gradients, cotangents, inputs)
        except RuntimeError as error:
            if not isinstance(error, NotImplementedError) and "not implemented" not in str(error):
                raise
            return error

    def _input_gradients(self, cotangents: Sequence[torch.Tensor], inputs: Sequence[_Tracked]) -> Sequence[Any]:
        remaining = (member_for(self._state, cotangent) for cotangent in cotangents)
        grads = []
        with torch.no_grad():
            for output in self._outputs:
                if output.gradient is None:
                    grads.append(next(remaining))
                else:
                    carried = [next(remaining) for _ in output.gradient.positions]
                    grads.append(gradients.join(output.gradient, carried, *flatten(output.inner)[1:]))
        outputs = [output.inner for output in self._outputs]
        with torch.autograd.set_multithreading_enabled(False):  # only this thread is tracing
            return torch.autograd.grad(outputs, [each.inner for each in inputs], grads, True, allow_unused=True)

    def _split(self, input: _Tracked, carriers: Sequence[torch.Tensor], grad: Any) -> list[Any]:
        if grad is None:
            return [None] * len(carriers)
        members = [grad]
        if input.gradient is not None and input.gradient.form is not None:
            shapes = [member_for(self._state, carrier).shape for carrier in carriers]
            with torch.no_grad():
                members = self._dispatcher.run(gradients.split, input.gradient, grad, shapes)
        members = [flatten(each)[1][0] if private.is_pending(each) else each for each in members]
        if not all(type(member) is Member for member in members):
            raise CannotCompile(f"a plain tensor gets a {type(grad).__name__} as its gradient")
        return [member.example for member in members]

    def _to_shown(self, result: Any) -> Any:
        for flat, members in self._holders:
            flat.leaves = [self._shown[id(member)] for member in members]
        if type(result) is torch.Size:
            return make_shape(tuple(map(from_torch, result)))
        return tree_map(self._leaf_to_shown, result)

    def _leaf_to_shown(self, value: Any) -> Any:
        if isinstance(value, (*libraries.handles(), *libraries.values())):
            self._state.externals.pin(value)
        return self._shown[id(value)] if isinstance(value, torch.Tensor) else from_torch(value)


def _failing(state: TracingState, error: Exception, cotangent: torch.Tensor, carrier: torch.Tensor) -> Any:
    """Record a gradient that raises the error when it is computed."""
    proxy = TensorProxy(like=state.recorder.proxy_of(carrier))
    arguments = state.recorder.proxy_of(cotangent), isinstance(error, NotImplementedError), str(error)
    state.recorder.builder.record(opaque_symbol(gradients.fail).bind(*arguments, output=proxy))
    return state.recorder.examples.placeholder(proxy, ())


def _form_of_gradient(tensor: Any, grad: Any) -> GradientForm:
    if type(grad) is Member:
        return GradientForm(None)
    (form, leaves, _), (other, members, _) = flatten(tensor), flatten(grad)
    positions = gradients.carried_positions(tensor, leaves)
    if other.kind is not form.kind or not positions:
        raise CannotCompile(f"the gradient of a {form.kind.__name__} has other members than it has")
    is_alike = all(members[at].shape == leaves[at].shape for at in positions)
    shapes = () if is_alike else tuple(tuple(map(int, members[at].shape)) for at in positions)
    return GradientForm(with_constants(form._replace(context=other.context)), positions, shapes)


def with_constants(form: Form) -> Form:
    """Give a form that the epilogue can keep, with the present value of each symbolic size in it."""

    def constant(value: Any) -> Any:
        size = from_torch(value)
        return size.__index__() if type(size) is Size else float(size) if type(size) is FloatProxy else size

    if any(from_torch(value) is not value for value in attributes_in(form.context)):
        raise CannotCompile(f"a {form.kind.__name__} keeps a size that changes in an object")
    members = {name: with_constants(each) if type(each) is Form else each for name, each in form.members.items()}
    return form._replace(context=tree_map(constant, form.context), members=members)
