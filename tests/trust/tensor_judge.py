"""Holds a compiled tensor program against eager: values, metadata, aliasing, writes, gradients and exceptions."""

import dataclasses
import warnings

import torch
from trust.tensor_programs import memory_of

import thunder


@dataclasses.dataclass
class Outcome:
    error: type | None
    buffers: list
    results: list = dataclasses.field(default_factory=list)
    description: list = dataclasses.field(default_factory=list)
    is_mistaken: bool = False


def described(tensor, others):
    """Strides and offsets mean nothing without elements, or on an axis of size 1."""
    facts = {"dtype": tensor.dtype, "shape": tensor.shape, "requires_grad": tensor.requires_grad}
    if tensor.numel():
        facts["strides"] = [stride for stride, size in zip(tensor.stride(), tensor.shape) if size > 1]
        facts["aliases"] = [
            (number, tensor.storage_offset() - other.storage_offset())
            for number, other in enumerate(others)
            if memory_of(other) == memory_of(tensor) and other.numel()
        ]
    return facts


def takes_a_view_for_a_leaf(error, buffers, plain):
    """PyTorch does so after a write through another view has given their base its first history.

    Merely reading the view's `grad_fn` would have prevented the error.
    """
    has_first_history = any(was_plain and buffer.requires_grad for buffer, was_plain in zip(buffers, plain))
    return has_first_history and str(error).startswith("a leaf Variable that requires grad")


def outcome_of(function, call, errors):
    inputs, buffers, leaves = call.make()
    plain = [not buffer.requires_grad for buffer in buffers]
    try:
        results = list(function(*inputs))
    except errors as error:
        return Outcome(type(error), buffers, is_mistaken=takes_a_view_for_a_leaf(error, buffers, plain)), leaves
    return Outcome(
        None, buffers, results, [described(tensor, buffers + results) for tensor in results + buffers]
    ), leaves


def gradients_of(outcome, leaves, seed):
    """Through the results, and through the buffers, to which a write may have given a history."""
    generator = torch.Generator().manual_seed(seed)
    outputs = [tensor for tensor in outcome.results + outcome.buffers if tensor.requires_grad and not tensor.is_leaf]
    cotangents = [torch.randint(-2, 3, output.shape, generator=generator).to(output.dtype) for output in outputs]
    return torch.autograd.grad(outputs, leaves, cotangents, materialize_grads=True) if outputs else ()


def assert_matches_eager(program, **options):
    try:
        _assert_calls_match(program, fallback="error", **options)
    except thunder.FallbackError as error:
        if "branches on data after a write that cannot be put off" not in str(error):  # the one documented limit
            raise
        _assert_calls_match(program, **options)


def _assert_calls_match(program, **options):
    eager, compiled = program.function(), thunder.jit(program.function(), cache=program.cache, **options)
    with warnings.catch_warnings(action="ignore"):
        for call, rounding, gradient_rounding in zip(program.calls, program.roundings, program.gradient_roundings):
            # A write through `.data` changes what eager has saved for backward, and eager does not notice.
            assert_call_matches(
                compiled, eager, call, rounding, None if ".data" in program.source else gradient_rounding
            )


def assert_call_matches(compiled, eager, call, rounding, gradient_rounding):
    expected, their_leaves = outcome_of(eager, call, Exception)
    if expected.is_mistaken:
        return
    actual, our_leaves = outcome_of(compiled, call, expected.error or ())
    assert actual.error is expected.error
    for ours, theirs in zip(actual.description, expected.description, strict=True):
        assert ours == theirs, f"{ours}, where eager has {theirs}"
    values = [{"results": outcome.results, "inputs": outcome.buffers} for outcome in (actual, expected)]
    torch.testing.assert_close(*values, rtol=0, atol=rounding, equal_nan=True)
    if expected.error or gradient_rounding is None:
        return
    try:
        theirs = gradients_of(expected, their_leaves, call.seed)
    except RuntimeError:  # the program has overwritten what eager saved, which the compiled one need not mind
        return
    for ours, gradient in zip(gradients_of(actual, our_leaves, call.seed), theirs, strict=True):
        # Which elements a NaN or an infinity spoils depends on the formula. Where eager has a number, so must we.
        is_number = gradient.isfinite()
        largest = float(gradient[is_number].abs().max()) if is_number.any() else 0
        tolerance = gradient_rounding * max(1, largest / 4)
        torch.testing.assert_close(
            {"gradient": ours[is_number]}, {"gradient": gradient[is_number]}, rtol=0, atol=tolerance
        )
