"""Calls one jitted operator on a sample, and then with other sizes and numbers, so that stale entries would show.

As a script it sweeps the entries whose names contain any of its arguments, and prints what differs.
"""

import sys
import warnings

import torch
from opinfo.judge import ENTRIES, TOLERANCES, Mismatch, callee, compare, has_arbitrary_values, run, spread
from torch.utils._pytree import tree_map

import thunder

# Each is a function of a size and one of a number. Integers go with the sizes, or alone.
VARIATIONS = {
    "as it is": (lambda n: n, lambda x: x),
    "larger": (lambda n: n + 2, lambda x: x),
    "all doubled": (lambda n: 2 * n, lambda x: 2 * x),
    "smaller": (lambda n: max(n - 1, 2), lambda x: x),
    "numbers less one": (lambda n: n, lambda x: x - 1),
    "numbers plus one": (lambda n: n, lambda x: x + 1),
}
LARGEST = 20_000

# Here eager itself has no one answer.
ARBITRARY = {
    # There is no mode -1 or 3, and the result is left unwritten.
    **dict.fromkeys(("grid_sampler_2d", "grid_sampler_3d"), ("numbers less one", "numbers plus one")),
    # These ask for more singular vectors than the matrix has rank, and rounding picks the others.
    **dict.fromkeys(("svd_lowrank", "pca_lowrank"), ("all doubled", "numbers plus one")),
    # A tensor that grows gets memory that nothing has written.
    **dict.fromkeys(("resize_", "resize_as_"), ("larger", "all doubled", "smaller", "numbers plus one")),
    # Nothing checks the offsets, so it reads past the end of shorter data.
    "_segment_reduce": ("smaller",),
}


def varied(value, resize, change):
    if type(value) in (int, float):
        return change(value)
    if not isinstance(value, torch.Tensor) or value.layout is not torch.strided or value.numel() > LARGEST:
        return value
    result = value.detach()
    for axis, size in enumerate(value.shape):
        if size > 1 and resize(size) != size:  # repeating the elements keeps them in the operator's domain
            result = result.index_select(axis, torch.arange(resize(size)) % size)
    return result.requires_grad_(value.requires_grad)


def outcome(function, args, kwargs):
    try:
        return run(function, args, kwargs)
    except Exception as error:
        return error


def differences(op, samples=4, **options):
    function = callee(op.op)
    dtype = next((t for t in (torch.float64, torch.float32, torch.int64) if op.supports_dtype(t, "cpu")), None)
    wants_grad = op.supports_autograd and dtype in op.supported_backward_dtypes("cpu")
    for sample in spread(op.sample_inputs("cpu", dtype, requires_grad=wants_grad), samples) if dtype else ():
        jitted = thunder.jit(lambda *args, **kwargs: function(*args, **kwargs), cache="symbolic values", **options)
        for name, variation in VARIATIONS.items():
            if name in ARBITRARY.get(op.name, ()):
                continue
            arguments = (sample.input, *sample.args), sample.kwargs
            args, kwargs = tree_map(lambda value, how=variation: varied(value, *how), arguments)
            want, got = outcome(function, args, kwargs), outcome(jitted, args, kwargs)
            shown = tree_map(lambda x: list(x.shape) if isinstance(x, torch.Tensor) else x, (args, kwargs))
            try:
                if isinstance(want, Exception) != isinstance(got, Exception):
                    raise Mismatch(f"expected {want!r:.90}, got {got!r:.150}")
                for what, wanted, found in (
                    zip(("result", "arguments", "gradients"), want, got) if type(want) is tuple else ()
                ):
                    compare(wanted, found, what, not has_arbitrary_values(op), precision=TOLERANCES[torch.float32])
            except Mismatch as mismatch:
                yield f"{name}: {mismatch!s:.260} [{shown!r:.130}]"
        for fallback in thunder.compile_stats(jitted).fallbacks:
            # An index that a kernel refuses is for eager to judge: take_along_dim wraps any of them around.
            if "computation raised" in fallback.reason and "BadIndex" not in fallback.reason:
                yield fallback.reason[:250]


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    for name, entry in ENTRIES.items():
        if any(word in name for word in sys.argv[1:] or [""]):
            for problem in list(differences(entry))[:2]:
                print(f"{name}: {problem}", flush=True)
