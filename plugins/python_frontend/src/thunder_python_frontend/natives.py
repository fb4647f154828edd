"""The table of functions that are not traced into, and what is done in place of each.

A *model* takes the tracing and the call's arguments. A C function that is not here refuses the trace.
"""

from __future__ import annotations

import abc
import bisect
import collections
import contextvars
import decimal
import functools
import gc
import importlib
import itertools
import math
import operator
import os
import re
import sys
import threading
import types
import weakref
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import torch

from thunder_core import is_tracing
from thunder_core.runtime.jit import jit
from thunder_python_frontend import (
    arrays,
    attention,
    attributes,
    autograd,
    builtin_models,
    callbacks,
    deferred,
    fast_paths,
    libraries,
    modes,
    operators,
    polyfills,
    private,
    randomness,
    scopes,
    stack,
    tensors,
    text,
)
from thunder_python_frontend.rewriter import ARITHMETIC
from thunder_python_frontend.values import ABSENT, ATOMS, NAMED, has_type

if TYPE_CHECKING:
    from thunder_python_frontend.tracer import Tracing

Model = Callable[..., Any]

# The methods of these depend on nothing but their arguments.
PURE_TYPES = (
    *ATOMS, slice, type, re.Pattern, re.Match, decimal.Decimal, types.CodeType, types.GenericAlias, types.UnionType,
    types.FunctionType, types.BuiltinFunctionType, types.ModuleType,
)  # fmt: skip
COMPARISONS = frozenset({"__eq__", "__ne__", "__lt__", "__le__", "__gt__", "__ge__"})

_PURE_MODULES = frozenset({"math", "cmath", "_struct", "unicodedata", "binascii", "zlib", "_codecs", "_string"})
_PURE_FUNCTIONS = (chr, ord, bin, hex, oct, str.maketrans, sys.intern, os.fspath, torch.promote_types, torch.can_cast)

# Methods that mean the same in every built-in type that has them.
PROTOCOL_METHODS: dict[str, Model] = {
    "__getattribute__": attributes.default_get_attribute,
    "__setattr__": attributes.default_set_attribute,
    "__delattr__": attributes.default_set_attribute,
    "__set__": attributes.set_natively,
    "__delete__": attributes.set_natively,
    "__get__": lambda tracing, descriptor, instance, cls=None: attributes.bind_natively(
        tracing, descriptor, ABSENT if instance is None else instance, cls or type(instance)
    ),
}

_POLYFILLS: dict[Any, Callable[..., Any]] = {
    all: polyfills.all_,
    any: polyfills.any_,
    map: polyfills.map_,
    filter: polyfills.filter_,
    sorted: polyfills.sort,
    math.prod: polyfills.product,
    functools.reduce: polyfills.reduce,
    functools.partial.__call__: polyfills.call_partial,
    functools.cached_property.__get__: polyfills.get_cached_property,
    itertools.accumulate: polyfills.accumulate,
    itertools.compress: polyfills.compress,
    itertools.dropwhile: polyfills.drop_while,
    itertools.filterfalse: polyfills.filter_false,
    itertools.groupby: polyfills.group_by,
    itertools.starmap: polyfills.star_map,
    itertools.takewhile: polyfills.take_while,
    operator.attrgetter: polyfills.attribute_getter,
    operator.itemgetter: polyfills.item_getter,
    operator.methodcaller: polyfills.method_caller,
    bisect.bisect_left: polyfills.bisect_left,
    bisect.bisect_right: polyfills.bisect_right,
    private.group_tensors: polyfills.group_tensors,
    collections._count_elements: polyfills.count_elements,  # type: ignore[attr-defined]
    object.__ne__: polyfills.not_equal,
    object.__reduce_ex__: polyfills.reduce_object,
    object.__getstate__: polyfills.default_state,
    types.SimpleNamespace.__init__: polyfills.init_namespace,
    types.SimpleNamespace.__eq__: polyfills.namespaces_equal,
    types.SimpleNamespace.__ne__: polyfills.not_equal,
    types.SimpleNamespace.__reduce__: polyfills.reduce_namespace,
}

# Iterators that never look inside an item, and how many of their first arguments are iterables.
_ITERATORS: dict[Any, int] = {
    **dict.fromkeys((zip, itertools.chain, itertools.product, itertools.zip_longest), sys.maxsize),
    **dict.fromkeys((enumerate, itertools.islice, itertools.cycle, itertools.pairwise, itertools.tee), 1),
    **dict.fromkeys((itertools.combinations, itertools.combinations_with_replacement, itertools.permutations), 1),
    itertools.count: 0,
}

