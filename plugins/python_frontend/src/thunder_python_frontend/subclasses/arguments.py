"""Has the prologue flatten the external tensors of a subclass, and guard what describes them."""

from __future__ import annotations

import contextlib
import copy
import reprlib
from typing import Any

import torch

from thunder_core import CannotCompile
from thunder_core.pytree import tree_leaves
from thunder_python_frontend.codegen.operands import Constant
from thunder_python_frontend.codegen.sources import Call, Item
from thunder_python_frontend.guards.conditions import Equals
from thunder_python_frontend.state.subclasses import Flat
from thunder_python_frontend.state.tracing import TracingState
from thunder_python_frontend.subclasses.forms import Form, flatten, has_plain_outline, leaf_names, outline
from thunder_python_frontend.subclasses.gradients import GradientForm, carriers_of
from thunder_python_frontend.subclasses.purity import guard_code


def flat_form(state: TracingState, tensor: torch.Tensor) -> Flat:
    """Give a tensor as the trace has it. An external one's members become arguments at its first use."""
    if (flat := state.subclasses.find(tensor)) is not None:
        return flat
    external = state.externals.find(tensor)
    if external is None:
        raise CannotCompile(f"it uses a {type(tensor).__name__} that came from code which cannot be traced")
    path, prologue = external.path, state.prologue
    guard_code(state, type(tensor))
    form, leaves, sizes = flatten(tensor)
    prologue.note(path, f"a {form.kind.__name__} with {reprlib.repr(form.context)}")
    prologue.note(f"{path}.requires_grad", str(form.requires_grad))
    history = state.inputs.history
    is_symbolic = any([history.is_symbolic(f"{path}.sizes[{at}]", size) for at, size in enumerate(sizes)])  # noqa: C419
    if not is_symbolic:
        prologue.note(f"{path}.shape", str(list(sizes[: form.ndim])))
    if not is_symbolic and has_plain_outline(tensor, form):
        names = tuple(form.members)
        parts = prologue.unpack("parts", Call(outline, (external.source, names)))
        prologue.check(Equals(Item(parts, 0), Constant(copy.deepcopy(outline(tensor, names)[0]), "outline")))
    else:
        parts = prologue.unpack("parts", Call(flatten, (external.source,)))
        prologue.check(Equals(Item(parts, 0), Constant(frozen(form), "form")))
        if is_symbolic:
            sizes = state.externals.read(sizes, f"{path}.sizes", Item(parts, 2))
        else:
            prologue.check(Equals(Item(parts, 2), sizes))
    for index, (name, leaf) in enumerate(zip(leaf_names(form), leaves)):
        _add_argument(state, leaf, f"{path}.{name}", Item(Item(parts, 1), index))
    flat = Flat(form, leaves, sizes)
    state.subclasses.add(tensor, flat)
    return flat


def carriers_for(state: TracingState, tensor: torch.Tensor, gradient: GradientForm) -> tuple[torch.Tensor, ...]:
    """Give the carriers by which an external tensor gets a gradient of this form."""
    flat, external = flat_form(state, tensor), state.externals.find(tensor)
    assert external is not None
    found = next((carriers for form, carriers in flat.carriers if form == gradient), None)
    if found is None:
        found = carriers_of(tensor, gradient)
        source = state.prologue.unpack("carriers", Call(carriers_of, (external.source, Constant(gradient, "gradient"))))
        for index, carrier in enumerate(found):
            _add_argument(state, carrier, f"{external.path}.carrier{len(flat.carriers)}_{index}", Item(source, index))
        flat.carriers.append((gradient, found))
    return found


def _add_argument(state: TracingState, tensor: torch.Tensor, path: str, source: Any) -> None:
    external = state.externals.find(state.externals.read(tensor, path, source))
    assert external is not None
    state.inputs.add_tensor(external)


def frozen(form: Form) -> Form:
    """Copy a form, so that a later change to an object in it makes the guard fail."""
    if any(isinstance(leaf, torch.Tensor) for leaf in tree_leaves(form.context)):
        raise CannotCompile(f"{form.kind.__name__}.__tensor_flatten__ has a tensor in its metadata")
    context = form.context
    with contextlib.suppress(Exception):  # what cannot be copied, or is equal only to itself, is guarded as it is
        copied = copy.deepcopy(context)
        context = copied if copied == context else context
    members = {name: frozen(member) if type(member) is Form else member for name, member in form.members.items()}
    return form._replace(context=context, members=members)
