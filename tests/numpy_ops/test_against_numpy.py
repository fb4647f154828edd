import itertools
import warnings

import numpy as np
import pytest
import torch

import thunder
import thunder.numpy as tnp

DTYPES = ["bool", "uint8", "int32", "int64", "float32", "float64"]
UFUNCS = [name for name in tnp.__all__ if isinstance(getattr(np, name), np.ufunc) and name != "matmul"]
REDUCTIONS = [
    "sum", "prod", "mean", "var", "std", "max", "min", "amax", "amin", "any", "all", "count_nonzero", "argmax",
    "argmin",
]  # fmt: skip
CALLS = {
    "matmul": lambda xp, a, b: xp.matmul(a, xp.transpose(b)),
    "where": lambda xp, a, b: xp.where(xp.greater(a, 1), b, 2.5),
    "clip": lambda xp, a, b: xp.clip(a, 1, b),
    "ptp": lambda xp, a, b: xp.ptp(a, axis=1),
    "cumsum": lambda xp, a, b: (xp.cumsum(a), xp.cumsum(b, axis=-1)),
    "reshape": lambda xp, a, b: xp.reshape(a, (2, -1)),
    "ravel": lambda xp, a, b: xp.ravel(xp.transpose(a)),
    "transpose": lambda xp, a, b: xp.transpose(a, (1, 0)),
    "permute_dims": lambda xp, a, b: xp.permute_dims(a, (1, 0)),
    "swapaxes": lambda xp, a, b: xp.swapaxes(a, 0, -1),
    "moveaxis": lambda xp, a, b: xp.moveaxis(xp.expand_dims(a, 0), 0, -1),
    "squeeze": lambda xp, a, b: xp.squeeze(xp.expand_dims(a, 1)),
    "expand_dims": lambda xp, a, b: xp.expand_dims(a, (0, 2)),
    "broadcast_to": lambda xp, a, b: xp.broadcast_to(a, (2, 3, 4)),
    "flip": lambda xp, a, b: (xp.flip(a), xp.flip(b, 1)),
    "concatenate": lambda xp, a, b: (xp.concatenate([a, b], 1), xp.concatenate([a, b], None)),
    "concat": lambda xp, a, b: xp.concat([a, b]),
    "stack": lambda xp, a, b: xp.stack([a, b], -1),
    "take": lambda xp, a, b: xp.take(b, xp.negative(xp.argmax(a, 0)), axis=1),
    "astype": lambda xp, a, b: xp.astype(a, np.float64),
    "copy": lambda xp, a, b: xp.copy(a),
    "full_like": lambda xp, a, b: xp.full_like(a, 3),
    "zeros_like": lambda xp, a, b: xp.zeros_like(a, dtype=np.int8),
    "ones_like": lambda xp, a, b: xp.ones_like(b),
}


def array(dtype, seed=0):
    values = np.random.default_rng(seed).integers(0 if dtype in ("bool", "uint8") else -4, 5, (3, 4))
    if dtype.startswith("float"):
        values = values * 0.7
        values[0, seed % 4] = [np.nan, np.inf][seed % 2]
    return values.astype(dtype)


def assert_matches(function, *operands, **options):
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        try:
            want = function(np, *operands)
        except (TypeError, ValueError):
            return 0  # NumPy has no loop for these dtypes, or refuses negative powers
    tensors = [torch.from_numpy(x) if isinstance(x, np.ndarray) else x for x in operands]
    got = thunder.jit(lambda *args: function(tnp, *args), fallback="error", **options)(*tensors)
    for expected, actual in zip(*((x if isinstance(x, tuple) else (x,)) for x in (want, got)), strict=True):
        expected = torch.from_numpy(np.array(expected))
        torch.testing.assert_close(actual, expected, equal_nan=True)
    return 1


def test_every_function_is_tested():
    assert set(tnp.__all__) == {*UFUNCS, *REDUCTIONS, *CALLS}
    assert len(tnp.__all__) >= 60


@pytest.mark.parametrize("name", UFUNCS)
def test_ufunc(name):
    def call(xp, *operands):
        return getattr(xp, name)(*operands)

    if getattr(np, name).nin == 1:
        cases = [[array(dtype)] for dtype in DTYPES]
        if name == "reciprocal":  # for an integer 0 NumPy gives whatever the processor does
            cases = [[np.where(x == 0, x.dtype.type(2), x)] for (x,) in cases]
    else:
        pairs = [*itertools.pairwise(DTYPES), ("int64", "int64"), ("float32", "float32")]
        cases = [[array(a), array(b, 1)] for a, b in pairs] + [[array("int32"), 2.5], [3, array("uint8")]]
    assert sum(assert_matches(call, *operands, executors=()) for operands in cases) >= 3


@pytest.mark.parametrize("name", REDUCTIONS)
@pytest.mark.parametrize("options", [{}, {"axis": -1, "keepdims": True}])
def test_reduction(name, options):
    for dtype in DTYPES[:5]:
        assert assert_matches(lambda xp, a: getattr(xp, name)(a, **options), array(dtype), executors=())


@pytest.mark.parametrize("name", CALLS)
def test_function(name):
    assert assert_matches(CALLS[name], array("int32"), array("float32", 1))


def test_langctx_gives_tensors_numpys_operators_and_methods():
    def program(a, b):
        return (a / b + 2.5 * a).sum(axis=0, keepdims=True), a // b, (a**2).var(axis=1)

    a, b = array("int32"), array("int32", 1)
    jitted = thunder.jit(program, langctx="numpy", fallback="error")
    with np.errstate(all="ignore"):
        want = tuple(map(torch.from_numpy, program(a, b)))
    torch.testing.assert_close(jitted(torch.from_numpy(a), torch.from_numpy(b)), want, equal_nan=True)
    assert "numpy.divide" in [line.sym.id for line in thunder.last_traces(jitted)[0].bound_symbols]
    assert thunder.examine.get_fusions(thunder.last_traces(jitted)[-1])
