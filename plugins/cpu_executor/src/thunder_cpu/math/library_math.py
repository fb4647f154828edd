"""Calls to math libraries for the rarer functions: to SLEEF if PyTorch exports it, or else to C's, lane by lane."""

from __future__ import annotations

from thunder_cpu.llvm.builder import Value, bits_of, concatenated
from thunder_cpu.llvm.linking import torch_function
from thunder_cpu.processor import Processor

# SLEEF names a function by its error bound, in tenths of an ulp.
_SLEEF_SUFFIXES = {"erfc": "_u15", "nextafter": ""}
_NOT_FROM_SLEEF = ("fmod", "sinh", "cosh", "asinh", "acosh", "lgamma")  # it gives up on large arguments


def call_library(name: str, processor: Processor, *operands: Value) -> Value:
    """Call the function of this name on each lane of the operands."""
    function = operands[0].function
    type = operands[0].type
    lanes = max(operand.lanes for operand in operands)
    operands = tuple(operand.spread(lanes) for operand in operands)
    width = processor.vector_bytes * 8 // bits_of(type)
    vector_name = f"Sleef_{name}{type[0]}{width}{_SLEEF_SUFFIXES.get(name, '_u10')}"
    if name in _NOT_FROM_SLEEF or not torch_function(vector_name):
        scalar_name = f"{name}f" if type == "float" else name
        results = [function.call(scalar_name, [x.lane(lane) for x in operands], type) for lane in range(lanes)]
        return function.vector(results)
    # Even a scalar goes through the vector function: computed twice, a value must come out the same.
    results = []
    for first in range(0, lanes, width):
        picks = [min(lane, lanes - 1) for lane in range(first, first + width)]
        results.append(function.call(vector_name, [x.shuffle(picks) for x in operands], type, width))
    return concatenated(results).shuffle(range(lanes))
