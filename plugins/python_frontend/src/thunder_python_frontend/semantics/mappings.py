"""Reads and writes single keys of dicts, and guards what hashing a key depends on."""

from __future__ import annotations

import operator
import types
from typing import Any

import torch

from thunder_python_frontend.semantics.plain_values import concrete
from thunder_python_frontend.state.tracing import TracingState
from thunder_python_frontend.values import (
    ABSENT,
    ATOMS,
    RUN_TIME_NUMBERS,
    Address,
    DeferredText,
    container_base,
    has_type,
    is_array,
    type_of,
)


def as_key(state: TracingState, key: Any) -> Any:
    """Give a key that C code can hash and compare. The trace comes to rely on which keys are equal."""
    kind = type(key)
    if kind in ATOMS:
        return key
    if kind is Address:
        _rely_on_identity(state, key.owner)
        state.externals.addresses.append(key)
        return key
    if kind is DeferredText or has_type(key, RUN_TIME_NUMBERS):
        return concrete(state, key)
    hash_method = state.classes.attribute(type_of(key), "__hash__")
    if hash_method is None or is_array(key):
        raise TypeError(f"unhashable type: {kind.__name__!r}")
    if issubclass(kind, tuple) and type(hash_method) is types.WrapperDescriptorType:
        items = [as_key(state, item) for item in tuple.__iter__(key)]
        return key if all(map(operator.is_, items, tuple.__iter__(key))) else tuple(items)
    if type(hash_method) is types.FunctionType and not issubclass(kind, torch.Tensor):
        # C code is about to run these two untraced. Tracing them first guards whatever they read.
        unsaveable_because = state.cursor.unsaveable_because  # the program does not get to see this hash
        concrete(state, state.call(hash_method, (key,), {}))
        state.cursor.unsaveable_because = unsaveable_because
        state.call(operator.eq, (key, key), {})
    elif kind is frozenset:
        state.shadows.contents(key)
    _rely_on_identity(state, key)
    return key


def _rely_on_identity(state: TracingState, value: object) -> None:
    external = state.externals.find(value)
    if external is not None:
        state.externals.keep_distinct(external)


def lookup(state: TracingState, mapping: Any, key: object) -> Any:
    """Give the value for a key, or `ABSENT`."""
    key = as_key(state, key)
    shadow = state.shadows.of(mapping)
    return shadow.get(key) if shadow else container_base(type(mapping)).get(mapping, key, ABSENT)


def has_key(state: TracingState, mapping: Any, key: object) -> bool:
    """Whether a dict has a key."""
    key = as_key(state, key)
    shadow = state.shadows.of(mapping)
    return shadow.has(key) if shadow else container_base(type(mapping)).__contains__(mapping, key)


def store(state: TracingState, mapping: Any, key: object, value: object) -> None:
    """Set the value for a key."""
    key = as_key(state, key)
    shadow = state.shadows.of(mapping)
    if shadow is None:
        container_base(type(mapping)).__setitem__(mapping, key, value)
    else:
        shadow.set(key, value)


def delete_key(state: TracingState, mapping: Any, key: object) -> None:
    """Delete a key, or raise `KeyError`."""
    if not has_key(state, mapping, key):
        raise KeyError(key)
    key = as_key(state, key)
    shadow = state.shadows.of(mapping)
    if shadow is None:
        container_base(type(mapping)).__delitem__(mapping, key)
    else:
        shadow.delete(key)
