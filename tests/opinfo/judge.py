"""Holds `thunder.jit` against eager PyTorch on the entries of PyTorch's OpInfo database.

As a script it sweeps the entries whose names contain any of its arguments, and prints what differs.
"""

import contextlib
import itertools
import sys
import warnings

import attrs
import torch
from torch.testing._internal.common_methods_invocations import op_db
from torch.testing._internal.common_utils import is_iterable_of_tensors
from torch.utils._pytree import tree_leaves, tree_map

import thunder
from thunder_core import Tag

DTYPES = (torch.float32, torch.float64, torch.bfloat16, torch.int64, torch.bool)
ENTRIES = {op.full_name: op for op in op_db}

# A fused chain rounds elsewhere than eager's kernel does, so these are some ten roundings of each type.
TOLERANCES = {torch.float64: 1e-9, torch.complex128: 1e-9, torch.float32: 2e-5, torch.complex64: 2e-5}
TOLERANCES |= {torch.bfloat16: 3e-2, torch.float16: 4e-3}


class Mismatch(AssertionError):
    """Another result than eager's, with no error."""


@attrs.define
class Verdict:
    wrong: list[str] = attrs.Factory(list)
    refused: list[str] = attrs.Factory(list)
    compared: int = 0
    opaque: int = 0


def has_arbitrary_values(op):
    """The random stream may differ from eager's, and uninitialized memory does."""
    is_seeded = "wrapper_set_seed" in getattr(getattr(op.op, "__code__", None), "co_names", ())
    is_random = is_seeded and any(word in op.name for word in ("rand", "dropout", "uniform", "attention"))
    return is_random or "empty" in op.name


def callee(function):
    """OpInfo wraps random operators in a function that seeds them. `run` seeds every call instead."""
    if "wrapper_set_seed" not in getattr(getattr(function, "__code__", None), "co_names", ()):
        return function
    unseeded = function.__globals__ | {"wrapper_set_seed": lambda op, *args, **kwargs: op(*args, **kwargs)}
    return type(function)(function.__code__, unseeded, function.__name__, function.__defaults__, function.__closure__)


def copy_of(value):
    if not isinstance(value, torch.Tensor) or value.layout is not torch.strided:
        return value
    storage = value.untyped_storage().clone()
    copy = torch.empty(0, dtype=value.dtype, device=value.device)
    return copy.set_(storage, value.storage_offset(), value.shape, value.stride()).requires_grad_(value.requires_grad)


def run(function, args, kwargs):
    """The result, the arguments afterwards, and the gradients of a fixed projection of the result."""
    args, kwargs = tree_map(copy_of, (args, kwargs))
    tensors = [leaf for leaf in tree_leaves((args, kwargs)) if isinstance(leaf, torch.Tensor)]
    leaves = [tensor for tensor in tensors if tensor.requires_grad]
    torch.manual_seed(0)
    result = function(*args, **kwargs)
    outputs = [out for out in tree_leaves(result) if isinstance(out, torch.Tensor) and out.requires_grad]
    grads = None
    if outputs and leaves:
        generator = torch.Generator().manual_seed(1)
        cotangents = [torch.randn(out.shape, generator=generator).to(out) for out in outputs]
        grads = torch.autograd.grad(outputs, leaves, cotangents, allow_unused=True)
    return result, tensors, grads


def compare(want, got, what, values, strides=False, precision=0.0):
    if isinstance(want, torch.Tensor) and isinstance(got, torch.Tensor):
        facts = [(t.shape, t.dtype, t.device, t.requires_grad) for t in (want, got)]
        if strides and want.layout is torch.strided and want.numel() > 1:
            facts = [(*f, [s for s, n in zip(t.stride(), t.shape) if n > 1]) for f, t in zip(facts, (want, got))]
        if facts[0] != facts[1]:
            raise Mismatch(f"{what}: expected {facts[0]}, got {facts[1]}")
        if values and want.numel():
            tolerance = max(TOLERANCES[want.dtype], precision) if want.dtype in TOLERANCES else 0
            scale = want.detach().to_dense().abs().nan_to_num(0, 0, 0).max().item() if tolerance else 0
            try:
                torch.testing.assert_close(got, want, rtol=tolerance, atol=tolerance * max(scale, 1), equal_nan=True)
            except AssertionError as error:
                raise Mismatch(f"{what}: {' '.join(str(error).split())}") from None
    elif isinstance(want, (tuple, list)) and type(want) is type(got) and len(want) == len(got):
        for index, pair in enumerate(zip(want, got)):
            compare(*pair, f"{what}[{index}]", values, strides, precision)
    elif type(want) is not type(got) or (want != got and want == want):
        raise Mismatch(f"{what}: expected {want!r:.60}, got {got!r:.60}")


