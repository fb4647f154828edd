"""Records a call that has a tensor subclass among its arguments or results.

The subclass's own code runs once, under PyTorch's autograd. What it does to plain tensors is the forward pass, and what
autograd then has it do is attached as the backward pass. So both are eager's, whichever protocol the subclass uses.
"""

from __future__ import annotations

import re
import types
from collections.abc import Callable, Sequence
from typing import Any

import attrs
import torch

from thunder_core import CannotCompile, Size, TensorProxy
from thunder_core.pytree import tree_leaves, tree_map
from thunder_python_frontend import libraries, private
from thunder_python_frontend.files import is_installed_file
from thunder_python_frontend.state.subclasses import Flat
from thunder_python_frontend.state.tracing import TracingState
from thunder_python_frontend.subclasses import gradients, jagged
from thunder_python_frontend.subclasses.arguments import carriers_for, flat_form
from thunder_python_frontend.subclasses.dispatch import Dispatcher, Member, member_for
from thunder_python_frontend.subclasses.forms import Form, attributes_in, flatten, is_flattenable, leaf_names, unflatten
from thunder_python_frontend.subclasses.gradients import GradientForm
from thunder_python_frontend.subclasses.purity import guard_code, without_effects
from thunder_python_frontend.subclasses.sizes import from_torch, to_torch
from thunder_python_frontend.values import make_shape
from thunder_torch_ops.opaque import opaque_symbol

_REFUSED = frozenset(
    """
    data_ptr untyped_storage storage set_ resize_ share_memory_ numpy __array__ __dlpack__ backward grad retain_grad
    register_hook register_post_accumulate_grad_hook requires_grad_ detach_ as_subclass __repr__ __reduce_ex__
    """.split()  # noqa: SIM905
)

_IN_PLACE = re.compile(r"[a-z]\w*[a-z0-9]_|__i(add|sub|mul|truediv|div|pow|mod|floordiv)__|__setitem__")


def is_method_of_a_library(function: types.FunctionType) -> bool:
    """Whether an installed subclass defines this function or is made by it. It runs for real, as the operators do."""
    owner: Any = function.__globals__.get(function.__code__.co_qualname.partition(".")[0])
    if function is torch.nested.nested_tensor_from_jagged:
        return True
    return issubclass(type(owner), type) and is_flattenable(owner) and is_installed_file(function.__code__.co_filename)


