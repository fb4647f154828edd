"""Pickles the parts of a lowered program. Our own data is copied; whatever else it holds is saved as a reference.

So a saved program has no tensor and no object of the user's in it, and one that needs such an object is not saved.
"""

from __future__ import annotations

import collections
import contextvars
import decimal
import functools
import io
import operator
import pickle
import sys
import types
from collections.abc import Callable, Iterable
from typing import Any, NoReturn

import attrs
import torch

from thunder_core.errors import CannotLoad, CannotSave
from thunder_core.executors.base import Decline, Executor, Fusion, FusionExecutor
from thunder_core.fingerprints import is_faithful
from thunder_core.ir.functions import is_generated, recipe_for
from thunder_core.ir.proxies import AnyProxy
from thunder_core.ir.saved_forms import ByPath
from thunder_core.ir.symbol import BoundSymbol, Symbol
from thunder_core.ir.trace import Trace
from thunder_core.options import compiling
from thunder_core.pipeline.compilation import Compilation
from thunder_core.plugins import registry
from thunder_core.private import name_of_aten_operator
from thunder_core.saving.references import Locator, Path, Reference, own_path

_PLAIN_DATA = frozenset({
    complex, range, slice, type(...), type(NotImplemented), collections.Counter, collections.OrderedDict,
    collections.defaultdict, decimal.Decimal, functools.partial, operator.itemgetter, types.MethodType, torch.Size,
    torch.device,
})  # fmt: skip
# A program relies on nothing about these but their identity, and what its guards read from them.
_ONLY_IDENTITIES = (dict, object, contextvars.ContextVar)

Reduction = tuple[Any, ...]


class Writer(pickle.Pickler):
    """Writes one object after another. A later one may share parts with an earlier one."""

    def __init__(self, function: Any, traces: Iterable[Trace], hints: dict[int, Path]) -> None:
        self._stream = io.BytesIO()
        super().__init__(self._stream, pickle.HIGHEST_PROTOCOL)
        self.references: list[Reference] = []
        self._function = function
        self._locator = Locator(function, hints)
        self._packages = registry().packages()
        self._globals = _module_level_objects(self._packages)
        self._is_data: dict[type, bool] = {}
        claimed = (line for trace in traces for line in trace.bound_symbols if line.sym.executor is not None)
        self._callers = {id(line.sym.python_impl): line for line in claimed}

    def write(self, value: Any) -> bytes:
        self._stream.seek(0)
        self._stream.truncate()
        try:
            self.dump(value)
        except (pickle.PicklingError, RecursionError) as error:
            raise CannotSave(str(error)) from error
        return self._stream.getvalue()

    def reducer_override(self, value: Any) -> Any:
        kind = type(value)
        is_data = self._is_data.get(kind)
        if is_data is None:
            is_special = issubclass(kind, (type, AnyProxy, ByPath, Compilation, Executor, Symbol))
            is_plain = kind in _PLAIN_DATA or issubclass(kind, tuple) or self._is_ours(kind)
            is_data = self._is_data[kind] = is_plain and not is_special
        if is_data and id(value) not in self._globals and id(value) not in self._callers:
            return NotImplemented
        return self._reduce(value, is_data)

    def _is_ours(self, definition: Any) -> bool:
        return str(getattr(definition, "__module__", "")).partition(".")[0] in self._packages

    def _reduce(self, value: Any, is_data: bool) -> Any:
        kind = type(value)
        caller = self._callers.get(id(value))
        if caller is not None and caller.sym.is_fusion and value is not None:
            return _reduce_fusion(caller)
        if kind is ByPath:
            return self._by_reference(value.target)
        if kind is Compilation:
            return _compilation, ()
        if issubclass(kind, (type, types.FunctionType)) and self._is_ours(value) and own_path(value) is not None:
            return NotImplemented
        if issubclass(kind, Executor) and registry().has_contributed(value):
            return _installed_executor, (value.name,)
        if id(value) in self._globals:
            return _module_level_object, self._globals[id(value)]
        if kind is Symbol:
            return _reduce_symbol(value)
        if issubclass(kind, AnyProxy):  # without the object that it stood for while it was traced
            reduction: Any = object.__reduce_ex__(value, 2)
            attributes, slots = reduction[2]
            return *reduction[:2], (attributes, slots | {"value": None})
        if is_generated(value):
            return recipe_for(value).__reduce__()
        if is_data:
            return NotImplemented
        if caller is not None and _is_chosen_by_its_executor(caller):
            return _operator_function, (caller.sym.executor, caller.subsymbols[0])
        return self._by_reference(value)

    def _by_reference(self, target: Any) -> Reduction:
        if id(target) in self._globals:
            return _module_level_object, self._globals[id(target)]
        if (path := name_of_aten_operator(target)) is not None:
            return _aten_operator, (path,)
        reference = self._locator.reference(target)
        is_known = target is self._function or type(target) in _ONLY_IDENTITIES
        if reference is None or not (is_known or is_faithful(reference.fingerprint)):
            raise CannotSave(f"it holds {_describe(target)}, which another process could not find again")
        self.references.append(reference)
        return _referenced, (len(self.references) - 1,)