def forms(op, sample):
    """The ways to make the sample's call: as a function, a method, in place, and with `out=`."""
    args, kwargs = (sample.input, *sample.args), sample.kwargs
    function = callee(op.op)
    yield "function", function, args, kwargs
    if op.method_variant is not None:
        yield "method", callee(op.method_variant), args, kwargs
    args, kwargs = tree_map(lambda x: x.detach() if isinstance(x, torch.Tensor) else x, (args, kwargs))
    if op.inplace_variant is not None and not sample.broadcasts_input:
        yield "in place", callee(op.inplace_variant), args, kwargs
    if op.supports_out and "out" not in kwargs:
        with contextlib.suppress(Exception):
            result = run(function, args, kwargs)[0]
            if isinstance(result, torch.Tensor) or is_iterable_of_tensors(result):
                out = (
                    torch.zeros_like(result)
                    if isinstance(result, torch.Tensor)
                    else tuple(map(torch.zeros_like, result))
                )
                yield "out=", function, args, kwargs | {"out": out}


def spread(items, limit):
    items = list(items)
    return items if len(items) <= limit else [items[i * len(items) // limit] for i in range(limit)]


def judge(op, dtypes=DTYPES, samples=12, other_forms=2, device="cpu", **options):
    verdict = Verdict()
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        for dtype in (dtype for dtype in dtypes if op.supports_dtype(dtype, device)):
            wants_grad = op.supports_autograd and dtype in op.supported_backward_dtypes(device)
            chosen = spread(op.sample_inputs(device, dtype, requires_grad=wants_grad), samples)
            for sample in chosen:
                count = None if any(sample is some for some in spread(chosen, other_forms)) else 1
                for form, function, args, kwargs in itertools.islice(forms(op, sample), count):
                    judge_call(
                        verdict, op, f"{dtype} {form}", function, args, kwargs, TOLERANCES.get(dtype, 0), options
                    )
        for error in op.error_inputs(device) if op.error_inputs_func else ():
            sample = error.sample_input
            judge_error(verdict, callee(op.op), (sample.input, *sample.args), sample.kwargs, options)
    return verdict


def jitted(function, options):
    return thunder.jit(lambda *args, **kwargs: function(*args, **kwargs), fallback="error", **options)


def judge_call(verdict, op, label, function, args, kwargs, precision, options):
    try:
        want = run(function, args, kwargs)
    except Exception:
        return  # this form does not fit this sample
    label += f" on {tree_map(lambda x: list(x.shape) if isinstance(x, torch.Tensor) else x, (args, kwargs))}"[:150]
    compiled = jitted(function, options)
    try:
        got = run(compiled, args, kwargs)
    except Exception as error:
        verdict.refused.append(f"{' '.join(f'{type(error).__name__}: {error}'.split())[:260]} [{label}]")
        return
    verdict.compared += 1
    verdict.opaque += (
        any(Tag.OPAQUE in leaf.tags for line in thunder.last_traces(compiled)[0].body for leaf in line.leaves())
        and "function" in label
    )
    try:
        for what, wanted, found in zip(("result", "arguments", "gradients"), want, got):
            compare(wanted, found, what, not has_arbitrary_values(op), what == "result", precision)
    except Mismatch as mismatch:
        verdict.wrong.append(f"{mismatch} [{label}]")


def judge_error(verdict, function, args, kwargs, options):
    outcomes = []
    for candidate in (function, jitted(function, options)):
        try:
            candidate(*args, **kwargs)
            outcomes.append(None)
        except Exception as error:
            outcomes.append(error)
    if outcomes[0] is not None and type(outcomes[0]) is not type(outcomes[1]):
        problems = verdict.wrong if outcomes[1] is None else verdict.refused
        problems.append(f"expected {outcomes[0]!r:.100}, got {outcomes[1]!r:.200}")


if __name__ == "__main__":
    for name, entry in ENTRIES.items():
        if any(word in name for word in sys.argv[1:] or [""]):
            found = judge(entry)
            for problem in [f"WRONG {text}" for text in found.wrong[:2]] + [f"refused {t}" for t in found.refused[:2]]:
                print(f"{name} ({len(found.wrong)} wrong, {len(found.refused)} refused): {problem}", flush=True)