# These read hidden state and change nothing, so the prologue can ask again.
_AMBIENT = (
    weakref.ref.__call__, os.getpid, os.cpu_count, threading.get_ident, abc.get_cache_token,
    importlib.import_module, gc.isenabled, torch.get_num_threads, torch.is_anomaly_enabled, torch.cuda.is_available,
    torch.cuda.is_initialized, torch.cuda.current_device, torch.cuda.device_count, torch.cuda.get_device_capability,
    torch.cuda.is_bf16_supported, torch.get_float32_matmul_precision, torch.accelerator.is_available,
    torch.accelerator.current_accelerator, torch.cuda.is_current_stream_capturing, re.compile, *private.AMBIENT_QUERIES,
)  # fmt: skip


def call_pure(function: Any, tracing: Tracing, /, *args: Any, **kwargs: Any) -> Any:
    return function(*tracing.plain(args), **tracing.plain(kwargs))


def is_pure(function: Any) -> bool:
    owner = function.__self__
    return has_type(owner, types.ModuleType) and owner.__name__ in _PURE_MODULES


def _polyfilled(polyfill: Any, tracing: Tracing, /, *args: Any, **kwargs: Any) -> Any:
    return tracing.call(polyfill, args, kwargs)


def _make_iterator(kind: Any, tracing: Tracing, /, *args: Any, **kwargs: Any) -> Any:
    count = _ITERATORS[kind]
    options = {name: value if name == "fillvalue" else tracing.plain(value) for name, value in kwargs.items()}
    return kind(*map(tracing.iterate, args[:count]), *tracing.plain(args[count:]), **options)


def _ambient(function: Any, tracing: Tracing, /, *args: Any, **kwargs: Any) -> Any:
    return tracing.outside.ambient(function, tuple(map(tracing.concrete, args)), kwargs)


def _constant(answer: Any, tracing: Tracing, /, *args: Any, **kwargs: Any) -> Any:
    return answer


def _unwrapped(wrapper: Any, tracing: Tracing, /, *args: Any, **kwargs: Any) -> Any:
    return tracing.call(tracing.get_attribute(wrapper, "__wrapped__"), args, kwargs)


def _itself(method: Any, tracing: Tracing, instance: Any) -> Any:
    return instance


def _lazy_attribute(function: Any, tracing: Tracing, owner: Any, name: str) -> Any:
    return attributes.lazy_attribute(tracing, owner, name)


def _jit(tracing: Tracing, target: Any = None, /, **options: Any) -> Any:
    """A jitted function would be inlined in any case. Without a target, `jit` gives a decorator."""
    return tracing.outside.pin(jit).value if target is None else target


def _current_exception(tracing: Tracing) -> Any:
    if sys.exception() is not None and sys.exception() is tracing.callers_exception:
        tracing.refuse("it looks at an exception that its caller is handling")
    return sys.exc_info()


def _cached_call(tracing: Tracing, cache: Any, /, *args: Any, **kwargs: Any) -> Any:
    """A `functools.lru_cache`. Its answers are state, which the prologue reads by asking again."""
    key = (*args, *kwargs.values())
    can_ask_again = tracing.outside.known(cache) is not None and tracing.outside.operand(key) is not ABSENT
    if can_ask_again and not any(has_type(item, torch.Tensor) for item in key):
        if tracing.first_time("cached call", id(cache), *map(id, key)):  # a second one is answered from the cache
            callbacks.check_cached_call(tracing, cache.__wrapped__, key)
        return tracing.outside.ambient(cache, args, kwargs)
    # With a symbolic size in the key, the function itself is traced. That is the same if it is pure.
    effects = len(tracing.log) + tracing.draws
    result = _unwrapped(cache, tracing, *args, **kwargs)
    if len(tracing.log) + tracing.draws > effects or has_type(result, torch.Tensor):
        tracing.refuse("it calls a cached function with effects or tensors, on a key that is made during the call")
    return result


def _operator_models() -> dict[Any, Model]:
    found: dict[Any, Model] = {}
    for name in ARITHMETIC:
        found[getattr(operator, f"__{name}__")] = functools.partial(operators.binary, name=name)
        found[getattr(operator, f"__i{name}__")] = functools.partial(operators.in_place, name=name)
    for name in ("eq", "ne", "lt", "le", "gt", "ge"):
        found[getattr(operator, name)] = functools.partial(operators.compare, name=name)
    for name in ("neg", "pos", "invert", "abs"):
        found[getattr(operator, name)] = functools.partial(operators.unary, name=name)
    return found | {
        abs: found[operator.abs],
        operator.truth: operators.truth,
        operator.not_: lambda tracing, value: not tracing.truth(value),
        operator.is_: operators.is_same,
        operator.is_not: lambda tracing, left, right: not tracing.is_same(left, right),
        operator.getitem: operators.get_item,
        operator.setitem: lambda tracing, owner, key, value: tracing.store_item(value, owner, key),
        operator.delitem: operators.delete_item,
        operator.contains: lambda tracing, container, item: tracing.is_in(item, container),
    }


