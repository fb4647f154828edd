"""Records the program's calls of PyTorch as the lines of the computation."""

from __future__ import annotations

import contextlib
import enum
import numbers
from collections.abc import Callable, Sequence
from typing import Any

import torch

from thunder_core import (
    AnyProxy,
    BoundSymbol,
    Builder,
    CannotCompile,
    FloatProxy,
    IntegerProxy,
    Proxy,
    Size,
    SourceLocation,
    Symbol,
    Tag,
    TensorProxy,
    Trace,
    get_compile_data,
    tensors_among,
    tracectx,
)
from thunder_core.ir.journal import Journal
from thunder_core.ir.proxies import number_proxy, proxy_like
from thunder_core.ir.sizes import Int
from thunder_core.pipeline.eager import call_eagerly
from thunder_core.plugins import registry
from thunder_core.pytree import tree_leaves, tree_map
from thunder_prims.annotations import ArgumentFacts
from thunder_prims.tags import AutogradTag
from thunder_python_frontend import private
from thunder_python_frontend.recording import autograd, transforms
from thunder_python_frontend.recording.attention import with_choice
from thunder_python_frontend.recording.callables import function_behind, is_operator, takes_proxies
from thunder_python_frontend.recording.context import AutogradNotes
from thunder_python_frontend.recording.eager_layout import match_eager_layout
from thunder_python_frontend.recording.early_checks import with_early_checks
from thunder_python_frontend.recording.examples import Examples, require_ordinary
from thunder_python_frontend.recording.observation import record_opaque
from thunder_python_frontend.recording.python_draws import record_draw
from thunder_python_frontend.recording.queries import CONSTANT_ATTRIBUTES, QUERIES
from thunder_python_frontend.recording.ranges import assume_same_ranges
from thunder_python_frontend.values import make_shape
from thunder_torch_ops.aten import aten_name, decomposition_of
from thunder_torch_ops.attention.choice import ATTENTION_FUNCTIONS, Switches
from thunder_torch_ops.autocast import autocast_state, cast_arguments
from thunder_torch_ops.autograd_symbols import autograd_grad
from thunder_torch_ops.definition import Undecomposed, opaque_if, path_of, resolve, spellings, with_out
from thunder_torch_ops.gaps import note_gap
from thunder_torch_ops.opaque import name_of, opaque_symbol
from thunder_torch_ops.private import close_transforms, is_batched
from thunder_torch_ops.transform_symbols import enter_duals

_CONSTANTS = (
    int, float, complex, str, type(None), type(Ellipsis), type, range, enum.Enum, Size, Proxy, torch.Tensor,
    torch.dtype, torch.device, torch.layout, torch.memory_format, torch.Generator,
)  # fmt: skip
_VIEW_ATTRIBUTES: dict[str, Callable[..., Any]] = {
    "mT": lambda recorder, t: recorder.call(torch.transpose, (t, -2, -1), {}),
    "T": lambda recorder, t: recorder.call(torch.permute, (t, tuple(reversed(range(recorder.proxy_of(t).ndim)))), {}),
    "H": lambda recorder, t: recorder.call(torch.conj, (recorder.attribute(t, "T"),), {}),
    "mH": lambda recorder, t: recorder.call(torch.adjoint, (t,), {}),
    "real": lambda recorder, t: recorder.call(torch.real, (t,), {}),
    "imag": lambda recorder, t: recorder.call(torch.imag, (t,), {}),
    "data": lambda recorder, t: recorder.data_of(t),
}
_SAME_IN_EVERY_LANGUAGE = ("__getitem__", "__setitem__")
_TAKING_BOUNDS = tuple(map(resolve, spellings("narrow", "select")))
_SPLITTING = tuple(map(resolve, spellings("tensor_split")))
_RESHAPING_IN_PLACE = {
    resolve(f"{path}_"): resolve(path)
    for path in spellings("t", "transpose", "swapdims", "swapaxes", "squeeze", "unsqueeze", "detach", "as_strided")
    if resolve(f"{path}_")
}


