"""The table of the functions that are not traced into, with the handler of each.

A call of a C function that is not here makes its caller fall back.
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
from typing import Any

import torch

from thunder_core import is_tracing
from thunder_core.runtime.jit import jit
from thunder_python_frontend import libraries, polyfills, private, stack
from thunder_python_frontend.bytecode.rewriter import ARITHMETIC
from thunder_python_frontend.handlers import (
    Handler,
    attention,
    autograd,
    builtin_functions,
    control_flow,
    flex_attention,
    modes,
    output,
    randomness,
    scopes,
    selective,
    tensor_functions,
    transformer,
    transforms,
)
from thunder_python_frontend.recording.recorder import Recorder
from thunder_python_frontend.semantics import attributes, callbacks, operators, pending_writes, text
from thunder_python_frontend.semantics.plain_values import concrete, plain
from thunder_python_frontend.state.tracing import TracingState
from thunder_python_frontend.values import ABSENT, ATOMS, NAMED, has_type
from thunder_torch_ops.private import qualified_name

# The methods of these depend on nothing but their arguments.
PURE_TYPES = (
    *ATOMS, slice, type, re.Pattern, re.Match, decimal.Decimal, types.CodeType, types.GenericAlias, types.UnionType,
    types.FunctionType, types.BuiltinFunctionType, types.ModuleType,
)  # fmt: skip
COMPARISONS = frozenset({"__eq__", "__ne__", "__lt__", "__le__", "__gt__", "__ge__"})

_PURE_MODULES = frozenset({"math", "cmath", "_struct", "unicodedata", "binascii", "zlib", "_codecs", "_string"})
_PURE_FUNCTIONS = (chr, ord, bin, hex, oct, str.maketrans, sys.intern, os.fspath, torch.promote_types, torch.can_cast)
_SUBSTITUTIONS = (re.Pattern.sub, re.Pattern.subn)  # they may be given a function

# Methods that mean the same in every built-in type that has them.
PROTOCOL_METHODS: dict[str, Handler] = {
    "__getattribute__": attributes.default_get_attribute,
    "__setattr__": attributes.default_set_attribute,
    "__delattr__": attributes.default_set_attribute,
    "__set__": attributes.set_natively,
    "__delete__": attributes.set_natively,
    "__get__": lambda state, descriptor, instance, cls=None: attributes.bind_natively(
        state, descriptor, ABSENT if instance is None else instance, cls or type(instance)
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
_QUERIES = (
    weakref.ref.__call__, os.getpid, os.cpu_count, threading.get_ident, abc.get_cache_token,
    importlib.import_module, gc.isenabled, torch.get_num_threads, torch.is_anomaly_enabled, torch.cuda.is_available,
    torch.get_num_interop_threads, torch.is_anomaly_check_nan_enabled,
    torch.cuda.is_initialized, torch.cuda.current_device, torch.cuda.device_count, torch.cuda.get_device_capability,
    torch.cuda.is_bf16_supported, torch.get_float32_matmul_precision, torch.accelerator.is_available,
    torch.accelerator.current_accelerator, torch.cuda.is_current_stream_capturing, re.compile, *private.SETTING_QUERIES,
)  # fmt: skip


def call_pure(function: Any, state: TracingState, /, *args: Any, **kwargs: Any) -> Any:
    """Run a function that depends only on its arguments now, on plain copies of them."""
    return function(*plain(state, args), **plain(state, kwargs))


def is_pure(function: Any) -> bool:
    """Whether a built-in function belongs to a module of pure functions, such as `math`."""
    owner = function.__self__
    return has_type(owner, types.ModuleType) and owner.__name__ in _PURE_MODULES


def _polyfilled(polyfill: Any, state: TracingState, /, *args: Any, **kwargs: Any) -> Any:
    return state.call(polyfill, args, kwargs)


def _make_iterator(kind: type, state: TracingState, /, *args: Any, **kwargs: Any) -> Any:
    count = _ITERATORS[kind]
    options = {name: value if name == "fillvalue" else plain(state, value) for name, value in kwargs.items()}
    return kind(*[operators.iterate(state, each) for each in args[:count]], *plain(state, args[count:]), **options)


def _guarded_call(function: Callable[..., Any], state: TracingState, /, *args: Any, **kwargs: Any) -> Any:
    return state.externals.guarded_call(function, tuple([concrete(state, each) for each in args]), kwargs)


def _constant(answer: Any, state: TracingState, /, *args: Any, **kwargs: Any) -> Any:
    return answer


def _unwrapped(wrapper: Any, state: TracingState, /, *args: Any, **kwargs: Any) -> Any:
    return state.call(attributes.get_attribute(state, wrapper, "__wrapped__"), args, kwargs)


def _itself(method: Any, state: TracingState, instance: object) -> Any:
    return instance


def _lazy_attribute(function: Callable[..., Any], state: TracingState, owner: object, name: str) -> Any:
    return attributes.lazy_attribute(state, owner, name)


def _jit(state: TracingState, target: Any = None, /, **options: Any) -> Any:
    """Give the target as it is, since a jitted function would be inlined. Without a target, give the decorator."""
    return state.externals.pin(jit).value if target is None else target


def _current_exception(state: TracingState) -> Any:
    if sys.exception() is not None and sys.exception() is state.cursor.callers_exception:
        state.fall_back("it looks at an exception that its caller is handling")
    return sys.exc_info()


def _cached_call(state: TracingState, cache: Any, /, *args: Any, **kwargs: Any) -> Any:
    """Stand for a `functools.lru_cache`. Its answers are state, which the prologue reads by asking again."""
    key = (*args, *kwargs.values())
    can_ask_again = state.externals.find(cache) is not None and state.externals.operand(key) is not ABSENT
    if can_ask_again and not any(has_type(item, torch.Tensor) for item in key):
        if state.first_time("cached call", id(cache), *map(id, key)):  # a second one is answered from the cache
            pending_writes.check_cached_call(state, cache.__wrapped__, key)
        return state.externals.guarded_call(cache, args, kwargs)
    # With a symbolic size in the key, the function itself is traced. That is the same if it is pure.
    effects = state.effects.count
    result = _unwrapped(cache, state, *args, **kwargs)
    if state.effects.count > effects or has_type(result, torch.Tensor):
        state.fall_back("it calls a cached function with effects or tensors, on a key that is made during the call")
    return result


def _operator_handlers() -> dict[Any, Handler]:
    found: dict[Any, Handler] = {}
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
        operator.not_: lambda state, value: not operators.truth(state, value),
        operator.is_: operators.is_same,
        operator.is_not: lambda state, left, right: not operators.is_same(state, left, right),
        operator.getitem: operators.get_item,
        operator.setitem: lambda state, owner, key, value: operators.store_item(state, value, owner, key),
        operator.delitem: operators.delete_item,
        operator.contains: lambda state, container, item: operators.is_in(state, item, container),
    }


@functools.cache
def _table() -> dict[int, tuple[Any, Handler]]:
    """Build the table. It is keyed by `id`, because hashing a callable could run the user's code."""
    handlers: dict[Any, Handler] = {
        **{function: functools.partial(call_pure, function) for function in _PURE_FUNCTIONS},
        **{function: functools.partial(_polyfilled, polyfill) for function, polyfill in _POLYFILLS.items()},
        **{function: functools.partial(_polyfilled, new) for function, new in libraries.stand_ins().items()},
        **{kind: functools.partial(_make_iterator, kind) for kind in _ITERATORS},
        **{function: functools.partial(_guarded_call, function) for function in _QUERIES},
        **{function: functools.partial(_constant, answer) for function, answer in private.CONSTANT_QUERIES.items()},
        **_operator_handlers(),
        **builtin_functions.handlers(),
        **attention.handlers(),
        **autograd.handlers(),
        **{method: functools.partial(callbacks.call_with_callbacks, method) for method in _SUBSTITUTIONS},
        **output.handlers(),
        **transformer.handlers(),
        **transforms.handlers(),
        **control_flow.HANDLERS,
        **flex_attention.HANDLERS,
        **modes.handlers(),
        **randomness.handlers(),
        **scopes.handlers(),
        **selective.handlers(),
        **tensor_functions.handlers(),
        vars(itertools.chain)["from_iterable"]: lambda state, _, items: state.call(
            polyfills.chain_from_iterable, (items,), {}
        ),
        itertools.repeat: lambda state, item, *times: itertools.repeat(item, *plain(state, times)),
        type(functools.cache(len)).__call__: _cached_call,
        weakref.ref.__init__: lambda state, *args: None,
        sys.getrecursionlimit: functools.partial(_guarded_call, stack.recursion_limit),
        sys.exc_info: _current_exception,
        is_tracing: lambda state: True,
        jit: _jit,
        torch.compile: lambda state, model=None, **options: _jit(state, model),
        str.join: lambda state, separator, parts: text.join(state, separator, operators.as_list(state, parts)),
        str.format: text.format_string,
        contextvars.copy_context: lambda state: state.cursor.fall_back_on_call(contextvars.copy_context),
    }
    # Some of these have no hash.
    queries: list[tuple[Any, Handler]] = [
        (query, functools.partial(_guarded_call, query)) for query in libraries.queries()
    ]
    return {id(function): (function, handler) for function, handler in (*handlers.items(), *queries)}