class Reader(pickle.Unpickler):
    """Reads what a `Writer` wrote, in the same order, for a function like the one that it was written for."""

    def __init__(self, function: Any, references: list[Reference]) -> None:
        self._stream = io.BytesIO()
        super().__init__(self._stream)
        self._resolved = _Resolved(function, references)

    def read(self, data: bytes, compilation: Compilation | None = None) -> Any:
        self._resolved.compilation = compilation
        self._stream.seek(0)
        self._stream.truncate()
        self._stream.write(data)
        self._stream.seek(0)
        try:
            return self.load()
        except pickle.UnpicklingError as error:
            raise CannotLoad(str(error)) from error

    def resolve_all(self) -> None:
        """Look up now what the remaining objects refer to, since that could change before they are read."""
        for index in range(len(self._resolved.references)):
            self._resolved.target(index)

    def find_class(self, module: str, name: str) -> Any:
        found = super().find_class(module, name)
        if found is _referenced:
            return self._resolved.target
        return self._resolved.current_compilation if found is _compilation else found


@attrs.define
class _Resolved:
    """Apart from the reader, whose memo holds these methods: a cycle would keep the function alive."""

    function: Any
    references: list[Reference]
    compilation: Compilation | None = None
    _targets: dict[int, Any] = attrs.Factory(dict)

    def target(self, index: int) -> Any:
        if index not in self._targets:
            self._targets[index] = self.references[index].resolve(self.function)
        return self._targets[index]

    def current_compilation(self) -> Compilation | None:
        return self.compilation


def _referenced(index: int) -> NoReturn:
    raise CannotLoad("only a Reader knows a saved program's references")


def _compilation() -> NoReturn:
    raise CannotLoad("only a Reader knows a saved program's compilation")


def _describe(target: Any) -> str:
    kind = type(target)
    if kind is types.CodeType:
        return f"the code of {target.co_qualname}"
    is_named = issubclass(kind, (type, types.FunctionType))
    return f"the {kind.__name__} {target.__qualname__}" if is_named else f"a {kind.__name__}"


def _module_level_objects(packages: frozenset[str]) -> dict[int, tuple[str, str]]:
    """The globals of our packages, such as symbols and sentinels, which code compares by identity."""
    modules = [(name, module) for name, module in list(sys.modules.items()) if name.partition(".")[0] in packages]
    return {
        id(value): (module_name, name)
        for module_name, module in modules
        for name, value in list(vars(module).items())
        if type(value) is object or type(value).__module__.partition(".")[0] in packages
    }


def _module_level_object(module: str, name: str) -> Any:
    __import__(module)
    return vars(sys.modules[module])[name]


def _aten_operator(path: str) -> Any:
    return operator.attrgetter(path)(torch.ops)


def _installed_executor(name: str) -> Executor:
    return registry().contributions("thunder_executors")[name][1]


def _reduce_symbol(symbol: Symbol) -> Reduction:
    for language in registry().all("thunder_languages"):
        if language.symbols.get(symbol.id) is symbol:
            return _symbol_of_a_language, (symbol.id,)
    fields = {field.name: getattr(symbol, field.name) for field in attrs.fields(Symbol)}
    fields["meta"] = _lost_meta
    return functools.partial(Symbol, **fields), ()


def _symbol_of_a_language(id: Any) -> Symbol:
    return registry().symbol(id)


def _lost_meta(*args: Any, **kwargs: Any) -> NoReturn:
    raise TypeError("This symbol was made for one line of a saved program, and cannot be called on other proxies")


def _reduce_fusion(line: BoundSymbol) -> Reduction:
    executor = line.sym.executor
    if line.sym.fusion is None or not isinstance(executor, FusionExecutor):
        raise CannotSave(f"{line.sym.name} has no region from which it could be compiled again")
    return _compiled_fusion, (executor, line.sym.fusion, executor.target())


def _compiled_fusion(executor: FusionExecutor, fusion: Fusion, target: str) -> Callable[..., Any]:
    assert fusion.region.compilation is not None
    with compiling(fusion.region.compilation.data), fusion.region.as_trace().recording():
        compiled = executor.restore(fusion.region, fusion.spec if target == executor.target() else None)
    if isinstance(compiled, Decline):
        raise CannotLoad(f"the executor {executor.name} declines a region here: {compiled.reason}")
    return compiled


def _is_chosen_by_its_executor(line: BoundSymbol) -> bool:
    """Whether the line's function is one that its executor has for the original line, and that has no other name."""
    function = line.sym.python_impl
    if line.sym.executor is None or len(line.subsymbols) != 1 or type(function) is not types.FunctionType:
        return False
    original = line.subsymbols[0]
    is_its_own = function is not original.spelling and function is not original.sym.python_impl
    return is_its_own and own_path(function) is None and _operator_function(line.sym.executor, original) is function


def _operator_function(executor: Executor, original: BoundSymbol) -> Callable[..., Any] | None:
    implementation = executor.implementation(original)
    return implementation.op.python_impl if implementation and implementation.op else None