@functools.cache
def _table() -> dict[int, tuple[Any, Model]]:
    """Keyed by `id`, because hashing a callable could run the user's code. Each key is kept alive."""
    models: dict[Any, Model] = {
        **{function: functools.partial(call_pure, function) for function in _PURE_FUNCTIONS},
        **{function: functools.partial(_polyfilled, polyfill) for function, polyfill in _POLYFILLS.items()},
        **{function: functools.partial(_polyfilled, new) for function, new in libraries.stand_ins().items()},
        **{kind: functools.partial(_make_iterator, kind) for kind in _ITERATORS},
        **{function: functools.partial(_ambient, function) for function in _AMBIENT},
        **{function: functools.partial(_constant, answer) for function, answer in private.CONSTANT_QUERIES.items()},
        **_operator_models(),
        **builtin_models.models(),
        **attention.models(),
        **autograd.models(),
        **callbacks.models(),
        **deferred.models(),
        **fast_paths.models(),
        **modes.models(),
        **randomness.models(),
        **scopes.models(),
        **tensors.models(),
        vars(itertools.chain)["from_iterable"]: lambda tracing, _, items: tracing.call(
            polyfills.chain_from_iterable, (items,), {}
        ),
        itertools.repeat: lambda tracing, item, *times: itertools.repeat(item, *tracing.plain(times)),
        type(functools.cache(len)).__call__: _cached_call,
        weakref.ref.__init__: lambda tracing, *args: None,
        sys.getrecursionlimit: functools.partial(_ambient, stack.recursion_limit),
        sys.exc_info: _current_exception,
        is_tracing: lambda tracing: True,
        jit: _jit,
        str.join: text.join,
        str.format: text.format_string,
        contextvars.copy_context: lambda tracing: tracing.refuse_call(contextvars.copy_context),
    }
    # Some of these have no hash.
    queries: list[tuple[Any, Model]] = [(query, functools.partial(_ambient, query)) for query in libraries.queries()]
    return {id(function): (function, model) for function, model in (*models.items(), *queries)}


# Python functions of libraries that may not be loaded, by module and qualified name. Each model gets the function.
_BY_NAME: dict[tuple[str, str], Model] = {
    ("torch._compile", "_disable_dynamo.<locals>.inner"): _unwrapped,
    ("torch._dynamo.eval_frame", "DisableContext.__call__.<locals>._fn"): _unwrapped,
    ("torch._dynamo.external_utils", "wrap_inline.<locals>.inner"): _unwrapped,
    ("torch.autograd.function", "once_differentiable.<locals>.wrapper"): _unwrapped,
    ("torch.utils.checkpoint", "checkpoint"): lambda _, /, *args, **kwargs: autograd.checkpoint(*args, **kwargs),
    ("torch._higher_order_ops.wrap", "TagActivationCheckpoint.__call__"): (
        lambda _, tracing, operator, /, *args, **kwargs: autograd.checkpoint(tracing, *args, use_reentrant=False)
    ),
    ("torch._dynamo.mutation_guard", "GenerationTracker.tag"): lambda *args: None,  # Dynamo patches Module.__init__
    ("torch.autograd.profiler", "record_function.__init__"): lambda *args, **kwargs: None,
    ("torch.autograd.profiler", "record_function.__enter__"): _itself,
    ("torch.autograd.profiler", "record_function.__exit__"): lambda *args: None,
    ("transformers.utils.import_utils", "_LazyModule.__getattr__"): _lazy_attribute,
    ("torch._ops", "_Ops.__getattr__"): _lazy_attribute,
    ("torch._ops", "_OpNamespace.__getattr__"): _lazy_attribute,
    ("torch._ops", "_HigherOrderNamespace.__getattr__"): _lazy_attribute,
    ("torch._ops", "OpOverloadPacket.__getattr__"): _lazy_attribute,
    ("logging", "getLogger"): _ambient,
    ("logging", "Logger.isEnabledFor"): _ambient,
    ("logging", "Logger._log"): deferred.log_record,
    ("functools", "singledispatch.<locals>.dispatch"): _ambient,
    ("json", "dumps"): callbacks.call_with_callbacks,
    ("json", "loads"): callbacks.call_with_callbacks,
    ("re", "_compile"): _ambient,
    ("typing", "_tp_cache.<locals>.decorator.<locals>.inner"): _ambient,
    ("importlib.util", "find_spec"): _ambient,
}


def find_model(function: Any) -> Model | None:
    entry = _table().get(id(function))
    if entry is not None:
        return entry[1]
    if type(function) is types.FunctionType:
        module = function.__globals__.get("__name__", "")
        model = _BY_NAME.get((module, function.__code__.co_qualname))
        if model is not None:
            return functools.partial(model, function)
        if arrays.is_numpy_function(function):
            return lambda tracing, /, *args, **kwargs: tracing.arrays.call(function, args, kwargs)
    return None


def is_named_callable(value: Any) -> bool:
    """Callables that the tracer recognises by what they are, so that their type says too little."""
    return (
        id(value) in _table() or has_type(value, NAMED) or type(value).__name__ in ("ufunc", "_ArrayFunctionDispatcher")
    )
