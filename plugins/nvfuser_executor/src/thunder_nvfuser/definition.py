"""Builds a program's `FusionDefinition`, for one layout of its inputs."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch

from thunder_nvfuser.library import nvfuser
from thunder_nvfuser.program import DTYPE_NAMES, Call, Program, Value

Layout = tuple[tuple[bool | None, ...], tuple[int, ...]]
"""Whether each axis continues the next one in memory, and each axis's place in memory."""


def layout_of(shape: Sequence[int], strides: Sequence[int]) -> Layout:
    """Describe a shape and its strides as nvFuser does."""
    contiguity, stride_order = nvfuser().compute_tensor_descriptor(list(shape), list(strides))
    return tuple(contiguity), tuple(stride_order)


def define(program: Program, layouts: Sequence[Layout]) -> Any:
    """Build a program's `FusionDefinition`. `layouts` are those of the tensors among its inputs."""
    with nvfuser().FusionDefinition() as definition:
        try:
            _record(definition, program, layouts)
            return definition
        except Exception as error:  # the block would print it
            failure = error
    raise failure


def _record(definition: Any, program: Program, layouts: Sequence[Layout]) -> None:
    made: dict[Value, Any] = {}

    def real(argument: Any) -> Any:
        if isinstance(argument, list):
            return list(map(real, argument))
        if isinstance(argument, torch.dtype):
            return getattr(nvfuser().DataType, DTYPE_NAMES[argument])
        return made[argument] if isinstance(argument, Value) else argument

    remaining = iter(layouts)
    for each in program.inputs:
        if each.shape is None:
            made[each.value] = definition.define_scalar(dtype=real(each.value.dtype))
        else:
            contiguity, order = map(list, next(remaining))
            dtype = real(each.value.dtype)
            made[each.value] = definition.define_tensor(list(each.shape), contiguity, dtype, stride_order=order)
    for call in program.calls:
        function = getattr(definition if call.name == "define_scalar" else definition.ops, call.name)
        results = function(*map(real, call.args), **{key: real(value) for key, value in call.kwargs.items()})
        for value, result in zip(call.results, results if len(call.results) > 1 else [results], strict=True):
            _check(call, value, result, real(value.dtype))
            made[value] = result
    for value, target in program.stores:
        definition.add_output(made[value], made[target])
    for value in program.outputs:
        definition.add_output(made[value])


def _check(call: Call, value: Value, result: Any, dtype: Any) -> None:
    """Raise unless a call's result has the expected dtype and rank.

    nvFuser promotes and broadcasts by its own rules.
    """
    if value.ndim is not None and (result.dtype(), result.ndim) != (dtype, value.ndim):
        found = f"{result.dtype()} of rank {result.ndim}"
        expected = f"{dtype} of rank {value.ndim}"
        raise TypeError(f"nvFuser's {call.name} gave {found}, where {expected} was expected")