class Recorder:
    """Passes each operator through PyTorch's own dispatcher, and records it. Python is handed the results.

    So errors, dtypes, strides and `requires_grad` are eager's own, with no rule to get wrong. No external tensor is
    written, and no generator advances.
    """

    def __init__(self, name: str = "computation", journal: Journal | None = None) -> None:
        self.trace = Trace(name)
        self.builder = Builder(self.trace, self.trace.bound_symbols, language="torch")
        self.examples = Examples(journal)
        self.autograd = AutogradNotes()
        self._named: set[str] = set()
        self._reshaped: dict[int, TensorProxy] = {}
        self._last_lines: list[BoundSymbol] = []
        self._replacements: dict[Any, Symbol] = {}
        self._outer_switches = Switches.current()
        self._exit = contextlib.ExitStack()
        if (data := get_compile_data()) is not None:
            self.builder.language = data.langctx
            for executor in reversed(data.executors_list):
                self._replacements |= executor.replacements

    def __enter__(self) -> Recorder:
        self._exit.enter_context(self.builder.active())
        if private.has_saved_tensor_hooks():  # the caller's hooks are for the real run
            self._exit.enter_context(torch.autograd.graph.saved_tensors_hooks(torch.detach, lambda saved: saved))
        return self

    def __exit__(self, *exception: Any) -> None:
        if self.autograd.has_transforms:
            close_transforms(any(level.entry is enter_duals for level in self.autograd.levels))
        self._exit.close()
        self.examples.close()

    @property
    def location(self) -> SourceLocation | None:
        """The user's line that new lines are attributed to."""
        return self.builder.location

    @location.setter
    def location(self, location: SourceLocation | None) -> None:
        self.builder.location = location

    def add_input(
        self, tensor: torch.Tensor, name: str, shape: Sequence[Int] | None = None, strides: Sequence[Int] | None = None
    ) -> TensorProxy:
        """Make an external tensor the computation's next argument."""
        require_ordinary(tensor)
        proxy = proxy_like(tensor, name)
        proxy.shape = proxy.shape if shape is None else tuple(shape)
        proxy.strides = proxy.strides if strides is None else tuple(strides)
        self.examples.add_external(tensor, proxy)
        self._add_argument(proxy)
        return proxy

    def add_number(self, value: Any, name: str | None = None, minimum: int | None = None) -> Any:
        """Make a number the next argument. The prologue must guarantee `minimum`: 2, for a tensor's size."""
        if type(value) is int:
            return self._add_argument(IntegerProxy(name, value, minimum=minimum)).as_size()
        return self._add_argument(number_proxy(value, name))

    def add_object(self, value: object, name: str | None = None) -> AnyProxy:
        """Make a generator or a hook the next argument."""
        proxy = AnyProxy(value, name=name)
        self._add_argument(proxy)
        return proxy

    def _add_argument(self, proxy: Any) -> Any:
        self._named.add(proxy.name)
        self.trace.args += (proxy,)
        return proxy

    def knows(self, tensor: torch.Tensor) -> bool:
        """Whether a tensor has a proxy."""
        return self.examples.knows(tensor)

    def proxy_of(self, tensor: torch.Tensor) -> TensorProxy:
        """Give the proxy that stands for a tensor in the trace."""
        proxy: TensorProxy = self.examples.proxy(tensor)
        return proxy

    def suggest_name(self, tensor: torch.Tensor, name: str) -> None:
        """Name a result after the first variable that holds it."""
        if self.knows(tensor) and (proxy := self.proxy_of(tensor)).name not in self._named:
            proxy.name = self.trace.names.claim(name)
            self._named.add(proxy.name)

    def handles(self, function: object) -> bool:
        """Whether `call` takes this function. Any other is the frontend's to trace or to refuse."""
        return is_operator(function) or any(function is replaced for replaced in self._replacements)

    def attribute(self, tensor: torch.Tensor, name: str) -> Any:
        """Read a property of a tensor, other than `grad` and `__dict__`."""
        proxy = self.proxy_of(tensor)
        if name in CONSTANT_ATTRIBUTES:
            return getattr(self.examples.real(tensor), name)
        if name == "shape":
            return make_shape(proxy.shape)
        if name == "nbytes":
            return proxy.numel() * tensor.itemsize
        if name in _VIEW_ATTRIBUTES:
            self.examples.run(getattr, tensor, name)  # for eager's error
            return _VIEW_ATTRIBUTES[name](self, tensor)
        raise CannotCompile(f"it reads a tensor's attribute {name!r}")

    def data_of(self, tensor: torch.Tensor) -> torch.Tensor:
        """Record `tensor.data` as a `detach` whose writes, as in eager, autograd's checks do not see."""
        detached = self.call(torch.detach, (tensor,), {})
        self.builder.lines[-1] = self.builder.lines[-1].marked(AutogradTag.UNCOUNTED).replace(spelling=_data)
        data: torch.Tensor = detached.data
        self.examples.bind(data, self.proxy_of(detached))
        return data

    def call(self, function: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        """Record a call of an operator, and give its example result."""
        self.builder.grad_enabled = torch.is_grad_enabled()
        first_new = len(self.builder.lines)
        try:
            if function in QUERIES:
                return QUERIES[function](self, *args, **kwargs)
            if function in _RESHAPING_IN_PLACE:
                return self._reshape_in_place(function, args, kwargs)
            result = self._operator(self._replacements.get(function, function), tuple(args), kwargs)
            if function in ATTENTION_FUNCTIONS and not self.autograd.levels:  # a transform takes its decomposition
                lines = self.builder.lines[first_new:]
                chosen = (with_choice(line, self.examples, args, kwargs, self._outer_switches) for line in lines)
                self.builder.lines[first_new:] = chosen
            return result
        finally:
            self._spread_placeholders(self.builder.lines[first_new:])

    def _spread_placeholders(self, lines: list[BoundSymbol]) -> None:
        placeholder_storages = self.examples.placeholder_storages
        if not placeholder_storages:
            return
        for line in lines:
            if any(tensor.storage in placeholder_storages for tensor in tensors_among(line.flat_proxy_args)):
                placeholder_storages.update(
                    tensor.storage for tensor in (*tensors_among(line.flat_proxy_outs), *line.written)
                )

    def _operator(self, function: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if function in (torch.Tensor.__getitem__, torch.Tensor.__setitem__):
            args = (args[0], self._with_run_time_bounds(args[1]), *args[2:])
        if function in _TAKING_BOUNDS:
            args = (args[0], *self._with_run_time_bounds(args[1:]))
        if function in _SPLITTING and len(args) > 1 and isinstance(args[1], torch.Tensor):
            args = (args[0], self.call(torch.Tensor.tolist, args[1:2], {}), *args[2:])
        args, kwargs = tree_map(_plain_number, (args, kwargs))
        name = None if self.builder.language == "torch" else _method_name(function)
        if name is not None and name not in _SAME_IN_EVERY_LANGUAGE:
            return self._symbol(registry().language(self.builder.language).method(name), args, kwargs)
        function = function_behind(function)
        if takes_proxies(function):
            return self._symbol(function, args, kwargs)
        symbol = decomposition_of(function)
        for leaf in tree_leaves((args, kwargs)):
            if not isinstance(leaf, _CONSTANTS):
                raise CannotCompile(f"it passes a {type(leaf).__name__} to {name_of(function)}")
        if symbol is None:
            return record_opaque(self.trace, self.examples, function, args, kwargs)
        try:
            return self._decomposed(symbol, function, args, kwargs)
        except Undecomposed as gap:
            undecomposed = gap.with_traceback(None)
        first_new = len(self.builder.lines)
        result = record_opaque(self.trace, self.examples, function, args, kwargs)
        self.builder.lines[first_new:] = note_gap(name_of(function), undecomposed, self.builder.lines[first_new:])
        return result

    def _decomposed(
        self, symbol: Callable[..., Any], function: Callable[..., Any], args: Sequence[Any], kwargs: dict[str, Any]
    ) -> Any:
        if any(isinstance(leaf, FloatProxy) for leaf in tree_leaves((args, kwargs))):
            # A layer's settings have a valid range and special values, which only PyTorch knows.
            opaque_if(path_of(function).startswith("torch.nn.functional."), "a setting that changes")
        try:
            with self.builder.recording() as lines:
                traced = _call_symbol(symbol, *tree_map(self.examples.proxy, (args, kwargs)))
        except CannotCompile:
            raise
        except Exception as error:  # if the arguments are wrong, the opaque call raises eager's own error
            raise Undecomposed(str(error)) from error
        opaque_if(
            any(line.subsymbols and Tag.CHECK in line.tags for line in lines), "it depends on a number that changes"
        )
        if any(Tag.RANDOM in line.tags for line in lines):  # only PyTorch knows a distribution's valid parameters
            opaque_if(
                any(isinstance(leaf, FloatProxy) for leaf in tree_leaves((args, kwargs))), "a setting that changes"
            )
        assume_same_ranges(self.trace, aten_name(function) or getattr(function, "__name__", ""), args, kwargs, lines)
        if lines and lines[-1].sym is symbol and "out" not in kwargs:
            lines[-1] = lines[-1].replace(spelling=function)
        return self._run(function, args, kwargs, lines, traced)

    def _symbol(self, symbol: Callable[..., Any], args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        """Record a call of one of Thunder's own symbols."""
        proxy_args, proxy_kwargs = tree_map(self.examples.proxy, (args, kwargs))
        with self.builder.recording() as lines:
            traced = symbol(*proxy_args, **proxy_kwargs)
        leaves = [leaf for line in lines for leaf in line.leaves()]
        runs_once = any(leaf.sym.executor or leaf.tags & {Tag.COLLECTIVE, Tag.EFFECT} for leaf in leaves)
        can_run = all(leaf.sym.module or leaf.sym.python_impl for leaf in leaves)
        if can_run and not runs_once and all(isinstance(leaf, TensorProxy) for leaf in tree_leaves(traced)):
            with contextlib.suppress(Undecomposed):
                run = symbol if isinstance(symbol, Symbol) else lambda *a, **k: call_eagerly(symbol, a, k)
                return self._run(run, args, kwargs, lines, traced)
        self.builder.extend(lines)
        parents = [self.examples.real(leaf) for leaf in tree_leaves((args, kwargs)) if isinstance(leaf, torch.Tensor)]
        return tree_map(lambda leaf: self.examples.placeholder(leaf, parents), traced)

    def _run(
        self,
        function: Callable[..., Any],
        args: Sequence[Any],
        kwargs: dict[str, Any],
        lines: list[BoundSymbol],
        traced: Any,
    ) -> Any:
        examples = self.examples
        tensors = [leaf for leaf in tree_leaves((args, kwargs)) if isinstance(leaf, torch.Tensor)]
        inputs = [(examples.real(tensor), examples.proxy(tensor)) for tensor in tensors]
        written = {tensor.storage for line in lines for tensor in line.written}
        real_args, real_kwargs = tree_map(examples.real, (args, kwargs))
        with tracectx(None):
            result = examples.run(function, *real_args, **real_kwargs)
        if result is NotImplemented:
            return result
        try:
            traced = match_eager_layout(self.trace, lines, traced, result, inputs)
        except Undecomposed as gap:
            if written:
                raise CannotCompile(f"{name_of(function)} gives {gap}") from gap
            raise
        self.builder.extend(lines)
        for real, proxy in zip(tree_leaves(result), tree_leaves(traced)):
            if real is not None:
                examples.bind(examples.visible(real), proxy)
        return tree_map(examples.visible, result)

    def _with_run_time_bounds(self, index: object) -> Any:
        """Turn each 0-d integer tensor in an index into a number, since eager then gives a view."""

        def number(value: Any) -> Any:
            is_number = (
                isinstance(value, torch.Tensor) and value.ndim == 0 and value.dtype in (torch.int64, torch.int32)
            )
            return self.call(torch.Tensor.item, (value,), {}) if is_number and not is_batched(value) else value

        parts = index if type(index) is tuple else (index,)
        parts = tuple(tree_map(number, part) if isinstance(part, slice) else number(part) for part in parts)
        return parts if type(index) is tuple else parts[0]

    def _reshape_in_place(
        self, function: Callable[..., Any], args: Sequence[Any], kwargs: dict[str, Any]
    ) -> torch.Tensor:
        tensor: torch.Tensor = args[0]
        if self.examples.is_external(tensor):
            if torch.is_grad_enabled() and any(external.requires_grad for external in self.examples.external):
                raise CannotCompile(
                    f"{name_of(function)} changes the shape of an outside tensor that autograd may save"
                )
            # The computation sees a view instead, and the tensor itself changes when all else is done.
            original = self._reshaped[id(tensor)] = self.examples.argument(tensor)
            change = opaque_symbol(function, frozenset({Tag.EFFECT})).bind(original, *args[1:], output=None, **kwargs)
            self._last_lines.append(change.marked(Tag.RESTORES_ALIASING))
        proxy = self.proxy_of(self.call(_RESHAPING_IN_PLACE[function], args, kwargs))
        self.examples.run(function, *map(self.examples.real, args), **kwargs)
        self.examples.bind(tensor, proxy)
        return tensor

    def gradients(
        self, outputs: Any, cotangents: Any = None, retain_graph: bool | None = None, create_graph: bool = False
    ) -> list[tuple[torch.Tensor, torch.Tensor]]:
        """Give what `backward()` would add to each leaf's `grad`, as `(leaf, gradient)`, without adding it."""
        return autograd.gradients(self, outputs, cotangents, retain_graph, create_graph)

    def register_hook(self, tensor: torch.Tensor, hook: Callable[..., Any] | AnyProxy) -> None:
        """Have the backward call `hook`, as Python. It is a constant of the trace, or comes from `add_object`."""
        autograd.register_hook(self, tensor, hook)

    def draw(
        self,
        function: Callable[..., Any],
        generator: AnyProxy,
        args: Sequence[Any],
        kwargs: dict[str, Any],
        example: Any,
    ) -> Any:
        """Have the computation call `function(generator, *args, **kwargs)`, once however often the call starts."""
        return record_draw(self.trace, function, generator, args, kwargs, example)

    def checkpoint(self, run: Callable[[], Any], is_reentrant: bool = False) -> Any:
        """Call `run`, and have backward recompute what it records."""
        return autograd.checkpoint(self, run, is_reentrant)

    def custom_function(
        self, args: Sequence[Any], forward: Callable[..., Any], backward: Callable[..., Any], once: bool = False,
        jvp: Callable[..., Any] | None = None,
    ) -> Any:  # fmt: skip
        """`Function.apply(*args)`: calls `forward(ctx)`, and then `backward(ctx, *grads)` if gradients are needed.

        `once` says that the backward is `once_differentiable`. `jvp(ctx, *tangents)` is given inside a dual level.
        """
        return autograd.custom_function(self, args, forward, backward, once, jvp)

    def finish(self, output: Any) -> Trace:
        """The computation that gives `output`: a tree of tensors, run-time numbers and constants."""
        if any(leaf is inner for leaf in tree_leaves(output) for inner in self.autograd.new_leaves):
            raise CannotCompile("a tensor that it makes a leaf of autograd outlives the call")
        self.examples.data_sizes.fix_ambiguous_layouts(self.builder.lines, tree_map(self.examples.proxy, output))
        lines = autograd.with_flags_set_late(self.trace, self.trace.bound_symbols)
        autograd.require_unwritten(lines, self.autograd.read_by_backward)
        lines = with_early_checks(lines)
        effect = None
        for line in lines:
            if effect is not None and Tag.CHECK in line.tags:
                raise CannotCompile(
                    f"it branches on data after {effect.sym.name}, which cannot be repeated", line.location
                )
            if line.tags & {Tag.EFFECT, Tag.COLLECTIVE}:
                effect = line
        proxies = tree_map(
            lambda leaf: self._reshaped[id(leaf)] if id(leaf) in self._reshaped else self.examples.proxy(leaf), output
        )
        examples = self.examples
        runs_in_order = self._backward_would_raise(lines, output)
        if self.autograd.has_transforms:
            transforms.require_closed(self, tree_leaves(output))
            runs_in_order |= transforms.shares_across_transforms(lines, self.trace.args, proxies)
        return self.trace.with_body(
            lines + self._last_lines,
            proxies,
            is_imperative=runs_in_order,
            parameters=self.examples.parameters(),
            annotations=(ArgumentFacts(examples.weights(), examples.overlapping(), examples.hooked_views()),),
        )

    def _backward_would_raise(self, lines: list[BoundSymbol], output: Any) -> bool:
        """Whether eager's backward would find a saved tensor overwritten.

        The lines then run under PyTorch's own autograd, so that it raises. A check after a write rules that out.
        """
        first_write = next((index for index, line in enumerate(lines) if Tag.WRITE in line.tags), None)
        if first_write is None or any(Tag.CHECK in line.tags for line in lines[first_write:]):
            return False
        if any(line.sym is autograd_grad for line in lines):  # a training step, whose results are only looked at
            return False
        results = [self.examples.real(leaf) for leaf in tree_leaves(output) if isinstance(leaf, torch.Tensor)]
        return private.has_overwritten_saved_tensor(results)


def _call_symbol(symbol: Callable[..., Any], args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    if state := autocast_state():
        args, kwargs = cast_arguments(symbol, (args, kwargs), state)
    kwargs = dict(kwargs)
    out = kwargs.pop("out", None)
    return symbol(*args, **kwargs) if out is None else with_out(symbol, out, args, kwargs)


def _data(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.data


def _method_name(function: Callable[..., Any]) -> str | None:
    """Find the name of a tensor's method. For several operators, `__name__` is that of another method."""
    names = [name for name in dir(torch.Tensor) if getattr(torch.Tensor, name) is function]
    return next((name for name in names if name in ("__truediv__", "__rtruediv__")), next(iter(names), None))


def _plain_number(value: Any) -> Any:
    """NumPy's scalars, as the Python numbers that PyTorch takes them for."""
    return value.item() if type(value).__module__ == "numpy" and issubclass(type(value), numbers.Number) else value