def call(state: TracingState, function: Callable[..., Any], args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    """Record a call on arguments that have been guarded, and give its result."""
    name = getattr(function, "__name__", "")
    if (
        name == "requires_grad_"
        and flat_form(state, args[0]).form.requires_grad == (*args[1:], *kwargs.values(), True)[0]
    ):
        return args[0]
    if name in _REFUSED:
        raise CannotCompile(f"it calls {name}() on a tensor subclass")
    if isinstance(function, type):
        guard_code(state, function)
    if name == "__iter__":
        return iter(call(state, torch.unbind, args, {}))
    if name == "scaled_dot_product_attention" and args and args[0].is_nested:
        stand_ins = [state.externals.pin(each).value for each in (jagged.is_for, jagged.attention)]
        if state.call(stand_ins[0], tuple(args), kwargs):
            return state.call(stand_ins[1], tuple(args), kwargs)
    with without_effects(state):
        if _writes_first_argument(function, args, kwargs) and _is_tracked(state, (args, kwargs)):
            return _call_in_place(state, function, args, kwargs)
        return _Call(state).record(function, args, kwargs)


def _writes_first_argument(function: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> bool:
    if type(function) is types.FunctionType and "inplace" in (names := function.__code__.co_varnames):
        return bool((dict(zip(names, args)) | kwargs).get("inplace"))
    name = getattr(function, "__name__", "").partition(".")[0]
    return bool(args) and isinstance(args[0], torch.Tensor) and _IN_PLACE.fullmatch(name) is not None


def _is_tracked(state: TracingState, arguments: Any) -> bool:
    tensors = (leaf for leaf in tree_leaves(arguments) if isinstance(leaf, torch.Tensor))
    return torch.is_grad_enabled() and any(
        flat.form.requires_grad
        if (flat := state.subclasses.find(tensor))
        else state.recorder.examples.real(tensor).requires_grad
        for tensor in tensors
    )


def _call_in_place(state: TracingState, function: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    """Record a write that autograd tracks: the call on a copy, and then plain writes of its members."""

    def on_a_copy(target: torch.Tensor, *rest: Any, **options: Any) -> torch.Tensor:
        function(copy := target.clone(), *rest, **options)
        return copy

    target = args[0]
    written = _Call(state).record(on_a_copy, args, kwargs)
    old, new = state.subclasses.find(target), state.subclasses.find(written)
    if old is None and new is None:
        return state.call(torch.Tensor.copy_, (target, written), {})
    if not (old and new and old.carriers and new.carriers) or state.externals.find(target) is not None:
        raise CannotCompile(f"it writes to a {type(target).__name__} in a way that starts its history in autograd")
    if old.form != new.form or old.carriers[0][0] != new.carriers[0][0]:
        raise CannotCompile(f"a write changes the form of a {type(target).__name__}")
    for destination, source in zip(old.carriers[0][1], new.carriers[0][1]):
        state.call(torch.Tensor.copy_, (destination, source), {})
    return target


@attrs.define(eq=False)
class _Tracked:
    """A tensor that autograd tracks: as the program has it, and as the subclass's code does."""

    shown: torch.Tensor
    inner: torch.Tensor
    gradient: GradientForm | None = None  # for a subclass


class _Call:
    def __init__(self, state: TracingState) -> None:
        self._state = state
        self._inner: dict[int, torch.Tensor] = {}  # by the id of the program's tensor
        self._shown: dict[int, torch.Tensor] = {}  # by the id of the inner one
        self._rebuilt: list[tuple[Any, Form, list[Any]]] = []
        self._holders: list[tuple[Flat, list[torch.Tensor]]] = []  # the results that autograd does not track
        self._inputs: list[_Tracked] = []
        self._outputs: list[_Tracked] = []

    def record(self, function: Callable[..., Any], args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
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
        flat = Flat(_with_constants(form), [], tree_map(from_torch, sizes))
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
            like = self._dispatcher.run(torch.Tensor.detach, tensor)
            if hasattr(like, "__coerce_tangent_metadata__"):
                like = self._dispatcher.run(private.like_its_gradient, like)
        own = flatten(tensor)[0]
        if type(like) is not own.kind:
            raise CannotCompile(f"{own.kind.__name__}.detach() gives a {type(like).__name__}")
        return GradientForm(_with_constants(own._replace(context=flatten(like)[0].context)), positions)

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


def shown_member(state: TracingState, tensor: torch.Tensor, value: Any) -> Any:
    """Give the program an attribute of a subclass's tensor that was made during the call."""
    if not any(isinstance(leaf, (torch.Tensor, torch.SymInt)) for leaf in tree_leaves(value)):
        return value
    flat = flat_form(state, tensor)
    current = dict(zip(map(id, flatten(tensor)[1]), flat.leaves))

    def shown(leaf: Any) -> Any:
        if type(leaf) is Member and id(leaf) in current:
            example = current[id(leaf)]
            return state.call(torch.detach, (example,), {}) if flat.is_carrier(example) else example
        if isinstance(leaf, torch.Tensor) and is_flattenable(type(leaf)):
            form, members, sizes = flatten(leaf)
            state.subclasses.add(
                leaf, Flat(_with_constants(form), list(map(shown, members)), tree_map(from_torch, sizes))
            )
        return leaf.example if type(leaf) is Member else from_torch(leaf)

    return tree_map(shown, value)


def _form_of_gradient(tensor: Any, grad: Any) -> GradientForm:
    if type(grad) is Member:
        return GradientForm(None)
    (form, leaves, _), (other, members, _) = flatten(tensor), flatten(grad)
    positions = gradients.carried_positions(tensor, leaves)
    if other.kind is not form.kind or not positions:
        raise CannotCompile(f"the gradient of a {form.kind.__name__} has other members than it has")
    is_alike = all(members[at].shape == leaves[at].shape for at in positions)
    shapes = () if is_alike else tuple(tuple(map(int, members[at].shape)) for at in positions)
    return GradientForm(_with_constants(form._replace(context=other.context)), positions, shapes)


def _with_constants(form: Form) -> Form:
    """Give a form that the epilogue can keep, with the present value of each symbolic size in it."""

    def constant(value: Any) -> Any:
        size = from_torch(value)
        return size.__index__() if type(size) is Size else size

    if any(from_torch(value) is not value for value in attributes_in(form.context)):
        raise CannotCompile(f"a {form.kind.__name__} keeps a size that changes in an object")
    members = {name: _with_constants(each) if type(each) is Form else each for name, each in form.members.items()}
    return form._replace(context=tree_map(constant, form.context), members=members)