_HINTS_FOR_DYNAMO = ("mark_dynamic", "maybe_mark_dynamic", "mark_static", "mark_static_address", "mark_unbacked")

# Python functions of libraries that may not be loaded, by module and qualified name. Each handler gets the function.
_BY_NAME: dict[tuple[str, str], Handler] = {
    **transforms.BY_NAME,
    **control_flow.BY_NAME,
    **flex_attention.BY_NAME,
    ("torch._compile", "_disable_dynamo.<locals>.inner"): _unwrapped,
    ("torch._dynamo.eval_frame", "DisableContext.__call__.<locals>._fn"): _unwrapped,
    ("torch._dynamo.eval_frame", "_TorchDynamoContext.__call__.<locals>.compile_wrapper"): _unwrapped,
    ("torch._dynamo.eval_frame", "OptimizedModule.__call__"): lambda _, state, /, *args, **kwargs: state.call(
        torch.nn.Module.__call__, args, kwargs
    ),
    ("torch.compiler", "disable"): lambda _, state, fn=None, *args, **kwargs: _jit(state, fn),
    ("torch._dynamo.decorators", "disable"): lambda _, state, fn=None, *args, **kwargs: _jit(state, fn),
    **{("torch._dynamo.decorators", name): lambda *args, **kwargs: None for name in _HINTS_FOR_DYNAMO},
    ("torch._dynamo.external_utils", "wrap_inline.<locals>.inner"): _unwrapped,
    ("torch.distributed.fsdp._fully_shard._fsdp_common", "_dynamo_disable.<locals>.wrapper"): _unwrapped,
    (
        "torch.distributed.fsdp._fully_shard._fsdp_state",
        "disable_if_config_true.<locals>.fsdp_hook_wrapper",
    ): _unwrapped,
    ("torch.autograd.function", "once_differentiable.<locals>.wrapper"): _unwrapped,
    ("torch.utils.checkpoint", "checkpoint"): lambda _, /, *args, **kwargs: autograd.checkpoint(*args, **kwargs),
    ("torch._higher_order_ops.wrap", "TagActivationCheckpoint.__call__"): (
        lambda _, state, operator, /, *args, **kwargs: autograd.checkpoint(state, *args, use_reentrant=False)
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
    ("logging", "getLogger"): _guarded_call,
    ("logging", "Logger.isEnabledFor"): _guarded_call,
    ("logging", "Logger._log"): output.log_record,
    ("functools", "singledispatch.<locals>.dispatch"): _guarded_call,
    ("json", "dumps"): callbacks.call_with_callbacks,
    ("json", "loads"): callbacks.call_with_callbacks,
    ("re", "_compile"): _guarded_call,
    ("typing", "_tp_cache.<locals>.decorator.<locals>.inner"): _guarded_call,
    ("importlib.util", "find_spec"): _guarded_call,
}


def find_handler(function: object) -> Handler | None:
    """Give the handler of a function, if it has one."""
    entry = _table().get(id(function))
    if entry is not None:
        return entry[1]
    if (name := qualified_name(function)) in libraries.stand_ins():
        return functools.partial(_polyfilled, libraries.stand_ins()[name])
    if type(function) is types.FunctionType:
        module = function.__globals__.get("__name__", "")
        if (stand_in := libraries.stand_ins().get(f"{module}:{function.__code__.co_qualname}")) is not None:
            return functools.partial(_polyfilled, stand_in)
        handler = _BY_NAME.get((module, function.__code__.co_qualname))
        if handler is not None:
            return functools.partial(handler, function)
        if callbacks.is_numpy_function(function):
            return lambda state, /, *args, **kwargs: callbacks.call_numpy(state, function, args, kwargs)
    return None


def is_operator(recorder: Recorder, function: object) -> bool:
    """Whether the recorder takes calls of this function."""
    # Asking the recorder hashes the callable, so only about kinds whose hash is not the user's.
    is_safe = type(type(function).__hash__) is not types.FunctionType or type(function).__module__ == "torch._ops"
    return is_safe and recorder.handles(function)


def has_handler(recorder: Recorder, value: object) -> bool:
    """Whether the tracer recognises this callable by its identity, so that a guard on its type says too little."""
    if not callable(value):
        return False
    is_numpys = type(value).__name__ in ("ufunc", "_ArrayFunctionDispatcher")
    return id(value) in _table() or has_type(value, NAMED) or is_numpys or is_operator(recorder, value)
